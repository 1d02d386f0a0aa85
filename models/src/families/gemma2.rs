//! Gemma-2: norms on both sides of each branch, a window on every other layer, and soft caps on scores and logits.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, Layer, NormKind, Residual, Windows};
use crate::{Config, register_architecture};

register_architecture!("Gemma2ForCausalLM", "gemma2", gemma2);

/// A `text_config` leaves out even these when they are the default.
const SIZES: [(&str, usize); 7] = [
    ("head_dim", 256),
    ("hidden_size", 2304),
    ("intermediate_size", 9216),
    ("num_attention_heads", 8),
    ("num_hidden_layers", 26),
    ("num_key_value_heads", 4),
    ("sliding_window", 4096),
];

/// The defaults and the wiring that every Gemma since the second has.
pub(super) fn gemma(config: &Config) -> Result<(Config, Family)> {
    let config = config
        .with_defaults(&SIZES)
        .with_defaults(&[("tie_word_embeddings", true)])
        .with_defaults(&[("hidden_activation", "gelu_pytorch_tanh")])
        .with_aliases(&[("hidden_act", "hidden_activation")]);
    let mut family = Family::default();
    family.norm = NormKind::RmsPlusOne;
    family.residual = Residual::Sandwich(["post_attention_layernorm", "post_feedforward_layernorm"]);
    family.names.mlp_norm = "pre_feedforward_layernorm";
    family.qkv_bias = config.flag("attention_bias")?;
    family.output_bias = family.qkv_bias;
    family.attention_scale = Some(config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).powf(-0.5));
    family.embedding_scale = Some((config.size("hidden_size")? as f64).sqrt());
    Ok((config, family))
}

fn gemma2(config: &Config) -> Result<Decoder> {
    const CAPS: [&str; 2] = ["attn_logit_softcapping", "final_logit_softcapping"];
    // Here `null` turns a cap off.
    let cap = |key, default| if config.has(key) { config.positive(key) } else { Ok(Some(default)) };
    let (score_cap, logit_cap) = (cap(CAPS[0], 50.0)?, cap(CAPS[1], 30.0)?);
    let (config, mut family) =
        gemma(&config.without(&CAPS).with_defaults(&[("max_position_embeddings", 8192), ("vocab_size", 256_000)]))?;
    (family.windows, family.logit_cap) = (Windows::AllButEvery(2), logit_cap);
    Decoder::parse_with(&config, family, |layer| {
        let mut attention = layer.attention()?;
        attention.soft_cap = score_cap.map(|cap| cap as f32);
        Ok(Layer::new(attention, layer.mlp()?))
    })
}
