//! What `conform` found.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use opsel_ops::conformance::Deviation;
use opsel_ops::{Context, DeviceInfo};
use serde::{Deserialize, Serialize};

use crate::quote::one_line;
use crate::{Biased, JunitCase, KnownCase, Verdict};

const UNREACHED: &str = "it skipped every case, so nothing checked it";

/// How a provider did on a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CaseStatus {
    /// Within tolerance.
    Passed,
    /// Beyond tolerance, or an error.
    Failed,
    /// It would not take the case.
    Declined,
}

/// One provider on one case.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The op's name.
    pub op: &'static str,
    /// The provider's name.
    pub provider: &'static str,
    /// The case's id.
    pub case: String,
    /// Whether a real model calls this shape.
    pub real_shape: bool,
    /// How it went.
    pub status: CaseStatus,
    /// The worst element, when a result was compared.
    pub worst: Option<Deviation>,
    /// Why it failed or declined.
    pub reason: Option<String>,
    /// For a failure, the command that runs the case alone.
    pub rerun: Option<String>,
}

/// The result of [`conform`](crate::conform()). Its `Display` is the report that `opsel conform` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConformReport {
    /// A pass needs a case that passed, none that failed, and none that is listed as failing and does not.
    pub verdict: Verdict,
    /// The device's name.
    pub device: &'static str,
    /// What really ran the work.
    #[serde(flatten)]
    pub info: DeviceInfo,
    /// Results within tolerance.
    pub passed: usize,
    /// Results beyond tolerance, and errors.
    pub failed: usize,
    /// Declines, which are no passes.
    pub declined: usize,
    /// Those of the declines that were at a real model's shape.
    pub declined_at_real_shapes: usize,
    /// Ops with no available provider.
    pub without_provider: Vec<&'static str>,
    /// The large cases that a simulator left out, as op and id.
    pub not_run: Vec<(&'static str, String)>,
    /// The specialists and fused providers that took no case, as op and provider.
    pub unreached: Vec<(&'static str, &'static str)>,
    /// Providers whose errors lean one way. They have not failed.
    pub biased: Vec<Biased>,
    /// The folder that holds the first failing call.
    pub exported: Option<PathBuf>,
    /// Every result but the known failures.
    pub results: Vec<CaseResult>,
    /// The failures that [`KnownFailures::judge`](crate::KnownFailures::judge) has set apart.
    pub known_failures: Vec<KnownCase>,
    /// The cases on its list that ran and did not fail.
    pub no_longer_failing: Vec<KnownCase>,
}

impl ConformReport {
    pub(super) fn empty(context: &Context) -> Self {
        Self {
            verdict: Verdict::NotGated,
            device: context.device_name(),
            info: context.info(),
            passed: 0,
            failed: 0,
            declined: 0,
            declined_at_real_shapes: 0,
            without_provider: Vec::new(),
            not_run: Vec::new(),
            unreached: Vec::new(),
            biased: Vec::new(),
            exported: None,
            results: Vec::new(),
            known_failures: Vec::new(),
            no_longer_failing: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, result: CaseResult) {
        *match result.status {
            CaseStatus::Passed => &mut self.passed,
            CaseStatus::Failed => &mut self.failed,
            CaseStatus::Declined => &mut self.declined,
        } += 1;
        self.declined_at_real_shapes += usize::from(result.status == CaseStatus::Declined && result.real_shape);
        self.verdict = Verdict::of(self.passed, self.failed);
        self.results.push(result);
    }

    /// A JUnit case for each result. Declines, known failures and cases left out are skips.
    pub fn junit(&self) -> Vec<JunitCase> {
        let result = |result: &CaseResult| {
            let (class, reason) =
                (format!("{}.{}", result.op, result.provider), result.reason.as_deref().unwrap_or(""));
            match (result.status, &result.rerun) {
                (CaseStatus::Declined, _) => JunitCase::skipped(&class, &result.case, &format!("declined: {reason}")),
                (_, Some(rerun)) => {
                    JunitCase::checked(&class, &result.case, Some(&format!("{reason}; rerun: {rerun}")))
                }
                (_, None) => JunitCase::checked(&class, &result.case, None),
            }
        };
        let mut cases: Vec<_> = self.results.iter().map(result).collect();
        cases.extend(self.not_run.iter().map(|(op, id)| JunitCase::skipped(op, id, "too large for a simulator")));
        cases.extend(self.without_provider.iter().map(|op| JunitCase::skipped(op, "all", "no available provider")));
        cases.extend(
            self.unreached
                .iter()
                .map(|(op, provider)| JunitCase::skipped(&format!("{op}.{provider}"), "all", UNREACHED)),
        );
        for it in &self.known_failures {
            cases.push(JunitCase::skipped(&it.class(), &it.result.case, &format!("known failure: {}", it.known)));
        }
        for it in &self.no_longer_failing {
            cases.push(JunitCase::checked(
                &it.class(),
                &format!("{} (listed)", it.result.case),
                Some(&it.take_it_off()),
            ));
        }
        if self.verdict == Verdict::NotGated {
            cases.push(JunitCase::not_run("conform", "no case ran"));
        }
        cases
    }
}

impl fmt::Display for ConformReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "conformance of `{}`, on {} ({})", self.device, self.info.runs_on, self.info.platform)?;
        let mut by_provider = BTreeMap::<_, Vec<_>>::new();
        self.results
            .iter()
            .for_each(|result| by_provider.entry((result.op, result.provider)).or_default().push(result));
        if !by_provider.is_empty() {
            writeln!(f, "{:18} {:12} passed  failed  declined  nearest to its limit", "op", "provider")?;
        }
        for ((op, provider), results) in by_provider {
            let [passed, failed, declined] = [CaseStatus::Passed, CaseStatus::Failed, CaseStatus::Declined]
                .map(|status| results.iter().filter(|result| result.status == status).count());
            let within = results.iter().filter_map(|result| result.worst.as_ref()).filter(|worst| worst.is_within());
            let nearest = within.reduce(|worst, other| if other.is_worse_than(worst) { other } else { worst });
            let nearest =
                nearest.map(|w| format!("  {:.1e} of {:.1e} ({}, {})", w.error, w.limit, w.tolerance, w.precision));
            writeln!(f, "{op:18} {provider:12} {passed:6}  {failed:6}  {declined:8}{}", nearest.unwrap_or_default())?;
        }
        for CaseResult { op, provider, case, real_shape, reason, rerun, .. } in &self.results {
            let shape = if *real_shape { " (a real model's shape)" } else { "" };
            match (reason, rerun) {
                (Some(reason), Some(rerun)) => {
                    writeln!(f, "failed: {op} {provider} {case}{shape}\n  {reason}\n  {rerun}")?
                }
                (Some(reason), None) => writeln!(f, "declined: {op} {provider} {case}{shape}: {reason}")?,
                (None, _) => {}
            }
        }
        for (op, case) in &self.not_run {
            writeln!(f, "not run: {op} {case}: too large for a simulator, unless --large asks for it")?;
        }
        for (op, provider) in &self.unreached {
            writeln!(f, "not reached: {op} {provider}: {UNREACHED}")?;
        }
        self.biased.iter().try_for_each(|biased| writeln!(f, "{biased}"))?;
        if !self.without_provider.is_empty() {
            writeln!(f, "no available provider: {}", self.without_provider.join(", "))?;
        }
        for KnownCase { result: CaseResult { op, provider, case, reason, .. }, known } in &self.known_failures {
            let reason = reason.as_deref().unwrap_or_default();
            writeln!(f, "known: {op} {provider} {case}: {}\n  {reason}", one_line(known))?;
        }
        for listed @ KnownCase { result: CaseResult { op, provider, case, .. }, .. } in &self.no_longer_failing {
            writeln!(f, "failed: {op} {provider} {case} {}", listed.take_it_off())?;
        }
        let Self { passed, failed, declined, .. } = self;
        write!(f, "{}: {passed} passed, {failed} failed, {declined} declined", self.verdict.banner())?;
        let others = [
            (self.declined_at_real_shapes, "of them at a real model's shape"),
            (self.known_failures.len(), "known to fail"),
            (self.no_longer_failing.len(), "listed but not failing"),
        ];
        others.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, what)| write!(f, ", {count} {what}"))?;
        let is_empty = self.results.is_empty() && self.known_failures.is_empty();
        writeln!(f, "{}", if is_empty { "; no case matches an available provider" } else { "" })
    }
}
