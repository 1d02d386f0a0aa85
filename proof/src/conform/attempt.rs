//! One provider on one case, in a form that can outlive the process that ran it.

use opsel_ops::{Context, ContextOptions, Result};
use std::panic::RefUnwindSafe;

use opsel_ops::conformance::{Bias, Deviation, Outcome};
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
        Self { status: Some(status), worst, reason, bias, is_exported: false }
    }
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
    fn run(&self, attempt: &mut dyn FnMut() -> Result<Attempt>) -> Result<Attempt> {
        attempt()
    }

    /// The ops that ended a process while they made the inputs of others.
    fn distrusted(&self) -> Vec<String> {
        Vec::new()
    }
}

#[doc(hidden)]
pub struct InProcess;

impl Runner for InProcess {}
