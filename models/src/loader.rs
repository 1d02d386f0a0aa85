//! What an architecture builds its model from.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use opsel_ops::{Context, Error, ErrorKind, HostTensor, HostWeight, Op, Result, Shape, Site, Weight, WeightRole};

use crate::layers::WholeRows;
use crate::{
    Attention, Bias, CausalConvolution, Checkpoint, LayerState, Linear, Norm, Reduction, Rope, RopeConfig, RopePath,
    Share, Stored, TokenEmbedding,
};

/// Puts a checkpoint's weights on a device, checking each shape.
///
/// A `site` is the name that stats and reports give a call, such as `layers.3.q_proj`. A `module` is a tensor's name in
/// the checkpoint without its `.weight`.
pub struct Loader<'a> {
    context: &'a Context,
    checkpoint: &'a Checkpoint,
    rope_path: RopePath,
    /// Asked before each weight, so that a load whose work has been refused ends at once.
    proceed: &'a dyn Fn() -> Result<()>,
    dry: bool,
    read: RefCell<BTreeSet<String>>,
    ropes: RefCell<Vec<Rope>>,
    states: Vec<LayerState>,
    share: Share,
    cuts: RefCell<Cuts>,
}

/// What the load of one rank's share has come to.
#[derive(Default)]
pub(crate) struct Cuts {
    /// Its KV heads, by layer of the spec.
    pub kv_heads: BTreeMap<usize, usize>,
    /// What its collectives give the other ranks for each row of a pass.
    pub floats_to_peers: usize,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(
        context: &'a Context,
        checkpoint: &'a Checkpoint,
        rope_path: RopePath,
        proceed: &'a dyn Fn() -> Result<()>,
    ) -> Self {
        Self {
            context,
            checkpoint,
            rope_path,
            proceed,
            dry: false,
            share: Share::default(),
            cuts: RefCell::default(),
            read: RefCell::default(),
            ropes: RefCell::default(),
            states: checkpoint.spec().state_layers.iter().map(|_| LayerState::default()).collect(),
        }
    }

    /// For a load whose model will never run, and which therefore rearranges no large tensor.
    pub(crate) fn dry(self) -> Self {
        Self { dry: true, ..self }
    }

    pub(crate) fn with_share(self, share: Share) -> Self {
        Self { share, ..self }
    }

    /// The part of the model that is being loaded, which is all of it unless it is split over ranks.
    pub fn share(&self) -> Share {
        self.share
    }

    /// The device that is being loaded.
    pub fn context(&self) -> &Context {
        self.context
    }

    /// Interns a place that calls `O`.
    pub fn site<O: Op>(&self, site: impl Into<String>) -> Result<Site<O>> {
        self.context.site(site)
    }

    /// Whether the checkpoint stores a tensor of this full name.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.checkpoint.weights().tensors().get(name).is_some()
    }

    /// Whether it stores the matrix of `module`, dense or in any packed form.
    pub fn has_matrix(&self, module: &str) -> bool {
        self.checkpoint.weights().has_matrix(module)
    }

    /// The dimensions of the tensor of this full name, if it is stored.
    pub fn dims(&self, name: &str) -> Option<&[usize]> {
        self.checkpoint.weights().tensors().get(name).map(|tensor| &tensor.shape[..])
    }

    /// The matrix of `module`, dense or quantised as it is stored.
    pub fn matrix(&self, module: &str, shape: Shape, role: WeightRole) -> Result<Weight> {
        self.weight(&self.stored_matrix(module, shape)?, role)
    }

    /// The one-dimensional tensor of this full name.
    pub fn vector(&self, name: &str, len: usize) -> Result<Weight> {
        self.weight(&self.stored(name, &[len])?, WeightRole::Vector)
    }

    /// The dense tensor of this full name and any rank, on the host. A row is its last dimension.
    pub fn stored(&self, name: &str, dims: &[usize]) -> Result<Stored> {
        let tensor = self.checkpoint.weights().floats(name, dims, "", &mut self.read.borrow_mut())?;
        Ok(Stored { host: HostWeight::Dense(tensor), names: vec![name.to_owned()], dry: self.dry })
    }

    /// The matrix of `module` on the host, dense or quantised as it is stored.
    pub fn stored_matrix(&self, module: &str, shape: Shape) -> Result<Stored> {
        self.stack(module, None, shape)
    }

    /// The same for a module whose tensors stack `count` matrices, such as experts. They come one below the other.
    pub fn stored_matrices(&self, module: &str, count: usize, shape: Shape) -> Result<Stored> {
        self.stack(module, Some(count), shape)
    }

    fn stack(&self, module: &str, count: Option<usize>, shape: Shape) -> Result<Stored> {
        let host = self.checkpoint.weights().matrix(module, count, shape, &mut self.read.borrow_mut())?;
        let name = if self.has_tensor(module) { module.to_owned() } else { format!("{module}.weight") };
        Ok(Stored { host, names: vec![name], dry: self.dry })
    }

    /// Puts `stored` on the device.
    pub fn weight(&self, stored: &Stored, role: WeightRole) -> Result<Weight> {
        (self.proceed)()?;
        self.context.weight(stored.host.clone(), role).map_err(|error| match error.kind() {
            ErrorKind::Input => stored.error(&format!("cannot have the role {role:?}: {error}")).with_source(error),
            _ => error,
        })
    }

    /// Says that the tensor of this full name, if it is stored, has no part in the model, as with a saved causal mask.
    pub fn ignore(&self, name: &str) {
        self.read.borrow_mut().insert(name.to_owned());
    }

    /// The same for every tensor of `module`.
    pub fn ignore_module(&self, module: &str) {
        let prefix = format!("{module}.");
        let stored = self.checkpoint.weights().tensors().names().filter(|name| name.starts_with(&prefix));
        stored.map(str::to_owned).chain([format!("{prefix}weight")]).for_each(|name| self.ignore(&name));
    }

    /// A table of `features` values for each token of the vocabulary.
    pub fn embedding(&self, site: &str, module: &str, features: usize) -> Result<TokenEmbedding> {
        let shape = Shape::new(self.checkpoint.vocab_size(), features);
        Ok(TokenEmbedding::new(self.site(site)?, self.matrix(module, shape, WeightRole::Embedding)?))
    }

    /// A projection from `inputs` to `outputs` features, with no bias.
    pub fn linear(&self, site: &str, module: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.linear_of(site, &self.stored_matrix(module, Shape::new(outputs, inputs))?, None)
    }

    /// The same with its `.bias`, which is added at the site `SITE.bias`.
    pub fn linear_with_bias(&self, site: &str, module: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let weight = self.stored_matrix(module, Shape::new(outputs, inputs))?;
        self.linear_of(site, &weight, Some(&self.stored(&format!("{module}.bias"), &[outputs])?))
    }

    /// A projection from a `weight` of `[outputs, inputs]`, and a `bias` of one row.
    pub fn linear_of(&self, site: &str, weight: &Stored, bias: Option<&Stored>) -> Result<Linear> {
        let add = |bias: &Stored| -> Result<_> {
            let row = Shape::new(1, weight.shape().rows());
            if bias.shape() != row {
                return Err(Error::input(format!("{site}: the bias is {}, expected {row}", bias.shape())));
            }
            self.bias(&format!("{site}.bias"), bias)
        };
        Ok(Linear::new(self.site(site)?, self.weight(weight, WeightRole::Matmul)?, bias.map(add).transpose()?))
    }

    /// The projection to logits, from a `weight` with a row for each token. A rank has only its share of the tokens.
    pub fn head(&self, site: &str, weight: &Stored) -> Result<Linear> {
        let own = if self.share.is_split() { &weight.rows(self.own_tokens()?)? } else { weight };
        self.linear_of(site, own, None).map(Linear::for_logits)
    }

    /// What sums rows of `features` over the ranks of a split model.
    pub fn reduction(&self, site: &str, features: usize) -> Result<Reduction> {
        if !self.share.is_split() {
            return Ok(Reduction::default());
        }
        self.cuts.borrow_mut().floats_to_peers += features;
        Ok(Reduction(Some(self.site(site)?)))
    }

    /// Says that this rank has only so many of the KV heads that the spec declares for `layer`.
    pub fn keep_kv_heads(&self, layer: usize, kv_heads: usize) {
        self.cuts.borrow_mut().kv_heads.insert(layer, kv_heads);
    }

    /// What joins the ranks' columns of a row, of which this rank has `own`, at sites that start with `site`.
    pub(crate) fn whole_rows(&self, site: &str, widths: Vec<u32>, own: Range<usize>) -> Result<WholeRows> {
        self.cuts.borrow_mut().floats_to_peers += own.len();
        Ok(WholeRows {
            gather: self.site(format!("{site}.gather"))?,
            widths,
            slice: self.site(format!("{site}.own"))?,
            own,
        })
    }

    pub(crate) fn own_tokens(&self) -> Result<Range<usize>> {
        self.share
            .features(self.checkpoint.vocab_size(), 1)
            .ok_or_else(|| Error::input("it has fewer tokens than that"))
    }

    pub(crate) fn into_cuts(self) -> Cuts {
        self.cuts.into_inner()
    }

    /// A bias from a `row`.
    pub fn bias(&self, site: &str, row: &Stored) -> Result<Bias> {
        if row.shape().rows() != 1 {
            return Err(row.error(&format!("cannot be the bias at {site}, which is one row")));
        }
        let values = row.values();
        Ok(Bias {
            site: self.site(site)?,
            is_finite: crate::layers::all_finite(&values),
            row: self.context.upload(&HostTensor::from_f32(row.shape(), values)?)?,
        })
    }

    /// An RMS norm over each group of `len` features.
    pub fn norm(&self, site: &str, module: &str, len: usize, epsilon: f32) -> Result<Norm> {
        self.norm_of(site, &self.stored(&format!("{module}.weight"), &[len])?, epsilon)
    }

    /// An RMS norm from a `weight` of one row.
    pub fn norm_of(&self, site: &str, weight: &Stored, epsilon: f32) -> Result<Norm> {
        if weight.shape().rows() != 1 {
            return Err(weight.error(&format!("cannot be the weight of the norm at {site}, which is one row")));
        }
        Norm::new(self.context, site, self.weight(weight, WeightRole::Vector)?, None, epsilon)
    }

    /// A layer norm over rows of `len` features, with its `.bias`.
    pub fn layer_norm(&self, site: &str, module: &str, len: usize, epsilon: f32) -> Result<Norm> {
        let part = |name: &str| self.vector(&format!("{module}.{name}"), len);
        Norm::new(self.context, site, part("weight")?, Some(part("bias")?), epsilon)
    }

    /// A rotary embedding for layers to share. The engine builds its table, as long as the work needs.
    pub fn rope(&self, config: &RopeConfig) -> Result<Rope> {
        let rope = Rope::new(self.context, config, self.rope_path)?;
        self.ropes.borrow_mut().push(rope.clone());
        Ok(rope)
    }

    /// The attention of the spec's KV layer `layer`, with the window declared there and a scale of 1 ÷ √`head_dim`.
    /// Its sites are `PREFIX.kv_write` and `PREFIX.attention`.
    pub fn attention(&self, prefix: &str, layer: usize) -> Result<Attention> {
        let spec = self.checkpoint.spec().kv_layers.get(layer);
        let spec = spec.ok_or_else(|| Error::input(format!("{prefix}: the model declares no KV layer {layer}")))?;
        Ok(Attention::new(self.site(format!("{prefix}.kv_write"))?, self.site(format!("{prefix}.attention"))?, spec))
    }

    /// The state that the spec declares at this index.
    pub fn state(&self, index: usize) -> Result<LayerState> {
        self.states.get(index).cloned().ok_or_else(|| Error::input(format!("the model declares no state {index}")))
    }

    /// A causal convolution from a `weight` of `[channels, width]`, with or without a SiLU after it. The spec declares
    /// its state, of `[width - 1, channels]`, at the index `state`.
    pub fn causal_conv(&self, site: &str, weight: &Stored, silu: bool, state: usize) -> Result<CausalConvolution> {
        let (channels, width) = (weight.shape().rows(), weight.shape().cols());
        let needed = Shape::new(width - 1, channels);
        if self.checkpoint.spec().state_layers.get(state) != Some(&needed) {
            return Err(Error::input(format!("{site}: the model must declare its state {state} as {needed}")));
        }
        let by_channel = weight.host.floats();
        let by_tap = (0..width).flat_map(|tap| by_channel.iter().skip(tap).step_by(width)).copied().collect();
        let taps = HostWeight::Dense(HostTensor::from_f32(Shape::new(1, width * channels), by_tap)?);
        let weight = self.context.weight(taps, WeightRole::Vector)?;
        Ok(CausalConvolution { site: self.site(site)?, weight, silu, state: self.state(state)? })
    }

    pub(crate) fn into_read(self) -> BTreeSet<String> {
        self.read.into_inner()
    }

    /// What the engine has yet to size for its capacity.
    pub(crate) fn into_unsized(self) -> (Vec<Rope>, Vec<LayerState>) {
        (self.ropes.into_inner(), self.states)
    }
}
