//! Safe handles over the shim. A buffer keeps its chip's handle alive, and neither leaves its thread.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use opsel_ops::{Error, Result};
use tt_metal_sys as sys;

/// TT-Metal's state belongs to the process, and so does the descriptor that the shim diverts.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

/// TT-NN's last message on this thread, on one line and without its backtrace.
fn last_message() -> String {
    // SAFETY: the shim returns a terminated string that lives until this thread's next call to it.
    let message = unsafe { CStr::from_ptr(sys::tt_last_error()) }.to_string_lossy();
    message.split("backtrace:").next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn last_error() -> Error {
    Error::device(format!("TT-NN: {}", last_message()))
}

fn check(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(last_error()) }
}

fn narrow(size: usize) -> Result<u32> {
    u32::try_from(size).map_err(|_| Error::device(format!("TT-NN cannot hold a dimension of {size}")))
}

fn shape([a, b, rows, cols]: [usize; 4]) -> Result<sys::tt_shape> {
    Ok(sys::tt_shape { dims: [narrow(a)?, narrow(b)?, narrow(rows)?, narrow(cols)?] })
}

/// What a buffer holds, and in what order.
#[derive(Clone, Copy)]
pub enum Format {
    Bf16Tiles,
    Bf16Rows,
    /// Row numbers for [`Buffer::lookup`], and token ids.
    Uint32Rows,
    /// Page and row numbers for the cache's kernels.
    Int32Rows,
}

pub struct ChipInfo {
    pub architecture: String,
    pub grid: (usize, usize),
    pub dram_bytes: u64,
}

struct ChipHandle {
    raw: NonNull<sys::tt_device>,
    is_open: Cell<bool>,
}

impl ChipHandle {
    fn close(&self) -> Result<()> {
        if !self.is_open.replace(false) {
            return Ok(());
        }
        // SAFETY: the handle is live, and the shim makes later calls on its tensors fail.
        let closed = check(unsafe { sys::tt_close(self.raw.as_ptr()) });
        IS_OPEN.store(false, Ordering::Release);
        closed
    }
}

impl Drop for ChipHandle {
    fn drop(&mut self) {
        // A context closes its device first, and reports the error there.
        let _ = self.close();
        // SAFETY: each buffer holds this handle, so none is left.
        unsafe { sys::tt_free_device(self.raw.as_ptr()) }
    }
}

/// An open chip.
#[derive(Clone)]
pub struct Chip(Rc<ChipHandle>);

impl Chip {
    pub fn open(index: u16) -> Result<Self> {
        if IS_OPEN.swap(true, Ordering::Acquire) {
            return Err(Error::unavailable("this process has it open already: close that context first"));
        }
        let raw = Self::open_raw(index).inspect_err(|_| IS_OPEN.store(false, Ordering::Release))?;
        Ok(Self(Rc::new(ChipHandle { raw, is_open: true.into() })))
    }

    fn open_raw(index: u16) -> Result<NonNull<sys::tt_device>> {
        let unavailable = |why: String| {
            Error::unavailable(format!("{why}; it needs a card, or TT_METAL_SIMULATOR set to Tenstorrent's simulator"))
        };
        let mut count = 0;
        // SAFETY: `count` is writable, and `IS_OPEN` keeps other threads out of TT-Metal.
        if !unsafe { sys::tt_count_devices(&mut count) } {
            return Err(unavailable(last_message()));
        }
        if count == 0 {
            return Err(unavailable("TT-Metal found no chip".into()));
        }
        if usize::from(index) >= count {
            return Err(Error::input(format!("device option index={index}: expected 0 to {}", count - 1)));
        }
        // SAFETY: `IS_OPEN` says that no other device is open.
        NonNull::new(unsafe { sys::tt_open(index.into()) }).ok_or_else(|| Error::unavailable(last_message()))
    }

    fn raw(&self) -> *mut sys::tt_device {
        self.0.raw.as_ptr()
    }

    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    pub fn describe(&self) -> Result<ChipInfo> {
        let mut info = sys::tt_chip_info { architecture: ptr::null(), grid_x: 0, grid_y: 0, dram_bytes: 0 };
        // SAFETY: the handle is live, and `info` is writable.
        check(unsafe { sys::tt_describe(self.raw(), &mut info) })?;
        // SAFETY: on success the name is a static, terminated string.
        let architecture = unsafe { CStr::from_ptr(info.architecture) }.to_string_lossy().into_owned();
        Ok(ChipInfo { architecture, grid: (info.grid_x as usize, info.grid_y as usize), dram_bytes: info.dram_bytes })
    }

    /// The entries of TT-Metal's program cache. A kernel is compiled only for a new entry.
    pub fn programs(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the handle is live, and `count` is writable.
        check(unsafe { sys::tt_count_programs(self.raw(), &mut count) }).map(|()| count)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { sys::tt_synchronize(self.raw()) })
    }

    /// A `[1, 1, rows, cols]` buffer of `values`, which are in the order of `format`.
    pub fn upload<T: Pod>(&self, format: Format, [rows, cols]: [usize; 2], values: &[T]) -> Result<Buffer> {
        let format = match format {
            Format::Bf16Tiles => sys::TT_BF16_TILES,
            Format::Bf16Rows => sys::TT_BF16_ROWS,
            Format::Uint32Rows => sys::TT_UINT32_ROWS,
            Format::Int32Rows => sys::TT_INT32_ROWS,
        };
        let shape = shape([1, 1, rows, cols])?;
        // SAFETY: the handle is live.
        let buffer = self.adopt(unsafe { sys::tt_allocate(self.raw(), format, shape) })?;
        // SAFETY: the handle is live, and the shim has read the slice when it returns.
        check(unsafe { sys::tt_write(buffer.raw(), values.as_ptr().cast(), size_of_val(values)) })?;
        Ok(buffer)
    }

    fn adopt(&self, raw: *mut sys::tt_tensor) -> Result<Buffer> {
        Ok(Buffer(Rc::new(BufferHandle { raw: NonNull::new(raw).ok_or_else(last_error)?, chip: self.clone() })))
    }
}

struct BufferHandle {
    raw: NonNull<sys::tt_tensor>,
    chip: Chip,
}

impl Drop for BufferHandle {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the tensor, and its chip is dropped after it.
        unsafe { sys::tt_free_tensor(self.raw.as_ptr()) }
    }
}

/// A TT-NN tensor on the chip. A clone is the same tensor, and only clones are equal.
#[derive(Clone)]
pub struct Buffer(Rc<BufferHandle>);

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

/// Each method is the shim's function of a like name: `shim.h` gives the shapes.
impl Buffer {
    fn raw(&self) -> *const sys::tt_tensor {
        self.0.raw.as_ptr()
    }

    fn adopt(&self, raw: *mut sys::tt_tensor) -> Result<Self> {
        self.0.chip.adopt(raw)
    }

    /// All of its elements, in the order of its format.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut bytes = 0;
        // SAFETY: the handle is live, and `bytes` is writable.
        check(unsafe { sys::tt_count_bytes(self.raw(), &mut bytes) })?;
        let mut values = vec![T::zeroed(); bytes / size_of::<T>()];
        // SAFETY: the handle is live, the shim writes no more than the slice holds, and any bits are a `T`.
        check(unsafe { sys::tt_read(self.raw(), values.as_mut_ptr().cast(), size_of_val(&values[..])) })?;
        Ok(values)
    }

    pub fn view(&self, dims: [usize; 4]) -> Result<Self> {
        let shape = shape(dims)?;
        // SAFETY: the handle is live.
        self.adopt(unsafe { sys::tt_view(self.raw(), shape) })
    }

    pub fn untilize(&self) -> Result<Self> {
        // SAFETY: the handle is live.
        self.adopt(unsafe { sys::tt_untilize(self.raw()) })
    }

    pub fn slice_rows(&self, start: usize, end: usize) -> Result<Self> {
        let (start, end) = (narrow(start)?, narrow(end)?);
        // SAFETY: the handle is live.
        self.adopt(unsafe { sys::tt_slice_rows(self.raw(), start, end) })
    }

    pub fn concat_rows(parts: &[Self]) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::device("there are no rows to join"))?;
        let raw: Vec<_> = parts.iter().map(Self::raw).collect();
        // SAFETY: there is at least one handle, and all are live.
        first.adopt(unsafe { sys::tt_concat_rows(raw.as_ptr(), raw.len()) })
    }

    /// The rows `ids` of this row-major table, as tiles.
    pub fn lookup(&self, ids: &Self) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe { sys::tt_embedding(ids.raw(), self.raw()) })
    }

    pub fn add(&self, other: &Self) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe { sys::tt_add(self.raw(), other.raw()) })
    }

    pub fn silu_and_mul(&self, up: &Self) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe { sys::tt_silu_and_mul(self.raw(), up.raw()) })
    }

    pub fn matmul(&self, other: &Self) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe { sys::tt_matmul(self.raw(), other.raw()) })
    }

    pub fn rms_norm(&self, weight: &Self, epsilon: f32) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe { sys::tt_rms_norm(self.raw(), weight.raw(), epsilon) })
    }

    pub fn rotary_embedding(&self, cos: &Self, sin: &Self) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe { sys::tt_rotary_embedding(self.raw(), cos.raw(), sin.raw()) })
    }

    pub fn argmax(&self) -> Result<Self> {
        // SAFETY: the handle is live.
        self.adopt(unsafe { sys::tt_argmax(self.raw()) })
    }

    pub fn fill_pages(&self, x: &Self, pages: &Self) -> Result<()> {
        // SAFETY: the handles are live.
        check(unsafe { sys::tt_fill_pages(self.raw(), x.raw(), pages.raw()) })
    }

    pub fn update_rows(&self, x: &Self, rows: &Self) -> Result<()> {
        // SAFETY: the handles are live.
        check(unsafe { sys::tt_update_rows(self.raw(), x.raw(), rows.raw()) })
    }

    pub fn paged_attention(&self, keys: &Self, values: &Self, pages: &Self, mask: &Self, scale: f32) -> Result<Self> {
        // SAFETY: the handles are live.
        self.adopt(unsafe {
            sys::tt_paged_attention(self.raw(), keys.raw(), values.raw(), pages.raw(), mask.raw(), scale)
        })
    }
}
