//! The job summary of GitHub Actions, a Markdown file to which each check adds its tables.

use std::fs::OpenOptions;
use std::io::Write;

use opsel_proof::shell_word;

/// Adds this command and its plain-text report, as a block of code.
pub(super) fn append_report(report: &str) {
    let command: Vec<_> = std::env::args_os().map(shell_word).collect();
    let text = format!("$ {}\n{report}", command.join(" "));
    // Only a run of backticks as long as the fence could end the block.
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).fold(2, usize::max) + 1);
    append(&format!("{fence}text\n{}\n{fence}\n", text.trim_end()));
}

/// Adds `markdown`, when there is a summary. It is no part of a verdict, so a failure to write is only a warning.
pub(super) fn append(markdown: &str) {
    let Some(path) = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty()) else { return };
    let file = OpenOptions::new().append(true).create(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(format!("{markdown}\n").as_bytes())) {
        tracing::warn!("cannot write the job summary {}: {error}", path.display());
    }
}
