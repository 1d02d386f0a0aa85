//! What one lane ran, on what, and with which result.
//!
//! Version 1 has none of the fields with a default. Without its hashes, none of its results is current.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use opsel_ops::{Context, DeviceInfo, Error, Precision, Result, registry};
use serde::{Deserialize, Serialize};

use super::inputs::case_ids_sha256;
use super::plan::{Lane, Options};
use crate::file::{error_in, read_versioned, write_whole};
use crate::{Biased, CaseStatus, ConformReport, GateReport, JunitCase, Traffic, Verdict};

const VERSION: u64 = 2;
/// How the reason starts when a case or a gate cost its process.
pub(super) const ENDINGS: [&str; 2] = ["crashed", "hung"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Evidence {
    version: u64,
    pub(super) lane: String,
    pub(super) device: String,
    #[serde(default)]
    pub(super) options: Options,
    #[serde(flatten)]
    pub(super) info: DeviceInfo,
    #[serde(default)]
    pub(super) precision: Option<Precision>,
    /// The day of its latest result, in UTC.
    pub(super) date: String,
    pub(super) sources_sha256: String,
    /// The build of `opsel-ops` that `ops` came from.
    #[serde(default)]
    pub(super) ops_sha256: Option<String>,
    pub(super) ops: BTreeMap<String, OpResult>,
    pub(super) models: BTreeMap<String, ModelResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Passed,
    Declined,
    Failed,
    NoProvider,
    Decomposed,
    NotRun,
}

/// Conformance of one op, summed over its providers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct OpResult {
    pub(super) providers: BTreeSet<String>,
    pub(super) passed: usize,
    pub(super) failed: usize,
    pub(super) declined: usize,
    declined_at_real_shapes: usize,
    pub(super) decline_reasons: BTreeSet<String>,
    pub(super) cases_not_run: Vec<String>,
    /// The providers whose errors lean one way, each with the mean fraction by which its results are too large.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) biased: BTreeMap<String, f32>,
    /// The providers that skipped every case.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) unreached: BTreeSet<String>,
    /// Whether the op runs as its parts where it has no provider.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    fused: bool,
    #[serde(default)]
    pub(super) case_ids_sha256: Option<String>,
    #[serde(default)]
    pub(super) cases: Vec<Case>,
}

/// One provider on one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Case {
    pub(super) case: String,
    pub(super) provider: String,
    pub(super) status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) limit: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ModelResult {
    pub(super) status: Status,
    pub(super) inputs_sha256: Option<String>,
    #[serde(default)]
    pub(super) checkpoint_sha256: Option<String>,
    pub(super) gate: Option<GateFigures>,
    /// The gate's cases that fail, by their names in its JUnit report, each with the reason.
    #[serde(default)]
    pub(super) failing: BTreeMap<String, String>,
    pub(super) problems: Vec<String>,
    /// How prompts that failed did when they were run in other ways.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) diagnosis: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct GateFigures {
    oracle: String,
    #[serde(default)]
    precision: Option<Precision>,
    pub(super) prompts: usize,
    pub(super) passed: usize,
    /// The prompts that passed in the batched phase.
    #[serde(default)]
    pub(super) passed_batched: Option<usize>,
    /// The same for the served phase, and what that phase did.
    #[serde(default)]
    pub(super) passed_served: Option<usize>,
    #[serde(default)]
    traffic: Option<Traffic>,
    strict: usize,
    near_tie: usize,
    divergent: usize,
    pub(super) logprob_error_nats: f32,
    pub(super) logprob_limit_nats: f32,
    golden_pair: bool,
    selections: BTreeMap<String, u64>,
    /// The providers that took each op's calls.
    #[serde(default)]
    pub(super) providers: BTreeMap<String, BTreeSet<String>>,
    pub(super) declines: u64,
    pub(super) fallbacks: u64,
}

impl Evidence {
    /// Evidence that has no results yet.
    pub(super) fn new(lane: &Lane, context: &Context, sources_sha256: String) -> Self {
        Self {
            version: VERSION,
            lane: lane.name.clone(),
            device: lane.device.clone(),
            options: lane.options.clone(),
            info: context.info(),
            precision: Some(context.precision()),
            date: chrono::Utc::now().date_naive().to_string(),
            sources_sha256,
            ops_sha256: None,
            ops: BTreeMap::new(),
            models: BTreeMap::new(),
        }
    }

    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        let unreadable = |error| Error::input(format!("{error}; restore it, or delete it and record the lane again"));
        path.exists().then(|| read_versioned(path, VERSION).map_err(unreadable)).transpose()
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self).map_err(|error| error_in(path, error))?;
        // A case takes one line, so that a diff shows which ones changed.
        let deep = ["\n            ", "\n          "].iter().fold(json, |json, indent| json.replace(indent, " "));
        let json = deep.replace("\n        }", " }");
        write_whole(path, (json + "\n").as_bytes())
    }

    /// Keeps the parts of `earlier` that this lacks, if they came from the same code on the same thing.
    pub(super) fn fill_from(&mut self, earlier: Self) {
        if (&earlier.sources_sha256, &earlier.info, &earlier.options)
            != (&self.sources_sha256, &self.info, &self.options)
        {
            return;
        }
        if self.ops.is_empty() {
            (self.ops, self.ops_sha256) = (earlier.ops, earlier.ops_sha256);
        }
        self.models = earlier.models.into_iter().chain(std::mem::take(&mut self.models)).collect();
    }

    /// The providers that ran a case or a call.
    pub(super) fn providers(&self) -> BTreeSet<&str> {
        let gates = self.models.values().filter_map(|result| result.gate.as_ref());
        let lists = self.ops.values().map(|op| &op.providers).chain(gates.flat_map(|gate| gate.providers.values()));
        lists.flatten().map(String::as_str).collect()
    }
}

impl OpResult {
    pub(super) fn by_op(report: &ConformReport) -> BTreeMap<String, Self> {
        let mut ops: BTreeMap<_, _> =
            report.without_provider.iter().map(|&op| (op.to_owned(), Self::default())).collect();
        for result in &report.results {
            let op = ops.entry(result.op.to_owned()).or_default();
            op.providers.insert(result.provider.to_owned());
            let (status, count) = match result.status {
                CaseStatus::Passed => (Status::Passed, &mut op.passed),
                CaseStatus::Failed => (Status::Failed, &mut op.failed),
                CaseStatus::Declined => {
                    op.declined_at_real_shapes += usize::from(result.real_shape);
                    op.decline_reasons.extend(result.reason.clone());
                    (Status::Declined, &mut op.declined)
                }
            };
            *count += 1;
            let (error, limit) = result.worst.as_ref().map(|worst| (worst.error, worst.limit)).unzip();
            let (case, provider, reason) = (result.case.clone(), result.provider.to_owned(), result.reason.clone());
            op.cases.push(Case { case, provider, status, error, limit, reason });
        }
        for (op, case) in &report.not_run {
            ops.entry((*op).to_owned()).or_default().cases_not_run.push(case.clone());
        }
        for (op, provider) in &report.unreached {
            ops.entry((*op).to_owned()).or_default().unreached.insert((*provider).to_owned());
        }
        for Biased { op, provider, growth } in &report.biased {
            ops.entry((*op).to_owned()).or_default().biased.insert((*provider).to_owned(), *growth);
        }
        for op in registry::ops().into_iter().filter(|op| op.is_fused()) {
            ops.entry(op.name().to_owned()).or_default().fused = true;
        }
        ops.iter_mut().for_each(|(name, op)| op.case_ids_sha256 = case_ids_sha256(name));
        ops
    }

    pub(super) fn status(&self) -> Status {
        match self {
            Self { failed: 1.., .. } => Status::Failed,
            Self { passed: 1.., declined_at_real_shapes: 0, .. } => Status::Passed,
            Self { declined: 1.., fused: false, .. } => Status::Declined,
            _ if !self.cases_not_run.is_empty() => Status::NotRun,
            Self { fused: true, .. } => Status::Decomposed,
            _ => Status::NoProvider,
        }
    }

    pub(super) fn failing(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| case.status == Status::Failed)
    }
}

/// `crashed` or `hung`, if `reason` is that of a run that cost its process.
fn ending(reason: &str) -> Option<&'static str> {
    ENDINGS.into_iter().find(|word| reason.split_once(": ").is_some_and(|(first, _)| first == *word))
}

impl Case {
    pub(super) fn ending(&self) -> Option<&'static str> {
        self.reason.as_deref().filter(|_| self.status == Status::Failed).and_then(ending)
    }
}

impl ModelResult {
    pub(super) fn ending(&self) -> Option<&'static str> {
        ending(self.problems.first()?)
    }

    pub(super) fn without_gate(status: Status, problem: String) -> Self {
        let (inputs_sha256, checkpoint_sha256, failing, diagnosis) = Default::default();
        Self { status, inputs_sha256, checkpoint_sha256, gate: None, failing, problems: vec![problem], diagnosis }
    }

    pub(super) fn of(report: &GateReport) -> Self {
        // The last proof covers all phases.
        let tallies = &report.served.proof.ops;
        let (declines, fallbacks) = tallies.iter().fold((0, 0), |sum, it| (sum.0 + it.declines, sum.1 + it.fallbacks));
        let failing: BTreeMap<_, _> = report.junit().iter().filter_map(JunitCase::failure).collect();
        let numbers_hold = [report.passed, report.batched.passed, report.served.passed] == [report.prompts; 3]
            && report.pair.as_ref().is_none_or(|pair| pair.holds);
        let status = match report.verdict {
            Verdict::Pass => Status::Passed,
            _ if numbers_hold && declines + fallbacks > 0 => Status::Declined,
            _ => Status::Failed,
        };
        let mut providers = BTreeMap::<_, BTreeSet<_>>::new();
        for row in report.stats.ops.iter().filter(|row| row.selections > 0) {
            providers.entry(row.op.to_owned()).or_default().insert(row.provider.to_owned());
        }
        let gate = GateFigures {
            oracle: format!("{} {}", report.oracle, report.oracle_version),
            precision: Some(report.precision),
            prompts: report.prompts,
            passed: report.passed,
            passed_batched: Some(report.batched.passed),
            passed_served: Some(report.served.passed),
            traffic: Some(report.served.traffic),
            strict: report.strict,
            near_tie: report.near_tie,
            divergent: report.divergent,
            logprob_error_nats: report.logprob_error_nats,
            logprob_limit_nats: report.logprob_limit_nats,
            golden_pair: report.pair.is_some(),
            selections: report.proof.ops.iter().map(|tally| (tally.op.to_owned(), tally.selections)).collect(),
            providers,
            declines,
            fallbacks,
        };
        let pair_problems = report.pair.iter().flat_map(|pair| &pair.problems);
        let problems = report.proof.problems.iter().chain(pair_problems).cloned().collect();
        let diagnosis = report.diagnosis.as_ref().map(ToString::to_string).unwrap_or_default();
        let diagnosis = diagnosis.lines().map(|line| line.trim_start_matches("diagnosis: ").to_owned()).collect();
        Self { status, inputs_sha256: None, checkpoint_sha256: None, gate: Some(gate), failing, problems, diagnosis }
    }
}
