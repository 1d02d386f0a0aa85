//! SmolLM3: Llama with no RoPE in some layers, which may have a window instead.

use opsel_ops::Result;

use crate::decoder::{Decoder, Family, Layer, Windows};
use crate::{Config, register_architecture};

register_architecture!("SmolLM3ForCausalLM", "smollm3", smollm3);

fn smollm3(config: &Config) -> Result<Decoder> {
    let (layers, every) = (config.layers("num_hidden_layers")?, config.optional_size("no_rope_layer_interval")?);
    // Despite its name, the list has a 1 for each layer that does have RoPE.
    let turns: Vec<bool> = match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(list) if list.len() >= layers => list[..layers].iter().map(|&entry| entry != 0).collect(),
        Some(_) => return Err(config.error("no_rope_layers", format!("has too few entries for {layers} layers"))),
        None => (1..=layers).map(|count| !count.is_multiple_of(every.unwrap_or(4))).collect(),
    };
    let slides = config.flag("use_sliding_window")? && config.length("sliding_window")?.is_some();
    let kinds = turns.iter().map(|&turns| if slides && !turns { "sliding_attention" } else { "full_attention" });
    let config = (config.without(&["no_rope_layers"]).with_defaults(&[("layer_types", Vec::from_iter(kinds))]))
        .with_defaults(&[("num_key_value_heads", 4), ("max_position_embeddings", 32_768), ("rope_theta", 2_000_000)])
        .with_defaults(&[("tie_word_embeddings", true), ("use_sliding_window", false)]);

    let mut family = Family::default();
    family.qkv_bias = config.flag("attention_bias")?;
    (family.output_bias, family.mlp_bias) = (family.qkv_bias, config.flag("mlp_bias")?);
    family.windows = if slides { Windows::From(0) } else { Windows::Never };
    Decoder::parse_with(&config, family, |layer| {
        let mut attention = layer.attention()?;
        attention.rope = attention.rope.filter(|_| turns[layer.index]);
        Ok(Layer::new(attention, layer.mlp()?))
    })
}
