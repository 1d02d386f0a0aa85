//! Every available provider of a device, against the reference, on each op's seeded cases.

use std::collections::BTreeMap;
use std::fmt;

use opsel_ops::conformance::{Deviation, Outcome};
use opsel_ops::{Context, ContextOptions, DeviceInfo, Platform, Result, registry};
use serde::Serialize;

use crate::verdict::require_own_providers;
use crate::{JunitCase, Verdict};

/// Which cases to run.
#[derive(Clone, Debug, Default)]
pub struct ConformOptions {
    op: Option<String>,
    case: Option<String>,
    large: bool,
    command: Option<String>,
}

impl ConformOptions {
    /// Only the cases of this op.
    pub fn op(self, op: impl Into<String>) -> Self {
        Self { op: Some(op.into()), ..self }
    }

    /// Only the cases with this id.
    pub fn case(self, case: impl Into<String>) -> Self {
        Self { case: Some(case.into()), ..self }
    }

    /// Has a simulator run the large cases too. Any other platform always does.
    pub fn large(self, large: bool) -> Self {
        Self { large, ..self }
    }

    /// The start of the command that a failure gives for running its case alone.
    pub fn command(self, command: impl Into<String>) -> Self {
        Self { command: Some(command.into()), ..self }
    }
}

/// How a provider did on a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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

/// The result of [`conform`]. Its `Display` is the report that `opsel conform` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConformReport {
    /// A pass needs a case that passed, and none that failed.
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
    /// Every result.
    pub results: Vec<CaseResult>,
}

/// Runs the cases on every available provider of the device, not only on the one that the selector would pick.
pub fn conform(context: &Context, options: &ConformOptions) -> Result<ConformReport> {
    let ops = options.op.as_deref().map_or(Ok(registry::ops()), |name| registry::op(name).map(|op| vec![op]))?;
    require_own_providers(context)?;
    let (device, info, providers) = (context.device_name(), context.info(), context.providers());
    let command = options.command.clone().unwrap_or_else(|| format!("opsel conform --device {device}"));
    let is_slow = info.platform == Platform::Simulator;
    let (mut results, mut without_provider, mut not_run) = (Vec::new(), Vec::new(), Vec::new());
    for op in ops {
        if !providers.iter().any(|status| status.op == op.name() && status.available) {
            without_provider.extend((!op.is_fused()).then(|| op.name()));
            continue;
        }
        for case in op.cases().iter().filter(|case| options.case.as_deref().is_none_or(|id| id == case.id())) {
            if is_slow && case.is_large() && !options.large && options.case.is_none() {
                not_run.push((op.name(), case.id().to_owned()));
                continue;
            }
            if is_slow {
                // An error inside a simulator can end the process, and then this line says where.
                tracing::info!("{} {}", op.name(), case.id());
            }
            results.extend(
                case.run(op.name(), context)
                    .into_iter()
                    .filter(|(_, outcome)| !matches!(outcome, Outcome::Skipped))
                    .map(|(provider, outcome)| {
                        let (status, worst, reason) = classify(outcome);
                        let rerun = format!("{command} --op {} --case {}", op.name(), case.id());
                        let (op, real_shape, rerun) =
                            (op.name(), case.is_real_shape(), (status == CaseStatus::Failed).then_some(rerun));
                        CaseResult {
                            op,
                            provider,
                            case: case.id().to_owned(),
                            real_shape,
                            status,
                            worst,
                            reason,
                            rerun,
                        }
                    }),
            );
        }
    }
    let with = |status| results.iter().filter(move |result: &&CaseResult| result.status == status);
    let (passed, failed) = (with(CaseStatus::Passed).count(), with(CaseStatus::Failed).count());
    Ok(ConformReport {
        verdict: Verdict::of(passed, failed),
        declined: with(CaseStatus::Declined).count(),
        declined_at_real_shapes: with(CaseStatus::Declined).filter(|result| result.real_shape).count(),
        device,
        info,
        passed,
        failed,
        without_provider,
        not_run,
        results,
    })
}

/// The whole suite as one call in a backend's own `#[test]`.
///
/// # Panics
/// With the report, unless the device opens, some case passes, none fails, and none at a real model's shape is declined.
#[track_caller]
pub fn assert_conforms(device: &str) -> ConformReport {
    let report = Context::open(&ContextOptions::new(device)).and_then(|context| {
        let report = conform(&context, &ConformOptions::default())?;
        context.close().map(|()| report)
    });
    match report {
        Ok(report) if report.verdict == Verdict::Pass && report.declined_at_real_shapes == 0 => report,
        Ok(report) => panic!("{report}"),
        Err(error) => panic!("{error}"),
    }
}

fn classify(outcome: Outcome) -> (CaseStatus, Option<Deviation>, Option<String>) {
    match outcome {
        Outcome::Passed(worst) => (CaseStatus::Passed, Some(worst), None),
        Outcome::Declined(reason) => (CaseStatus::Declined, None, Some(reason)),
        Outcome::Wrong { arguments, deviation, .. } => {
            let reason = format!("{deviation}; with {arguments}");
            (CaseStatus::Failed, Some(deviation), Some(reason))
        }
        Outcome::Error(reason) => (CaseStatus::Failed, None, Some(reason)),
        other => (CaseStatus::Failed, None, Some(format!("{other:?}"))),
    }
}

impl ConformReport {
    /// A JUnit case for each result. Declines and cases left out are skips.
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
        if !self.without_provider.is_empty() {
            writeln!(f, "no available provider: {}", self.without_provider.join(", "))?;
        }
        let Self { passed, failed, declined, .. } = self;
        write!(f, "{}: {passed} passed, {failed} failed, {declined} declined", self.verdict.banner())?;
        if self.declined_at_real_shapes > 0 {
            write!(f, ", {} of them at a real model's shape", self.declined_at_real_shapes)?;
        }
        writeln!(f, "{}", if self.results.is_empty() { "; no case matches an available provider" } else { "" })
    }
}
