//! The ops that families beyond Llama need. They stand apart from the crate's root, so that a glob import of it leaves
//! a program free to define its own `LayerNorm` or `Gelu`.

mod causal_conv;
mod expert_matmul;
mod gelu;
mod layer_norm;
mod mix_experts;
mod position_embedding;
mod rope_partial;
mod route_experts;
mod scale;

pub use causal_conv::{CausalConv, CausalConvArgs};
pub use expert_matmul::{ExpertMatmul, ExpertMatmulArgs};
pub use gelu::{Gelu, GeluArgs, GeluForm};
pub use layer_norm::{LayerNorm, LayerNormArgs};
pub use mix_experts::{MixExperts, MixExpertsArgs};
pub use position_embedding::{PositionEmbedding, PositionEmbeddingArgs};
pub use rope_partial::{RopePartial, RopePartialArgs};
pub use route_experts::{RouteExperts, RouteExpertsArgs};
pub use scale::{Scale, ScaleArgs};
