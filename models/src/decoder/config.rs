//! The decoder's `config.json`, resolved as `transformers` resolves it.

use opsel_ops::Result;
use opsel_ops::extended::GeluForm;

use super::{Family, Positions, Up, Windows};
use crate::{Config, RopeConfig};

/// Settings that change the model, and that no family of this decoder has.
const UNIMPLEMENTED: [&str; 12] = [
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "interleaved_sliding_window",
    "no_rope_layers",
    "per_layer_config",
    "rope_interleaved",
    "rope_traditional",
    "use_bidirectional_attention",
];

/// An architecture that data configure: its sizes come from the config, and its wiring from a [`Family`].
#[derive(Clone, Debug, PartialEq)]
pub struct Decoder {
    pub(super) family: Family,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) max_positions: usize,
    pub(super) epsilon: f32,
    pub(super) tied_head: bool,
    /// The different rotations among the layers.
    pub(super) ropes: Vec<RopeConfig>,
    pub(super) layers: Vec<LayerConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LayerConfig {
    pub window: Option<usize>,
    /// An index of `ropes`.
    pub rope: Option<usize>,
    pub mlp: MlpConfig,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MlpConfig {
    Silu { inner: usize },
    Gelu { inner: usize, form: GeluForm },
    Mixture { inner: usize, experts: usize, chosen: usize },
}

impl Decoder {
    /// Reads the keys of a Llama's config, with its defaults, and those of windows and experts if `family` has them.
    /// [`Config::with_defaults`] and [`Config::with_aliases`] give other defaults and spellings.
    ///
    /// It refuses each setting that it knows to change the model and that `family` does not have.
    pub fn parse(config: &Config, family: Family) -> Result<Self> {
        refuse_unimplemented(config, &family)?;
        let layers = config.layers("num_hidden_layers")?;
        let (hidden_size, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let head_dim = head_dim(config, hidden_size, heads)?;
        let stated_positions = match family.positions {
            Positions::Learned(_) => config.size("max_position_embeddings")?,
            _ => config.length("max_position_embeddings")?.unwrap_or(2048),
        };

        let (mut ropes, mut layer_configs) = (Vec::new(), Vec::new());
        for (index, window) in windows(config, family.windows, layers)?.into_iter().enumerate() {
            let rope = rope(config, &family, window.is_some(), head_dim, stated_positions)?.map(|rope| {
                ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
                    ropes.push(rope);
                    ropes.len() - 1
                })
            });
            layer_configs.push(LayerConfig { window, rope, mlp: mlp(config, &family, index)? });
        }
        Ok(Self {
            vocab_size: config.size("vocab_size")?,
            hidden_size,
            heads,
            kv_heads: kv_heads(config, heads)?,
            head_dim,
            max_positions: ropes.iter().map(RopeConfig::max_positions).min().unwrap_or(stated_positions),
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tied_head: config.flag("tie_word_embeddings")?,
            ropes,
            layers: layer_configs,
            // The layers now hold these, so two spellings of one model are equal.
            family: Family { windows: Windows::Never, sliding_rope_theta: None, ..family },
        })
    }
}

fn refuse_unimplemented(config: &Config, family: &Family) -> Result<()> {
    config.refuse(&UNIMPLEMENTED)?;
    let by_pattern = matches!(family.windows, Windows::AllButEvery(_)) || config.value("layer_types").is_some();
    let optional: [(bool, &[&str]); 6] = [
        (family.qkv_bias, &["attention_bias"]),
        (family.mlp_bias, &["mlp_bias"]),
        (family.attention_scale.is_some(), &["query_pre_attn_scalar"]),
        (family.sliding_rope_theta.is_some(), &["rope_local_base_freq"]),
        (!matches!(family.positions, Positions::Learned(_)), &["rope_scaling", "rope_parameters"]),
        (by_pattern, &["sliding_window_pattern"]),
    ];
    optional.iter().filter(|(has, _)| !has).try_for_each(|(_, keys)| config.refuse(keys))?;
    match config.get("is_causal")? {
        Some(false) => Err(config.error("is_causal", "is false, but only causal attention is supported")),
        _ => Ok(()),
    }
}

fn head_dim(config: &Config, hidden_size: usize, heads: usize) -> Result<usize> {
    match config.optional_size("head_dim")? {
        Some(head_dim) => Ok(head_dim),
        None if hidden_size.is_multiple_of(heads) => Ok(hidden_size / heads),
        None => Err(config.error(
            "num_attention_heads",
            format!("is {heads}, which does not divide the hidden size {hidden_size}, and no `head_dim` is given"),
        )),
    }
}

fn kv_heads(config: &Config, heads: usize) -> Result<usize> {
    const KEY: &str = "num_key_value_heads";
    match config.optional_size(KEY)?.unwrap_or(heads) {
        kv_heads if heads.is_multiple_of(kv_heads) => Ok(kv_heads),
        kv_heads => Err(config.error(KEY, format!("is {kv_heads}, which does not divide the {heads} attention heads"))),
    }
}

/// Each layer's window.
fn windows(config: &Config, rule: Windows, layers: usize) -> Result<Vec<Option<usize>>> {
    const KEY: &str = "sliding_window";
    let window = match rule {
        Windows::Never if config.get("use_sliding_window")? == Some(false) => None,
        Windows::Never if config.value(KEY).is_some() => {
            return Err(config.error(KEY, "is set, but this architecture has no window; MistralForCausalLM has one"));
        }
        Windows::AllButEvery(2..) => Some(config.length(KEY)?.ok_or_else(|| config.missing(KEY))?),
        _ => config.length(KEY)?,
    };
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        let slides = |index: usize| match rule {
            Windows::Never => false,
            Windows::From(first) => index >= first,
            Windows::AllButEvery(run) => !(index + 1).is_multiple_of(run),
        };
        return Ok((0..layers).map(|index| window.filter(|_| slides(index))).collect());
    };
    let refuse = |problem: String| Err(config.error("layer_types", problem));
    if types.len() != layers {
        return refuse(format!("has {} entries for {layers} layers", types.len()));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => Err(format!("has {kind:?}, but the model has no `{KEY}`")),
        _ => Err(format!("has {kind:?}; the supported types are full_attention and sliding_attention")),
    };
    types.iter().map(window_of).collect::<Result<_, _>>().or_else(refuse)
}

fn rope(config: &Config, family: &Family, slides: bool, head_dim: usize, limit: usize) -> Result<Option<RopeConfig>> {
    if matches!(family.positions, Positions::Learned(_)) {
        return Ok(None);
    }
    let layer_type = if slides { "sliding_attention" } else { "full_attention" };
    let read =
        |config| RopeConfig::read(config, Some(layer_type), family.positions != Positions::Rope, head_dim, limit);
    let Some(theta) = family.sliding_rope_theta else { return read(config).map(Some) };
    if let Some(parameters) = config.section("rope_parameters")? {
        parameters.section(layer_type)?.ok_or_else(|| parameters.missing(layer_type))?;
    }
    let unscaled = config.without(&["rope_scaling", "rope_theta"]).with_defaults(&[("rope_theta", theta)]);
    read(if slides { &unscaled } else { config }).map(Some)
}

fn mlp(config: &Config, family: &Family, layer: usize) -> Result<MlpConfig> {
    const KEY: &str = "hidden_act";
    let activation = config.get::<String>(KEY)?.unwrap_or_else(|| "silu".to_owned());
    let refuse = |supported: &str| Err(config.error(KEY, format!("is {activation:?}, but {supported}")));
    let form = match activation.as_str() {
        "silu" | "swish" => None,
        "gelu" | "gelu_python" => Some(GeluForm::Exact),
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => Some(GeluForm::Tanh),
        _ => return refuse("only SiLU and the exact and tanh forms of GELU are supported"),
    };
    let is_mixture = family.experts.as_ref().is_some_and(|experts| !experts.dense_layers.contains(&layer));
    match form {
        Some(_) if is_mixture => refuse("experts support only SiLU"),
        Some(form) => Ok(MlpConfig::Gelu { inner: config.size("intermediate_size")?, form }),
        None if is_mixture => mixture(config),
        None if matches!(family.names.up, Up::Plain(_)) => refuse("an MLP with no gate supports only GELU"),
        None => Ok(MlpConfig::Silu { inner: config.size("intermediate_size")? }),
    }
}

fn mixture(config: &Config) -> Result<MlpConfig> {
    let (experts, chosen) = (config.size("num_local_experts")?, config.size("num_experts_per_tok")?);
    if chosen > experts {
        return Err(config.error("num_experts_per_tok", format!("is {chosen}, but there are {experts} experts")));
    }
    let inner = config.optional_size("moe_intermediate_size")?.map_or_else(|| config.size("intermediate_size"), Ok)?;
    Ok(MlpConfig::Mixture { inner, experts, chosen })
}
