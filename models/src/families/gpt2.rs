//! GPT-2: layer norms, learned positions, biases throughout, and matrices stored the other way round.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, NormKind, Positions, Qkv, Up};
use crate::{Config, register_architecture};

register_architecture!("GPT2LMHeadModel", "gpt2", gpt2);

fn gpt2(config: &Config) -> Result<Decoder> {
    config.refuse(&["scale_attn_by_inverse_layer_idx"])?;
    let config = config.with_aliases(&[
        ("hidden_act", "activation_function"),
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
        ("rms_norm_eps", "layer_norm_epsilon"),
    ]);
    let inner = config.optional_size("n_inner")?.unwrap_or(4 * config.size("hidden_size")?);
    let config = config
        .without(&["intermediate_size"])
        .with_defaults(&[("intermediate_size", inner), ("max_position_embeddings", 1024)])
        .with_defaults(&[("hidden_act", "gelu_new")])
        .with_defaults(&[("rms_norm_eps", 1e-5)])
        .with_defaults(&[("tie_word_embeddings", true)]);

    let mut family = Family::default();
    (family.norm, family.positions) = (NormKind::Layer, Positions::Learned("wpe"));
    (family.qkv_bias, family.output_bias, family.mlp_bias) = (true, true, true);
    family.attention_scale = (config.get("scale_attn_weights")? == Some(false)).then_some(1.0);
    let names = &mut family.names;
    (names.base, names.embedding, names.layers, names.final_norm) = ("transformer.", "wte", "h", "ln_f");
    (names.attention_norm, names.qkv, names.output) = ("ln_1", Qkv::Stacked("attn.c_attn"), "attn.c_proj");
    (names.mlp_norm, names.up, names.down) = ("ln_2", Up::Plain("mlp.c_fc"), "mlp.c_proj");
    (names.ignored, names.transposed) = (&["attn.bias", "attn.masked_bias"], true);
    Decoder::parse(&config, family)
}
