//! What one lane ran, on what, and with which result.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use opsel_ops::{DeviceInfo, Result};
use serde::{Deserialize, Serialize};

use crate::file::{error_in, read_versioned, write_whole};
use crate::{CaseStatus, ConformReport, GateReport, Verdict};

const VERSION: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Evidence {
    version: u64,
    pub(super) lane: String,
    pub(super) device: String,
    #[serde(flatten)]
    pub(super) info: DeviceInfo,
    /// The day of its latest result, in UTC.
    pub(super) date: String,
    pub(super) sources_sha256: String,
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
    NotRun,
}

/// Conformance of one op, summed over its providers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct OpResult {
    providers: BTreeSet<String>,
    passed: usize,
    failed: usize,
    pub(super) declined: usize,
    declined_at_real_shapes: usize,
    decline_reasons: BTreeSet<String>,
    pub(super) cases_not_run: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ModelResult {
    pub(super) status: Status,
    pub(super) inputs_sha256: Option<String>,
    pub(super) gate: Option<GateFigures>,
    problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct GateFigures {
    oracle: String,
    pub(super) prompts: usize,
    pub(super) passed: usize,
    strict: usize,
    near_tie: usize,
    divergent: usize,
    logprob_error_nats: f32,
    logprob_limit_nats: f32,
    golden_pair: bool,
    selections: BTreeMap<String, u64>,
    declines: u64,
    fallbacks: u64,
}

impl Evidence {
    pub(super) fn new(lane: &str, device: &str, info: DeviceInfo, sources_sha256: String) -> Self {
        let (lane, device, date) = (lane.to_owned(), device.to_owned(), chrono::Utc::now().date_naive().to_string());
        Self {
            version: VERSION,
            lane,
            device,
            info,
            date,
            sources_sha256,
            ops: BTreeMap::new(),
            models: BTreeMap::new(),
        }
    }

    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| read_versioned(path, VERSION)).transpose()
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self).map_err(|error| error_in(path, error))?;
        write_whole(path, (json + "\n").as_bytes())
    }

    /// Keeps the results of `earlier` that this lacks, if they came from the same code on the same thing.
    pub(super) fn fill_from(&mut self, earlier: Self) {
        if (&earlier.sources_sha256, &earlier.info) == (&self.sources_sha256, &self.info) {
            self.ops = earlier.ops.into_iter().chain(std::mem::take(&mut self.ops)).collect();
            self.models = earlier.models.into_iter().chain(std::mem::take(&mut self.models)).collect();
        }
    }

    /// The status of each op and model.
    pub(super) fn statuses(&self) -> BTreeMap<String, Status> {
        let ops = self.ops.iter().map(|(op, result)| (format!("op {op}"), result.status()));
        ops.chain(self.models.iter().map(|(model, result)| (format!("model {model}"), result.status))).collect()
    }
}

impl OpResult {
    pub(super) fn by_op(report: &ConformReport) -> BTreeMap<String, Self> {
        let mut ops: BTreeMap<_, _> =
            report.without_provider.iter().map(|&op| (op.to_owned(), Self::default())).collect();
        for result in &report.results {
            let op = ops.entry(result.op.to_owned()).or_default();
            op.providers.insert(result.provider.to_owned());
            match result.status {
                CaseStatus::Passed => op.passed += 1,
                CaseStatus::Failed => op.failed += 1,
                CaseStatus::Declined => {
                    op.declined += 1;
                    op.declined_at_real_shapes += usize::from(result.real_shape);
                    op.decline_reasons.extend(result.reason.clone());
                }
            }
        }
        for (op, case) in &report.not_run {
            ops.entry((*op).to_owned()).or_default().cases_not_run.push(case.clone());
        }
        ops
    }

    pub(super) fn status(&self) -> Status {
        match self {
            Self { failed: 1.., .. } => Status::Failed,
            Self { passed: 1.., declined_at_real_shapes: 0, .. } => Status::Passed,
            Self { declined: 1.., .. } => Status::Declined,
            _ if self.cases_not_run.is_empty() => Status::NoProvider,
            _ => Status::NotRun,
        }
    }
}

impl ModelResult {
    pub(super) fn without_gate(status: Status, problem: String) -> Self {
        Self { status, inputs_sha256: None, gate: None, problems: vec![problem] }
    }

    pub(super) fn of(report: &GateReport) -> Self {
        let (declines, fallbacks) = (report.stats.declines(), report.stats.fallbacks());
        let numbers_agree = report.passed == report.prompts && report.pair.as_ref().is_none_or(|pair| pair.holds);
        let status = match report.verdict {
            Verdict::Pass => Status::Passed,
            _ if numbers_agree && declines + fallbacks > 0 => Status::Declined,
            _ => Status::Failed,
        };
        let gate = GateFigures {
            oracle: format!("{} {}", report.oracle, report.oracle_version),
            prompts: report.prompts,
            passed: report.passed,
            strict: report.strict,
            near_tie: report.near_tie,
            divergent: report.divergent,
            logprob_error_nats: report.logprob_error_nats,
            logprob_limit_nats: report.logprob_limit_nats,
            golden_pair: report.pair.is_some(),
            selections: report.proof.ops.iter().map(|tally| (tally.op.to_owned(), tally.selections)).collect(),
            declines,
            fallbacks,
        };
        let pair_problems = report.pair.iter().flat_map(|pair| &pair.problems);
        Self {
            status,
            inputs_sha256: None,
            gate: Some(gate),
            problems: report.proof.problems.iter().chain(pair_problems).cloned().collect(),
        }
    }
}
