//! The blocks of a decoder layer. Each makes the calls of its layers, fused where the device can.

use opsel_ops::fused::{
    AddNorm, AddNormArgs, FusedSite, GatedProjection, GatedProjectionArgs, Part, Projections, ProjectionsArgs,
    RotateAndCache, RotateAndCacheArgs,
};
use opsel_ops::{Add, Error, KvCache, Result, SiluAndMul, Site, Step, Tensor};

use crate::{Attention, Linear, Norm, Rotary};

/// Adds a branch to the residual stream, and normalises the sum for the next branch.
pub struct ResidualNorm {
    norm: Norm,
    add_norm: FusedSite<AddNorm>,
}

impl ResidualNorm {
    /// One call of `add`, then one of `norm`.
    pub fn new(add: &Site<Add>, norm: Norm) -> Result<Self> {
        Ok(Self { add_norm: FusedSite::new(&[add, &norm.site])?, norm })
    }

    /// Adds `branch`, if there is one yet, to `x`. Returns the norm of `x`.
    pub fn forward(&self, x: &mut Tensor, branch: Option<Tensor>) -> Result<Tensor> {
        let Some(branch) = branch else { return self.norm.forward(x) };
        let (sum, normed) = self.add_norm.call(AddNormArgs::new(x, &branch, &self.norm.weight, self.norm.epsilon))?;
        *x = sum;
        Ok(normed)
    }
}

/// Attention of a step over its own sequences, from the projections in to the projection out.
pub struct SelfAttention {
    qkv: [Linear; 3],
    qk_norm: Option<[Norm; 2]>,
    rope: Rotary,
    attention: Attention,
    o_proj: Linear,
    project: FusedSite<Projections>,
    rotate_and_cache: FusedSite<RotateAndCache>,
}

impl SelfAttention {
    /// A block of these layers. Each pair is for queries and keys: the norms share an epsilon, and the rotations a
    /// [`Rope`](crate::Rope).
    pub fn new(
        qkv: [Linear; 3],
        qk_norm: Option<[Norm; 2]>,
        [q_rope, k_rope]: [Rotary; 2],
        attention: Attention,
        o_proj: Linear,
    ) -> Result<Self> {
        if qk_norm.as_ref().is_some_and(|[q, k]| q.epsilon != k.epsilon) {
            return Err(Error::input("the norms of queries and keys must have one epsilon"));
        }
        let project = FusedSite::new(&qkv.each_ref().map(|linear| &linear.site as &dyn Part))?;
        let norms = qk_norm.iter().flatten().map(|norm| &norm.site as &dyn Part);
        let parts: Vec<_> = norms.chain([q_rope.part(), k_rope.part(), &attention.write]).collect();
        let rotate_and_cache = FusedSite::new(&parts)?;
        Ok(Self { qkv, qk_norm, rope: q_rope, attention, o_proj, project, rotate_and_cache })
    }

    /// Stores the keys and values of `x` in this layer's `cache`, and attends to what is there.
    pub fn forward(&self, x: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let qkv = self.project.call(ProjectionsArgs::new(x, &self.qkv.each_ref().map(|linear| &linear.weight)))?;
        let mut args = RotateAndCacheArgs::new([&qkv[0], &qkv[1], &qkv[2]], self.rope.angles()?, cache, step);
        if let Some([q_norm, k_norm]) = &self.qk_norm {
            args = args.with_norms(&q_norm.weight, &k_norm.weight, q_norm.epsilon);
        }
        let queries = self.rotate_and_cache.call(args)?;
        self.o_proj.forward(&self.attention.attend(&queries, cache, step)?)
    }
}

/// `down(silu(gate(x)) * up(x))`.
pub struct GatedMlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    gated: FusedSite<GatedProjection>,
}

impl GatedMlp {
    /// A block of these layers.
    pub fn new(gate: Linear, up: Linear, activation: &Site<SiluAndMul>, down: Linear) -> Result<Self> {
        Ok(Self { gated: FusedSite::new(&[&gate.site, &up.site, activation])?, gate, up, down })
    }

    /// The block's output for `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down.forward(&self.gated.call(GatedProjectionArgs::new(x, &self.gate.weight, &self.up.weight))?)
    }
}
