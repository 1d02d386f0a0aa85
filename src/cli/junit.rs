//! `--junit`, which is written however a check ends.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use opsel_proof::{JunitCase, write_junit};

use super::Failure;

/// Whether the file has its final report. A pipe must get only one.
static IS_WRITTEN: AtomicBool = AtomicBool::new(false);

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
        let is_stream = path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        if !is_stream {
            write_junit(path, suite, not_run("the check did not finish"))?;
        }
        let result = check();
        IS_WRITTEN.store(true, Ordering::Relaxed);
        write_junit(path, suite, result.as_ref().map_or_else(|failure| not_run(failure.message()), cases))?;
        result
    }
}

/// Reports a check that ended without writing its file. The flags may not even have parsed, so it finds the flag itself.
pub(super) fn record_early_end(reason: &str) {
    if IS_WRITTEN.load(Ordering::Relaxed) {
        return;
    }
    let words: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
    let apart = words.windows(2).filter(|pair| pair[0] == "--junit").map(|pair| PathBuf::from(&pair[1]));
    let apart = apart.filter(|path| !path.as_os_str().as_encoded_bytes().starts_with(b"-"));
    let joined = words.iter().filter_map(|word| word.to_str()?.strip_prefix("--junit=")).map(PathBuf::from);
    for path in apart.chain(joined) {
        // The command is failing already, and a write that fails leaves no old report.
        let _ = write_junit(&path, "opsel", vec![JunitCase::not_run("opsel", reason)]);
    }
}
