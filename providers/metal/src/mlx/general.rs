//! The operations that are safe with any arguments, and so open to other crates' providers. None takes indices.

use std::ops::Range;

use mlx_shim_sys as sys;
use opsel_ops::{DType, Result};

use super::{Array, Stream, int, raw_dtype, raw_shape};

/// A function of each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
#[allow(missing_docs, reason = "each is MLX's function of that name")]
pub enum Unary {
    Abs = sys::MXS_ABS,
    Negative = sys::MXS_NEGATIVE,
    Exp = sys::MXS_EXP,
    Log = sys::MXS_LOG,
    Sqrt = sys::MXS_SQRT,
    Sin = sys::MXS_SIN,
    Cos = sys::MXS_COS,
    Tanh = sys::MXS_TANH,
    Sigmoid = sys::MXS_SIGMOID,
    Erf = sys::MXS_ERF,
    /// Along the last axis.
    Softmax = sys::MXS_SOFTMAX,
}

/// A function of each pair of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
#[allow(missing_docs, reason = "each is MLX's function of that name")]
pub enum Binary {
    Add = sys::MXS_ADD,
    Subtract = sys::MXS_SUBTRACT,
    Multiply = sys::MXS_MULTIPLY,
    Divide = sys::MXS_DIVIDE,
    Maximum = sys::MXS_MAXIMUM,
    Minimum = sys::MXS_MINIMUM,
}

/// A function of all the elements along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
#[allow(missing_docs, reason = "each is MLX's function of that name")]
pub enum Reduction {
    Sum = sys::MXS_SUM,
    Mean = sys::MXS_MEAN,
    Max = sys::MXS_MAX,
}

impl Stream {
    /// An `f32` with no axes, which makes `f32` of what it is combined with.
    pub fn constant(&self, value: f32) -> Result<Array> {
        Array::new(&value.to_ne_bytes(), &[], DType::F32)
    }

    /// `a` in another type.
    pub fn astype(&self, a: &Array, dtype: DType) -> Result<Array> {
        call!(mxs_astype(self, a.raw(), raw_dtype(dtype)?))
    }

    /// The same elements, in row-major order, in another shape.
    pub fn reshape(&self, a: &Array, shape: &[usize]) -> Result<Array> {
        let (shape, rank) = raw_shape(shape)?;
        call!(mxs_reshape(self, a.raw(), shape.as_ptr(), rank))
    }

    /// `a` with its first two axes swapped.
    pub fn transpose(&self, a: &Array) -> Result<Array> {
        call!(mxs_swapaxes(self, a.raw(), 0, 1))
    }

    /// A view of a range of one axis.
    pub fn slice(&self, a: &Array, axis: usize, range: Range<usize>) -> Result<Array> {
        call!(mxs_slice(self, a.raw(), int(axis)?, int(range.start)?, int(range.end)?))
    }

    /// The arrays one after another along an axis.
    pub fn concatenate(&self, arrays: &[Array], axis: usize) -> Result<Array> {
        let arrays: Vec<_> = arrays.iter().map(Array::raw).collect();
        call!(mxs_concatenate(self, arrays.as_ptr(), int(arrays.len())?, int(axis)?))
    }

    /// `function` of `a`.
    pub fn apply(&self, function: Unary, a: &Array) -> Result<Array> {
        call!(mxs_apply(self, function as u32, a.raw()))
    }

    /// `function` of `a` and `b`, which broadcast as in NumPy.
    pub fn combine(&self, function: Binary, a: &Array, b: &Array) -> Result<Array> {
        call!(mxs_combine(self, function as u32, a.raw(), b.raw()))
    }

    /// `function` along the last axis of `a`, which stays with a size of 1.
    pub fn reduce(&self, function: Reduction, a: &Array) -> Result<Array> {
        call!(mxs_reduce(self, function as u32, a.raw()))
    }

    /// The product over the last two axes.
    pub fn matmul(&self, a: &Array, b: &Array) -> Result<Array> {
        call!(mxs_matmul(self, a.raw(), b.raw()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: [f32; 2] = [0.5, 2.0];

    #[track_caller]
    fn assert_gives(work: impl Fn(&Stream, &Array) -> Result<Array>, expected: &[f32]) {
        let (stream, mut found) = (Stream::open(false).unwrap(), expected.to_vec());
        let result = work(&stream, &Array::new(bytemuck::cast_slice(&A), &[1, 2], DType::F32).unwrap()).unwrap();
        stream.read(&result, bytemuck::cast_slice_mut(&mut found)).unwrap();
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?} against {expected:?}");
    }

    #[test]
    fn each_function_is_the_one_that_it_names() {
        use {Binary::*, Reduction::*, Unary::*};
        for (function, expected) in [
            (Negative, [-0.5, -2.0]),
            (Exp, A.map(f32::exp)),
            (Log, A.map(f32::ln)),
            (Sqrt, A.map(f32::sqrt)),
            (Sin, A.map(f32::sin)),
            (Cos, A.map(f32::cos)),
            (Tanh, A.map(f32::tanh)),
            (Sigmoid, [0.622_459, 0.880_797]),
            (Erf, [0.520_5, 0.995_322]),
            (Softmax, [0.182_426, 0.817_574]),
        ] {
            assert_gives(|stream, a| stream.apply(function, a), &expected);
        }
        assert_gives(|stream, a| stream.apply(Abs, &stream.apply(Negative, a)?), &A);
        for (function, expected) in [
            (Add, [1.3, 2.8]),
            (Subtract, [-0.3, 1.2]),
            (Multiply, [0.4, 1.6]),
            (Divide, [0.625, 2.5]),
            (Maximum, [0.8, 2.0]),
            (Minimum, [0.5, 0.8]),
        ] {
            assert_gives(|stream, a| stream.combine(function, a, &stream.constant(0.8)?), &expected);
        }
        for (function, expected) in [(Sum, 2.5), (Mean, 1.25), (Max, 2.0)] {
            assert_gives(|stream, a| stream.reduce(function, a), &[expected]);
        }
    }
}
