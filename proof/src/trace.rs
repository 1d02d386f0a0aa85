//! Every call's timing, in Chrome's trace event format.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use opsel_ops::{CallEvent, Observer, Result};
use serde_json::json;

use crate::file::{publish, unnamed_draft, unwritable};

/// An observer that writes a trace which Perfetto opens. It waits for the device after each call, so that a call's
/// time is its own; an asynchronous device runs slower for that.
pub struct Trace {
    path: PathBuf,
    draft: RefCell<Option<BufWriter<File>>>,
    origin: Instant,
    is_first: Cell<bool>,
}

impl Trace {
    /// Starts a trace. The file appears at [`Trace::finish`].
    pub fn create(path: &Path) -> Result<Self> {
        let mut draft = BufWriter::new(unnamed_draft(path)?);
        let head = br#"{"displayTimeUnit":"ms","otherData":{"version":1},"traceEvents":["#;
        draft.write_all(head).map_err(|error| unwritable(path, error))?;
        let draft = RefCell::new(Some(draft));
        Ok(Self { path: path.to_owned(), draft, origin: Instant::now(), is_first: Cell::new(true) })
    }

    /// Completes the file. Later calls are not recorded.
    pub fn finish(&self) -> Result<()> {
        let Some(mut draft) = self.draft.take() else { return Ok(()) };
        draft.write_all(b"\n]}\n").and_then(|()| draft.flush()).map_err(|error| unwritable(&self.path, error))?;
        publish(&self.path, draft.get_ref())
    }
}

impl Observer for Trace {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        let Some(draft) = &mut *self.draft.borrow_mut() else { return Ok(()) };
        call.wait()?;
        let micros = |duration: std::time::Duration| duration.as_nanos() as f64 / 1e3;
        let (start, duration) = (micros(call.start() - self.origin), micros(call.start().elapsed()));
        let event = json!({
            "name": call.op(), "cat": call.provider(), "ph": "X", "ts": start, "dur": duration, "pid": 1, "tid": 1,
            "args": { "site": call.site(), "provider": call.provider(), "step": call.step(), "arguments": call.arguments() },
        });
        let comma = if self.is_first.replace(false) { "" } else { "," };
        write!(draft, "{comma}\n{event}").map_err(|error| unwritable(&self.path, error))
    }
}
