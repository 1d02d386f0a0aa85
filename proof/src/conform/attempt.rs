//! One provider on one case, in a form that can outlive the process that ran it.

use std::fmt;
use std::panic::RefUnwindSafe;

use opsel_ops::conformance::{Deviation, Outcome};
use opsel_ops::unstable::Bias;
use opsel_ops::{Context, ContextOptions, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::CaseStatus;

#[doc(hidden)]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'static"))]
pub struct Attempt {
    /// `None` when the provider skipped the case.
    pub(super) status: Option<CaseStatus>,
    pub(super) worst: Option<Deviation>,
    pub(super) reason: Option<String>,
    pub(super) bias: Bias,
    pub(super) is_exported: bool,
    /// The result of an attempt that is a whole gate, as JSON.
    gate: Option<String>,
    /// Whether the device now fails every call, as some do after one bad kernel.
    #[serde(skip)]
    pub has_broken_the_device: bool,
}

impl Attempt {
    pub fn failed(reason: String) -> Self {
        Self::of(Outcome::Error(reason), Bias::default())
    }

    pub(super) fn of(outcome: Outcome, bias: Bias) -> Self {
        let (status, worst, reason) = match outcome {
            Outcome::Skipped => return Self::default(),
            Outcome::Passed(worst) => (CaseStatus::Passed, Some(worst), None),
            Outcome::Declined(reason) => (CaseStatus::Declined, None, Some(reason)),
            Outcome::Wrong { arguments, deviation, .. } => {
                let reason = format!("{deviation}; with {arguments}");
                (CaseStatus::Failed, Some(deviation), Some(reason))
            }
            Outcome::Error(reason) => (CaseStatus::Failed, None, Some(reason)),
            other => (CaseStatus::Failed, None, Some(format!("{other:?}"))),
        };
        Self { status: Some(status), worst, reason, bias, ..Self::default() }
    }
}

/// How much work an attempt is, which says how long its calls may take.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Case,
    LargeCase,
    Gate,
}

/// Opens a check's devices and runs its attempts, so that a new process can go on where one died.
#[doc(hidden)]
pub trait Runner: Sync + RefUnwindSafe {
    fn open(&self, options: &ContextOptions) -> Result<Context> {
        Context::open(options)
    }

    fn close(&self, context: &Context) -> Result<()> {
        context.close()
    }

    /// The result of the next attempt: a known one, or else that of `attempt`.
    fn run(&self, _: Extent, attempt: &mut dyn FnMut() -> Result<Attempt>) -> Result<Attempt> {
        attempt()
    }

    /// Runs `work` as one thing that the device is given, so that noting each of its calls adds nothing to their times.
    fn as_one(&self, _what: &str, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }

    /// The ops that ended a process while they made the inputs of others.
    fn distrusted(&self) -> Vec<String> {
        Vec::new()
    }
}

impl fmt::Debug for dyn Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Runner")
    }
}

/// The result of `gate`, or else how an earlier process ended in it.
pub(crate) fn outlive<T: Serialize + DeserializeOwned>(
    runner: &dyn Runner,
    gate: impl Fn() -> Result<T>,
) -> Result<Result<T, String>> {
    let lost = |error: serde_json::Error| Error::system(format!("cannot keep a gate's result: {error}"), error);
    let attempt = runner.run(Extent::Gate, &mut || {
        Ok(Attempt { gate: Some(serde_json::to_string(&gate()?).map_err(lost)?), ..Attempt::default() })
    })?;
    match attempt.gate {
        Some(json) => serde_json::from_str(&json).map(Ok).map_err(lost),
        None => Ok(Err(attempt.reason.unwrap_or_default())),
    }
}

#[doc(hidden)]
pub struct InProcess;

impl Runner for InProcess {}
