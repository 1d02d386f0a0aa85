//! TT-NN's traces, as recordings.

use opsel_ops::Result;
use opsel_ops::replay::Recording;
use tt_metal_sys as sys;

use super::{Buffer, Chip, check};

pub struct Trace {
    chip: Chip,
    id: u32,
    /// TT-NN would give these addresses to later tensors, which each replay would then overwrite.
    buffers: Vec<Buffer>,
}

impl Chip {
    /// Captures the programs that `pass` launches, and runs none of them.
    pub fn capture(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<Trace> {
        let mut id = 0;
        // SAFETY: the handle is live, and `id` is writable.
        check(unsafe { sys::tt_begin_trace(self.raw(), &mut id) })?;
        let mut trace = Trace { chip: self.clone(), id, buffers: Vec::new() };
        self.0.captured.replace(Some(Vec::new()));
        let passed = pass();
        trace.buffers = self.0.captured.take().unwrap_or_default();
        // SAFETY: the handle is live.
        passed.and(check(unsafe { sys::tt_end_trace(self.raw(), id) })).map(|()| trace)
    }
}

impl Recording for Trace {
    fn replay(&self) -> Result<()> {
        self.chip.count(|it| it.traces += 1);
        // SAFETY: the handle is live, and the trace has not been released.
        check(unsafe { sys::tt_execute_trace(self.chip.raw(), self.id) })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        // SAFETY: the handle is live. A chip that is closed has released its traces, and the call then fails.
        unsafe { sys::tt_release_trace(self.chip.raw(), self.id) };
    }
}
