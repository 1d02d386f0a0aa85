//! Qwen3, which has norms of queries and keys in place of Qwen2's biases, and its mixture.

use opsel_ops::Result;

use super::qwen2;
use crate::decoder::{Decoder, Experts, Family};
use crate::{Config, register_architecture};

register_architecture!("Qwen3ForCausalLM", "qwen3", dense);
register_architecture!("Qwen3MoeForCausalLM", "qwen3_moe", mixture);

fn dense(config: &Config) -> Result<Decoder> {
    decoder(&config.with_defaults(&[("head_dim", 128)]), None)
}

/// Which layers have a mixture, and whether it is normalised.
pub(super) fn experts(config: &Config) -> Result<Experts> {
    let mut experts = Experts::default();
    experts.normalise = config.flag("norm_topk_prob")?;
    let listed: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    let is_dense = |layer: &usize| listed.contains(layer) || !(layer + 1).is_multiple_of(step);
    experts.dense_layers = (0..config.layers("num_hidden_layers")?).filter(is_dense).collect();
    Ok(experts)
}

fn mixture(config: &Config) -> Result<Decoder> {
    // Its window is on every layer, whatever `max_window_layers` says.
    let config = config.without(&["max_window_layers"]).with_aliases(&[("num_local_experts", "num_experts")]);
    let config = config.with_defaults(&[
        ("max_window_layers", 0),
        ("moe_intermediate_size", 768),
        ("num_experts_per_tok", 8),
        ("num_key_value_heads", 4),
        ("num_local_experts", 128),
    ]);
    decoder(&config, Some(experts(&config)?))
}

fn decoder(config: &Config, experts: Option<Experts>) -> Result<Decoder> {
    let mut family = Family::default();
    (family.qk_norm, family.experts) = (true, experts);
    family.qkv_bias = config.flag("attention_bias")?;
    family.output_bias = family.qkv_bias;
    qwen2::decoder(config, family)
}
