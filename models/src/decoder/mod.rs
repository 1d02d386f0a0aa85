//! The decoder that every built-in family runs on. Each of its layers is a token mixer and an MLP.
//!
//! A [`Family`] says how the whole model differs from Llama:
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
//!
//! [`Decoder::parse_with`] also chooses each layer's two branches, from [`mixers`] and [`mlps`] or from any other type
//! that implements [`Branch`].

mod branch;
mod config;
mod family;
mod forward;
mod layer_config;
mod layer_inputs;
mod load;
pub mod mixers;
pub mod mlps;
mod scope;
mod spec;

use opsel_ops::{Error, Result};

use crate::{Architecture, Loader, Model, ModelSpec, OpCounts};
pub use branch::{Branch, Forward, Layer, Needs, Pass};
pub use config::{Decoder, text_config};
pub use family::{Experts, Family, Names, NormKind, Positions, Qkv, Residual, Up, Windows};
pub use layer_config::LayerConfig;
pub use layer_inputs::LayerInputs;
pub use scope::{Projection, Scope};

impl Architecture for Decoder {
    fn spec(&self) -> ModelSpec {
        spec::of(self)
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        Ok(Box::new(load::model(self, loader)?))
    }

    fn calls_when_split(&self) -> Result<OpCounts> {
        let branches = self
            .layers
            .iter()
            .enumerate()
            .flat_map(|(index, it)| it.branches.iter().map(move |any| (index, &any.branch)));
        branches.into_iter().try_fold(OpCounts::default(), |counts, (index, branch)| {
            let kind: String = format!("{branch:?}").chars().take_while(|letter| letter.is_alphanumeric()).collect();
            let refusal =
                || Error::input(format!("layer {index} has a {kind}, and only attention, MLPs and mixtures can be"));
            branch.calls_when_split().map(|own| counts.and(own)).ok_or_else(refusal)
        })
    }
}
