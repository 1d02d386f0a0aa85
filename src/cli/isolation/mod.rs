//! Runs a check in a child process, so that a device's crash, exit or hang costs one case, and has a name.
//!
//! The parent reruns its own executable with the same arguments, and never opens the device. The child does all the
//! work and prints the report. When it dies in a case, the parent records that as the case's result and starts another,
//! which takes every known result from the journal.

mod journal;
mod patience;
mod worker;

use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};
use std::sync::Arc;
use std::{env, io};

use opsel_ops::ErrorKind;
use opsel_ops::unstable::MAKING_INPUTS;
use opsel_proof::Attempt;
use signal_hook::consts::SIGCHLD;

use self::journal::{Entry, Journal, Position};
pub(super) use self::worker::Worker;
use super::{Failure, output};

/// Holds the parent's id and its journal's identity. The second tells its child from any other program that inherits
/// the variable, even if the parent has gone by then.
const PARENT: &str = "OPSEL_PARENT";

/// Has children do this process's command, and returns its exit code. `None` means that no child could start.
pub(super) fn supervise() -> Result<Option<u8>, Failure> {
    let Ok(journal) = Journal::create() else { return Ok(None) };
    let lost = |error: io::Error| Failure::new(ErrorKind::System, format!("cannot keep the check's journal: {error}"));
    // A program may start with this signal ignored, and then the system discards how its children end.
    signal_hook::flag::register(SIGCHLD, Arc::default()).map_err(lost)?;
    let mut distrusted = Vec::new();
    loop {
        journal.clear_position().map_err(lost)?;
        let status = run_child(&journal);
        // Once a child has begun, the check must not run a second time in this process.
        let Some(position) = journal.position().map_err(lost)? else { return Ok(None) };
        let status = status.map_err(|error| Failure::new(ErrorKind::System, format!("lost the check: {error}")))?;
        let Position { in_case, doing, hung_for, wants_a_successor, exit } = position;
        if wants_a_successor {
            continue;
        }
        if let Some(code) = exit {
            if status.code() == Some(code.into()) {
                return Ok(Some(code));
            }
            output::to_stderr(&format!("error: after its report, the process ended with {status}\n"));
            return Ok(Some(code.max(1)));
        }
        let what = match hung_for {
            Some(seconds) => format!("hung: the device gave no answer for {seconds} s (--timeout), during {doing}"),
            None => format!("crashed: the process ended with {status}, during {doing}"),
        };
        if !in_case {
            return Err(Failure::new(
                ErrorKind::Failed,
                format!("{what}; a device that queues may have been at an earlier call, except in `diff`"),
            ));
        }
        // A kernel that dies while it makes another op's inputs is not that op's fault.
        let entry = match doing.strip_prefix(MAKING_INPUTS).map(str::to_owned).filter(|op| !distrusted.contains(op)) {
            Some(op) => {
                distrusted.push(op.clone());
                Entry::Distrusted(op)
            }
            None => Entry::Ended(Attempt::failed(what)),
        };
        journal.append(&entry).map_err(lost)?;
    }
}

fn run_child(journal: &Journal) -> io::Result<ExitStatus> {
    let mut arguments = env::args_os();
    let mut child = Command::new(env::current_exe()?);
    child.arg0(arguments.next().unwrap_or_default()).args(arguments);
    child.env(PARENT, format!("{} {}", process::id(), journal.identity()?));
    child.stdin(journal.for_child()?).status()
}
