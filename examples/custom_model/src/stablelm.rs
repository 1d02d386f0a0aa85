//! StableLM, as the ways in which it differs from Llama.

use opsel::models::Config;
use opsel::models::decoder::{Decoder, Family, NormKind, Positions, Residual};
use opsel::ops::Result;

opsel::models::register_architecture!("StableLmForCausalLM", "stablelm", stablelm);

fn stablelm(config: &Config) -> Result<Decoder> {
    config.refuse(&["qk_layernorm"])?;
    let config = config
        .with_aliases(&[("rms_norm_eps", "layer_norm_eps")])
        .with_defaults(&[("rms_norm_eps", 1e-5), ("partial_rotary_factor", 0.25)])
        .with_defaults(&[("num_key_value_heads", 32), ("max_position_embeddings", 4096)]);

    let mut family = Family::default();
    family.norm = NormKind::Layer;
    family.positions = Positions::PartialRope;
    family.qkv_bias = config.flag("use_qkv_bias")?;
    if config.flag("use_parallel_residual")? {
        family.residual = Residual::ParallelOneNorm;
    }
    Decoder::parse(&config, family)
}
