//! Gemma-3's text model: Gemma-2 with norms of queries and keys in place of the caps, and local layers with a RoPE of
//! their own.

use opsel_ops::Result;

use super::gemma2::gemma;
use crate::decoder::{Decoder, Windows, text_config};
use crate::{Config, register_architecture};

register_architecture!("Gemma3ForCausalLM", "gemma3_text", text);
register_architecture!("Gemma3ForConditionalGeneration", "gemma3", |config| text(&text_config(config, true)?));

fn text(config: &Config) -> Result<Decoder> {
    let sizes = [("max_position_embeddings", 131_072), ("vocab_size", 262_208), ("rope_theta", 1_000_000)];
    let (config, mut family) = gemma(&config.with_defaults(&sizes))?;
    family.qk_norm = true;
    family.windows = Windows::AllButEvery(config.optional_size("sliding_window_pattern")?.unwrap_or(6));
    family.sliding_rope_theta = Some(config.positive("rope_local_base_freq")?.unwrap_or(1e4));
    Decoder::parse(&config, family)
}
