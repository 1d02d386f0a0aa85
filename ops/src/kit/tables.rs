//! The parts of a step that kernels read from memory.

use std::iter::repeat_n;

use crate::replay::StepInput;
use crate::{Call, Device, HostTensor, Result, RopeFrequencies, Sequence, Shape, Step};

/// In [`Table::StateSlots`], stands for a state that starts as zeros.
pub const NO_SLOT: u32 = u32::MAX;

/// A part of a step as a tensor, of ids unless it says otherwise. The numbers are KV groups.
///
/// On a device that implements [`Refill`], `call.step_input(step, Table::Positions)` gives it as a tensor that is made
/// once a step and rewritten before each replay.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Table {
    /// `[rows, 1]`: each row's token.
    Tokens,
    /// `[rows, 1]`: each row's position.
    Positions,
    /// `[rows, 1]`: the index of each row's sequence.
    Sequences,
    /// `[rows, 1]`: the slot that takes each row's key and value.
    Slots(usize),
    /// `[rows, head_dim]` floats: the cosines and then the sines of each row's position.
    CosSin(RopeFrequencies),
    /// `[logit rows, 1]`: the rows that need logits.
    LogitRows,
    /// `[sequences, 2]`: each sequence's first row, and the row after its last.
    SequenceRows,
    /// `[sequences, table_width]`: the cache block of each logical block. One that is gone or not yet taken is 0.
    Blocks(usize),
    /// `[sequences, 2]`: the slot that each sequence's state comes from or [`NO_SLOT`], and the slot that it goes to.
    StateSlots,
}

impl Table {
    /// Its shape, which is the same for all steps that share a recording under [`decode_bucket`].
    pub fn shape(&self, step: &Step) -> Shape {
        match self {
            Self::Tokens | Self::Positions | Self::Sequences | Self::Slots(_) => Shape::new(step.rows(), 1),
            Self::CosSin(frequencies) => Shape::new(step.rows(), frequencies.head_dim()),
            Self::LogitRows => Shape::new(step.logit_rows().len(), 1),
            Self::SequenceRows | Self::StateSlots => Shape::new(step.sequences().len(), 2),
            Self::Blocks(_) => Shape::new(step.sequences().len(), table_width(step)),
        }
    }

    /// Its values.
    ///
    /// # Panics
    /// When the step lacks the KV group or the state slots. It has those of a validated call.
    pub fn values(&self, step: &Step) -> Result<HostTensor> {
        let (shape, sequences) = (self.shape(step), step.sequences().iter());
        let blocks = |sequence: &Sequence, group| {
            let table = sequence.block_table(group);
            let mut row = [&vec![0; table.first()], table.blocks()].concat();
            row.resize(shape.cols(), 0);
            row
        };
        let ids = match self {
            Self::Tokens => step.tokens().to_vec(),
            Self::Positions => step.positions().to_vec(),
            Self::Sequences => sequences.zip(0..).flat_map(|(it, index)| repeat_n(index, it.rows().len())).collect(),
            Self::Slots(group) => step.slot_mapping(*group).to_vec(),
            Self::CosSin(frequencies) => {
                return HostTensor::from_f32(shape, frequencies.cos_sin(step.positions().iter().copied()));
            }
            Self::LogitRows => step.logit_rows().to_vec(),
            Self::SequenceRows => sequences.flat_map(|it| [it.rows().start as u32, it.rows().end as u32]).collect(),
            Self::Blocks(group) => sequences.flat_map(|sequence| blocks(sequence, *group)).collect(),
            Self::StateSlots => sequences.flat_map(|it| [it.state().from.unwrap_or(NO_SLOT), it.state().to]).collect(),
        };
        HostTensor::from_u32(shape, ids)
    }
}

/// The columns of [`Table::Blocks`]. It is a power of two, so that few recordings serve all lengths.
pub fn table_width(step: &Step) -> usize {
    (step.max_position() as usize / step.block_size() + 1).next_power_of_two()
}

/// A [`Device::bucket`] that records decoding steps, by the width of their block tables.
///
/// A step in which some state does not change in place has a bucket of its own, so a provider may issue extra work then.
pub fn decode_bucket(step: &Step) -> Option<u64> {
    let moves = |sequence: &Sequence| sequence.state().from != Some(sequence.state().to);
    let moves_state = step.max_state_slot().is_some() && step.sequences().iter().any(moves);
    (step.rows() == step.sequences().len()).then(|| 2 * table_width(step) as u64 + u64::from(moves_state))
}

/// A device whose tensors can be rewritten where they are. That makes each [`Table`] a [`StepInput`] of it.
pub trait Refill: Device {
    /// Makes a tensor for floats or for ids, with any contents.
    fn new_tensor(&self, shape: Shape, is_float: bool) -> Result<Self::Tensor>;

    /// Replaces the contents of `tensor`, after the work that has been issued and before what follows.
    fn refill(&self, tensor: &Self::Tensor, values: &HostTensor) -> Result<()>;
}

impl<D: Refill> StepInput<D> for Table {
    type Buffer = D::Tensor;

    fn allocate(&self, call: &Call<'_, D>, step: &Step) -> Result<D::Tensor> {
        call.device().new_tensor(self.shape(step), matches!(self, Self::CosSin(_)))
    }

    fn write(&self, call: &Call<'_, D>, step: &Step, buffer: &D::Tensor) -> Result<()> {
        let values = self.values(step)?;
        call.count_upload(values.bytes().len());
        call.device().refill(buffer, &values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BlockTable;

    #[test]
    fn a_block_table_keeps_its_logical_places_and_a_bucket_its_width() {
        let sequence = |len, first, table| Sequence::new(vec![7; len], first).with_block_tables(vec![table]);
        let (windowed, short) = (BlockTable::new(1, vec![5, 9]), BlockTable::new(0, vec![3]));
        let step = Step::new(vec![sequence(1, 8, windowed.clone()), sequence(2, 0, short)], 4).unwrap();
        let ids = |table: Table| table.values(&step).unwrap().ids().unwrap();
        assert_eq!(ids(Table::Blocks(0)), [0, 5, 9, 0, 3, 0, 0, 0]);
        assert_eq!(ids(Table::Sequences), [0, 1, 1]);
        assert_eq!(ids(Table::SequenceRows), [0, 1, 1, 3]);
        assert_eq!(decode_bucket(&step), None);

        let bucket = |at| decode_bucket(&Step::new(vec![sequence(1, at, windowed.clone())], 4).unwrap()).unwrap();
        assert_eq!(bucket(8), bucket(11));
        assert_ne!(bucket(7), bucket(8));
    }
}
