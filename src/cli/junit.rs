//! `--junit`, which is written however a check ends.

use std::path::PathBuf;

use clap::Args;
use opsel_proof::{JunitCase, write_junit};

use super::Failure;

#[derive(Args)]
pub(super) struct JunitFlag {
    /// Write the results to FILE as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

impl JunitFlag {
    /// Runs `check`. The file is replaced before it starts, so that no earlier pass outlives a crash or a kill.
    pub(super) fn around<T>(
        &self,
        suite: &str,
        check: impl FnOnce() -> Result<T, Failure>,
        cases: impl FnOnce(&T) -> Vec<JunitCase>,
    ) -> Result<T, Failure> {
        let Some(path) = &self.junit else { return check() };
        let not_run = |reason: &str| vec![JunitCase::not_run(suite, reason)];
        write_junit(path, suite, not_run("the check did not finish"))?;
        let result = check();
        write_junit(path, suite, result.as_ref().map_or_else(|failure| not_run(failure.message()), cases))?;
        result
    }
}
