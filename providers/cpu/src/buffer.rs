//! Tensor storage, recycled so that steady decoding asks the allocator for none.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use opsel_ops::{Error, Result};

use crate::simd::Line;

/// The storage of a tensor on the [`Cpu`](crate::Cpu): row-major `f32` values, or `u32` ids, aligned to 64 bytes.
pub struct CpuTensor {
    lines: Vec<Line>,
    len: usize,
    holds_ids: bool,
    recycler: Rc<Recycler>,
}

impl CpuTensor {
    /// The elements of a float tensor.
    #[inline]
    pub fn values(&self) -> &[f32] {
        self.words()
    }

    /// The elements of a float tensor, to fill.
    #[inline]
    pub fn values_mut(&mut self) -> &mut [f32] {
        self.words_mut()
    }

    /// The elements of a tensor of ids.
    #[inline]
    pub fn ids(&self) -> &[u32] {
        self.words()
    }

    /// The elements of a tensor of ids, to fill.
    #[inline]
    pub fn ids_mut(&mut self) -> &mut [u32] {
        self.words_mut()
    }

    pub(crate) fn holds_ids(&self) -> bool {
        self.holds_ids
    }

    #[inline]
    fn words<T: Pod>(&self) -> &[T] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }

    #[inline]
    fn words_mut<T: Pod>(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl Drop for CpuTensor {
    #[inline]
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        self.recycler.free.borrow_mut()[lines.capacity().ilog2() as usize].push(lines);
    }
}

impl fmt::Debug for CpuTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.len, if self.holds_ids { "ids" } else { "floats" })
    }
}

/// Free buffers, by the power of two of their capacity. A buffer is touched only as far as it has been used, so the
/// rounding costs address space and no memory. The last one freed is the next one used, while it is still in cache.
pub(crate) struct Recycler {
    free: RefCell<[Vec<Vec<Line>>; usize::BITS as usize]>,
    allocations: Cell<u64>,
}

impl Recycler {
    pub(crate) fn new() -> Rc<Self> {
        Rc::new(Self { free: RefCell::new([const { Vec::new() }; _]), allocations: Cell::new(0) })
    }

    /// A tensor of `len` elements with whatever values its buffer last held.
    #[inline]
    pub(crate) fn take(self: &Rc<Self>, len: usize, holds_ids: bool) -> Result<CpuTensor> {
        let needed = len.div_ceil(size_of::<Line>() / size_of::<f32>());
        let capacity = needed.next_power_of_two();
        let mut lines = self.free.borrow_mut()[capacity.ilog2() as usize].pop().unwrap_or_default();
        if lines.capacity() == 0 {
            self.allocations.set(self.allocations.get() + 1);
            lines.try_reserve_exact(capacity).map_err(|_| out_of_memory(len))?;
        }
        if lines.len() < needed {
            lines.resize(needed, Line::zeroed());
        }
        Ok(CpuTensor { lines, len, holds_ids, recycler: Rc::clone(self) })
    }

    /// How many buffers have come from the allocator.
    pub(crate) fn allocations(&self) -> u64 {
        self.allocations.get()
    }
}

#[cold]
fn out_of_memory(len: usize) -> Error {
    Error::device(format!("out of memory for a tensor of {len} elements: use a smaller batch or prefill chunk"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_buffer_serves_the_next_tensor_of_a_like_size() {
        let recycler = Recycler::new();
        for len in [600, 1000, 513] {
            let (a, b) = (recycler.take(len, false).unwrap(), recycler.take(len, false).unwrap());
            assert_eq!((a.values().len(), a.values().as_ptr().addr() % 64), (len, 0));
            assert_ne!(a.values().as_ptr(), b.values().as_ptr());
        }
        assert_eq!(recycler.allocations(), 2);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Recycler::new().take(usize::MAX, false).unwrap_err().to_string().contains("out of memory"));
    }
}
