//! LFM2: gated convolutions in most layers, and attention with norms of queries and keys in the rest.

use opsel_ops::Result;

use crate::decoder::mixers::ShortConv;
use crate::decoder::{Decoder, Family, Layer, Up, text_config};
use crate::{Config, register_architecture};

register_architecture!("Lfm2ForCausalLM", "lfm2", lfm2);
register_architecture!("Lfm2VlForConditionalGeneration", "lfm2_vl", |config| lfm2(&text_config(config, true)?));

fn lfm2(config: &Config) -> Result<Decoder> {
    // Liquid's own code reads these, and `transformers` assumes them.
    config.require("block_use_swiglu", true)?;
    config.require("use_pos_enc", true)?;
    let attending: Option<Vec<usize>> = config.get("full_attn_idxs")?;
    let kind = |index| if attending.as_ref().is_none_or(|it| it.contains(&index)) { "full_attention" } else { "conv" };
    let config = config
        .without(&["hidden_act", "rms_norm_eps"])
        .with_aliases(&[("rms_norm_eps", "norm_eps"), ("tie_word_embeddings", "tie_embedding")])
        .with_aliases(&[("intermediate_size", "block_ff_dim")])
        .with_defaults(&[("layer_types", Vec::from_iter((0..config.layers("num_hidden_layers")?).map(kind)))])
        .with_defaults(&[("num_key_value_heads", 8), ("max_position_embeddings", 128_000), ("conv_L_cache", 3)])
        .with_defaults(&[("rms_norm_eps", 1e-5), ("rope_theta", 1e6)])
        .with_defaults(&[("tie_word_embeddings", true), ("block_auto_adjust_ff_dim", true)]);
    let inner = inner_size(&config)?;

    let mut family = Family::default();
    family.qk_norm = true;
    let names = &mut family.names;
    (names.attention_norm, names.mlp_norm, names.final_norm) = ("operator_norm", "ffn_norm", "embedding_norm");
    (names.qk_norm, names.output) = (["self_attn.q_layernorm", "self_attn.k_layernorm"], "self_attn.out_proj");
    (names.up, names.down) = (Up::Gated(["feed_forward.w1", "feed_forward.w3"]), "feed_forward.w2");
    Decoder::parse_with(&config, family, |layer| match layer.kind {
        "conv" => Ok(Layer::new(ShortConv::parse(&config)?, layer.dense(inner)?)),
        _ => Ok(Layer::new(layer.attention()?, layer.dense(inner)?)),
    })
}

/// The stated size is that of an MLP with no gate, and two thirds of it have as many weights.
fn inner_size(config: &Config) -> Result<usize> {
    const FACTOR: &str = "block_ffn_dim_multiplier";
    let stated = config.size("intermediate_size")?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    // A factor of `null` also turns the rounding off.
    let inner = match if config.has(FACTOR) { config.positive(FACTOR)? } else { Some(1.0) } {
        Some(factor) => {
            let scaled = (factor * (2 * stated / 3) as f64) as u32;
            (scaled as usize).next_multiple_of(config.optional_size("block_multiple_of")?.unwrap_or(256))
        }
        None => 2 * stated / 3,
    };
    if inner == 0 { Err(config.error("intermediate_size", "leaves the MLP with no features")) } else { Ok(inner) }
}
