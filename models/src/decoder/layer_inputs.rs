//! A small embedding of each token for each layer, which that layer adds as a third branch.

use std::f64::consts::FRAC_1_SQRT_2;

use opsel_ops::extended::{Gelu, GeluArgs, GeluForm, Scale, SliceColumns, SliceColumnsArgs};
use opsel_ops::{Add, AddArgs, Embedding, Error, Matmul, Result, Site, Step, Tensor};

use super::forward::{Factor, Input, LoadedBranch};
use super::{Decoder, Forward, NormKind, Scope};
use crate::{Linear, Norm, OpCounts, TokenEmbedding};

/// Gemma-4's embeddings for each layer, under its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerInputs {
    features: usize,
    form: GeluForm,
}

/// Gives `[tokens, layers * features]`, once in a pass.
pub(super) struct LoadedInputs {
    table: TokenEmbedding,
    projection: Linear,
    norm: Norm,
    add: Site<Add>,
    /// Of the table, of the projection and of their sum.
    scales: [Factor; 3],
}

impl LayerInputs {
    /// Each layer gets `features` values for a token, and gates them with a GELU of this form.
    pub fn new(features: usize, form: GeluForm) -> Self {
        Self { features, form }
    }

    pub(super) fn op_counts(layers: usize, norm: NormKind) -> OpCounts {
        let once = Norm::op_counts(norm).per_pass::<Embedding>(1).per_pass::<Matmul>(1).per_pass::<Scale>(3);
        let each = Norm::op_counts(norm).per_pass::<Matmul>(2).per_pass::<SliceColumns>(1).per_pass::<Gelu>(1);
        once.and(each.times(layers)).per_pass::<Add>(1 + layers)
    }

    pub(super) fn load(self, top: &Scope<'_>, decoder: &Decoder) -> Result<LoadedInputs> {
        const TABLE: &str = "embed_tokens_per_layer";
        let (loader, all) = (top.loader(), decoder.layers.len() * self.features);
        let scale = |of: &str, factor| Factor::new(loader, format!("per_layer_{of}_scale"), Some(factor));
        Ok(LoadedInputs {
            table: loader.embedding(TABLE, &top.module(TABLE), all)?,
            projection: top.input("per_layer_model_projection", all, false)?,
            norm: top.norm("per_layer_projection_norm", self.features)?,
            add: top.site("per_layer_sum")?,
            scales: [
                scale("embed", (self.features as f64).sqrt())?,
                scale("projection", (decoder.hidden_size as f64).sqrt().recip())?,
                scale("sum", FRAC_1_SQRT_2)?,
            ],
        })
    }

    pub(super) fn branch(self, scope: &Scope<'_>, layer: usize, add: Site<Add>) -> Result<LoadedBranch> {
        let Self { features, form } = self;
        let gate = scope.input("per_layer_input_gate", features, false)?;
        let (slice, gelu) = (scope.site::<SliceColumns>("input_slice")?, scope.site::<Gelu>("input_activation")?);
        let output = scope.output("per_layer_projection", "per_layer_projection", features, false)?;
        let forward: Forward = Box::new(move |x, pass| {
            let all = pass.layer_inputs.ok_or_else(|| Error::input("the pass has no inputs for each layer"))?;
            let own = slice.call(SliceColumnsArgs::new(all, layer * features..(layer + 1) * features))?;
            output.forward(&gelu.call(GeluArgs::new(&gate.forward(x)?, form).times(&own))?)
        });
        let output_norm = Some(scope.norm("post_per_layer_input_norm", scope.hidden_size())?);
        Ok(LoadedBranch { input: Input::Plain(add), forward, output_norm, scale: Factor::default() })
    }
}

impl LoadedInputs {
    pub fn forward(&self, embeddings: &Tensor, step: &Step) -> Result<Tensor> {
        let [of_table, of_projection, of_sum] = &self.scales;
        let rows = of_table.times(self.table.forward(step)?)?;
        let projected = self.norm.forward(&of_projection.times(self.projection.forward(embeddings)?)?)?;
        of_sum.times(self.add.call(AddArgs::new(&projected, &rows))?)
    }
}
