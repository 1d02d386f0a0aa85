//! Results go to stdout; progress, warnings and vendor logs to stderr.

use std::io::{self, Write};

use opsel_ops::ErrorKind;
use serde::Serialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::{Failure, summary};

/// The `version` of every JSON document. Fields are only ever added within one.
const JSON_VERSION: u32 = 1;

/// The process's stdout as it was at the start. A device whose vendor library prints may point descriptor 1 at stderr
/// while it is open, and results still arrive.
pub(super) struct Output {
    sink: Box<dyn Write>,
    json: bool,
    summarises: bool,
    written: bool,
    reader_has_left: bool,
}

impl Output {
    pub(super) fn new(json: bool) -> Self {
        let to = |sink| Self { sink, json, summarises: false, written: false, reader_has_left: false };
        #[cfg(unix)]
        if let Ok(own) = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned() {
            return to(Box::new(std::fs::File::from(own)));
        }
        to(Box::new(io::stdout()))
    }

    /// Sets whether results also go to the job summary, where there is one.
    pub(super) fn summarises(&mut self, summarises: bool) {
        self.summarises = summarises;
    }

    pub(super) fn summarise_text(&self, text: &str) {
        if self.summarises {
            summary::append_report(text);
        }
    }

    pub(super) fn is_json(&self) -> bool {
        self.json
    }

    pub(super) fn owes_json(&self) -> bool {
        self.json && !self.written
    }

    pub(super) fn reader_has_left(&self) -> bool {
        self.reader_has_left
    }

    /// Writes `text` at once, as streaming needs. A reader that has left changes no exit code.
    pub(super) fn text(&mut self, text: &str) -> Result<(), Failure> {
        self.written = true;
        match self.sink.write_all(text.as_bytes()).and_then(|()| self.sink.flush()) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.reader_has_left = true,
            Err(error) => return Err(Failure::new(ErrorKind::Failed, format!("cannot write to stdout: {error}"))),
        }
        Ok(())
    }

    /// Writes the command's one JSON document: the fields of `body`, after a `version`.
    pub(super) fn json(&mut self, body: &impl Serialize) -> Result<(), Failure> {
        #[derive(Serialize)]
        struct Document<'a, T> {
            version: u32,
            #[serde(flatten)]
            body: &'a T,
        }
        let document = serde_json::to_string(&Document { version: JSON_VERSION, body });
        self.text(&(document.map_err(|error| Failure::new(ErrorKind::Failed, error))? + "\n"))
    }

    /// Writes `body` with `--json`, and `text` without.
    pub(super) fn result(&mut self, body: &impl Serialize, text: impl FnOnce() -> String) -> Result<(), Failure> {
        let text = text();
        self.summarise_text(&text);
        if self.json { self.json(body) } else { self.text(&text) }
    }
}

/// Unlike `eprint!`, this does not panic when stderr is gone.
pub(super) fn to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Prints the libraries' warnings and progress as plain lines.
pub(super) fn log_to_stderr() {
    // It would report a failed write to stderr on stderr, and panic.
    let subscriber = tracing_subscriber::fmt().log_internal_errors(false);
    let subscriber = subscriber.with_writer(io::stderr).with_max_level(Level::INFO).event_format(Plain);
    // A program that embeds the command line may have a subscriber of its own, which then stays.
    let _ = subscriber.try_init();
}

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
