//! The decoder that every built-in family runs on. A [`Family`] says how one differs from Llama:
//!
//! ```
//! use opsel_models::Config;
//! use opsel_models::decoder::{Decoder, Family};
//!
//! fn llama_with_biases(config: &Config) -> opsel_ops::Result<Decoder> {
//!     let mut family = Family::default();
//!     family.qkv_bias = true;
//!     Decoder::parse(config, family)
//! }
//!
//! opsel_models::register_architecture!("BiasedLlamaForCausalLM", "biased_llama", llama_with_biases);
//! ```

mod config;
mod family;
mod load;
mod spec;

use opsel_ops::extended::{PositionEmbedding, PositionEmbeddingArgs, Scale, ScaleArgs};
use opsel_ops::{Add, AddArgs, GatherRows, GatherRowsArgs, KvCache, Result, Site, Step, Tensor, Weight};

use crate::blocks::{ResidualNorm, SelfAttention};
use crate::{Architecture, Linear, Loader, Model, ModelSpec, Norm, TokenEmbedding};
pub use config::Decoder;
pub use family::{Experts, Family, Names, NormKind, Positions, Qkv, Residual, Up, Windows};

impl Architecture for Decoder {
    fn spec(&self) -> ModelSpec {
        spec::of(self)
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        Ok(Box::new(load::model(self, loader)?))
    }
}

struct Loaded {
    embed_tokens: TokenEmbedding,
    embed_scale: Option<(Site<Scale>, f32)>,
    embed_positions: Option<(Site<PositionEmbedding>, Weight, Site<Add>)>,
    layers: Vec<Layer>,
    last_residual: Site<Add>,
    logit_rows: Site<GatherRows>,
    norm: Norm,
    lm_head: Linear,
}

struct Layer {
    input_norm: ResidualNorm,
    attention: SelfAttention,
    attention_output_norm: Option<Norm>,
    mlp_input: MlpInput,
    mlp: Mlp,
    mlp_output_norm: Option<Norm>,
}

enum MlpInput {
    /// The stream once attention is added to it.
    After(ResidualNorm),
    /// The stream before that, through its own norm or attention's.
    Beside(Option<Norm>, Site<Add>),
}

/// The forward pass of any kind of MLP.
type Mlp = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

impl Model for Loaded {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let (mut x, mut branch) = (self.embed(step)?, None);
        for (layer, cache) in self.layers.iter().zip(caches) {
            branch = Some(layer.forward(&mut x, branch, cache, step)?);
        }
        if let Some(branch) = branch {
            x = self.last_residual.call(AddArgs::new(&x, &branch))?;
        }
        if step.logit_rows().is_empty() {
            return Ok(None);
        }
        let x = self.logit_rows.call(GatherRowsArgs::logit_rows(&x, step))?;
        self.lm_head.forward(&self.norm.forward(&x)?).map(Some)
    }

    fn replay_key(&self, _: &Step) -> Option<u64> {
        Some(0)
    }
}

impl Loaded {
    fn embed(&self, step: &Step) -> Result<Tensor> {
        let mut x = self.embed_tokens.forward(step)?;
        if let Some((scale, factor)) = &self.embed_scale {
            x = scale.call(ScaleArgs::new(&x, *factor))?;
        }
        if let Some((embed, table, add)) = &self.embed_positions {
            x = add.call(AddArgs::new(&x, &embed.call(PositionEmbeddingArgs::new(table, step))?))?;
        }
        Ok(x)
    }
}

impl Layer {
    /// Adds the last layer's `branch` and this one's attention to the stream `x`. Returns the MLP's branch, which is
    /// added together with the next norm.
    fn forward(&self, x: &mut Tensor, branch: Option<Tensor>, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let input = self.input_norm.forward(x, branch)?;
        let attended = normed(&self.attention_output_norm, self.attention.forward(&input, cache, step)?)?;
        let input = match &self.mlp_input {
            MlpInput::After(norm) => norm.forward(x, Some(attended))?,
            MlpInput::Beside(norm, add) => {
                let input = norm.as_ref().map_or(Ok(input), |norm| norm.forward(x))?;
                *x = add.call(AddArgs::new(x, &attended))?;
                input
            }
        };
        normed(&self.mlp_output_norm, (self.mlp)(&input)?)
    }
}

fn normed(norm: &Option<Norm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}
