//! What the decoder declares. It is worked out from the config, apart from the code that makes the calls.

use opsel_ops::extended::{ExpertMatmul, Gelu, LayerNorm, MixExperts, PositionEmbedding, RouteExperts, Scale};
use opsel_ops::{Add, Embedding, GatherRows, Matmul, PagedAttention, ReshapeAndCache, RmsNorm, SiluAndMul};

use super::config::{LayerConfig, MlpConfig};
use super::{Decoder, Family, NormKind, Positions, Residual, Up};
use crate::{KvSpec, ModelSpec, OpCounts};

pub(super) fn of(decoder: &Decoder) -> ModelSpec {
    let Decoder { family, layers, .. } = decoder;
    let learned = usize::from(matches!(family.positions, Positions::Learned(_)));
    let ends = OpCounts::default()
        .per_pass::<Embedding>(1)
        .per_pass::<Scale>(family.embedding_scale.is_some().into())
        .per_pass::<PositionEmbedding>(learned)
        .per_pass::<Add>(learned)
        .per_logits_pass::<GatherRows>(1)
        .per_logits_pass::<RmsNorm>((family.norm != NormKind::Layer).into())
        .per_logits_pass::<LayerNorm>((family.norm == NormKind::Layer).into())
        .per_logits_pass::<Matmul>(1);
    let of_layers = layers.iter().map(|layer| attention_and_norms(family).and(mlp(family, layer.mlp)));
    let users = |rope: usize| layers.iter().filter(|layer| layer.rope == Some(rope)).count();
    let of_ropes = decoder.ropes.iter().enumerate().map(|(index, rope)| rope.op_counts(2 * users(index)));
    let op_counts = of_layers.chain(of_ropes).fold(ends, OpCounts::and);

    let kv = KvSpec::new(decoder.kv_heads, decoder.head_dim).with_f32(family.f32_kv);
    let kv_layers = layers.iter().map(|&LayerConfig { window, .. }| kv.with_window(window)).collect();
    ModelSpec::new(decoder.vocab_size, decoder.max_positions, kv_layers, op_counts)
}

fn attention_and_norms(family: &Family) -> OpCounts {
    let norms = match family.residual {
        Residual::ParallelOneNorm => 1,
        Residual::Sequential | Residual::Parallel => 2,
        Residual::Sandwich(_) => 4,
    };
    let layer_norms = if family.norm == NormKind::Layer { norms } else { 0 };
    OpCounts::default()
        .per_pass::<LayerNorm>(layer_norms)
        .per_pass::<RmsNorm>(norms - layer_norms + 2 * usize::from(family.qk_norm))
        .per_pass::<Matmul>(4)
        .per_pass::<ReshapeAndCache>(1)
        .per_pass::<PagedAttention>(1)
        .per_pass::<Add>(2 + 3 * usize::from(family.qkv_bias) + usize::from(family.output_bias))
}

fn mlp(family: &Family, mlp: MlpConfig) -> OpCounts {
    let projections = if matches!(family.names.up, Up::Plain(_)) { 2 } else { 3 };
    let biases = if family.mlp_bias { projections } else { 0 };
    let dense = OpCounts::default().per_pass::<Matmul>(projections).per_pass::<Add>(biases);
    match mlp {
        MlpConfig::Silu { .. } => dense.per_pass::<SiluAndMul>(1),
        MlpConfig::Gelu { .. } => dense.per_pass::<Gelu>(1),
        MlpConfig::Mixture { .. } => OpCounts::default()
            .per_pass::<Matmul>(1)
            .per_pass::<RouteExperts>(1)
            .per_pass::<ExpertMatmul>(3)
            .per_pass::<SiluAndMul>(1)
            .per_pass::<MixExperts>(1),
    }
}
