//! The kernels, each written once over [`Simd`](crate::simd::Simd).

mod affine;
pub(crate) mod attention;
mod bf16;
pub(crate) mod delta_rule;
mod dense;
pub(crate) mod extended;
mod fp8;
mod ggml;
pub(crate) mod latent;
pub(crate) mod lookup;
pub(crate) mod matmul;
mod rounded;
pub(crate) mod rowwise;
mod tiling;
mod unpacked;
