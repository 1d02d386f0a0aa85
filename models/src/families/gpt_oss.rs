//! GPT-OSS: attention with sinks and a window on every other layer, and experts with biases and a clamped SwiGLU.

use opsel_ops::Result;
use serde_json::json;

use crate::blocks::Activation;
use crate::decoder::mlps::Sparse;
use crate::decoder::{Decoder, Experts, Family, Layer, Windows};
use crate::{Config, register_architecture};

register_architecture!("GptOssForCausalLM", "gpt_oss", gpt_oss);

fn gpt_oss(config: &Config) -> Result<Decoder> {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let config = config
        .without(&["moe_intermediate_size"])
        .with_aliases(&[("num_local_experts", "num_experts")])
        .with_defaults(&[("head_dim", 64), ("num_key_value_heads", 8), ("sliding_window", 128)])
        .with_defaults(&[("num_local_experts", 128), ("num_experts_per_tok", 4)])
        .with_defaults(&[("max_position_embeddings", 131_072), ("rope_theta", 150_000)])
        .with_defaults(&[("rope_parameters", yarn)])
        .with_defaults(&[("rms_norm_eps", 1e-5)])
        .with_defaults(&[("attention_bias", true)]);

    let mut experts = Sparse::parse(&config, Experts::default())?;
    (experts.router, experts.bias, experts.interleaved) = ("router", true, true);
    experts.activation = Activation::ClampedSwiglu {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
    };
    let mut family = Family::default();
    family.qkv_bias = config.flag("attention_bias")?;
    (family.output_bias, family.windows) = (family.qkv_bias, Windows::AllButEvery(2));
    Decoder::parse_with(&config, family, |layer| {
        let mut attention = layer.attention()?;
        attention.sinks = Some("self_attn.sinks");
        Ok(Layer::new(attention, experts.clone()))
    })
}
