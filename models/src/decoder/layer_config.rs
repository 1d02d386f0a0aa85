//! One layer's part of the config, and the built-in branches that it describes.

use opsel_ops::Result;

use super::mixers::{Attention, QkNorm};
use super::mlps::{Dense, Mlp, Sparse};
use super::{Family, Positions, Up};
use crate::blocks::Activation;
use crate::{Config, RopeConfig};

/// The layer that [`Decoder::parse_with`](super::Decoder::parse_with) asks for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerConfig<'a> {
    /// The model's config.
    pub config: &'a Config,
    /// Its place among the layers.
    pub index: usize,
    /// Its entry in `layer_types`. Without that key it is `full_attention` or `sliding_attention`, by the family's rule.
    pub kind: &'a str,
    pub(super) family: &'a Family,
    pub(super) window: Option<usize>,
    pub(super) stated_positions: usize,
}

impl<'a> LayerConfig<'a> {
    /// The same layer read from another config, for a layer whose sizes are its own.
    pub fn with_config(&self, config: &'a Config) -> Self {
        Self { config, ..*self }
    }

    /// Llama's attention, as the [`Family`] changes it. It refuses a layer of any other kind than the two of attention.
    pub fn attention(&self) -> Result<Attention> {
        let (config, family) = (self.config, self.family);
        let heads = config.size("num_attention_heads")?;
        let head_dim = self.head_dim(heads)?;
        Ok(Attention {
            heads,
            head_dim,
            window: self.window()?,
            rope: if matches!(family.positions, Positions::Learned(_)) { None } else { Some(self.rope(head_dim)?) },
            kv_heads: self.kv_heads(heads)?,
            qkv_bias: family.qkv_bias,
            output_bias: family.output_bias,
            qk_norm: family.qk_norm.then_some(QkNorm::EachHead),
            scale: family.attention_scale.map(|scale| scale as f32),
            f32_kv: family.f32_kv,
            soft_cap: None,
            sinks: None,
            scale_by_position: None,
            gated: false,
            value_norm: false,
            keys_as_values: false,
            kv_of: None,
        })
    }

    /// Llama's MLP, or the family's mixture where this layer has it.
    pub fn mlp(&self) -> Result<Mlp> {
        let experts = self.family.experts.as_ref().filter(|experts| !experts.dense_layers.contains(&self.index));
        match (experts, Activation::parse(self.config)?) {
            (None, _) => self.dense(self.config.size("intermediate_size")?).map(Mlp::Dense),
            (Some(experts), Activation::Silu) => {
                Ok(Mlp::Sparse(Box::new(Sparse::parse(self.config, experts.clone())?)))
            }
            (Some(_), _) => Activation::refuse(self.config, "this architecture's experts support only SiLU"),
        }
    }

    /// An MLP of this inner size, with the family's names and biases and the config's activation.
    pub fn dense(&self, inner: usize) -> Result<Dense> {
        let Family { names, mlp_bias, .. } = self.family;
        let gelu = match Activation::parse(self.config)? {
            Activation::Gelu(form) => Some(form),
            _ if matches!(names.up, Up::Plain(_)) => {
                return Activation::refuse(self.config, "an MLP with no gate supports only GELU");
            }
            _ => None,
        };
        Ok(Dense { inner, gelu, bias: *mlp_bias, up: names.up, down: names.down })
    }

    /// The layer's rotation, for heads of `head_dim` features.
    pub fn rope(&self, head_dim: usize) -> Result<RopeConfig> {
        let (config, may_be_partial) = (self.config, self.family.positions != Positions::Rope);
        let read = |config| RopeConfig::read(config, Some(self.kind), may_be_partial, head_dim, self.stated_positions);
        let Some(theta) = self.family.sliding_rope_theta else { return read(config) };
        if let Some(parameters) = config.section("rope_parameters")? {
            parameters.section(self.kind)?.ok_or_else(|| parameters.missing(self.kind))?;
        }
        let unscaled = config.without(&["rope_scaling", "rope_theta"]).with_defaults(&[("rope_theta", theta)]);
        read(if self.kind == "sliding_attention" { &unscaled } else { config })
    }

    /// The layer's window. It refuses a layer that is not attention.
    pub(super) fn window(&self) -> Result<Option<usize>> {
        let refuse = |problem| Err(self.config.error("layer_types", format!("has {:?}, {problem}", self.kind)));
        match self.kind {
            "full_attention" => Ok(None),
            "sliding_attention" if self.window.is_some() => Ok(self.window),
            "sliding_attention" => refuse("but the model has no `sliding_window`"),
            _ => refuse("which is not among this architecture's supported types of layer"),
        }
    }

    fn head_dim(&self, heads: usize) -> Result<usize> {
        match (self.config.optional_size("head_dim")?, self.config.size("hidden_size")?) {
            (Some(head_dim), _) => Ok(head_dim),
            (None, hidden) if hidden.is_multiple_of(heads) => Ok(hidden / heads),
            (None, hidden) => Err(self.config.error(
                "num_attention_heads",
                format!("is {heads}, which does not divide the hidden size {hidden}, and no `head_dim` is given"),
            )),
        }
    }

    fn kv_heads(&self, heads: usize) -> Result<usize> {
        const KEY: &str = "num_key_value_heads";
        match self.config.optional_size(KEY)?.unwrap_or(heads) {
            kv_heads if heads.is_multiple_of(kv_heads) => Ok(kv_heads),
            found => {
                Err(self.config.error(KEY, format!("is {found}, which does not divide the {heads} attention heads")))
            }
        }
    }
}
