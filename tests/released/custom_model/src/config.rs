//! `config.json`, resolved with the defaults of `transformers`.

use opsel::models::{Config, RopeConfig};
use opsel::ops::Result;

#[derive(PartialEq)]
pub struct StableLmConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_positions: usize,
    pub epsilon: f32,
    pub rope: RopeConfig,
}

opsel::models::register_architecture!("StableLmForCausalLM", "stablelm", StableLmConfig::parse);

impl StableLmConfig {
    fn parse(config: &Config) -> Result<Self> {
        refuse_other_variants(config)?;
        let (hidden_size, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let kv_heads = config.size("num_key_value_heads")?;
        if !hidden_size.is_multiple_of(heads) || !heads.is_multiple_of(kv_heads) {
            let problem = "must divide `hidden_size`, and be a multiple of `num_key_value_heads`";
            return Err(config.error("num_attention_heads", problem));
        }
        let (head_dim, max_positions) =
            (hidden_size / heads, config.length("max_position_embeddings")?.unwrap_or(4096));
        Ok(Self {
            vocab_size: config.size("vocab_size")?,
            hidden_size,
            intermediate_size: config.size("intermediate_size")?,
            layers: config.layers("num_hidden_layers")?,
            heads,
            kv_heads,
            head_dim,
            max_positions,
            epsilon: config.positive("layer_norm_eps")?.unwrap_or(1e-5) as f32,
            rope: RopeConfig::parse(config, head_dim, max_positions)?,
        })
    }
}

/// What the model does not implement is refused, never ignored.
fn refuse_other_variants(config: &Config) -> Result<()> {
    let flags = [
        ("use_parallel_residual", true),
        ("use_qkv_bias", false),
        ("qk_layernorm", false),
        ("tie_word_embeddings", false),
    ];
    for (key, supported) in flags {
        if config.get(key)?.unwrap_or(false) != supported {
            return Err(config.error(key, format!("must be {supported}")));
        }
    }
    if config.get::<String>("hidden_act")?.is_some_and(|activation| activation != "silu") {
        return Err(config.error("hidden_act", "must be \"silu\""));
    }
    // Left out, it is 0.25 for this family.
    if config.positive("partial_rotary_factor")? != Some(1.0) {
        return Err(config.error("partial_rotary_factor", "must be 1"));
    }
    Ok(())
}
