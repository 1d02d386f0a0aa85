//! How a check ends.

use opsel_ops::{Context, Error, Platform, Result};
use serde::{Deserialize, Serialize};

/// How a check ended. Only [`Verdict::Pass`] is a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// It ran and passed.
    Pass,
    /// It ran and failed.
    Fail,
    /// Nothing was checked.
    NotGated,
}

impl Verdict {
    /// Nothing checked is no pass, and one failure outweighs any number of passes.
    pub(crate) fn of(passed: usize, failed: usize) -> Self {
        match (passed, failed) {
            (0, 0) => Self::NotGated,
            (_, 0) => Self::Pass,
            _ => Self::Fail,
        }
    }

    /// The word that starts a report's last line.
    pub(crate) fn banner(self) -> &'static str {
        match self {
            Self::Pass => "PASS",
            Self::Fail => "FAIL",
            Self::NotGated => "NOTHING CHECKED",
        }
    }
}

/// Refuses a device whose numbers mean nothing.
pub(crate) fn require_real_numbers(context: &Context) -> Result<()> {
    let info = context.info();
    if info.platform != Platform::Mock {
        return Ok(());
    }
    let device = context.device_name();
    Err(Error::unavailable(format!("nothing was checked: `{device}` runs on {}, which computes nothing", info.runs_on)))
}

/// Refuses to hold the references to themselves.
pub(crate) fn require_own_providers(context: &Context) -> Result<()> {
    if context.device_name() == opsel_ops::REFERENCE_DEVICE {
        return Err(Error::unavailable("nothing was checked: the reference device would be compared with itself"));
    }
    require_real_numbers(context)
}
