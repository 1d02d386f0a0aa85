//! Granite: Llama with factors on the embeddings, the attention scores, the branches and the logits.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family};
use crate::{Config, register_architecture};

register_architecture!("GraniteForCausalLM", "granite", granite);

fn granite(config: &Config) -> Result<Decoder> {
    let factor = |key| config.positive(key).map(|factor| factor.filter(|&factor| factor != 1.0));
    let mut family = Family::default();
    family.qkv_bias = config.flag("attention_bias")?;
    (family.output_bias, family.mlp_bias) = (family.qkv_bias, config.flag("mlp_bias")?);
    family.attention_scale = Some(factor("attention_multiplier")?.unwrap_or(1.0));
    family.embedding_scale = factor("embedding_multiplier")?;
    family.residual_scale = factor("residual_multiplier")?;
    family.logit_scale = factor("logits_scaling")?.map(f64::recip);
    Decoder::parse(config, family)
}
