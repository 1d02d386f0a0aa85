//! The kernels, each written once over [`Simd`](crate::simd::Simd).

mod affine;
pub(crate) mod attention;
mod dense;
pub(crate) mod matmul;
pub(crate) mod rowwise;
