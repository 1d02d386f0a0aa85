//! The shim's operations. `shim.h` says what each does.
//!
//! MLX does not check the values of indices. Those given to `take` and `scatter` come from a validated call.

use std::ffi::c_int;
use std::ops::Range;

use mlx_shim_sys as sys;
use opsel_ops::{DType, Result};

use super::{Array, Stream, int, raw_dtype, raw_shape};

/// A matrix in MLX's affine quantisation.
pub(crate) struct Affine {
    pub codes: Array,
    pub scales: Array,
    pub biases: Array,
    pub group_size: usize,
    pub bits: usize,
}

impl Affine {
    fn raw(&self) -> Result<sys::mxs_affine> {
        let (codes, scales, biases) = (self.codes.raw(), self.scales.raw(), self.biases.raw());
        Ok(sys::mxs_affine { codes, scales, biases, group_size: int(self.group_size)?, bits: int(self.bits)? })
    }
}

/// Some entries of an axis.
#[derive(Debug, PartialEq)]
pub(crate) enum Selection<T = Array> {
    /// Read as a view.
    Run(Range<usize>),
    /// Read as a copy.
    Indices(T),
}

impl Selection {
    pub fn read(&self, stream: &Stream, array: &Array, axis: c_int) -> Result<Array> {
        match self {
            Self::Run(run) => stream.slice(array, axis, run.clone()),
            Self::Indices(indices) => stream.take(array, axis, indices),
        }
    }
}

/// Which keys each query sees.
#[derive(Debug, PartialEq)]
pub(crate) enum Mask<T = Array> {
    All,
    /// The last query sees every key, and each one before it a key less.
    Causal,
    /// Booleans, `[queries, keys]`.
    Explicit(T),
}

/// Calls a function of the shim that takes a stream and returns an array.
macro_rules! call {
    ($function:ident($stream:expr, $($argument:expr),*)) => {
        // SAFETY: each pointer is borrowed from a handle, or from a vector whose length goes with it, and the result
        // is a new handle.
        unsafe { Array::own(sys::$function($stream.raw(), $($argument),*)) }
    };
}

impl Stream {
    pub fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        let (shape, rank) = raw_shape(shape)?;
        call!(mxs_zeros(self, shape.as_ptr(), rank, raw_dtype(dtype)?))
    }

    pub fn astype(&self, a: &Array, dtype: DType) -> Result<Array> {
        call!(mxs_astype(self, a.raw(), raw_dtype(dtype)?))
    }

    pub fn reshape(&self, a: &Array, shape: &[usize]) -> Result<Array> {
        let (shape, rank) = raw_shape(shape)?;
        call!(mxs_reshape(self, a.raw(), shape.as_ptr(), rank))
    }

    /// Swaps the first two axes.
    pub fn transpose(&self, a: &Array) -> Result<Array> {
        call!(mxs_swapaxes(self, a.raw(), 0, 1))
    }

    pub fn slice(&self, a: &Array, axis: c_int, range: Range<usize>) -> Result<Array> {
        call!(mxs_slice(self, a.raw(), axis, int(range.start)?, int(range.end)?))
    }

    pub fn take(&self, a: &Array, axis: c_int, indices: &Array) -> Result<Array> {
        call!(mxs_take(self, a.raw(), axis, indices.raw()))
    }

    pub fn concatenate(&self, arrays: &[Array], axis: c_int) -> Result<Array> {
        let arrays: Vec<_> = arrays.iter().map(Array::raw).collect();
        call!(mxs_concatenate(self, arrays.as_ptr(), int(arrays.len())?, axis))
    }

    pub fn slice_update(&self, a: &Array, axis: c_int, start: usize, update: &Array) -> Result<Array> {
        call!(mxs_slice_update(self, a.raw(), axis, int(start)?, update.raw()))
    }

    pub fn scatter(&self, a: &Array, axis: c_int, indices: &Array, updates: &Array) -> Result<Array> {
        call!(mxs_scatter(self, a.raw(), axis, indices.raw(), updates.raw()))
    }

    pub fn add(&self, a: &Array, b: &Array) -> Result<Array> {
        call!(mxs_add(self, a.raw(), b.raw()))
    }

    pub fn multiply(&self, a: &Array, b: &Array) -> Result<Array> {
        call!(mxs_multiply(self, a.raw(), b.raw()))
    }

    pub fn negative(&self, a: &Array) -> Result<Array> {
        call!(mxs_negative(self, a.raw()))
    }

    pub fn sum_of_products(&self, [a, b]: [&Array; 2], [c, d]: [&Array; 2]) -> Result<Array> {
        call!(mxs_sum_of_products(self, a.raw(), b.raw(), c.raw(), d.raw()))
    }

    pub fn silu_and_mul(&self, gate: &Array, up: &Array) -> Result<Array> {
        call!(mxs_silu_and_mul(self, gate.raw(), up.raw()))
    }

    pub fn argmax(&self, a: &Array) -> Result<Array> {
        call!(mxs_argmax(self, a.raw()))
    }

    pub fn matmul(&self, a: &Array, b: &Array) -> Result<Array> {
        call!(mxs_matmul(self, a.raw(), b.raw()))
    }

    pub fn quantized_matmul(&self, x: &Array, weight: &Affine) -> Result<Array> {
        call!(mxs_quantized_matmul(self, x.raw(), weight.raw()?))
    }

    pub fn dequantize(&self, weight: &Affine) -> Result<Array> {
        call!(mxs_dequantize(self, weight.raw()?))
    }

    pub fn rms_norm(&self, x: &Array, weight: &Array, epsilon: f32) -> Result<Array> {
        call!(mxs_rms_norm(self, x.raw(), weight.raw(), epsilon))
    }

    pub fn cos_sin(&self, positions: usize, inverse_frequencies: &Array) -> Result<Array> {
        call!(mxs_cos_sin(self, int(positions)?, inverse_frequencies.raw()))
    }

    pub fn rope(&self, x: &Array, positions: &Array, divisors: &Array) -> Result<Array> {
        call!(mxs_rope(self, x.raw(), positions.raw(), divisors.raw()))
    }

    pub fn attention(&self, [q, k, v]: [&Array; 3], scale: f32, mask: &Mask) -> Result<Array> {
        let explicit = if let Mask::Explicit(mask) = mask { mask.raw() } else { std::ptr::null() };
        call!(mxs_attention(self, q.raw(), k.raw(), v.raw(), scale, matches!(mask, Mask::Causal).into(), explicit))
    }
}
