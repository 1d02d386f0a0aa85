//! Phi-3 and Phi-4: Llama with stacked projections, and RoPE that may turn a part of each head.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, Positions, Qkv, Up, Windows};
use crate::{Config, register_architecture};

register_architecture!("Phi3ForCausalLM", "phi3", phi3);

fn phi3(config: &Config) -> Result<Decoder> {
    let mut family = Family::default();
    (family.names.qkv, family.names.up) = (Qkv::Stacked("self_attn.qkv_proj"), Up::Stacked("mlp.gate_up_proj"));
    (family.positions, family.windows) = (Positions::PartialRope, Windows::From(0));
    let lengths = [("max_position_embeddings", 4096), ("original_max_position_embeddings", 4096)];
    Decoder::parse(&config.with_defaults(&lengths).with_defaults(&[("rms_norm_eps", 1e-5)]), family)
}
