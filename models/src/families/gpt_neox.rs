//! GPT-NeoX and Pythia: layer norms, attention beside the MLP, and RoPE on a part of each head.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, NormKind, Positions, Qkv, Residual, Up};
use crate::{Config, register_architecture};

register_architecture!("GPTNeoXForCausalLM", "gpt_neox", gpt_neox);

fn gpt_neox(config: &Config) -> Result<Decoder> {
    let config = config
        .with_aliases(&[
            ("partial_rotary_factor", "rotary_pct"),
            ("rms_norm_eps", "layer_norm_eps"),
            ("rope_theta", "rotary_emb_base"),
        ])
        .with_defaults(&[("partial_rotary_factor", 0.25), ("rms_norm_eps", 1e-5)])
        .with_defaults(&[("attention_bias", true), ("use_parallel_residual", true)])
        .with_defaults(&[("hidden_act", "gelu")]);

    let mut family = Family::default();
    (family.norm, family.positions) = (NormKind::Layer, Positions::PartialRope);
    family.residual = if config.flag("use_parallel_residual")? { Residual::Parallel } else { Residual::Sequential };
    family.qkv_bias = config.flag("attention_bias")?;
    (family.output_bias, family.mlp_bias) = (family.qkv_bias, true);
    // Pythia's keys have large parts in common, and f16 rounds away what tells them apart.
    family.f32_kv = true;
    let names = &mut family.names;
    (names.base, names.embedding) = ("gpt_neox.", "embed_in");
    (names.final_norm, names.head) = ("final_layer_norm", "embed_out");
    (names.qkv, names.output) = (Qkv::ByHead("attention.query_key_value"), "attention.dense");
    (names.up, names.down) = (Up::Plain("mlp.dense_h_to_4h"), "mlp.dense_4h_to_h");
    names.ignored = &["attention.bias", "attention.masked_bias"];
    Decoder::parse(&config, family)
}
