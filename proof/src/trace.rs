//! Every call's timing, in Chrome's trace event format.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::Instant;

use opsel_ops::{CallEvent, Observer, Result};
use serde_json::json;

use crate::file::Draft;

/// An observer that writes a trace which Perfetto opens. It waits for the device after each call, so that a call's
/// time is its own; an asynchronous device runs slower for that.
pub struct Trace {
    draft: RefCell<Option<Draft>>,
    origin: Instant,
    is_first: Cell<bool>,
}

impl Trace {
    /// Starts a trace. The file appears at [`Trace::finish`].
    pub fn create(path: &Path) -> Result<Self> {
        let mut draft = Draft::create(path)?;
        draft.append(br#"{"displayTimeUnit":"ms","otherData":{"version":1},"traceEvents":["#)?;
        Ok(Self { draft: RefCell::new(Some(draft)), origin: Instant::now(), is_first: Cell::new(true) })
    }

    /// Completes the file. Later calls are not recorded.
    pub fn finish(&self) -> Result<()> {
        let Some(mut draft) = self.draft.take() else { return Ok(()) };
        draft.append(b"\n]}\n")?;
        draft.finish()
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
        draft.append(format!("{}\n{event}", if self.is_first.replace(false) { "" } else { "," }).as_bytes())
    }
}
