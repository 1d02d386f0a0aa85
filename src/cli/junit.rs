//! `--junit`, which is written however a check ends.

use std::path::PathBuf;

use clap::Args;
use opsel_proof::{JunitCase, JunitFile};

use super::Failure;

#[derive(Args)]
pub(super) struct JunitFlag {
    /// Write the results to FILE as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

impl JunitFlag {
    /// Runs `check`. One that ends early still replaces the file, so that no earlier pass stays in it.
    pub(super) fn around<T>(
        &self,
        suite: &str,
        check: impl FnOnce() -> Result<T, Failure>,
        cases: impl FnOnce(&T) -> Vec<JunitCase>,
    ) -> Result<T, Failure> {
        let file = self.junit.as_deref().map(JunitFile::create).transpose()?;
        let result = check();
        if let Some(file) = file {
            file.finish(
                suite,
                result.as_ref().map_or_else(|why| vec![JunitCase::not_run(suite, why.message())], cases),
            )?;
        }
        result
    }
}
