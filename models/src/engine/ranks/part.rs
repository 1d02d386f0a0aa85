//! What one rank has of a model, worked out before any weight loads.

use std::ops::Range;

use opsel_ops::{Context, ContextOptions, Error, REFERENCE_DEVICE, Result};

use crate::{Checkpoint, Loader, ModelSpec, RopePath, Share};

pub(in crate::engine) struct Part {
    pub share: Share,
    /// The model's, with this rank's KV heads and with the collectives among its counts.
    pub spec: ModelSpec,
    /// The tokens that it has logits for.
    pub tokens: Range<usize>,
    /// What its collectives give the other ranks for each row of a pass.
    pub floats_to_peers: usize,
}

impl Part {
    /// The whole model, unless `context` has ranks.
    pub fn new(context: &Context, checkpoint: &Checkpoint) -> Result<Self> {
        let mut spec = checkpoint.spec().clone();
        let Some(ranks) = context.ranks() else {
            return Ok(Self { share: Share::default(), tokens: 0..spec.vocab_size, spec, floats_to_peers: 0 });
        };
        let refuse = |cause: Error| {
            Error::input(format!("{} cannot be split over {} ranks: {cause}", checkpoint.architecture(), ranks.size()))
        };
        spec.op_counts = spec.op_counts.and(checkpoint.definition().calls_when_split().map_err(refuse)?);
        let (share, dry) =
            (Share::new(ranks.rank(), ranks.size()), Context::open(&ContextOptions::new(REFERENCE_DEVICE))?);
        let loader = Loader::new(&dry, checkpoint, RopePath::Direct, &|| Ok(())).dry().with_share(share);
        checkpoint.definition().load(&loader).map_err(refuse)?;
        let (tokens, cuts) = (loader.own_tokens().map_err(refuse)?, loader.into_cuts());
        cuts.kv_heads.into_iter().for_each(|(layer, kv_heads)| spec.kv_layers[layer].kv_heads = kv_heads);
        Ok(Self { share, spec, tokens, floats_to_peers: cuts.floats_to_peers })
    }
}
