//! Keys and values with a row for each slot, and recurrent state likewise.

use std::rc::Rc;

use half::f16;
use opsel_ops::{Bytes, DType, HostTensor, KvBlock, KvLayout, Result, Shape, StateLayout, StateStore};

use crate::matrix::{Element, Matrix, Memory};
use crate::stream::Stream;

/// A row holds each KV head's key and then its value, both padded with zeros to a multiple of 8 features.
pub struct Cache {
    pub matrix: Matrix,
    layout: KvLayout,
}

pub fn padded_dim(head_dim: usize) -> usize {
    head_dim.next_multiple_of(8)
}

impl Cache {
    pub fn new(memory: &Memory, layout: &KvLayout) -> Result<Self> {
        let row_bytes = 2 * layout.kv_heads * padded_dim(layout.head_dim) * layout.dtype.size();
        Ok(Self {
            matrix: memory.lasting(layout.blocks * layout.block_size, row_bytes, Element::Word)?,
            layout: *layout,
        })
    }

    fn slots(&self, block: usize) -> std::ops::Range<usize> {
        block * self.layout.block_size..(block + 1) * self.layout.block_size
    }

    pub fn read(&self, stream: &Stream, block: usize) -> Result<KvBlock> {
        let (KvLayout { head_dim, dtype, .. }, bytes) = (self.layout, self.matrix.read(stream, self.slots(block))?);
        let stored = HostTensor::new(Shape::new(1, bytes.len() / dtype.size()), dtype, Bytes::new(bytes))?;
        let stored = stored.floats();
        let heads = |skip| stored.chunks(padded_dim(head_dim)).skip(skip).step_by(2).flat_map(|it| &it[..head_dim]);
        Ok(KvBlock::new(heads(0).copied().collect(), heads(1).copied().collect()))
    }

    pub fn write(&self, stream: &Stream, block: usize, data: &KvBlock) -> Result<()> {
        let (KvLayout { head_dim, dtype, .. }, width) = (self.layout, self.layout.width());
        self.matrix.write(stream, self.slots(block), |slot, row| {
            let [keys, values] = [&data.keys, &data.values].map(|all| all[slot * width..][..width].chunks(head_dim));
            let heads = keys.zip(values).flat_map(<[_; 2]>::from);
            for (head, bytes) in heads.zip(row.chunks_mut(padded_dim(head_dim) * dtype.size())) {
                for (&value, bytes) in head.iter().zip(bytes.chunks_mut(dtype.size())) {
                    match dtype {
                        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                        _ => bytes.copy_from_slice(&value.to_le_bytes()),
                    }
                }
            }
        })
    }
}

/// One recurrent layer's slots.
pub struct State {
    pub matrix: Matrix,
    stream: Rc<Stream>,
}

impl State {
    pub fn new(memory: &Memory, layout: &StateLayout) -> Result<Self> {
        let matrix = memory.lasting(layout.slots, layout.slot_bytes() as usize, Element::Float)?;
        Ok(Self { matrix, stream: memory.stream.clone() })
    }
}

impl StateStore for State {
    fn read(&self, slot: usize) -> Result<Vec<f32>> {
        let bytes = self.matrix.read(&self.stream, slot..slot + 1)?;
        Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }

    fn write(&mut self, slot: usize, values: &[f32]) -> Result<()> {
        self.matrix.write(&self.stream, slot..slot + 1, |_, row| row.copy_from_slice(bytemuck::cast_slice(values)))
    }
}
