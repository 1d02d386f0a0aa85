//! The parts that models are composed of. Each is a call site together with its weight.

mod collectives;
mod recurrent;
mod rope;
mod rope_config;

use opsel_ops::extended::{LayerNorm, LayerNormArgs};
use opsel_ops::{
    Add, AddArgs, Context, Embedding, EmbeddingArgs, KvCache, Matmul, MatmulArgs, PagedAttention, PagedAttentionArgs,
    ReshapeAndCache, ReshapeAndCacheArgs, Result, RmsNorm, RmsNormArgs, Site, Step, Tensor, Weight,
};

use crate::decoder::NormKind;
use crate::{KvSpec, OpCounts};
pub use collectives::Reduction;
pub(crate) use collectives::WholeRows;
pub use recurrent::{CausalConvolution, LayerState};
pub use rope::{Rope, RopePath, Rotary};
pub use rope_config::RopeConfig;

/// One [`Embedding`] call.
pub struct TokenEmbedding {
    site: Site<Embedding>,
    table: Weight,
}

impl TokenEmbedding {
    pub(crate) fn new(site: Site<Embedding>, table: Weight) -> Self {
        Self { site, table }
    }

    /// A row for each of the step's tokens.
    pub fn forward(&self, step: &Step) -> Result<Tensor> {
        self.site.call(EmbeddingArgs::new(&self.table, step))
    }
}

pub(crate) fn all_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

/// One [`Matmul`] call, and one [`Add`] if it has a bias.
pub struct Linear {
    pub(crate) site: Site<Matmul>,
    pub(crate) weight: Weight,
    bias: Option<Bias>,
    makes_logits: bool,
    reduction: Reduction,
}

impl Linear {
    pub(crate) fn new(site: Site<Matmul>, weight: Weight, bias: Option<Bias>) -> Self {
        Self { site, weight, bias, makes_logits: false, reduction: Reduction::default() }
    }

    /// The calls of a layer with a `bias` or without.
    pub fn op_counts(bias: bool) -> OpCounts {
        OpCounts::default().per_pass::<Matmul>(1).per_pass::<Add>(bias.into())
    }

    /// Says that its outputs are logits, which a device may then keep in `f32`.
    pub fn for_logits(self) -> Self {
        Self { makes_logits: true, ..self }
    }

    /// Says that each rank has only some of its inputs, so that their products are summed before the bias.
    pub fn summed(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// `x · Wᵀ + bias`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let args = MatmulArgs::new(x, &self.weight);
        let product = self.site.call(if self.makes_logits { args.for_logits() } else { args })?;
        let mut product = self.reduction.forward(product)?;
        self.add_bias(&mut product).map(|()| product)
    }

    pub(crate) fn outputs(&self) -> usize {
        self.weight.shape().rows()
    }

    pub(crate) fn is_finite(&self) -> bool {
        self.bias.as_ref().is_none_or(|bias| bias.is_finite) && all_finite(&self.weight.host().floats())
    }

    pub(crate) fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    pub(crate) fn add_bias(&self, product: &mut Tensor) -> Result<()> {
        if let Some(bias) = &self.bias {
            *product = bias.forward(product)?;
        }
        Ok(())
    }
}

/// One [`Add`] call, of a row to every row.
pub struct Bias {
    pub(crate) site: Site<Add>,
    pub(crate) row: Tensor,
    pub(crate) is_finite: bool,
}

impl Bias {
    /// `x + bias`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.site.call(AddArgs::new(x, &self.row))
    }
}

/// One [`RmsNorm`] or [`LayerNorm`] call.
pub struct Norm {
    site: NormSite,
    /// That of its site.
    pub(crate) name: String,
    pub(crate) weight: Weight,
    pub(crate) epsilon: f32,
    /// For a norm over the columns of all ranks.
    pub(crate) across_ranks: Option<Box<WholeRows>>,
}

enum NormSite {
    Rms(Site<RmsNorm>),
    /// With its bias.
    Layer(Site<LayerNorm>, Box<Weight>),
}

impl Norm {
    /// A layer norm if it has a `bias`, and else an RMS norm.
    pub(crate) fn new(
        context: &Context,
        name: &str,
        weight: Weight,
        bias: Option<Weight>,
        epsilon: f32,
    ) -> Result<Self> {
        let site = match bias {
            Some(bias) => NormSite::Layer(context.site(name)?, Box::new(bias)),
            None => NormSite::Rms(context.site(name)?),
        };
        Ok(Self { site, name: name.to_owned(), weight, epsilon, across_ranks: None })
    }

    /// The call of a norm of this kind.
    pub fn op_counts(kind: NormKind) -> OpCounts {
        match kind {
            NormKind::Layer => OpCounts::default().per_pass::<LayerNorm>(1),
            NormKind::Rms | NormKind::RmsPlusOne => OpCounts::default().per_pass::<RmsNorm>(1),
        }
    }

    /// `x`, normalised and scaled.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.across_ranks {
            Some(rows) => rows.around(x, |whole| self.of_whole(whole)),
            None => self.of_whole(x),
        }
    }

    fn of_whole(&self, x: &Tensor) -> Result<Tensor> {
        match &self.site {
            NormSite::Rms(site) => site.call(RmsNormArgs::new(x, &self.weight, self.epsilon)),
            NormSite::Layer(site, bias) => site.call(LayerNormArgs::new(x, &self.weight, bias, self.epsilon)),
        }
    }

    pub(crate) fn width(&self) -> usize {
        self.across_ranks.as_ref().map_or(self.weight.shape().cols(), |rows| rows.own.len())
    }

    pub(crate) fn rms_site(&self) -> Option<&Site<RmsNorm>> {
        if let NormSite::Rms(site) = &self.site { Some(site) } else { None }
    }
}

/// One [`ReshapeAndCache`] call, then one [`PagedAttention`] call.
pub struct Attention {
    pub(crate) write: Site<ReshapeAndCache>,
    attend: Site<PagedAttention>,
    pub(crate) head_dim: usize,
    pub(crate) window: Option<usize>,
    scale: f32,
    soft_cap: Option<f32>,
    sinks: Option<Weight>,
}

impl Attention {
    pub(crate) fn new(write: Site<ReshapeAndCache>, attend: Site<PagedAttention>, spec: &KvSpec) -> Self {
        let KvSpec { head_dim, window, .. } = *spec;
        Self {
            write,
            attend,
            head_dim,
            window,
            scale: (head_dim as f64).powf(-0.5) as f32,
            soft_cap: None,
            sinks: None,
        }
    }

    /// The calls of [`Attention::forward`].
    pub fn op_counts() -> OpCounts {
        OpCounts::default().per_pass::<ReshapeAndCache>(1).per_pass::<PagedAttention>(1)
    }

    /// Multiplies the scores by `scale` instead of 1 ÷ √`head_dim`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`.
    pub fn with_soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Gives each head's softmax one more score from this vector, whose value is zero.
    pub fn with_sinks(self, sinks: Weight) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Stores the step's keys and values in this layer's `cache`, and lets each query attend to what it sees there.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        self.store(k, v, cache, step)?;
        self.attend(q, cache, step)
    }

    pub(crate) fn store(&self, k: &Tensor, v: &Tensor, cache: &KvCache, step: &Step) -> Result<()> {
        self.write.call(ReshapeAndCacheArgs::new(k, v, cache, step))
    }

    /// The second call alone, over a `cache` that already holds the step's keys and values.
    pub fn attend(&self, q: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let args = PagedAttentionArgs::new(q, cache, step, self.scale).with_window(self.window);
        self.attend.call(args.with_soft_cap(self.soft_cap).with_sinks(self.sinks.as_ref()))
    }
}
