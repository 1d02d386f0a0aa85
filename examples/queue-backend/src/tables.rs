//! What changes from step to step, in buffers that keep their addresses.

use std::rc::Rc;

use opsel::ops::replay::StepInput;
use opsel::ops::{Call, Result, Sequence, Shape, Step};

use crate::device::Queue;
use crate::memory::{Buffer, View};

/// A part of a step, as ids. The numbers are KV groups.
#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Tokens,
    Positions,
    LogitRows,
    Slots(usize),
    /// For each row, the blocks of its sequence.
    Blocks(usize),
    /// For each sequence, its first row and the row after its last.
    SequenceRows,
    /// For each sequence, the slot that its state comes from and the one that it goes to.
    StateSlots,
}

/// The blocks in a row of [`Table::Blocks`]. It doubles, so that few recordings serve all lengths.
pub fn table_width(step: &Step) -> usize {
    (step.max_position() as usize / step.block_size() + 1).next_power_of_two()
}

impl Table {
    /// Its address, for a kernel of `op`.
    pub fn view(self, call: &Call<'_, Queue>, op: &'static str, step: &Step) -> Result<View> {
        match &*call.per_step(step, (op, self), || Ok(call.device().fault.table(op, self, step)))? {
            Some(wrong) => Ok(wrong.clone()),
            None => Ok(call.step_input(step, self)?.view.clone()),
        }
    }

    pub fn shape(self, step: &Step) -> Shape {
        match self {
            Self::LogitRows => Shape::new(step.logit_rows().len(), 1),
            Self::Blocks(_) => Shape::new(step.rows(), table_width(step)),
            Self::SequenceRows | Self::StateSlots => Shape::new(step.sequences().len(), 2),
            _ => Shape::new(step.rows(), 1),
        }
    }

    pub fn values(self, step: &Step, cols: usize) -> Vec<f32> {
        let blocks = |sequence: &Sequence, group| {
            let table = sequence.block_table(group);
            let mut row = [&vec![0; table.first()], table.blocks()].concat();
            row.resize(cols, 0);
            row.repeat(sequence.rows().len())
        };
        let ids = match self {
            Self::Tokens => step.tokens().to_vec(),
            Self::Positions => step.positions().to_vec(),
            Self::LogitRows => step.logit_rows().to_vec(),
            Self::Slots(group) => step.slot_mapping(group).to_vec(),
            Self::Blocks(group) => step.sequences().iter().flat_map(|sequence| blocks(sequence, group)).collect(),
            Self::SequenceRows => {
                step.sequences().iter().flat_map(|it| [it.rows().start as u32, it.rows().end as u32]).collect()
            }
            Self::StateSlots => {
                step.sequences().iter().flat_map(|it| [it.state().from.unwrap_or(u32::MAX), it.state().to]).collect()
            }
        };
        ids.into_iter().map(|id| id as f32).collect()
    }
}

impl StepInput<Queue> for Table {
    type Buffer = Rc<Buffer>;

    fn allocate(&self, call: &Call<'_, Queue>, step: &Step) -> Result<Rc<Buffer>> {
        Ok(call.device().allocate(self.shape(step), true))
    }

    fn write(&self, call: &Call<'_, Queue>, step: &Step, buffer: &Rc<Buffer>) -> Result<()> {
        let values = self.values(step, buffer.view.cols);
        call.count_upload(size_of_val(&values[..]));
        call.device().copy(&buffer.view, values)
    }
}
