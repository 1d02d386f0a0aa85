use opsel_ops::fused::{FusedSite, Part, RotateAndCache, RotateAndCacheArgs};
use opsel_ops::{Error, KvCache, Result, Step, Tensor};

use super::projections::Linears;
use crate::{Attention, Linear, Norm, Rotary};

/// Attention of a step over its own sequences, from the projections in to the projection out.
pub struct SelfAttention {
    qkv: Linears<3>,
    qk_norm: Option<[Norm; 2]>,
    ropes: Option<[Rotary; 2]>,
    /// When RoPE turns whole heads.
    rotate_and_cache: Option<FusedSite<RotateAndCache>>,
    attention: Attention,
    o_proj: Linear,
}

impl SelfAttention {
    /// A block of these layers. Each pair is for queries and keys: the norms are RMS norms with one epsilon, and the
    /// rotations share a [`Rope`](crate::Rope).
    pub fn new(
        qkv: [Linear; 3],
        qk_norm: Option<[Norm; 2]>,
        ropes: Option<[Rotary; 2]>,
        attention: Attention,
        o_proj: Linear,
    ) -> Result<Self> {
        let mut parts: Vec<_> =
            qk_norm.iter().flatten().flat_map(Norm::rms_site).map(|site| site as &dyn Part).collect();
        if qk_norm.as_ref().is_some_and(|[q, k]| q.epsilon != k.epsilon || parts.len() < 2) {
            return Err(Error::input("the norms of queries and keys must be RMS norms with one epsilon"));
        }
        let mut rotate_and_cache = None;
        if let Some([Some(q_rope), Some(k_rope)]) =
            ropes.as_ref().map(|ropes| ropes.each_ref().map(Rotary::whole_heads))
        {
            parts.extend([q_rope, k_rope, &attention.write]);
            rotate_and_cache = Some(FusedSite::new(&parts)?);
        }
        Ok(Self { qkv: Linears::new(qkv)?, qk_norm, ropes, rotate_and_cache, attention, o_proj })
    }

    /// Stores the keys and values of `x` in this layer's `cache`, and attends to what is there.
    pub fn forward(&self, x: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let [mut q, mut k, v] = self.qkv.forward(x)?;
        if let (Some(fused), Some([rope, _])) = (&self.rotate_and_cache, &self.ropes) {
            let mut args = RotateAndCacheArgs::new([&q, &k, &v], rope.angles()?, cache, step);
            if let Some([q_norm, k_norm]) = &self.qk_norm {
                args = args.with_norms(&q_norm.weight, &k_norm.weight, q_norm.epsilon);
            }
            return self.o_proj.forward(&self.attention.attend(&fused.call(args)?, cache, step)?);
        }
        if let Some([q_norm, k_norm]) = &self.qk_norm {
            (q, k) = (q_norm.forward(&q)?, k_norm.forward(&k)?);
        }
        if let Some([q_rope, k_rope]) = &self.ropes {
            (q, k) = (q_rope.forward(&q, step)?, k_rope.forward(&k, step)?);
        }
        self.o_proj.forward(&self.attention.forward(&q, &k, &v, cache, step)?)
    }
}
