//! The shim's operations that only this crate's providers use. `shim.h` says what each does.
//!
//! MLX does not check the values of indices. Those given here come from a validated call, or have been clamped.

use std::ops::Range;

use mlx_shim_sys as sys;
use opsel_ops::{DType, Result};

use super::{Array, Stream, int, raw_dtype, raw_shape};

/// A matrix in MLX's affine quantisation, or in MXFP4.
#[derive(Clone)]
pub(crate) struct Packed {
    pub codes: Array,
    pub scales: Array,
    /// MXFP4 has none.
    pub biases: Option<Array>,
    pub group_size: usize,
    pub bits: usize,
}

impl Packed {
    fn raw(&self) -> Result<sys::mxs_packed> {
        let (codes, scales, biases) = (self.codes.raw(), self.scales.raw(), raw_or_null(self.biases.as_ref()));
        Ok(sys::mxs_packed { codes, scales, biases, group_size: int(self.group_size)?, bits: int(self.bits)? })
    }
}

fn raw_or_null(array: Option<&Array>) -> *const sys::mxs_array {
    array.map_or(std::ptr::null(), Array::raw)
}

/// A kernel that works on each element in `f32`, and gives the type of its first input.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Fused {
    Product = sys::MXS_PRODUCT,
    SumOfProducts = sys::MXS_SUM_OF_PRODUCTS,
    SigmoidGate = sys::MXS_SIGMOID_GATE,
    Silu = sys::MXS_SILU,
    ExactGelu = sys::MXS_EXACT_GELU,
    TanhGelu = sys::MXS_TANH_GELU,
    ClampedSwiglu = sys::MXS_CLAMPED_SWIGLU,
    SoftCap = sys::MXS_SOFT_CAP,
    Decay = sys::MXS_DECAY,
}

/// How attention turns its products into scores.
pub(crate) struct Scores<'a> {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub sinks: Option<&'a Array>,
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

    pub(crate) fn swap_last_axes(&self, a: &Array) -> Result<Array> {
        call!(mxs_swapaxes(self, a.raw(), -1, -2))
    }

    pub(crate) fn contiguous(&self, a: &Array) -> Result<Array> {
        call!(mxs_contiguous(self, a.raw()))
    }

    pub(crate) fn fuse(&self, function: Fused, inputs: &[&Array]) -> Result<Array> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.raw()).collect();
        call!(mxs_fuse(self, function as u32, inputs.as_ptr(), int(inputs.len())?))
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

    pub(crate) fn gather_quantized_matmul(&self, x: &Array, stack: &Packed, ids: &Array) -> Result<Array> {
        call!(mxs_gather_quantized_matmul(self, x.raw(), stack.raw()?, ids.raw()))
    }

    pub(crate) fn quantized_matmul(&self, x: &Array, weight: &Packed) -> Result<Array> {
        call!(mxs_quantized_matmul(self, x.raw(), weight.raw()?))
    }

    pub(crate) fn dequantize(&self, weight: &Packed) -> Result<Array> {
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

    pub(crate) fn attention(&self, [q, k, v]: [&Array; 3], scores: &Scores<'_>, mask: &Mask) -> Result<Array> {
        let (causal, explicit) = match mask {
            Mask::Explicit(mask) => (0, mask.raw()),
            _ => (matches!(mask, Mask::Causal).into(), std::ptr::null()),
        };
        let (cap, sinks) = (scores.soft_cap.unwrap_or(0.0), raw_or_null(scores.sinks));
        call!(mxs_attention(self, q.raw(), k.raw(), v.raw(), scores.scale, causal, explicit, cap, sinks))
    }

    /// The output, and the state after it.
    pub(crate) fn gated_delta(&self, inputs: [&Array; 6]) -> Result<(Array, Array)> {
        let (inputs, mut state) = (inputs.map(Array::raw), std::ptr::null_mut());
        let output = call!(mxs_gated_delta(self, inputs.as_ptr(), &raw mut state))?;
        // SAFETY: the call has succeeded, so this is a new handle.
        Ok((output, unsafe { Array::own(state) }?))
    }
}
