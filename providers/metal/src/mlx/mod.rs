//! Safe handles over the shim. None is `Send`, since MLX evaluates an array only on its stream's thread.
//!
//! Every call here rests on the same facts: a handle's pointer is live until the handle drops, the shim keeps no
//! pointer that it is given, and it lets no exception out.

/// Calls a function of the shim that takes a stream and returns an array.
macro_rules! call {
    ($function:ident($stream:expr, $($argument:expr),*)) => {
        // SAFETY: each pointer is borrowed from a handle, or from a vector whose length goes with it, and the result
        // is a new handle.
        unsafe { Array::own(sys::$function($stream.raw(), $($argument),*)) }
    };
}

mod general;
mod ops;

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::rc::Rc;

use mlx_shim_sys as sys;
use opsel_ops::{DType, Error, Result};

pub use self::general::{Binary, Reduction, Unary};
pub(crate) use self::ops::{Fused, Mask, Packed, Scores, Selection};

/// The versions of MLX that the shim was compiled with, and that is loaded.
pub(crate) fn versions() -> Result<(String, String)> {
    // SAFETY: each returns null or a static C string.
    unsafe { Ok((text(sys::mxs_header_version())?, text(sys::mxs_library_version())?)) }
}

/// The name of the GPU, if MLX has one through Metal.
pub(crate) fn metal_gpu() -> Result<Option<String>> {
    // SAFETY: the name is null or a static C string.
    unsafe { (sys::mxs_has_metal_gpu() != 0).then(|| text(sys::mxs_gpu_name())).transpose() }
}

/// The bytes that the GPU can keep in use without paging, and the most that one of its buffers can have.
pub(crate) fn gpu_limits() -> [Option<u64>; 2] {
    // SAFETY: they have no precondition.
    unsafe { [sys::mxs_gpu_working_set(), sys::mxs_gpu_largest_buffer()] }.map(|bytes| (bytes > 0).then_some(bytes))
}

/// The most bytes that this process's arrays have held at once.
pub(crate) fn peak_memory() -> u64 {
    // SAFETY: it has no precondition.
    unsafe { sys::mxs_peak_memory() }
}

/// Frees the buffers that MLX keeps for reuse.
pub(crate) fn clear_cache() -> Result<()> {
    // SAFETY: it has no precondition.
    check(unsafe { sys::mxs_clear_cache() })
}

/// A lazy, immutable array. A clone is the same handle.
#[derive(Clone)]
pub struct Array(Rc<Handle>);

struct Handle(NonNull<sys::mxs_array>);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner.
        unsafe { sys::mxs_array_free(self.0.as_ptr()) }
    }
}

impl Array {
    /// A copy of row-major `bytes`.
    pub(crate) fn new(bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Self> {
        Self::copy(bytes, shape, raw_dtype(dtype)?)
    }

    /// A copy of row-major `values`.
    pub(crate) fn of_bools(values: &[bool], shape: &[usize]) -> Result<Self> {
        Self::copy(bytemuck::cast_slice(values), shape, sys::MXS_BOOL)
    }

    /// A copy of row-major `values`, as elements of one byte.
    pub(crate) fn of_bytes(values: &[u8], shape: &[usize]) -> Result<Self> {
        Self::copy(values, shape, sys::MXS_U8)
    }

    /// A copy of row-major `values`.
    pub(crate) fn of_floats(values: &[f32], shape: &[usize]) -> Result<Self> {
        Self::copy(bytemuck::cast_slice(values), shape, sys::MXS_F32)
    }

    /// Whether both are the same handle.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    /// The type of its elements: the device's activation type, or `f32` for logits, or `u32` for ids.
    pub fn dtype(&self) -> Result<DType> {
        // SAFETY: the handle is live.
        let is_its =
            |&dtype: &DType| raw_dtype(dtype).is_ok_and(|raw| unsafe { sys::mxs_array_is(self.raw(), raw) != 0 });
        let known = [DType::BF16, DType::F32, DType::U32, DType::F16].into_iter().find(is_its);
        known.ok_or_else(|| Error::device("the array holds neither floats nor ids"))
    }

    /// The address of its buffer, once it has been evaluated.
    pub(crate) fn buffer(&self) -> Option<usize> {
        // SAFETY: the handle is live.
        let buffer = unsafe { sys::mxs_array_buffer(self.raw()) };
        (!buffer.is_null()).then(|| buffer.addr())
    }

    fn copy(bytes: &[u8], shape: &[usize], dtype: sys::mxs_dtype) -> Result<Self> {
        let (shape, rank) = raw_shape(shape)?;
        // SAFETY: both slices go with their lengths, and the result is a new handle.
        unsafe { Self::own(sys::mxs_array_new(bytes.as_ptr().cast(), bytes.len() as u64, shape.as_ptr(), rank, dtype)) }
    }

    /// # Safety
    /// `handle` is null, or a handle that nothing else frees.
    unsafe fn own(handle: *mut sys::mxs_array) -> Result<Self> {
        NonNull::new(handle).map(|handle| Self(Rc::new(Handle(handle)))).ok_or_else(last_error)
    }

    fn raw(&self) -> *const sys::mxs_array {
        self.0.0.as_ptr()
    }
}

/// Where operations run. Its methods add to the step's graph, which the device evaluates. They check shapes and types.
pub struct Stream(NonNull<sys::mxs_stream>);

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner, and arrays do not point to it.
        unsafe { sys::mxs_stream_free(self.0.as_ptr()) }
    }
}

impl Stream {
    pub(crate) fn open(gpu: bool) -> Result<Self> {
        // SAFETY: it has no precondition.
        NonNull::new(unsafe { sys::mxs_stream_open(gpu.into()) }).map(Self).ok_or_else(last_error)
    }

    /// Computes `arrays`, as one graph, and waits until the stream is idle.
    pub(crate) fn eval<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        let arrays: Vec<_> = arrays.into_iter().map(Array::raw).collect();
        // SAFETY: the handles are live, and `arrays` goes with its length.
        check(unsafe { sys::mxs_eval(self.raw(), arrays.as_ptr(), int(arrays.len())?) })
    }

    /// Computes `array` and copies it to `out`, which must have its size.
    pub(crate) fn read(&self, array: &Array, out: &mut [u8]) -> Result<()> {
        // SAFETY: the handles are live, and `out` goes with its length.
        check(unsafe { sys::mxs_read(self.raw(), array.raw(), out.as_mut_ptr().cast(), out.len() as u64) })
    }

    fn raw(&self) -> *const sys::mxs_stream {
        self.0.as_ptr()
    }
}

/// # Safety
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> Result<String> {
    if pointer.is_null() {
        return Err(last_error());
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

fn last_error() -> Error {
    // SAFETY: it is always a C string, which only this thread writes.
    Error::device(format!("MLX: {}", unsafe { CStr::from_ptr(sys::mxs_last_error()) }.to_string_lossy()))
}

fn check(succeeded: c_int) -> Result<()> {
    if succeeded != 0 { Ok(()) } else { Err(last_error()) }
}

fn int(size: usize) -> Result<c_int> {
    size.try_into().map_err(|_| Error::device(format!("MLX takes sizes up to {}, found {size}", c_int::MAX)))
}

fn raw_shape(shape: &[usize]) -> Result<(Vec<c_int>, c_int)> {
    Ok((shape.iter().copied().map(int).collect::<Result<_>>()?, int(shape.len())?))
}

fn raw_dtype(dtype: DType) -> Result<sys::mxs_dtype> {
    match dtype {
        DType::F32 => Ok(sys::MXS_F32),
        DType::F16 => Ok(sys::MXS_F16),
        DType::BF16 => Ok(sys::MXS_BF16),
        DType::U32 => Ok(sys::MXS_U32),
        _ => Err(Error::device(format!("the MLX shim has no type {dtype}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exception_in_mlx_is_an_error_with_its_message() {
        let stream = Stream::open(false).unwrap();
        let wide = stream.zeros(&[2, 3], DType::F32).unwrap();
        assert!(stream.matmul(&wide, &wide).err().unwrap().to_string().contains("[matmul]"));
    }

    #[test]
    fn a_buffer_of_the_wrong_size_is_refused_in_both_directions() {
        let stream = Stream::open(false).unwrap();
        assert!(Array::new(&[0; 4], &[2], DType::F32).is_err());
        assert!(stream.read(&stream.zeros(&[2], DType::F32).unwrap(), &mut [0; 4]).is_err());
    }
}
