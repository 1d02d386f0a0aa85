//! The decoder's `config.json`, resolved as `transformers` resolves it.

use opsel_ops::Result;

use super::{Branch, Family, Layer, LayerConfig, Needs, Positions, Windows};
use crate::Config;

/// Settings that change the model. A family that implements one reads it, and takes it out of the config.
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
    pub(super) max_positions: usize,
    pub(super) epsilon: f32,
    pub(super) tied_head: bool,
    pub(super) layers: Vec<Layer>,
}

impl Decoder {
    /// Reads the keys of a Llama's config, with its defaults, and those of windows and experts if `family` has them.
    /// [`Config::with_defaults`] and [`Config::with_aliases`] give other defaults and spellings.
    ///
    /// It refuses each setting that it knows to change the model and that `family` does not have. Take one that you
    /// implement out of the config with [`Config::without`].
    pub fn parse(config: &Config, family: Family) -> Result<Self> {
        Self::parse_with(config, family, |layer| Ok(Layer::new(layer.attention()?, layer.mlp()?)))
    }

    /// The same, with each layer's token mixer and MLP chosen by `layer`.
    pub fn parse_with(
        config: &Config,
        family: Family,
        layer: impl Fn(&LayerConfig<'_>) -> Result<Layer>,
    ) -> Result<Self> {
        refuse_unimplemented(config, &family)?;
        let count = config.layers("num_hidden_layers")?;
        let hidden_size = config.size("hidden_size")?;
        let stated_positions = match family.positions {
            Positions::Learned(_) => config.size("max_position_embeddings")?,
            _ => config.length("max_position_embeddings")?.unwrap_or(2048),
        };
        let window = window(config, family.windows)?;
        let kinds = layer_types(config, family.windows, window.is_some(), count)?;
        let layers = kinds.iter().enumerate().map(|(index, kind)| {
            layer(&LayerConfig { config, family: &family, index, kind, window, stated_positions })
        });
        let mut decoder = Self {
            layers: layers.collect::<Result<_>>()?,
            vocab_size: config.size("vocab_size")?,
            hidden_size,
            max_positions: stated_positions,
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tied_head: config.flag("tie_word_embeddings")?,
            // The layers now hold these, so two spellings of one model are equal.
            family: Family { windows: Windows::Never, sliding_rope_theta: None, ..family },
        };
        let limits = decoder.needs().filter_map(|needs| Some(needs.rope?.0.max_positions()));
        decoder.max_positions = limits.min().unwrap_or(stated_positions);
        Ok(decoder)
    }

    /// What each branch declares, in the order in which they run.
    pub(super) fn needs(&self) -> impl Iterator<Item = Needs> {
        self.layers.iter().flat_map(|layer| &layer.branches).map(|any| Branch::needs(&*any.branch))
    }
}

/// The config of the text model in a multimodal one, whose other parts text never passes. The head is tied if the
/// wrapper says so, or else its `text_config`, or else `tied_by_default`.
pub fn text_config(wrapper: &Config, tied_by_default: bool) -> Result<Config> {
    const TIED: &str = "tie_word_embeddings";
    let text = wrapper.section("text_config")?.ok_or_else(|| wrapper.missing("text_config"))?;
    let tied = wrapper.get(TIED)?.or(text.get(TIED)?).unwrap_or(tied_by_default);
    Ok(text.without(&[TIED]).with_defaults(&[(TIED, tied)]))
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

/// The window of the layers that have one.
fn window(config: &Config, rule: Windows) -> Result<Option<usize>> {
    const KEY: &str = "sliding_window";
    match rule {
        Windows::Never if config.get("use_sliding_window")? == Some(false) => Ok(None),
        Windows::Never if config.value(KEY).is_some() => {
            Err(config.error(KEY, "is set, but this architecture has no window; MistralForCausalLM has one"))
        }
        Windows::AllButEvery(2..) => config.length(KEY)?.ok_or_else(|| config.missing(KEY)).map(Some),
        _ => config.length(KEY),
    }
}

fn layer_types(config: &Config, rule: Windows, has_window: bool, layers: usize) -> Result<Vec<String>> {
    let slides = |index: usize| match rule {
        Windows::Never => false,
        Windows::From(first) => index >= first,
        Windows::AllButEvery(run) => !(index + 1).is_multiple_of(run),
    };
    let by_rule = |index| if has_window && slides(index) { "sliding_attention" } else { "full_attention" }.to_owned();
    match config.get::<Vec<String>>("layer_types")? {
        None => Ok((0..layers).map(by_rule).collect()),
        Some(types) if types.len() == layers => Ok(types),
        Some(types) => Err(config.error("layer_types", format!("has {} entries for {layers} layers", types.len()))),
    }
}
