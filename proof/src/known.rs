//! Failures that are expected, each with its reason. They are never passes, and they hide no other failure.

use std::fmt;
use std::path::Path;

use opsel_ops::{Result, registry};
use serde::{Deserialize, Serialize};

use crate::file::{error_in, read_versioned};
use crate::quote::one_line;
use crate::{CaseResult, CaseStatus, ConformReport, JunitCase, Verdict};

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
    pub(crate) fn check_cases(&self) -> Result<(), String> {
        for (op, case) in self.0.iter().filter_map(|entry| entry.op.as_ref().zip(entry.case.as_ref())) {
            let found = registry::op(op).map_err(|error| error.to_string())?;
            if found.name() != op {
                return Err(format!("write the op `{op}` as reports do: `{}`", found.name()));
            }
            if found.cases().iter().all(|known| known.id() != case) {
                return Err(format!("{op} has no case `{case}`"));
            }
        }
        Ok(())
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
    pub fn judge(&self, mut report: ConformReport) -> ConformWithKnown {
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
        ConformWithKnown { report, known_failures, no_longer_failing }
    }
}

#[derive(Clone, Debug, Serialize)]
struct KnownCase {
    #[serde(flatten)]
    result: CaseResult,
    /// The reason in the list.
    known: String,
}

impl KnownCase {
    fn new(result: CaseResult, known: &str) -> Self {
        Self { result, known: known.to_owned() }
    }

    fn class(&self) -> String {
        format!("{}.{}", self.result.op, self.result.provider)
    }

    fn take_it_off(&self) -> String {
        format!("no longer fails, so take it off the known failures: {}", one_line(&self.known))
    }
}

/// A conformance report, held to a list of known failures. Its `Display` is what `opsel conform` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConformWithKnown {
    /// The results without the known failures. Its verdict also fails when a listed case no longer does.
    #[serde(flatten)]
    pub report: ConformReport,
    known_failures: Vec<KnownCase>,
    no_longer_failing: Vec<KnownCase>,
}

impl ConformWithKnown {
    /// The report's JUnit cases, a skip for each known failure, and a failure for each that no longer fails.
    pub fn junit(&self) -> Vec<JunitCase> {
        let known = self.known_failures.iter().map(|case| {
            JunitCase::skipped(&case.class(), &case.result.case, &format!("known failure: {}", case.known))
        });
        let fixed = self.no_longer_failing.iter().map(|case| {
            JunitCase::checked(&case.class(), &format!("{} (listed)", case.result.case), Some(&case.take_it_off()))
        });
        self.report.junit().into_iter().chain(known).chain(fixed).collect()
    }
}

impl fmt::Display for ConformWithKnown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.report.to_string();
        let (body, verdict) = text.trim_end().rsplit_once('\n').unwrap_or(("", &text));
        writeln!(f, "{body}")?;
        for KnownCase { result: CaseResult { op, provider, case, reason, .. }, known } in &self.known_failures {
            let reason = reason.as_deref().unwrap_or_default();
            writeln!(f, "known: {op} {provider} {case}: {}\n  {reason}", one_line(known))?;
        }
        for listed @ KnownCase { result: CaseResult { op, provider, case, .. }, .. } in &self.no_longer_failing {
            writeln!(f, "failed: {op} {provider} {case} {}", listed.take_it_off())?;
        }
        f.write_str(verdict)?;
        for (cases, what) in
            [(&self.known_failures, "known to fail"), (&self.no_longer_failing, "listed but not failing")]
        {
            if !cases.is_empty() {
                write!(f, ", {} {what}", cases.len())?;
            }
        }
        writeln!(f)
    }
}
