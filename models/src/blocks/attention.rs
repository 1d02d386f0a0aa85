use opsel_ops::extended::{Multiply, MultiplyArgs, ScaleByPosition, ScaleByPositionArgs};
use opsel_ops::fused::{FusedSite, Part, RotateAndCache, RotateAndCacheArgs};
use opsel_ops::{Error, KvCache, Result, RmsNorm, Site, Step, Tensor};

use super::Linears;
use crate::{Attention, Linear, Norm, OpCounts, Rotary};

/// Attention of a step over its own sequences, from the projections in to the projection out.
pub struct SelfAttention {
    inputs: Inputs,
    qk_norm: Option<[Norm; 2]>,
    value_norm: Option<Norm>,
    ropes: Option<[Rotary; 2]>,
    /// When RoPE turns whole heads.
    rotate_and_cache: Option<FusedSite<RotateAndCache>>,
    /// Whether the norms are among the fused op's parts, which takes norms of one head.
    fuses_norms: bool,
    by_position: Option<(Site<ScaleByPosition>, f32, usize)>,
    attention: Attention,
    gate: Option<(Linear, Site<Multiply>)>,
    o_proj: Linear,
}

enum Inputs {
    Qkv(Box<Linears<3>>),
    /// The projection of keys gives the values too.
    Qk(Box<Linears<2>>),
}

impl SelfAttention {
    /// The calls of a block from [`SelfAttention::new`], but for RoPE's, which
    /// [`RopeConfig::op_counts`](crate::RopeConfig::op_counts) gives.
    pub fn op_counts(qkv_bias: bool, qk_norm: bool, output_bias: bool) -> OpCounts {
        let projections = [qkv_bias, qkv_bias, qkv_bias, output_bias].map(Linear::op_counts);
        projections
            .into_iter()
            .fold(Attention::op_counts(), OpCounts::and)
            .per_pass::<RmsNorm>(2 * usize::from(qk_norm))
    }

    /// A block of these layers. Each pair is for queries and keys. The norms are RMS norms with one epsilon, each as
    /// wide as a head or as its whole projection, and the rotations share a [`Rope`](crate::Rope).
    pub fn new(
        qkv: [Linear; 3],
        qk_norm: Option<[Norm; 2]>,
        ropes: Option<[Rotary; 2]>,
        attention: Attention,
        o_proj: Linear,
    ) -> Result<Self> {
        let widths = [qkv[0].outputs(), qkv[1].outputs()];
        Self::of(Inputs::Qkv(Box::new(Linears::new(qkv)?)), widths, qk_norm, ropes, attention, o_proj)
    }

    /// The same with no projection of values: they are the keys, before those are normalised and turned.
    pub fn with_keys_as_values(
        qk: [Linear; 2],
        qk_norm: Option<[Norm; 2]>,
        ropes: Option<[Rotary; 2]>,
        attention: Attention,
        o_proj: Linear,
    ) -> Result<Self> {
        let widths = qk.each_ref().map(Linear::outputs);
        Self::of(Inputs::Qk(Box::new(Linears::new(qk)?)), widths, qk_norm, ropes, attention, o_proj)
    }

    fn of(
        inputs: Inputs,
        widths: [usize; 2],
        qk_norm: Option<[Norm; 2]>,
        ropes: Option<[Rotary; 2]>,
        attention: Attention,
        o_proj: Linear,
    ) -> Result<Self> {
        let head_dim = attention.head_dim;
        let mut parts: Vec<_> =
            qk_norm.iter().flatten().flat_map(Norm::rms_site).map(|site| site as &dyn Part).collect();
        if qk_norm.as_ref().is_some_and(|[q, k]| q.epsilon != k.epsilon || parts.len() < 2) {
            return Err(Error::input("the norms of queries and keys must be RMS norms with one epsilon"));
        }
        for (norm, all) in qk_norm.iter().flatten().zip(widths) {
            if ![head_dim, all].contains(&norm.width()) {
                let (site, found) = (&norm.name, norm.width());
                let expected = format!("{head_dim} for a head, or {all} for the whole projection");
                return Err(Error::input(format!("the norm at {site} has {found} weights, expected {expected}")));
            }
        }
        let fuses_norms = qk_norm.iter().flatten().all(|norm| norm.weight.shape().cols() == head_dim);
        parts.retain(|_| fuses_norms);
        let mut rotate_and_cache = None;
        if let Some([Some(q_rope), Some(k_rope)]) =
            ropes.as_ref().map(|ropes| ropes.each_ref().map(Rotary::whole_heads))
        {
            parts.extend([q_rope, k_rope, &attention.write]);
            rotate_and_cache = Some(FusedSite::new(&parts)?);
        }
        let fuses_norms = fuses_norms && rotate_and_cache.is_some();
        let (value_norm, by_position, gate) = (None, None, None);
        Ok(Self {
            inputs,
            qk_norm,
            value_norm,
            ropes,
            rotate_and_cache,
            fuses_norms,
            by_position,
            attention,
            gate,
            o_proj,
        })
    }

    /// Normalises the values before they are stored.
    pub fn with_value_norm(self, norm: Norm) -> Self {
        Self { value_norm: Some(norm), ..self }
    }

    /// Multiplies each query by `1 + beta * ln(1 + floor(position / period))`.
    pub fn with_scale_by_position(self, site: Site<ScaleByPosition>, beta: f32, period: usize) -> Self {
        Self { by_position: Some((site, beta, period)), ..self }
    }

    /// Multiplies what was attended to by `sigmoid(gate(x))`, before the projection out.
    pub fn with_gate(self, gate: Linear, site: Site<Multiply>) -> Self {
        Self { gate: Some((gate, site)), ..self }
    }

    /// Stores the keys and values of `x` in this layer's `cache`, and attends to what is there.
    pub fn forward(&self, x: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let (q, k, v) = match &self.inputs {
            Inputs::Qkv(linears) => linears.forward(x).map(|[q, k, v]| (q, k, Some(v)))?,
            Inputs::Qk(linears) => linears.forward(x).map(|[q, k]| (q, k, None))?,
        };
        let mut q = self.store(q, &k, v.as_ref().unwrap_or(&k), cache, step)?;
        if let Some((site, beta, period)) = &self.by_position {
            q = site.call(ScaleByPositionArgs::new(&q, step, *beta, *period))?;
        }
        let mut attended = self.attention.attend(&q, cache, step)?;
        if let Some((gate, site)) = &self.gate {
            attended = site.call(MultiplyArgs::gated(&attended, &gate.forward(x)?))?;
        }
        self.o_proj.forward(&attended)
    }

    /// Normalises and turns what it should, and writes the keys and values. Returns the queries.
    fn store(&self, mut q: Tensor, k: &Tensor, v: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let mut new_k = None;
        if let Some([q_norm, k_norm]) = self.qk_norm.as_ref().filter(|_| !self.fuses_norms) {
            (q, new_k) = (q_norm.forward(&q)?, Some(k_norm.forward(k)?));
        }
        let new_v = self.value_norm.as_ref().map(|norm| norm.forward(v)).transpose()?;
        let (k, v) = (new_k.as_ref().unwrap_or(k), new_v.as_ref().unwrap_or(v));
        match (&self.rotate_and_cache, &self.ropes) {
            (Some(fused), Some([rope, _])) => {
                let mut args = RotateAndCacheArgs::new([&q, k, v], rope.angles()?, cache, step);
                if let Some([q_norm, k_norm]) = self.qk_norm.as_ref().filter(|_| self.fuses_norms) {
                    args = args.with_norms(&q_norm.weight, &k_norm.weight, q_norm.epsilon);
                }
                fused.call(args)
            }
            (_, Some([q_rope, k_rope])) => {
                let q = q_rope.forward(&q, step)?;
                self.attention.store(&k_rope.forward(k, step)?, v, cache, step).map(|()| q)
            }
            (_, None) => self.attention.store(k, v, cache, step).map(|()| q),
        }
    }
}
