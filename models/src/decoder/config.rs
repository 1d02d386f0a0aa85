//! The dense decoder's `config.json`, resolved with the defaults of `transformers`.

use opsel_ops::Result;

use crate::{Config, RopeConfig};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Family {
    Llama,
    Mistral,
    Qwen3,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_positions: usize,
    pub rms_norm_eps: f32,
    pub rope: RopeConfig,
    pub window: Option<usize>,
    pub qk_norm: bool,
    pub tied_head: bool,
}

impl DecoderConfig {
    pub fn parse(config: &Config, family: Family) -> Result<Self> {
        refuse_unimplemented(config)?;
        let layers = config.layers("num_hidden_layers")?;
        let hidden_size = config.size("hidden_size")?;
        let heads = config.size("num_attention_heads")?;
        let head_dim = head_dim(config, family, hidden_size, heads)?;
        let max_positions = config.length("max_position_embeddings")?.unwrap_or(match family {
            Family::Llama => 2048,
            Family::Mistral => 131_072,
            Family::Qwen3 => 32_768,
        });
        let rope = RopeConfig::parse(config, head_dim, max_positions)?;
        Ok(Self {
            vocab_size: config.size("vocab_size")?,
            hidden_size,
            intermediate_size: config.size("intermediate_size")?,
            layers,
            heads,
            kv_heads: kv_heads(config, family, heads)?,
            head_dim,
            max_positions: rope.max_positions(),
            rms_norm_eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope,
            window: window(config, family)?,
            qk_norm: family == Family::Qwen3,
            tied_head: config.get("tie_word_embeddings")?.unwrap_or(false),
        })
    }
}

fn refuse_unimplemented(config: &Config) -> Result<()> {
    for key in ["attention_bias", "mlp_bias"] {
        if config.get(key)? == Some(true) {
            return Err(config.error(key, "is true, but biases are not supported"));
        }
    }
    match config.get::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(config.error("hidden_act", format!("is {other:?}, but only \"silu\" is supported"))),
    }
}

fn head_dim(config: &Config, family: Family, hidden_size: usize, heads: usize) -> Result<usize> {
    match config.optional_size("head_dim")? {
        Some(head_dim) => Ok(head_dim),
        None if family == Family::Qwen3 => Ok(128),
        None if hidden_size.is_multiple_of(heads) => Ok(hidden_size / heads),
        None => Err(config.error(
            "num_attention_heads",
            format!("is {heads}, which does not divide `hidden_size` {hidden_size}, and no `head_dim` is given"),
        )),
    }
}

fn kv_heads(config: &Config, family: Family, heads: usize) -> Result<usize> {
    const KEY: &str = "num_key_value_heads";
    let (kv_heads, source) = match (config.optional_size(KEY)?, family) {
        (Some(kv_heads), _) => (kv_heads, "is"),
        (None, Family::Mistral) if !config.has(KEY) => (8, "is absent and defaults to"),
        (None, Family::Qwen3) if !config.has(KEY) => (32, "is absent and defaults to"),
        (None, _) => return Ok(heads),
    };
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            config.error(KEY, format!("{source} {kv_heads}, which does not divide the {heads} attention heads"))
        );
    }
    Ok(kv_heads)
}

fn window(config: &Config, family: Family) -> Result<Option<usize>> {
    const KEY: &str = "sliding_window";
    let stated = || if config.has(KEY) { config.length(KEY) } else { Ok((family != Family::Llama).then_some(4096)) };
    let window = match (family, config.get("use_sliding_window")?) {
        (Family::Mistral, _) => stated()?,
        (Family::Llama, None | Some(true)) if stated()?.is_some() => {
            return Err(config.error(KEY, "is set, but Llama has no window; a windowed model is MistralForCausalLM"));
        }
        (Family::Qwen3, Some(true)) if stated()?.is_some() => {
            return Err(config.error("use_sliding_window", "is true, but a sliding_window is not supported for Qwen3"));
        }
        (Family::Llama | Family::Qwen3, _) => None,
    };

    let uniform = if window.is_some() { "sliding_attention" } else { "full_attention" };
    let layer_types: Vec<String> = config.get("layer_types")?.unwrap_or_default();
    if let Some(other) = layer_types.iter().find(|&kind| kind != uniform) {
        let problem = format!("has {other:?} where `{KEY}` means {uniform:?}; interleaved windows are not supported");
        return Err(config.error("layer_types", problem));
    }
    for key in ["interleaved_sliding_window", "sliding_window_pattern"] {
        if config.value(key).is_some() {
            return Err(config.error(key, "is set, but interleaved windows are not supported"));
        }
    }
    Ok(window)
}
