//! Qwen3.5 and Qwen3-Next: linear attention in most layers and gated attention in the rest. Their mixtures have a shared
//! expert with a gate.

use opsel_ops::Result;

use super::qwen3;
use crate::decoder::mixers::DeltaNet;
use crate::decoder::mlps::{Mlp, SharedExpert};
use crate::decoder::{Decoder, Experts, Family, Layer, NormKind, Positions, text_config};
use crate::{Config, register_architecture};

register_architecture!("Qwen3_5ForCausalLM", "qwen3_5_text", dense);
register_architecture!("Qwen3_5ForConditionalGeneration", "qwen3_5", |config| dense(&text_config(config, false)?));
register_architecture!("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", mixture);
register_architecture!("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", |config| {
    mixture(&text_config(config, false)?)
});
register_architecture!("Qwen3NextForCausalLM", "qwen3_next", next);

const SIZES: [(&str, usize); 10] = [
    ("head_dim", 256),
    ("linear_conv_kernel_dim", 4),
    ("linear_key_head_dim", 128),
    ("linear_num_key_heads", 16),
    ("linear_num_value_heads", 32),
    ("linear_value_head_dim", 128),
    ("max_position_embeddings", 32_768),
    ("moe_intermediate_size", 512),
    ("num_key_value_heads", 2),
    ("shared_expert_intermediate_size", 512),
];

fn dense(config: &Config) -> Result<Decoder> {
    decoder(&config.with_defaults(&[("num_key_value_heads", 4)]), None)
}

fn mixture(config: &Config) -> Result<Decoder> {
    // `transformers` has neither setting in this family.
    config.require("norm_topk_prob", true)?;
    config.require("mlp_only_layers", Vec::<usize>::new())?;
    decoder(&config.with_defaults(&[("num_experts", 256), ("num_experts_per_tok", 8)]), Some(Experts::default()))
}

fn next(config: &Config) -> Result<Decoder> {
    let config = config.with_defaults(&[("num_experts", 512), ("num_experts_per_tok", 10)]);
    decoder(&config, Some(qwen3::experts(&config.with_defaults(&[("norm_topk_prob", true)]))?))
}

fn decoder(config: &Config, experts: Option<Experts>) -> Result<Decoder> {
    config.require("attn_output_gate", true)?;
    for key in ["hidden_act", "output_gate_type"] {
        config.require(key, "swish").or_else(|_| config.require(key, "silu"))?;
    }
    let interval = config.optional_size("full_attention_interval")?.unwrap_or(4);
    let kind = |count: usize| if count.is_multiple_of(interval) { "full_attention" } else { "linear_attention" };
    let config = config
        .with_aliases(&[("num_local_experts", "num_experts")])
        .with_defaults(&SIZES)
        .with_defaults(&[("partial_rotary_factor", 0.25)])
        .with_defaults(&[("layer_types", Vec::from_iter((1..=config.layers("num_hidden_layers")?).map(kind)))]);

    let mut family = Family::default();
    (family.norm, family.names.mlx_witness) = (NormKind::RmsPlusOne, Some("linear_attn.conv1d"));
    (family.qk_norm, family.positions, family.experts) = (true, Positions::PartialRope, experts);
    family.qkv_bias = config.flag("attention_bias")?;
    family.output_bias = family.qkv_bias;
    Decoder::parse_with(&config, family, |layer| {
        let mut mlp = layer.mlp()?;
        if let Mlp::Sparse(mixture) = &mut mlp {
            let inner = config.size("shared_expert_intermediate_size")?;
            mixture.shared = Some(SharedExpert::new("shared_expert", inner, Some("shared_expert_gate")));
        }
        if layer.kind == "linear_attention" {
            return Ok(Layer::new(DeltaNet::parse(&config)?, mlp));
        }
        let mut attention = layer.attention()?;
        attention.gated = true;
        Ok(Layer::new(attention, mlp))
    })
}
