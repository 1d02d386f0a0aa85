//! What changes from step to step, in buffers that keep their addresses.

use std::rc::Rc;

use opsel::ops::kit::{Refill, Table};
use opsel::ops::{Call, DType, HostTensor, Result, Shape, Step};

use crate::device::Queue;
use crate::memory::{Buffer, View};

impl Refill for Queue {
    fn new_tensor(&self, shape: Shape, is_float: bool) -> Result<Rc<Buffer>> {
        if is_float { self.floats(shape) } else { self.allocate(shape, DType::U32) }
    }

    fn refill(&self, buffer: &Rc<Buffer>, values: &HostTensor) -> Result<()> {
        self.copy(&buffer.view, values)
    }
}

/// The address of a part of the step, for a kernel of `op`.
pub fn table(call: &Call<'_, Queue>, op: &'static str, step: &Step, table: Table) -> Result<View> {
    match &*call.per_step(step, (op, table.clone()), || call.device().fault.table(op, &table, step))? {
        Some(wrong) => Ok(wrong.clone()),
        None => Ok(call.step_input(step, table)?.view.clone()),
    }
}
