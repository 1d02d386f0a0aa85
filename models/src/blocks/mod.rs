//! The blocks of a decoder layer. Each makes the calls of its layers, fused where the device can, and its `op_counts`
//! declares those calls before anything is loaded.

mod activation;
mod attention;
mod mixture;
mod mlp;
mod projections;
mod residual;

pub use activation::Activation;
pub use attention::SelfAttention;
pub use mixture::Mixture;
pub use mlp::{GatedMlp, GeluMlp};
pub use projections::Linears;
pub use residual::ResidualNorm;
