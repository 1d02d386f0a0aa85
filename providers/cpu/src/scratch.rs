//! Working memory for a task.

use std::cell::RefCell;

use bytemuck::{Pod, Zeroable};

use crate::simd::Line;

thread_local! {
    static LINES: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// Lends `work` this thread's scratch: `lines` items of a line each, with arbitrary contents. Calls do not nest.
pub(crate) fn with_scratch<T: Pod, R>(lines: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    LINES.with_borrow_mut(|scratch| {
        if scratch.len() < lines {
            scratch.resize(lines, Line::zeroed());
        }
        work(bytemuck::must_cast_slice_mut(&mut scratch[..lines]))
    })
}
