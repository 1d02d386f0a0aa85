//! Mistral, which is Llama with a window; Ministral, whose `layer_types` give it to some layers; and Mixtral.

use opsel_ops::Result;

use crate::decoder::{Decoder, Experts, Family, Windows};
use crate::{Config, register_architecture};

register_architecture!("MistralForCausalLM", "mistral", mistral);
register_architecture!("MinistralForCausalLM", "ministral", mistral);
register_architecture!("MixtralForCausalLM", "mixtral", mixtral);

pub(super) fn mistral(config: &Config) -> Result<Decoder> {
    decoder(&config.with_defaults(&[("sliding_window", 4096)]), None)
}

fn mixtral(config: &Config) -> Result<Decoder> {
    let config = config.with_aliases(&[("num_local_experts", "num_experts")]);
    let config = config.with_defaults(&[("num_local_experts", 8), ("num_experts_per_tok", 2)]);
    let mut experts = Experts::default();
    (experts.module, experts.projections) = ("block_sparse_moe", ["w1", "w3", "w2"]);
    decoder(&config.with_defaults(&[("rms_norm_eps", 1e-5), ("rope_theta", 1e6)]), Some(experts))
}

fn decoder(config: &Config, experts: Option<Experts>) -> Result<Decoder> {
    let mut family = Family::default();
    (family.windows, family.experts) = (Windows::From(0), experts);
    Decoder::parse(&config.with_defaults(&[("num_key_value_heads", 8), ("max_position_embeddings", 131_072)]), family)
}
