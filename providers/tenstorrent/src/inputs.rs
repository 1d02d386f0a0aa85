//! What changes from step to step, in buffers that keep their addresses.

use bytemuck::Pod;
use opsel_ops::replay::StepInput;
use opsel_ops::{Result, Shape, Step};

use crate::device::{Call, Tenstorrent};
use crate::tiles::{TILE, padded};
use crate::ttnn::{Buffer, Format};

/// A step that decodes is recorded. It differs from others of as many rows only in the sizes of its attention's plans.
pub fn bucket(step: &Step) -> Option<u64> {
    let decodes = step.rows() == step.sequences().len() && step.rows() == step.logit_rows().len();
    let mut groups = (0..).take_while(|&group| step.max_block(group).is_some());
    let append = |key: u64, group| Some(key.checked_mul(64)? + u64::from(most_blocks(step, group).ilog2()));
    groups.try_fold(0, append).filter(|_| decodes)
}

/// At least as many blocks as all the sequences hold in a KV group, and the same for every step of a bucket.
pub fn most_blocks(step: &Step, group: usize) -> usize {
    let held: usize = step.sequences().iter().map(|sequence| sequence.block_table(group).blocks().len()).sum();
    held.next_power_of_two().max(4)
}

/// Refills an input, and counts its bytes.
pub fn write<T: Pod>(call: &Call<'_>, buffer: &Buffer, values: &[T]) -> Result<()> {
    call.count_upload(size_of_val(values));
    buffer.write(values)
}

/// A number for each row of the step.
#[derive(PartialEq)]
pub enum RowNumbers {
    /// These two are for [`Buffer::lookup`].
    Tokens,
    Positions,
    /// Of this KV group, in pages of 32. The rows past the step's last have none.
    Slots(usize),
}

impl RowNumbers {
    /// The size of a list that [`Buffer::lookup`] makes an activation of.
    pub fn size_for(rows: usize) -> [usize; 2] {
        [1, padded(Shape::new(rows, 1))[0]]
    }
}

impl StepInput<Tenstorrent> for RowNumbers {
    type Buffer = Buffer;

    fn allocate(&self, call: &Call<'_>, step: &Step) -> Result<Buffer> {
        let size = match self {
            Self::Slots(_) => [step.rows().div_ceil(TILE), TILE],
            _ => Self::size_for(step.rows()),
        };
        call.device().chip.allocate(Format::Uint32Rows, size)
    }

    fn write(&self, call: &Call<'_>, step: &Step, buffer: &Buffer) -> Result<()> {
        let (mut numbers, filler) = match *self {
            Self::Tokens => (step.tokens().to_vec(), 0),
            Self::Positions => (step.positions().to_vec(), 0),
            Self::Slots(group) => (step.slot_mapping(group).to_vec(), u32::MAX),
        };
        numbers.resize(buffer.size().iter().product(), filler);
        write(call, buffer, &numbers)
    }
}
