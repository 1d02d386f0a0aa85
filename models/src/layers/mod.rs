//! The parts that models are composed of. Each is a call site together with its weight.

mod recurrent;
mod rope;
mod rope_config;

use opsel_ops::extended::{LayerNorm, LayerNormArgs};
use opsel_ops::{
    Add, AddArgs, Embedding, EmbeddingArgs, KvCache, Matmul, MatmulArgs, PagedAttention, PagedAttentionArgs,
    ReshapeAndCache, ReshapeAndCacheArgs, Result, RmsNorm, RmsNormArgs, Site, Step, Tensor, Weight,
};

use crate::KvSpec;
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

/// One [`Matmul`] call, and one [`Add`] if it has a bias.
pub struct Linear {
    pub(crate) site: Site<Matmul>,
    pub(crate) weight: Weight,
    bias: Option<(Site<Add>, Tensor)>,
}

impl Linear {
    pub(crate) fn new(site: Site<Matmul>, weight: Weight, bias: Option<(Site<Add>, Tensor)>) -> Self {
        Self { site, weight, bias }
    }

    /// `x · Wᵀ + bias`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut product = self.site.call(MatmulArgs::new(x, &self.weight))?;
        self.add_bias(&mut product).map(|()| product)
    }

    pub(crate) fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    pub(crate) fn add_bias(&self, product: &mut Tensor) -> Result<()> {
        if let Some((add, bias)) = &self.bias {
            *product = add.call(AddArgs::new(product, bias))?;
        }
        Ok(())
    }
}

/// One [`RmsNorm`] or [`LayerNorm`] call.
pub struct Norm {
    site: NormSite,
    pub(crate) weight: Weight,
    pub(crate) epsilon: f32,
}

enum NormSite {
    Rms(Site<RmsNorm>),
    /// With its bias.
    Layer(Site<LayerNorm>, Box<Weight>),
}

impl Norm {
    pub(crate) fn rms(site: Site<RmsNorm>, weight: Weight, epsilon: f32) -> Self {
        Self { site: NormSite::Rms(site), weight, epsilon }
    }

    pub(crate) fn layer(site: Site<LayerNorm>, weight: Weight, bias: Weight, epsilon: f32) -> Self {
        Self { site: NormSite::Layer(site, Box::new(bias)), weight, epsilon }
    }

    /// `x`, normalised and scaled.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.site {
            NormSite::Rms(site) => site.call(RmsNormArgs::new(x, &self.weight, self.epsilon)),
            NormSite::Layer(site, bias) => site.call(LayerNormArgs::new(x, &self.weight, bias, self.epsilon)),
        }
    }

    pub(crate) fn rms_site(&self) -> Option<&Site<RmsNorm>> {
        if let NormSite::Rms(site) = &self.site { Some(site) } else { None }
    }
}

/// One [`ReshapeAndCache`] call, then one [`PagedAttention`] call.
pub struct Attention {
    pub(crate) write: Site<ReshapeAndCache>,
    attend: Site<PagedAttention>,
    scale: f32,
    window: Option<usize>,
}

impl Attention {
    pub(crate) fn new(write: Site<ReshapeAndCache>, attend: Site<PagedAttention>, spec: &KvSpec) -> Self {
        Self { write, attend, scale: (spec.head_dim as f64).powf(-0.5) as f32, window: spec.window }
    }

    /// Multiplies the scores by `scale` instead of 1 ÷ √`head_dim`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Stores the step's keys and values in this layer's `cache`, and lets each query attend to what it sees there.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        self.write.call(ReshapeAndCacheArgs::new(k, v, cache, step))?;
        self.attend(q, cache, step)
    }

    pub(crate) fn attend(&self, q: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        self.attend.call(PagedAttentionArgs::new(q, cache, step, self.scale).with_window(self.window))
    }
}
