//! Gemma-3's text model: norms on both sides of each branch, and local layers with a RoPE of their own.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, NormKind, Residual, Windows};
use crate::{Config, register_architecture};

register_architecture!("Gemma3ForCausalLM", "gemma3_text", |config| text(config, Family::default()));
register_architecture!("Gemma3ForConditionalGeneration", "gemma3", with_vision);

/// A `text_config` leaves out even these when they are the default.
const SIZES: [(&str, usize); 9] = [
    ("head_dim", 256),
    ("hidden_size", 2304),
    ("intermediate_size", 9216),
    ("max_position_embeddings", 131_072),
    ("num_attention_heads", 8),
    ("num_hidden_layers", 26),
    ("num_key_value_heads", 4),
    ("sliding_window", 4096),
    ("vocab_size", 262_208),
];

fn text(config: &Config, mut family: Family) -> Result<Decoder> {
    let config = config
        .with_defaults(&SIZES)
        .with_defaults(&[("rope_theta", 1e6)])
        .with_defaults(&[("tie_word_embeddings", true)])
        .with_defaults(&[("hidden_activation", "gelu_pytorch_tanh")])
        .with_aliases(&[("hidden_act", "hidden_activation")]);
    family.norm = NormKind::RmsPlusOne;
    family.residual = Residual::Sandwich(["post_attention_layernorm", "post_feedforward_layernorm"]);
    family.names.mlp_norm = "pre_feedforward_layernorm";
    family.qk_norm = true;
    family.qkv_bias = config.flag("attention_bias")?;
    family.output_bias = family.qkv_bias;
    family.windows = Windows::AllButEvery(config.optional_size("sliding_window_pattern")?.unwrap_or(6));
    family.sliding_rope_theta = Some(config.positive("rope_local_base_freq")?.unwrap_or(1e4));
    family.attention_scale = Some(config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).powf(-0.5));
    family.embedding_scale = Some((config.size("hidden_size")? as f64).sqrt());
    Decoder::parse(&config, family)
}

/// The larger models also hold a vision tower, which text never passes.
fn with_vision(config: &Config) -> Result<Decoder> {
    let text_config = config.section("text_config")?.ok_or_else(|| config.error("text_config", "is missing"))?;
    let mut family = Family::default();
    (family.names.base, family.names.head) = ("language_model.model.", "language_model.lm_head");
    text(&text_config, family)
}
