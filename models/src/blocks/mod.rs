//! The blocks of a decoder layer. Each makes the calls of its layers, fused where the device can.

mod attention;
mod mixture;
mod mlp;
mod projections;
mod residual;

pub use attention::SelfAttention;
pub use mixture::Mixture;
pub use mlp::{GatedMlp, GeluMlp};
pub use residual::ResidualNorm;
