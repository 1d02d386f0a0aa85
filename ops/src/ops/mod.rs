//! The built-in ops, a file for each.

mod add;
mod embedding;
pub mod extended;
mod gather_rows;
mod greedy_argmax;
mod matmul;
mod paged_attention;
mod reshape_and_cache;
mod rms_norm;
mod rope_cos_sin_cache;
mod rope_from_cache;
mod rope_neox;
mod rotation;
mod silu_and_mul;

use crate::DType;
use crate::conformance::WeightFormat;
pub use add::{Add, AddArgs};
pub use embedding::{Embedding, EmbeddingArgs};
pub use gather_rows::{GatherRows, GatherRowsArgs};
pub use greedy_argmax::{GreedyArgmax, GreedyArgmaxArgs};
pub use matmul::{Matmul, MatmulArgs};
pub use paged_attention::{PagedAttention, PagedAttentionArgs};
pub use reshape_and_cache::{ReshapeAndCache, ReshapeAndCacheArgs};
pub use rms_norm::{RmsNorm, RmsNormArgs};
pub use rope_cos_sin_cache::{RopeCosSinCache, RopeCosSinCacheArgs};
pub use rope_from_cache::{RopeFromCache, RopeFromCacheArgs};
pub use rope_neox::{RopeNeox, RopeNeoxArgs};
pub use rotation::RopeFrequencies;
pub use silu_and_mul::{SiluAndMul, SiluAndMulArgs};

use crate::{Error, Result, Shape, Weight, WeightRole};

/// Shapes for the cases of ops that work row by row: one element, and each side of a 32-wide tile.
const TILE_EDGES: [(usize, usize); 5] = [(1, 1), (1, 31), (31, 33), (32, 32), (33, 65)];

/// The rows of a real prefill's chunk.
pub(crate) const PREFILL_TOKENS: usize = 512;
/// The hidden size of a 70B model. With a thread for each element, a prefill of it is just too much for a grid of one
/// dimension, which many GPUs limit to 65,535 groups of 64.
pub(crate) const WIDEST_HIDDEN: usize = 8192;
/// A prefill's activations between the layers of such a model.
pub(crate) const PREFILL: (usize, usize) = (PREFILL_TOKENS, WIDEST_HIDDEN);
/// The same inside the MLP of a 7B model.
pub(crate) const MLP_PREFILL: (usize, usize) = (PREFILL_TOKENS, 14336);
/// Qwen's vocabulary, in rows just long enough that the matrix passes 128 MiB, the most that many GPUs bind at once.
pub(crate) const PAST_128_MIB: [(WeightFormat, usize, usize); 2] =
    [(WeightFormat::BF16, 151_936, 448), (WeightFormat::affine(8, 64, DType::BF16), 151_936, 896)];

/// A dot product in `f64`. Eight running sums, always in the same order, let the compiler keep the references usable
/// on real models.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let ((a_lanes, a_rest), (b_lanes, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a_lanes.iter().zip(b_lanes) {
        for lane in 0..8 {
            sums[lane] += f64::from(a[lane]) * f64::from(b[lane]);
        }
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
}

fn sigmoid(x: f32) -> f64 {
    1.0 / (1.0 + f64::from(-x).exp())
}

fn soft_capped(x: f64, cap: f32) -> f64 {
    f64::from(cap) * (x / f64::from(cap)).tanh()
}

#[inline]
fn check_positive(argument: &str, value: f32) -> Result<()> {
    if value.is_finite() && value > 0.0 {
        return Ok(());
    }
    Err(Error::input(format!("`{argument}` is {value}, expected a finite number above 0")))
}

/// Checks that `weight`, if there is one, is a vector of `len` elements.
#[inline]
fn check_vector(argument: &'static str, weight: Option<&Weight>, len: usize) -> Result<()> {
    match weight.map(|weight| weight.shape_for(argument, WeightRole::Vector)).transpose()? {
        Some(shape) if shape != Shape::new(1, len) => Err(Error::shape(argument, shape, Shape::new(1, len))),
        _ => Ok(()),
    }
}
