//! Tensors on the chip, and TT-NN's calls on them.

use std::ptr::NonNull;
use std::rc::Rc;

use bytemuck::Pod;
use opsel_ops::Result;
use tt_metal_sys as sys;

use super::{Chip, check, last_error, narrow};

/// What a buffer holds, and in what order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Bf16Tiles,
    /// A byte for each element, and a shared exponent for each 16.
    Bfp8Tiles,
    F32Tiles,
    Bf16Rows,
    Uint32Rows,
}

impl Format {
    /// The size of 32 × 32 elements.
    pub fn tile_bytes(self) -> usize {
        match self {
            Self::Bfp8Tiles => 1024 + 64,
            Self::Bf16Tiles | Self::Bf16Rows => 2048,
            Self::F32Tiles | Self::Uint32Rows => 4096,
        }
    }

    pub(super) fn raw(self) -> sys::tt_format {
        match self {
            Self::Bf16Tiles => sys::TT_BF16_TILES,
            Self::Bfp8Tiles => sys::TT_BFP8_TILES,
            Self::F32Tiles => sys::TT_F32_TILES,
            Self::Bf16Rows => sys::TT_BF16_ROWS,
            Self::Uint32Rows => sys::TT_UINT32_ROWS,
        }
    }
}

struct Handle {
    raw: NonNull<sys::tt_tensor>,
    chip: Chip,
    format: Format,
    size: [usize; 2],
    /// Whether [`Chip::allocate`] made it. TT-NN may describe its own results otherwise, and builds a program for each
    /// description.
    is_plain: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the tensor, and its chip is dropped after it.
        unsafe { sys::tt_free_tensor(self.raw.as_ptr()) }
    }
}

/// A TT-NN tensor on the chip. A clone is the same tensor, and only clones are equal.
#[derive(Clone)]
pub struct Buffer(Rc<Handle>);

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Chip {
    /// A buffer of `[rows, cols]` that holds anything. A trace keeps all its buffers, so it takes one again once the
    /// pass has let go of it.
    pub fn allocate(&self, format: Format, size: [usize; 2]) -> Result<Buffer> {
        let is_spare =
            |Buffer(it): &&Buffer| Rc::strong_count(it) == 1 && it.is_plain && it.format == format && it.size == size;
        if let Some(spare) = self.0.captured.borrow().iter().flatten().find(is_spare) {
            return Ok(spare.clone());
        }
        let (rows, cols) = (narrow(size[0])?, narrow(size[1])?);
        // SAFETY: the handle is live.
        self.adopt(unsafe { sys::tt_allocate(self.raw(), format.raw(), rows, cols) }, format, size, true)
    }

    /// A buffer of `values`, which are in the order of `format`.
    pub fn upload<T: Pod>(&self, format: Format, size: [usize; 2], values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(format, size)?;
        buffer.write(values).map(|()| buffer)
    }

    fn adopt(&self, raw: *mut sys::tt_tensor, format: Format, size: [usize; 2], is_plain: bool) -> Result<Buffer> {
        let raw = NonNull::new(raw).ok_or_else(last_error)?;
        let buffer = Buffer(Rc::new(Handle { raw, chip: self.clone(), format, size, is_plain }));
        if let Some(captured) = &mut *self.0.captured.borrow_mut() {
            captured.push(buffer.clone());
        }
        Ok(buffer)
    }
}

/// `shim.h` says what each call takes.
impl Buffer {
    fn raw(&self) -> *const sys::tt_tensor {
        self.0.raw.as_ptr()
    }

    fn result(&self, raw: *mut sys::tt_tensor, format: Format, size: [usize; 2]) -> Result<Self> {
        self.chip().adopt(raw, format, size, false)
    }

    pub fn chip(&self) -> &Chip {
        &self.0.chip
    }

    pub fn format(&self) -> Format {
        self.0.format
    }

    /// Its rows and columns.
    pub fn size(&self) -> [usize; 2] {
        self.0.size
    }

    /// Where it starts in each bank of DRAM, for a kernel.
    pub fn address(&self) -> Result<u32> {
        let mut address = 0;
        // SAFETY: the handle is live, and `address` is writable.
        check(unsafe { sys::tt_address(self.raw(), &mut address) }).map(|()| address)
    }

    /// Replaces all of its elements, in the order of its format.
    pub fn write<T: Pod>(&self, values: &[T]) -> Result<()> {
        self.chip()
            .count(|it| (it.writes, it.bytes_written) = (it.writes + 1, it.bytes_written + size_of_val(values) as u64));
        // SAFETY: the handle is live, and the shim has read the slice when it returns.
        check(unsafe { sys::tt_write(self.raw(), values.as_ptr().cast(), size_of_val(values)) })
    }

    /// All of its elements, in the order of its format.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.size().iter().product()];
        let bytes = size_of_val(&values[..]);
        self.chip().count(|it| it.bytes_read += bytes as u64);
        // SAFETY: the handle is live, the shim writes no more than the slice holds, and any bits are a `T`.
        check(unsafe { sys::tt_read(self.raw(), values.as_mut_ptr().cast(), bytes) }).map(|()| values)
    }

    pub fn untilize(&self) -> Result<Self> {
        // SAFETY: the handle is live.
        self.result(unsafe { sys::tt_untilize(self.raw()) }, Format::Bf16Rows, self.size())
    }

    pub fn to_bfp8(&self) -> Result<Self> {
        // SAFETY: the handle is live.
        self.result(unsafe { sys::tt_to_bfp8(self.raw()) }, Format::Bfp8Tiles, self.size())
    }

    /// The rows `ids` of this row-major table, as tiles.
    pub fn lookup(&self, ids: &Self) -> Result<Self> {
        let size = [ids.size()[1], self.size()[1]];
        // SAFETY: the handles are live.
        self.result(unsafe { sys::tt_embedding(ids.raw(), self.raw()) }, Format::Bf16Tiles, size)
    }

    pub fn matmul(&self, other: &Self, format: Format) -> Result<Self> {
        let out = self.chip().allocate(format, [self.size()[0], other.size()[1]])?;
        // SAFETY: the handles are live.
        check(unsafe { sys::tt_matmul(self.raw(), other.raw(), out.raw()) }).map(|()| out)
    }

    pub fn layer_norm(&self, cols: usize, weight: &Self, bias: &Self, epsilon: f32) -> Result<Self> {
        // SAFETY: the handles are live.
        let raw = unsafe { sys::tt_layer_norm(self.raw(), narrow(cols)?, weight.raw(), bias.raw(), epsilon) };
        self.result(raw, Format::Bf16Tiles, self.size())
    }
}
