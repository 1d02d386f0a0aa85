//! One layer's keys and values, each as one array `[kv_heads, slots, head_dim]`.
//!
//! MLX writes in place only to an array that nothing else holds. So a cache has the one lasting handle to each, a write
//! replaces that handle, and views of it do not outlive their step.

use std::cell::{Cell, RefCell};

use opsel_ops::{DType, KvBlock, KvLayout, Result};

use crate::mlx::{Array, Selection, Stream};

const SLOT_AXIS: usize = 1;
/// The arrays start with this many slots, however large the pool, and then grow by at least half.
const FIRST_SLOTS: usize = 256;

pub struct Cache {
    layout: KvLayout,
    /// Keys, then values.
    arrays: RefCell<[Array; 2]>,
    /// How many of the pool's slots the arrays have.
    slots: Cell<usize>,
    /// Where the arrays were after the last evaluation, unless they have grown since.
    buffers: Cell<Option<[Option<usize>; 2]>>,
}

impl Cache {
    pub(crate) fn new(stream: &Stream, layout: KvLayout) -> Result<Self> {
        let slots = FIRST_SLOTS.min(layout.blocks * layout.block_size);
        let zeros = || stream.zeros(&[layout.kv_heads, slots, layout.head_dim], layout.dtype);
        let arrays = RefCell::new([zeros()?, zeros()?]);
        Ok(Self { layout, arrays, slots: Cell::new(slots), buffers: Cell::new(None) })
    }

    pub(crate) fn arrays(&self) -> [Array; 2] {
        self.arrays.borrow().clone()
    }

    /// Whether the evaluation that just ended left the cache in other buffers than the one before it did.
    pub(crate) fn has_moved(&self) -> bool {
        let now = self.arrays.borrow().each_ref().map(Array::buffer);
        self.buffers.replace(Some(now)).is_some_and(|before| before != now)
    }

    /// Makes room for every block up to `block`. Reads and writes must stay within that room.
    pub(crate) fn reserve(&self, stream: &Stream, block: usize) -> Result<()> {
        let KvLayout { blocks, block_size, kv_heads, head_dim, .. } = self.layout;
        let (needed, held) = ((block + 1) * block_size, self.slots.get());
        if needed <= held {
            return Ok(());
        }
        let slots = needed.max(held + held / 2).next_multiple_of(FIRST_SLOTS).min(blocks * block_size);
        let zeros = stream.zeros(&[kv_heads, slots - held, head_dim], self.layout.dtype)?;
        self.replace(|_, array| stream.concatenate(&[array.clone(), zeros.clone()], SLOT_AXIS))?;
        self.slots.set(slots);
        self.buffers.set(None);
        Ok(())
    }

    /// The keys and values of `slots`, each `[kv_heads, slots, head_dim]`.
    pub(crate) fn read(&self, stream: &Stream, slots: &Selection) -> Result<[Array; 2]> {
        let [keys, values] = &*self.arrays.borrow();
        Ok([slots.read(stream, keys, SLOT_AXIS)?, slots.read(stream, values, SLOT_AXIS)?])
    }

    /// Stores keys and values, each `[tokens, kv_heads * head_dim]`, in as many `slots`.
    pub(crate) fn write(&self, stream: &Stream, slots: &Selection, tokens: usize, rows: [&Array; 2]) -> Result<()> {
        let KvLayout { kv_heads, head_dim, dtype, .. } = self.layout;
        let rows = [stream.astype(rows[0], dtype)?, stream.astype(rows[1], dtype)?];
        self.replace(|part, array| match slots {
            Selection::Run(run) => {
                let by_head = stream.transpose(&stream.reshape(&rows[part], &[tokens, kv_heads, head_dim])?)?;
                stream.slice_update(array, SLOT_AXIS, run.start, &by_head)
            }
            Selection::Indices(indices) => {
                let updates = stream.reshape(&rows[part], &[tokens, kv_heads, 1, head_dim])?;
                stream.scatter(array, SLOT_AXIS, indices, &updates)
            }
        })
    }

    pub(crate) fn read_block(&self, stream: &Stream, block: usize) -> Result<KvBlock> {
        self.reserve(stream, block)?;
        let mut data = KvBlock::filled(&self.layout, 0.0);
        for (array, out) in self.read(stream, &self.slots_of(block))?.iter().zip([&mut data.keys, &mut data.values]) {
            stream.read(&stream.astype(&stream.transpose(array)?, DType::F32)?, bytemuck::cast_slice_mut(out))?;
        }
        Ok(data)
    }

    pub(crate) fn write_block(&self, stream: &Stream, block: usize, data: &KvBlock) -> Result<()> {
        self.reserve(stream, block)?;
        let upload = |values: &[f32]| Array::of_floats(values, &[values.len()]);
        let (keys, values) = (upload(&data.keys)?, upload(&data.values)?);
        self.write(stream, &self.slots_of(block), self.layout.block_size, [&keys, &values])
    }

    fn slots_of(&self, block: usize) -> Selection {
        Selection::Run(block * self.layout.block_size..(block + 1) * self.layout.block_size)
    }

    fn replace(&self, next: impl Fn(usize, &Array) -> Result<Array>) -> Result<()> {
        let mut arrays = self.arrays.borrow_mut();
        *arrays = [next(0, &arrays[0])?, next(1, &arrays[1])?];
        Ok(())
    }
}
