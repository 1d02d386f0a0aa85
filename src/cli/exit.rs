//! Exit codes, which outside scripts depend on.

use opsel_ops::ErrorKind;
use opsel_proof::Verdict;
use serde_json::json;

use super::{Output, junit, output};

pub(super) const HELP: &str = "\
Exit codes:
  0  done; for a check, it ran and passed
  1  a check ran and failed, a device failed, or --strict met a fallback
  2  bad usage or bad input
  3  nothing was checked: a bootstrap, an unavailable device, no cases";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    NothingChecked = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Done,
            Verdict::NotGated => Self::NothingChecked,
            _ => Self::Failed,
        }
    }
}

/// Ends the process as clap does, for bad usage and for `--help`.
pub(super) fn on_bad_usage(error: &clap::Error) -> ! {
    if error.use_stderr() {
        junit::record_early_end(&error.to_string());
    }
    error.exit()
}

/// Why a command ended early.
#[derive(Debug)]
pub(super) struct Failure {
    exit: Exit,
    message: String,
}

impl Failure {
    pub(super) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        let exit = match kind {
            ErrorKind::Input | ErrorKind::System => Exit::BadInput,
            ErrorKind::Unavailable => Exit::NothingChecked,
            _ => Exit::Failed,
        };
        Self { exit, message: message.to_string() }
    }

    pub(super) fn input(message: impl ToString) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(super) fn message(&self) -> &str {
        &self.message
    }

    pub(super) fn report(self, is_check: bool, out: &mut Output) -> Exit {
        output::to_stderr(&format!("error: {}\n", self.message));
        if is_check {
            junit::record_early_end(&self.message);
            out.summarise_text(&format!("error: {}\n", self.message));
        }
        if out.owes_json() {
            let mut body = json!({ "error": self.message, "exit": self.exit as u8 });
            if is_check {
                body["verdict"] = json!(if self.exit == Exit::Failed { Verdict::Fail } else { Verdict::NotGated });
            }
            // The exit code and stderr already tell of the failure, should stdout be gone too.
            let _ = out.json(&body);
        }
        self.exit
    }
}

impl From<opsel_ops::Error> for Failure {
    fn from(error: opsel_ops::Error) -> Self {
        Self::new(error.kind(), error)
    }
}
