//! What a branch loads itself from.

use std::cell::RefCell;
use std::ops::Range;

use opsel_ops::{Error, Op, Result, Shape, Site, Weight};

use super::{Decoder, Names, Needs, NormKind};
use crate::{CausalConvolution, LayerState, Linear, Loader, Norm, Rope, RopeConfig, Stored};

/// What all the scopes of one load share.
pub(super) struct Load<'a> {
    pub decoder: &'a Decoder,
    pub loader: &'a Loader<'a>,
    /// As this checkpoint spells them.
    pub names: Names,
    /// Whether the weight of one of the family's norms is one more than what is stored.
    pub adds_one: bool,
    /// What each branch has declared, two for each layer.
    pub memory: Vec<Needs>,
    pub ropes: RefCell<Vec<(RopeConfig, Rope)>>,
}

/// A branch's place in the model. Its methods take names within the layer: the module `self_attn.q_proj` of layer 3 is
/// read from `model.layers.3.self_attn.q_proj`, and called at the site `layers.3.q_proj`.
pub struct Scope<'a> {
    load: &'a Load<'a>,
    sites: String,
    modules: String,
    /// An index of the load's `memory`.
    branch: usize,
}

/// A projection on the host, which can be cut up before a device gets it.
#[derive(Clone, Debug)]
pub struct Projection {
    weight: Stored,
    /// A column, so that both parts have a row for each output.
    bias: Option<Stored>,
}

impl Projection {
    /// The projection to these of its outputs, in this order.
    pub fn outputs(&self, outputs: impl IntoIterator<Item = usize>) -> Result<Self> {
        let outputs = Vec::from_iter(outputs);
        let pick = |part: &Stored| part.pick_rows(outputs.iter().copied());
        Ok(Self { weight: pick(&self.weight)?, bias: self.bias.as_ref().map(pick).transpose()? })
    }

    /// The inputs that cannot be cut apart, as [`Stored::grain`] says.
    pub fn grain(&self) -> usize {
        self.weight.grain()
    }

    /// Cuts its outputs, which repeat parts of these sizes, into a projection for each part. With `[head_dim, head_dim]`
    /// one gets the first half of each head, and the other the second.
    pub fn split<const N: usize>(&self, sizes: [usize; N]) -> Result<[Self; N]> {
        let (run, all): (usize, _) = (sizes.iter().sum(), self.weight.shape().rows());
        if !all.is_multiple_of(run) {
            return Err(self.weight.error(&format!("cannot be cut into runs of {sizes:?} rows")));
        }
        let part = |index: usize| {
            let starts = (sizes[..index].iter().sum::<usize>()..all).step_by(run);
            self.outputs(starts.flat_map(|start| start..start + sizes[index]))
        };
        let parts = (0..N).map(part).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| parts[index].clone()))
    }
}

impl<'a> Scope<'a> {
    pub(super) fn new(load: &'a Load<'a>, sites: String, modules: String, branch: usize) -> Self {
        Self { load, sites, modules, branch }
    }

    /// The scope of a part of the branch, whose sites start with `site` and whose modules lie in `module`. Either may
    /// be empty.
    pub fn within(&self, site: &str, module: &str) -> Self {
        let extended = |prefix: &str, name: &str| format!("{prefix}{name}{}", if name.is_empty() { "" } else { "." });
        Self { sites: extended(&self.sites, site), modules: extended(&self.modules, module), ..*self }
    }

    /// The loader, which takes full names.
    pub fn loader(&self) -> &'a Loader<'a> {
        self.load.loader
    }

    /// The width of the branch's input and of its output.
    pub fn hidden_size(&self) -> usize {
        self.load.decoder.hidden_size
    }

    /// The epsilon of the model's norms.
    pub fn epsilon(&self) -> f32 {
        self.load.decoder.epsilon
    }

    /// The family's names.
    pub fn names(&self) -> &'a Names {
        &self.load.names
    }

    /// The full name of a module or a tensor.
    pub fn module(&self, module: &str) -> String {
        format!("{}{module}", self.modules)
    }

    /// The full name of a site, which is named for the last part of its module.
    pub fn site_name(&self, module: &str) -> String {
        format!("{}{}", self.sites, module.rsplit('.').next().unwrap_or(module))
    }

    /// What comes before the names of its sites, for a block that names its own.
    pub fn site_prefix(&self) -> &str {
        self.sites.trim_end_matches('.')
    }

    /// Interns a place that calls `O`.
    pub fn site<O: Op>(&self, name: &str) -> Result<Site<O>> {
        self.loader().site(self.site_name(name))
    }

    /// The one-dimensional tensor of this name.
    pub fn vector(&self, tensor: &str, len: usize) -> Result<Weight> {
        self.loader().vector(&self.module(tensor), len)
    }

    /// The projection of `module` on the host, with its `.bias` if it should have one.
    pub fn projection(&self, module: &str, inputs: usize, outputs: usize, has_bias: bool) -> Result<Projection> {
        let (loader, module) = (self.loader(), self.module(module));
        let weight = match self.names().transposed {
            true => loader.stored_matrix(&module, Shape::new(inputs, outputs))?.transposed()?,
            false => loader.stored_matrix(&module, Shape::new(outputs, inputs))?,
        };
        let bias = has_bias.then(|| loader.stored(&format!("{module}.bias"), &[outputs])?.transposed());
        Ok(Projection { weight, bias: bias.transpose()? })
    }

    /// Puts a projection on the device. Every projection of a built-in branch passes here.
    pub fn linear_of(&self, site: &str, projection: &Projection) -> Result<Linear> {
        let bias = projection.bias.as_ref().map(Stored::transposed).transpose()?;
        self.loader().linear_of(&self.site_name(site), &projection.weight, bias.as_ref())
    }

    /// The projection of `module` from the hidden size to `outputs` features.
    pub fn input(&self, module: &str, outputs: usize, has_bias: bool) -> Result<Linear> {
        self.linear_of(module, &self.projection(module, self.hidden_size(), outputs, has_bias)?)
    }

    /// The branch's last projection, from `inputs` features back to the hidden size.
    pub fn output(&self, site: &str, module: &str, inputs: usize, has_bias: bool) -> Result<Linear> {
        self.linear_of(site, &self.projection(module, inputs, self.hidden_size(), has_bias)?)
    }

    /// This rank's share of `features`, which are best cut only every `grain`.
    pub fn own_features(&self, features: usize, grain: usize) -> Result<Range<usize>> {
        let too_few = || self.error(&format!("has {features} inner features, which are too few"));
        self.loader().share().features(features, grain).ok_or_else(too_few)
    }

    /// A branch's last projection, of which this rank has only these `inputs`. It holds the sum over the ranks.
    pub fn summed_output(&self, site: &str, projection: &Projection, inputs: Range<usize>) -> Result<Linear> {
        let own = Projection { weight: projection.weight.own_columns(inputs)?, bias: projection.bias.clone() };
        let reduction = self.loader().reduction(&format!("{}.sum", self.site_name(site)), own.weight.shape().rows())?;
        Ok(self.linear_of(site, &own)?.summed(reduction))
    }

    /// A norm of the family's kind over `len` features.
    pub fn norm(&self, module: &str, len: usize) -> Result<Norm> {
        match self.load.decoder.family.norm {
            NormKind::Layer => {
                self.loader().layer_norm(&self.site_name(module), &self.module(module), len, self.epsilon())
            }
            _ => self.rms_norm(module, len),
        }
    }

    /// An RMS norm over each group of `len` features, which adds one to its weight if the family's norms do.
    pub fn rms_norm(&self, module: &str, len: usize) -> Result<Norm> {
        let mut weight = self.loader().stored(&format!("{}.weight", self.module(module)), &[len])?;
        if self.load.adds_one {
            weight = weight.scaled(1.0, 1.0)?;
        }
        self.loader().norm_of(&self.site_name(module), &weight, self.epsilon())
    }

    /// An RMS norm over each group of `len` features, with its weight as it is stored in any family.
    pub fn plain_norm(&self, module: &str, len: usize, epsilon: f32) -> Result<Norm> {
        self.loader().norm(&self.site_name(module), &self.module(module), len, epsilon)
    }

    /// The rotation that the branch has declared. Layers with equal configs share one.
    pub fn rope(&self, config: &RopeConfig) -> Result<Rope> {
        let ropes = &mut *self.load.ropes.borrow_mut();
        if let Some((_, rope)) = ropes.iter().find(|(known, _)| known == config) {
            return Ok(rope.clone());
        }
        let rope = self.loader().rope(config)?;
        ropes.push((config.clone(), rope.clone()));
        Ok(rope)
    }

    /// The index of the branch's cache in [`Pass::caches`](super::Pass::caches), and for [`Loader::attention`].
    pub fn kv_layer(&self) -> Result<usize> {
        self.kv_layer_of_branch(self.branch).ok_or_else(|| self.error("declares no cache of keys and values"))
    }

    /// The same for the cache that the token mixer of an earlier layer fills.
    pub fn kv_layer_of(&self, layer: usize) -> Result<usize> {
        let index = (layer < self.branch / 2).then(|| self.kv_layer_of_branch(2 * layer)).flatten();
        index.ok_or_else(|| self.error(&format!("reads the cache of layer {layer}, which has not filled one by then")))
    }

    /// The state that the branch declared in this place among its own.
    pub fn state(&self, state: usize) -> Result<LayerState> {
        self.loader().state(self.state_layer(state)?)
    }

    /// The depthwise convolution of `module`, whose `state` must be `[width - 1, channels]`.
    pub fn convolution(&self, module: &str, state: usize, silu: bool) -> Result<CausalConvolution> {
        let (layer, tensor) = (self.state_layer(state)?, format!("{}.weight", self.module(module)));
        let shape = self.load.memory[self.branch].states[state];
        let (channels, width) = (shape.cols(), shape.rows() + 1);
        // MLX has the same values with the last two dimensions swapped.
        let is_mlx = matches!(self.loader().dims(&tensor), Some([_, _, 1]));
        let weight =
            self.loader().stored(&tensor, &if is_mlx { [channels, width, 1] } else { [channels, 1, width] })?;
        self.loader().causal_conv(&self.site_name(module), &weight.reshaped(Shape::new(channels, width))?, silu, layer)
    }

    fn kv_layer_of_branch(&self, branch: usize) -> Option<usize> {
        let memory = &self.load.memory;
        memory[branch].kv.map(|_| memory[..branch].iter().flat_map(|needs| needs.kv).count())
    }

    fn state_layer(&self, state: usize) -> Result<usize> {
        let memory = &self.load.memory;
        if state >= memory[self.branch].states.len() {
            return Err(self.error(&format!("declares no state {state}")));
        }
        Ok(memory[..self.branch].iter().map(|needs| needs.states.len()).sum::<usize>() + state)
    }

    pub(super) fn error(&self, problem: &str) -> Error {
        Error::input(format!("the branch at {} {problem}", self.site_prefix()))
    }
}
