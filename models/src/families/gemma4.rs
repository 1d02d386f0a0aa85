//! Gemma-4's text model. Beyond Gemma-3, its global layers have heads of their own size, its last layers may read the
//! caches of earlier ones, each layer may have an embedding of its own, and a mixture may stand beside each MLP.

use opsel_ops::{Add, AddArgs, Result, RmsNorm};
use serde_json::{Value, json};

use super::gemma2::gemma;
use crate::blocks::{Activation, Mixture};
use crate::decoder::mlps::{Dense, Sparse};
use crate::decoder::{
    Branch, Decoder, Experts, Forward, Layer, LayerConfig, LayerInputs, Needs, NormKind, Scope, Windows, text_config,
};
use crate::{Config, OpCounts, register_architecture};

register_architecture!("Gemma4ForCausalLM", "gemma4_text", text);
register_architecture!("Gemma4ForConditionalGeneration", "gemma4", |config| text(&text_config(config, true)?));
register_architecture!("Gemma4UnifiedForCausalLM", "gemma4_unified_text", unified);
register_architecture!("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", |config| {
    unified(&text_config(config, true)?)
});

const FULL: &str = "full_attention";
const BIDIRECTIONAL: &str = "use_bidirectional_attention";
const PER_LAYER: &str = "hidden_size_per_layer_input";
const SHARED: &str = "num_kv_shared_layers";

/// The same model, with neither inputs for each layer nor a mixture.
fn unified(config: &Config) -> Result<Decoder> {
    config.refuse(&["enable_moe_block"])?;
    config.require(PER_LAYER, 0)?;
    text(&config.with_defaults(&[(PER_LAYER, 0), ("max_position_embeddings", 262_144), ("sliding_window", 1024)]))
}

fn text(stated: &Config) -> Result<Decoder> {
    // That only lets an image's tokens see each other.
    stated.require(BIDIRECTIONAL, "vision")?;
    stated.refuse(&["query_pre_attn_scalar", "rope_scaling"])?;
    let ropes = json!({
        "sliding_attention": {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    });
    let config = (stated.without(&[BIDIRECTIONAL, "final_logit_softcapping", "per_layer_config"]))
        .with_defaults(&[("max_position_embeddings", 131_072), ("num_hidden_layers", 30), ("sliding_window", 512)])
        .with_defaults(&[("vocab_size", 262_144), ("vocab_size_per_layer_input", 262_144), ("global_head_dim", 512)])
        .with_defaults(&[("rope_parameters", ropes)]);
    let (config, mut family) = gemma(&config)?;
    (family.norm, family.qk_norm, family.attention_scale) = (NormKind::Rms, true, Some(1.0));
    (family.windows, family.layer_scale) = (Windows::From(0), Some("layer_scalar"));
    family.logit_cap = stated.positive("final_logit_softcapping")?;
    family.layer_inputs = layer_inputs(&config)?;

    let kinds = layer_types(&config)?;
    let config = config.without(&["layer_types"]).with_defaults(&[("layer_types", kinds.clone())]);
    let with_caches = kinds.len().saturating_sub(config.get(SHARED)?.unwrap_or(0));
    Decoder::parse_with(&config, family, |layer| {
        let mut attention = layer.with_config(&head_sizes(stated, layer)?).attention()?;
        attention.value_norm = true;
        attention.keys_as_values = layer.kind == FULL && config.flag("attention_k_eq_v")?;
        let mut inner = config.size("intermediate_size")?;
        if layer.index >= with_caches {
            let last_alike = kinds[..with_caches].iter().rposition(|kind| kind == layer.kind);
            let none = || config.error(SHARED, format!("leaves no layer of {} with a cache", layer.kind));
            attention.kv_of = Some(last_alike.ok_or_else(none)?);
            inner *= 1 + usize::from(config.flag("use_double_wide_mlp")?);
        }
        Ok(match config.flag("enable_moe_block")? {
            true => Layer::new(attention, DenseAndSparse::parse(layer, inner)?),
            false => Layer::new(attention, layer.dense(inner)?),
        })
    })
}

/// `transformers` makes the last layer a global one, whatever the list says.
fn layer_types(config: &Config) -> Result<Vec<String>> {
    let by_rule = |count: usize| if count.is_multiple_of(6) { FULL } else { "sliding_attention" }.to_owned();
    let layers = config.layers("num_hidden_layers")?;
    let mut kinds: Vec<_> = config.get("layer_types")?.unwrap_or_else(|| (1..=layers).map(by_rule).collect());
    if kinds.len() != layers {
        return Err(config.error("layer_types", format!("has {} entries for {layers} layers", kinds.len())));
    }
    kinds[layers - 1] = FULL.to_owned();
    Ok(kinds)
}

/// The config with this layer's own heads. Published configs give those of all global layers in two keys, and
/// `transformers` saves a list by layer.
fn head_sizes(stated: &Config, layer: &LayerConfig<'_>) -> Result<Config> {
    const KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let mut config = layer.config.clone();
    if !stated.has("per_layer_config") && layer.kind == FULL {
        let has_own_heads = config.flag("attention_k_eq_v")?;
        let global = [(KEYS[0], "global_head_dim"), (KEYS[1], "num_global_key_value_heads")];
        return Ok(config.with_aliases(&global[..1 + usize::from(has_own_heads)]));
    }
    let Some(by_layer) = stated.section("per_layer_config")? else { return Ok(config) };
    for name in by_layer.keys() {
        let index: usize = name.parse().map_err(|_| by_layer.error(name, "is not the index of a layer"))?;
        let Some(own) = by_layer.section(name)?.filter(|_| index == layer.index) else { continue };
        if let Some(other) = own.keys().find(|key| !KEYS.contains(key)) {
            return Err(own.error(other, "is set, but only `head_dim` and `num_key_value_heads` may differ by layer"));
        }
        for key in own.keys() {
            config = config.without(&[key]).with_defaults(&[(key, Value::from(own.size(key)?))]);
        }
    }
    Ok(config)
}

fn layer_inputs(config: &Config) -> Result<Option<LayerInputs>> {
    if config.has(PER_LAYER) && config.get::<usize>(PER_LAYER)?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    config.require("vocab_size_per_layer_input", config.size("vocab_size")?)?;
    let Activation::Gelu(form) = Activation::parse(config)? else {
        return Err(config.error("hidden_act", "is not GELU, which the inputs of each layer need"));
    };
    Ok(Some(LayerInputs::new(config.optional_size(PER_LAYER)?.unwrap_or(256), form)))
}

/// The sum of an MLP and a mixture, each through a norm. The router and the experts have norms of their own before them.
#[derive(Debug, PartialEq)]
struct DenseAndSparse {
    dense: Dense,
    sparse: Sparse,
}

impl DenseAndSparse {
    fn parse(layer: &LayerConfig<'_>, inner: usize) -> Result<Self> {
        let aliases = [("num_local_experts", "num_experts"), ("num_experts_per_tok", "top_k_experts")];
        let mut layout = Experts::default();
        layout.module = "";
        layer.config.size("moe_intermediate_size")?;
        let mut sparse = Sparse::parse(&layer.config.with_aliases(&aliases), layout)?;
        (sparse.router, sparse.activation) = ("router.proj", Activation::parse(layer.config)?);
        Ok(Self { dense: layer.dense(inner)?, sparse })
    }
}

impl Branch for DenseAndSparse {
    fn needs(&self) -> Needs {
        let mixture = Mixture::op_counts(self.sparse.activation, false);
        self.dense.needs().and(mixture.per_pass::<RmsNorm>(4).per_pass::<Add>(1))
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        Some(self.dense.calls_when_split()?.and(self.sparse.calls_when_split()?))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (loader, hidden) = (scope.loader(), scope.hidden_size());
        let (dense, after_dense) = (self.dense.load(scope)?, scope.norm("post_feedforward_layernorm_1", hidden)?);
        let scale = loader.stored(&scope.module("router.scale"), &[hidden])?.scaled((hidden as f32).powf(-0.5), 0.0)?;
        let before_router = loader.norm_of(&scope.site_name("router_norm"), &scale, scope.epsilon())?;
        let before_experts = scope.norm("pre_feedforward_layernorm_2", hidden)?;
        let mixture = self.sparse.mixture(&scope.within("experts", ""))?;
        let mixture = mixture.with_scales(scope.vector("router.per_expert_scale", self.sparse.experts)?);
        let (after_experts, add) =
            (scope.norm("post_feedforward_layernorm_2", hidden)?, scope.site::<Add>("add_experts")?);
        Ok(Box::new(move |x, pass| {
            let dense = after_dense.forward(&dense(x, pass)?)?;
            let routed = before_router.forward(pass.stream)?;
            let sparse = mixture.forward_routed_by(&before_experts.forward(pass.stream)?, &routed)?;
            add.call(AddArgs::new(&dense, &after_experts.forward(&sparse)?))
        }))
    }
}
