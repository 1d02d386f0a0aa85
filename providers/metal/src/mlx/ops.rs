//! The shim's operations that only this crate's providers use. `shim.h` says what each does.
//!
//! MLX does not check the values of indices. Those given here come from a validated call, or have been clamped.

use std::ops::Range;

use mlx_shim_sys as sys;
use opsel_ops::{DType, Result};

use super::{Array, Stream, int, raw_dtype, raw_shape};

/// A matrix in MLX's affine quantisation.
#[derive(Clone)]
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
    pub fn read(&self, stream: &Stream, array: &Array, axis: usize) -> Result<Array> {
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

impl Stream {
    pub(crate) fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        let (shape, rank) = raw_shape(shape)?;
        call!(mxs_zeros(self, shape.as_ptr(), rank, raw_dtype(dtype)?))
    }

    pub(crate) fn split_rows(&self, a: &Array, parts: usize) -> Result<Array> {
        call!(mxs_split_rows(self, a.raw(), int(parts)?))
    }

    pub(crate) fn take(&self, a: &Array, axis: usize, indices: &Array) -> Result<Array> {
        call!(mxs_take(self, a.raw(), int(axis)?, indices.raw()))
    }

    pub(crate) fn take_in_rows(&self, a: &Array, indices: &Array) -> Result<Array> {
        call!(mxs_take_in_rows(self, a.raw(), indices.raw()))
    }

    pub(crate) fn slice_update(&self, a: &Array, axis: usize, start: usize, update: &Array) -> Result<Array> {
        call!(mxs_slice_update(self, a.raw(), int(axis)?, int(start)?, update.raw()))
    }

    pub(crate) fn scatter(&self, a: &Array, axis: usize, indices: &Array, updates: &Array) -> Result<Array> {
        call!(mxs_scatter(self, a.raw(), int(axis)?, indices.raw(), updates.raw()))
    }

    pub(crate) fn scale(&self, a: &Array, factor: &Array) -> Result<Array> {
        call!(mxs_scale(self, a.raw(), factor.raw()))
    }

    pub(crate) fn sum_of_products(&self, [a, b]: [&Array; 2], [c, d]: [&Array; 2]) -> Result<Array> {
        call!(mxs_sum_of_products(self, a.raw(), b.raw(), c.raw(), d.raw()))
    }

    pub(crate) fn silu_and_mul(&self, gate: &Array, up: &Array) -> Result<Array> {
        call!(mxs_silu_and_mul(self, gate.raw(), up.raw()))
    }

    pub(crate) fn gelu(&self, x: &Array, by_tanh: bool, up: Option<&Array>) -> Result<Array> {
        call!(mxs_gelu(self, x.raw(), by_tanh.into(), up.map_or(std::ptr::null(), Array::raw)))
    }

    pub(crate) fn argmax(&self, a: &Array) -> Result<Array> {
        call!(mxs_reduce(self, sys::MXS_ARGMAX, a.raw()))
    }

    pub(crate) fn argsort(&self, a: &Array) -> Result<Array> {
        call!(mxs_apply(self, sys::MXS_ARGSORT, a.raw()))
    }

    pub(crate) fn gather_matmul(&self, x: &Array, stack: &Array, ids: &Array) -> Result<Array> {
        call!(mxs_gather_matmul(self, x.raw(), stack.raw(), ids.raw()))
    }

    pub(crate) fn gather_quantized_matmul(&self, x: &Array, stack: &Affine, ids: &Array) -> Result<Array> {
        call!(mxs_gather_quantized_matmul(self, x.raw(), stack.raw()?, ids.raw()))
    }

    pub(crate) fn quantized_matmul(&self, x: &Array, weight: &Affine) -> Result<Array> {
        call!(mxs_quantized_matmul(self, x.raw(), weight.raw()?))
    }

    pub(crate) fn dequantize(&self, weight: &Affine) -> Result<Array> {
        call!(mxs_dequantize(self, weight.raw()?))
    }

    pub(crate) fn rms_norm(&self, x: &Array, weight: &Array, epsilon: f32) -> Result<Array> {
        call!(mxs_rms_norm(self, x.raw(), weight.raw(), epsilon))
    }

    pub(crate) fn layer_norm(&self, x: &Array, weight: &Array, bias: &Array, epsilon: f32) -> Result<Array> {
        call!(mxs_layer_norm(self, x.raw(), weight.raw(), bias.raw(), epsilon))
    }

    pub(crate) fn cos_sin(&self, positions: usize, inverse_frequencies: &Array) -> Result<Array> {
        call!(mxs_cos_sin(self, int(positions)?, inverse_frequencies.raw()))
    }

    pub(crate) fn rope(&self, x: &Array, positions: &Array, divisors: &Array) -> Result<Array> {
        call!(mxs_rope(self, x.raw(), positions.raw(), divisors.raw()))
    }

    pub(crate) fn attention(&self, [q, k, v]: [&Array; 3], scale: f32, mask: &Mask) -> Result<Array> {
        let explicit = if let Mask::Explicit(mask) = mask { mask.raw() } else { std::ptr::null() };
        call!(mxs_attention(self, q.raw(), k.raw(), v.raw(), scale, matches!(mask, Mask::Causal).into(), explicit))
    }
}
