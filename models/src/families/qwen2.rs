//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and a window that may start at any layer.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, Windows};
use crate::{Config, register_architecture};

register_architecture!("Qwen2ForCausalLM", "qwen2", qwen2);

fn qwen2(config: &Config) -> Result<Decoder> {
    let mut family = Family::default();
    family.qkv_bias = true;
    decoder(config, family)
}

pub(super) fn decoder(config: &Config, mut family: Family) -> Result<Decoder> {
    if config.flag("use_sliding_window")? {
        family.windows = Windows::From(config.get("max_window_layers")?.unwrap_or(28));
    }
    let sizes = [("num_key_value_heads", 32), ("max_position_embeddings", 32_768), ("sliding_window", 4096)];
    Decoder::parse(&config.with_defaults(&sizes).with_defaults(&[("use_sliding_window", false)]), family)
}
