//! Ministral 3, which scales its queries by position, and Mistral 3, which puts it or Mistral beside a vision tower.

use opsel_ops::Result;
use serde_json::json;

use super::mistral::mistral;
use crate::decoder::{Decoder, Family, Layer, Windows, text_config};
use crate::{Config, RopeConfig, register_architecture};

register_architecture!("Ministral3ForCausalLM", "ministral3", ministral3);
register_architecture!("Mistral3ForConditionalGeneration", "mistral3", with_vision);

fn ministral3(config: &Config) -> Result<Decoder> {
    const BETA: &str = "llama_4_scaling_beta";
    const PERIOD: &str = "original_max_position_embeddings";
    config.refuse(&["layer_types"])?;
    let yarn = json!({
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
        PERIOD: 16_384, BETA: 0.1,
    });
    let config = config
        .with_defaults(&[("head_dim", 128), ("num_key_value_heads", 8), ("max_position_embeddings", 262_144)])
        .with_defaults(&[("rms_norm_eps", 1e-5)])
        .with_defaults(&[("rope_parameters", yarn)]);
    let rope = RopeConfig::section(&config, "full_attention")?;
    let beta: f32 = rope.get(BETA)?.ok_or_else(|| rope.error(BETA, "is missing"))?;
    let period = config.length(PERIOD)?.or(rope.length(PERIOD)?).ok_or_else(|| rope.error(PERIOD, "is missing"))?;

    let mut family = Family::default();
    family.windows = Windows::From(0);
    let config = config.without(&[&format!("rope_parameters.{BETA}"), &format!("rope_scaling.{BETA}")]);
    Decoder::parse_with(&config, family, |layer| {
        let mut attention = layer.attention()?;
        attention.scale_by_position = (beta != 0.0).then_some((beta, period));
        Ok(Layer::new(attention, layer.mlp()?))
    })
}

fn with_vision(config: &Config) -> Result<Decoder> {
    let text = text_config(config, true)?;
    match text.get::<String>("model_type")?.as_deref() {
        None | Some("mistral" | "ministral") => mistral(&text),
        Some("ministral3") => ministral3(&text),
        Some(other) => Err(text.error("model_type", format!("is {other:?}; mistral and ministral3 are supported"))),
    }
}
