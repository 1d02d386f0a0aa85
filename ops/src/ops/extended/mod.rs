//! The ops that families beyond Llama need. They stand apart from the crate's root, so that a glob import of it leaves
//! a program free to define its own `LayerNorm` or `Gelu`.

mod all_gather;
mod all_reduce;
mod causal_conv;
mod clamped_swiglu;
mod expert_matmul;
mod gated_delta_rule;
mod gelu;
mod head_matmul;
mod latent_attention;
mod layer_norm;
mod mix_experts;
mod multiply;
mod position_embedding;
mod rope_partial;
mod route_experts;
mod scale;
mod scale_by_position;
mod slice_columns;
mod soft_cap;

pub use all_gather::{AllGather, AllGatherArgs};
pub use all_reduce::{AllReduce, AllReduceArgs};
pub use causal_conv::{CausalConv, CausalConvArgs};
pub use clamped_swiglu::{ClampedSwiglu, ClampedSwigluArgs};
pub use expert_matmul::{ExpertMatmul, ExpertMatmulArgs};
pub use gated_delta_rule::{GatedDeltaRule, GatedDeltaRuleArgs};
pub use gelu::{Gelu, GeluArgs, GeluForm};
pub use head_matmul::{HeadMatmul, HeadMatmulArgs};
pub use latent_attention::{LatentAttention, LatentAttentionArgs};
pub use layer_norm::{LayerNorm, LayerNormArgs};
pub use mix_experts::{MixExperts, MixExpertsArgs};
pub use multiply::{Multiply, MultiplyArgs};
pub use position_embedding::{PositionEmbedding, PositionEmbeddingArgs};
pub use rope_partial::{RopePartial, RopePartialArgs};
pub use route_experts::{RouteExperts, RouteExpertsArgs};
pub use scale::{Scale, ScaleArgs};
pub use scale_by_position::{ScaleByPosition, ScaleByPositionArgs};
pub use slice_columns::{SliceColumns, SliceColumnsArgs};
pub use soft_cap::{SoftCap, SoftCapArgs};

/// Whether the op of this [name](crate::registry::name_of) works across ranks.
pub fn is_collective(op: &str) -> bool {
    [crate::registry::name_of::<AllReduce>(), crate::registry::name_of::<AllGather>()].contains(&op)
}
