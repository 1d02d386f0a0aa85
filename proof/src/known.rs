//! Failures that are expected, each with its reason. They are never passes, and they hide no other failure.

use std::path::Path;

use opsel_ops::{Result, registry};
use serde::{Deserialize, Serialize};

use crate::file::{error_in, read_versioned};
use crate::quote::one_line;
use crate::{CaseResult, CaseStatus, ConformReport, Verdict};

const VERSION: u64 = 1;

/// A list of conformance cases, and in a lane also of gates, that are expected to fail.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct KnownFailures(Vec<Entry>);

/// A case, on one provider or on any, or else a model.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    op: Option<String>,
    case: Option<String>,
    provider: Option<String>,
    model: Option<String>,
    reason: String,
}

impl Entry {
    fn names(&self, op: &str, case: &str, provider: &str) -> bool {
        (self.op.as_deref(), self.case.as_deref()) == (Some(op), Some(case))
            && self.provider.as_deref().is_none_or(|own| own == provider)
    }
}

impl KnownFailures {
    /// Reads the file that `opsel conform --expect` takes. Each case that it names must exist.
    pub fn open(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Stored {
            known_failures: KnownFailures,
        }
        let list = read_versioned::<Stored>(path, VERSION)?.known_failures;
        list.check_form().and_then(|()| list.check_cases()).map_err(|cause| error_in(path, cause))?;
        Ok(list)
    }

    pub(crate) fn check_form(&self) -> Result<(), String> {
        for (entry, number) in self.0.iter().zip(1..) {
            match entry {
                Entry { reason, .. } if reason.trim().is_empty() => {
                    return Err(format!("known failure {number} has an empty `reason`"));
                }
                Entry { op: Some(_), case: Some(_), model: None, .. }
                | Entry { op: None, case: None, provider: None, model: Some(_), .. } => {}
                _ => return Err(format!("known failure {number} needs either an `op` and a `case`, or a `model`")),
            }
        }
        Ok(())
    }

    /// Only a program that can run the cases knows them, so this is apart from the check of the form.
    fn check_cases(&self) -> Result<(), String> {
        self.cases().try_for_each(|(op, case, _)| check_case(op, case))
    }

    /// The op, the case and any provider of each entry that names a case.
    pub(crate) fn cases(&self) -> impl Iterator<Item = (&str, &str, Option<&str>)> {
        self.0.iter().filter_map(|it| Some((it.op.as_deref()?, it.case.as_deref()?, it.provider.as_deref())))
    }

    /// What each entry names, and its reason.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (String, &str)> {
        self.0.iter().map(|Entry { op, case, provider, model, reason }| {
            let names: Vec<_> = [op, provider, case, model].into_iter().filter_map(Option::as_deref).collect();
            (names.join(" "), reason.as_str())
        })
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|entry| entry.model.as_deref())
    }

    pub(crate) fn reason_for_model(&self, model: &str) -> Option<&str> {
        self.0.iter().find(|entry| entry.model.as_deref() == Some(model)).map(|entry| entry.reason.as_str())
    }

    pub(crate) fn reason_for_case(&self, op: &str, case: &str, provider: &str) -> Option<&str> {
        self.0.iter().find(|entry| entry.names(op, case, provider)).map(|entry| entry.reason.as_str())
    }

    /// For each entry that names some of `results` but none that failed, the index of the first, and its reason. A
    /// result is an op, a case and a provider, and whether it failed.
    pub(crate) fn not_failing(&self, results: &[([&str; 3], bool)]) -> Vec<(usize, &str)> {
        let first_of = |entry: &Entry| {
            let is_named = |&([op, case, provider], _): &([&str; 3], bool)| entry.names(op, case, provider);
            results.iter().position(is_named).filter(|_| results.iter().all(|result| !(result.1 && is_named(result))))
        };
        self.0.iter().filter_map(|entry| Some((first_of(entry)?, entry.reason.as_str()))).collect()
    }

    /// Sets the listed failures of `report` apart, and makes a failure of each listed case that ran and did not fail.
    pub fn judge(&self, mut report: ConformReport) -> ConformReport {
        let results: Vec<_> =
            report.results.iter().map(|it| ([it.op, &it.case, it.provider], it.status == CaseStatus::Failed)).collect();
        let listed = |(index, reason): (usize, &str)| KnownCase::new(report.results[index].clone(), reason);
        let no_longer_failing: Vec<_> = self.not_failing(&results).into_iter().map(listed).collect();
        let mut known_failures = Vec::new();
        report.results.retain(|result| {
            let reason = self.reason_for_case(result.op, &result.case, result.provider);
            let reason = reason.filter(|_| result.status == CaseStatus::Failed);
            known_failures.extend(reason.map(|reason| KnownCase::new(result.clone(), reason)));
            reason.is_none()
        });
        if known_failures.len() + no_longer_failing.len() > 0 {
            report.failed -= known_failures.len();
            report.verdict = Verdict::of(report.passed, report.failed + no_longer_failing.len());
        }
        ConformReport { known_failures, no_longer_failing, ..report }
    }
}

/// Whether this program has the op, under this very name, and the op has the case.
pub(crate) fn check_case(op: &str, case: &str) -> Result<(), String> {
    let found = registry::op(op).map_err(|error| error.to_string())?;
    if found.name() != op {
        return Err(format!("write the op `{op}` as reports do: `{}`", found.name()));
    }
    if found.cases().iter().all(|known| known.id() != case) {
        return Err(format!("{op} has no case `{case}`"));
    }
    Ok(())
}

/// A result that the list names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KnownCase {
    /// The result.
    #[serde(flatten)]
    pub result: CaseResult,
    /// The reason in the list.
    pub known: String,
}

impl KnownCase {
    fn new(result: CaseResult, known: &str) -> Self {
        Self { result, known: known.to_owned() }
    }

    pub(crate) fn class(&self) -> String {
        format!("{}.{}", self.result.op, self.result.provider)
    }

    pub(crate) fn take_it_off(&self) -> String {
        format!("no longer fails, so take it off the known failures: {}", one_line(&self.known))
    }
}
