//! What the decoder declares: the calls around its branches, and what those declare for themselves.

use opsel_ops::extended::{PositionEmbedding, Scale, SoftCap};
use opsel_ops::{Add, Embedding, GatherRows, Matmul};

use super::{Decoder, Family, LayerInputs, Positions, Residual};
use crate::{ModelSpec, Norm, OpCounts, RopeConfig};

pub(super) fn of(decoder: &Decoder) -> ModelSpec {
    let (family, layers) = (&decoder.family, decoder.layers.len());
    let mut op_counts = ends(family).and(around_branches(family).times(layers));
    if family.layer_inputs.is_some() {
        op_counts = op_counts.and(LayerInputs::op_counts(layers, family.norm));
    }
    let (mut kv_layers, mut state_layers) = (Vec::new(), Vec::new());
    let mut ropes: Vec<(RopeConfig, usize)> = Vec::new();
    for needs in decoder.needs() {
        op_counts = op_counts.and(needs.op_counts);
        kv_layers.extend(needs.kv);
        state_layers.extend(needs.states);
        if let Some((rope, rotations)) = needs.rope {
            match ropes.iter_mut().find(|(known, _)| *known == rope) {
                Some((_, total)) => *total += rotations,
                None => ropes.push((rope, rotations)),
            }
        }
    }
    let op_counts = ropes.iter().map(|(rope, rotations)| rope.op_counts(*rotations)).fold(op_counts, OpCounts::and);
    ModelSpec::new(decoder.vocab_size, decoder.max_positions, kv_layers, op_counts).with_state_layers(state_layers)
}

/// The calls before the first layer and after the last.
fn ends(family: &Family) -> OpCounts {
    let learned = usize::from(matches!(family.positions, Positions::Learned(_)));
    Norm::op_counts(family.norm)
        .only_for_logits()
        .per_pass::<Embedding>(1)
        .per_pass::<Scale>(family.embedding_scale.is_some().into())
        .per_pass::<PositionEmbedding>(learned)
        .per_pass::<Add>(learned)
        .per_logits_pass::<GatherRows>(1)
        .per_logits_pass::<Matmul>(1)
        .per_logits_pass::<Scale>(family.logit_scale.is_some().into())
        .per_logits_pass::<SoftCap>(family.logit_cap.is_some().into())
}

/// One layer's norms, and its calls on the residual stream.
fn around_branches(family: &Family) -> OpCounts {
    let norms = match family.residual {
        Residual::ParallelOneNorm => 1,
        Residual::Sequential | Residual::Parallel | Residual::NormsAfter(_) => 2,
        Residual::Sandwich(_) => 4,
    };
    let scales = 2 * usize::from(family.residual_scale.is_some()) + usize::from(family.layer_scale.is_some());
    Norm::op_counts(family.norm).times(norms).per_pass::<Add>(2).per_pass::<Scale>(scales)
}
