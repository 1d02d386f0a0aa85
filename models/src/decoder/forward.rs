//! The one forward pass of every family.

use opsel_ops::extended::{PositionEmbedding, PositionEmbeddingArgs, Scale, ScaleArgs, SoftCap, SoftCapArgs};
use opsel_ops::{Add, AddArgs, GatherRows, GatherRowsArgs, KvCache, Result, Site, Step, Tensor, Weight};

use super::layer_inputs::LoadedInputs;
use super::{Forward, Pass};
use crate::blocks::ResidualNorm;
use crate::{Linear, Loader, Model, Norm, TokenEmbedding};

pub(super) struct Loaded {
    pub embed_tokens: TokenEmbedding,
    pub embed_scale: Factor,
    pub embed_positions: Option<(Site<PositionEmbedding>, Weight, Site<Add>)>,
    pub layer_inputs: Option<LoadedInputs>,
    pub layers: Vec<LoadedLayer>,
    pub last_residual: Site<Add>,
    pub logit_rows: Site<GatherRows>,
    pub norm: Norm,
    pub lm_head: Linear,
    pub logit_scale: Factor,
    pub logit_cap: Option<(Site<SoftCap>, f32)>,
}

pub(super) struct LoadedLayer {
    /// The token mixer, the MLP, and the layer's own input if it has one.
    pub branches: Vec<LoadedBranch>,
    /// Adds the last of them, and scales the whole stream.
    pub scale: Option<(Site<Add>, Factor)>,
}

pub(super) struct LoadedBranch {
    pub input: Input,
    pub forward: Forward,
    pub output_norm: Option<Norm>,
    pub scale: Factor,
}

/// What a branch reads. Each of these also adds the branch before it to the stream.
pub(super) enum Input {
    /// The stream, through a norm.
    Normed(ResidualNorm),
    /// The stream as it is.
    Plain(Site<Add>),
    /// The stream without the branch before, through a norm of its own or else through that branch's.
    Beside(Option<Norm>, Site<Add>),
}

/// The residual stream. A branch is added to it only when the next norm is due, so that the two can be one call.
struct Stream {
    x: Tensor,
    last_branch: Option<Tensor>,
    last_input: Option<Tensor>,
}

impl Model for Loaded {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let mut stream = Stream { x: self.embed(step)?, last_branch: None, last_input: None };
        let layer_inputs = self.layer_inputs.as_ref().map(|inputs| inputs.forward(&stream.x, step)).transpose()?;
        for layer in &self.layers {
            for branch in &layer.branches {
                let input = branch.input.read(&mut stream)?;
                let pass = Pass { step, caches, stream: &stream.x, layer_inputs: layer_inputs.as_ref() };
                let mut output = (branch.forward)(input.as_ref().unwrap_or(&stream.x), &pass)?;
                if let Some(norm) = &branch.output_norm {
                    output = norm.forward(&output)?;
                }
                (stream.last_branch, stream.last_input) = (Some(branch.scale.times(output)?), input);
            }
            if let Some((add, scale)) = &layer.scale {
                stream.add_last_branch(add)?;
                stream.x = scale.times(stream.x)?;
            }
        }
        stream.add_last_branch(&self.last_residual)?;
        (!step.logit_rows().is_empty()).then(|| self.logits(&stream.x, step)).transpose()
    }

    fn replay_key(&self, _: &Step) -> Option<u64> {
        Some(0)
    }
}

impl Loaded {
    fn embed(&self, step: &Step) -> Result<Tensor> {
        let x = self.embed_scale.times(self.embed_tokens.forward(step)?)?;
        let Some((embed, table, add)) = &self.embed_positions else { return Ok(x) };
        add.call(AddArgs::new(&x, &embed.call(PositionEmbeddingArgs::new(table, step))?))
    }

    fn logits(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let x = self.logit_rows.call(GatherRowsArgs::logit_rows(x, step))?;
        let logits = self.logit_scale.times(self.lm_head.forward(&self.norm.forward(&x)?)?)?;
        let Some((site, cap)) = &self.logit_cap else { return Ok(logits) };
        site.call(SoftCapArgs::new(&logits, *cap))
    }
}

impl Input {
    /// The branch's input, or `None` when that is the stream itself.
    fn read(&self, stream: &mut Stream) -> Result<Option<Tensor>> {
        match self {
            Self::Normed(norm) => norm.forward(&mut stream.x, stream.last_branch.take()).map(Some),
            Self::Plain(add) => stream.add_last_branch(add).map(|()| None),
            Self::Beside(norm, add) => {
                let own = norm.as_ref().map(|norm| norm.forward(&stream.x)).transpose()?;
                stream.add_last_branch(add).map(|()| own.or(stream.last_input.take()))
            }
        }
    }
}

impl Stream {
    fn add_last_branch(&mut self, add: &Site<Add>) -> Result<()> {
        if let Some(branch) = self.last_branch.take() {
            self.x = add.call(AddArgs::new(&self.x, &branch))?;
        }
        Ok(())
    }
}

/// One [`Scale`] call, or none for a model that lacks the factor.
#[derive(Default)]
pub(super) struct Factor(Option<(Site<Scale>, f32)>);

impl Factor {
    pub fn new(loader: &Loader<'_>, site: impl Into<String>, factor: Option<f64>) -> Result<Self> {
        factor.map(|factor| Ok((loader.site(site)?, factor as f32))).transpose().map(Self)
    }

    pub fn times(&self, x: Tensor) -> Result<Tensor> {
        let Some((site, factor)) = &self.0 else { return Ok(x) };
        site.call(ScaleArgs::new(&x, *factor))
    }
}
