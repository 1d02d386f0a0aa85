//! Llama.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family};
use crate::{Config, register_architecture};

register_architecture!("LlamaForCausalLM", "llama", llama);

fn llama(config: &Config) -> Result<Decoder> {
    let mut family = Family::default();
    family.qkv_bias = config.flag("attention_bias")?;
    family.output_bias = family.qkv_bias;
    family.mlp_bias = config.flag("mlp_bias")?;
    Decoder::parse(config, family)
}
