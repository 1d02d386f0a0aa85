//! Renders a chat template in a process of its own.
//!
//! A template is a stranger's program. One operation of it can take all the memory, overflow the stack or run for
//! hours, and a process survives none of these. The child is this program with the same arguments and [`CHILD`] set.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, io, thread};

use opsel_models::{ChatTemplate, Message};
use opsel_ops::ErrorKind;

use crate::cli::{Exit, Failure, Output};

const CHILD: &str = "OPSEL_RENDER_CHAT";
/// For each prompt. Real templates take about a millisecond.
const TIME: Duration = Duration::from_secs(1);
const MEMORY_BYTES: u64 = 1 << 30;

type Rendered = Result<Vec<String>, String>;

/// Replaces each of `turns` with the prompt in which it is the user's.
pub(super) fn render(template: &ChatTemplate, turns: Vec<&mut String>) -> Result<(), Failure> {
    let run_child = || {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(CHILD, "1");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let sent =
            child.stdin.take().map(|stdin| serde_json::to_writer(io::BufWriter::new(stdin), &(template, &turns)));
        let output = child.wait_with_output()?;
        sent.transpose()?;
        io::Result::Ok(output.stdout)
    };
    let answer =
        run_child().map_err(|error| failed(format!("cannot start a process for the chat template: {error}")))?;
    // A vendor's library may print as it loads, so the answer is the last line.
    let last_line = answer.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let died = |_| template.error("it nests too deeply, or needs more than 1 GB of memory");
    let prompts = serde_json::from_slice::<Rendered>(last_line).map_err(died)?.map_err(Failure::input)?;
    turns.into_iter().zip(prompts).for_each(|(turn, prompt)| *turn = prompt);
    Ok(())
}

pub(super) fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Answers [`render`]. A thread that overruns its time ends with the process.
pub(super) fn serve(out: &mut Output) -> Result<Exit, Failure> {
    // Where the system refuses a limit, the time limit still holds.
    #[cfg(unix)]
    let _ = [(rlimit::Resource::DATA, MEMORY_BYTES), (rlimit::Resource::CORE, 0)].map(|(of, to)| of.set(to, to));
    let (template, turns): (ChatTemplate, Vec<String>) = serde_json::from_reader(io::stdin().lock()).map_err(failed)?;
    let (count, template) = (turns.len(), Arc::new(template));
    let (sender, receiver) = mpsc::channel();
    let shared = template.clone();
    let render = move |turn| sender.send(shared.render(&[Message::new("user", turn)]));
    thread::Builder::new().stack_size(8 << 20).spawn(move || turns.into_iter().try_for_each(render)).map_err(failed)?;

    let next = |_| match receiver.recv_timeout(TIME) {
        Ok(text) => text,
        Err(RecvTimeoutError::Timeout) => Err(template.error("it ran for more than a second")),
        Err(RecvTimeoutError::Disconnected) => Err(template.error("it made the template engine panic")),
    };
    let rendered: Rendered = (0..count).map(next).collect::<Result<_, _>>().map_err(|error| error.to_string());
    out.text(&format!("\n{}\n", serde_json::to_string(&rendered).map_err(failed)?))?;
    Ok(Exit::Done)
}

fn failed(error: impl ToString) -> Failure {
    Failure::new(ErrorKind::Failed, error)
}
