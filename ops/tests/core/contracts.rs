//! Each reference against values worked out on paper.

use std::collections::HashSet;
use std::f32::consts::FRAC_PI_2;

use opsel_ops::conformance::Outcome;
use opsel_ops::*;

use crate::{floats, host, reference, tensor, weight};

#[track_caller]
pub fn assert_computes<O: Op<Output = Tensor>>(context: &Context, args: O::Args<'_>, expected: &[f32]) {
    let found = floats(context, &context.site::<O>("test").unwrap().call(args).unwrap());
    let close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(close, "found {found:?}, expected {expected:?}");
}

#[test]
fn matmul_takes_the_weight_transposed() {
    let context = reference();
    let (x, w) =
        (tensor(&context, 2, &[1., 2., 3., 4.]), weight(&context, 3, &[1., 0., 0., 1., 2., -1.], WeightRole::Matmul));
    assert_computes::<Matmul>(&context, MatmulArgs::new(&x, &w), &[1., 2., 0., 3., 4., 2.]);
}

#[test]
fn packed_codes_start_at_the_lowest_bits_and_scales_may_be_negative() {
    let affine = |words: Vec<u32>, bits| {
        let codes = HostTensor::from_u32(Shape::new(1, words.len()), words).unwrap();
        HostWeight::Affine(AffineWeight::new(codes, host(1, &[-0.5]), host(1, &[1.0]), bits, 32).unwrap()).floats()
    };
    assert_eq!(affine(vec![0xf000_0021, 0, 0, 0], 4)[..8], [0.5, 0., 1., 1., 1., 1., 1., -6.5]);
    assert_eq!(affine(vec![0xff00_0201, 0, 0, 0, 0, 0, 0, 0], 8)[..4], [0.5, 0., 1., -126.5]);
}

#[test]
fn deferred_bytes_are_not_made_for_a_weight_that_nothing_reads() {
    let unmade = HostTensor::new(Shape::new(2, 2), DType::F32, Bytes::deferred::<f32>(4, || panic!("made"))).unwrap();
    let weight = reference().weight(HostWeight::Dense(unmade), WeightRole::Matmul).unwrap();
    assert_eq!(weight.host().size_in_bytes(), 16);
}

#[test]
fn rms_norm_works_by_group_with_epsilon_under_the_root() {
    let context = reference();
    let (x, w) = (tensor(&context, 1, &[1., 1., 3., -1.]), weight(&context, 1, &[1., 2.], WeightRole::Vector));
    let roots = [12f32.sqrt(), 4.0];
    assert_computes::<RmsNorm>(&context, RmsNormArgs::new(&x, &w, 11.0), &[1. / roots[0], 2. / roots[0], 0.75, -0.5]);
}

#[test]
fn both_rope_paths_pair_a_feature_with_the_one_half_a_head_later() {
    let context = reference();
    // At position 1 the first pair makes a quarter turn, and the second a half turn.
    let frequencies = RopeFrequencies::new(vec![FRAC_PI_2, 2.0 * FRAC_PI_2], 2.0).unwrap();
    let step = Step::new(vec![Sequence::new(vec![0], 1)], 16).unwrap();
    let (x, expected) = (tensor(&context, 1, &[1., 2., 3., 4.]), [-6., -4., 2., -8.]);
    assert_computes::<RopeNeox>(&context, RopeNeoxArgs::new(&x, &frequencies, &step), &expected);
    let table = context.site::<RopeCosSinCache>("table").unwrap().call(RopeCosSinCacheArgs::new(&frequencies, 2));
    assert_computes::<RopeFromCache>(&context, RopeFromCacheArgs::new(&x, &table.unwrap(), &step), &expected);
}

#[test]
fn a_window_of_two_averages_a_value_with_the_one_before_across_shuffled_blocks() {
    let context = reference();
    let cache = context.kv_cache(context.kv_dtype(), 3, 2, 1, 0).unwrap();
    let sequence = Sequence::new(vec![0; 18], 0).with_block_tables(vec![BlockTable::new(0, vec![2, 0])]);
    let step = Step::new(vec![sequence], 16).unwrap();
    assert_eq!(step.slot_mapping(0)[14..], [46, 47, 0, 1]);
    let values: Vec<_> = (0..18).flat_map(|position| [position as f32, -position as f32]).collect();
    let (keys, values) = (tensor(&context, 18, &[0.; 36]), tensor(&context, 18, &values));
    context
        .site::<ReshapeAndCache>("kv")
        .unwrap()
        .call(ReshapeAndCacheArgs::new(&keys, &values, &cache, &step))
        .unwrap();
    let queries = tensor(&context, 18, &[1.; 72]);
    let means = (0..18).map(|position| (position as f32 - 0.5).max(0.0));
    let expected: Vec<_> = means.flat_map(|mean| [mean, mean, -mean, -mean]).collect();
    let args = PagedAttentionArgs::new(&queries, &cache, &step, 1.0).with_window(Some(2));
    assert_computes::<PagedAttention>(&context, args, &expected);
}

#[test]
fn the_small_ops_do_what_their_names_say() {
    let context = reference();
    let (x, row) = (tensor(&context, 2, &[0., 3f32.ln(), 5., 5.]), tensor(&context, 1, &[1., -1.]));
    assert_computes::<Add>(&context, AddArgs::new(&x, &row), &[1., 3f32.ln() - 1., 6., 4.]);
    assert_computes::<GatherRows>(&context, GatherRowsArgs::new(&x, &[1, 1]), &[5.; 4]);
    assert_computes::<GreedyArgmax>(&context, GreedyArgmaxArgs::new(&x), &[1., 0.]);
    let gate = tensor(&context, 1, &[0., 3f32.ln()]);
    assert_computes::<SiluAndMul>(&context, SiluAndMulArgs::new(&gate, &row), &[0., -0.75 * 3f32.ln()]);
    let table = weight(&context, 3, &[10., 11., 12.], WeightRole::Embedding);
    let step = Step::new(vec![Sequence::new(vec![2, 0], 0)], 16).unwrap();
    assert_computes::<Embedding>(&context, EmbeddingArgs::new(&table, &step), &[12., 10.]);
}

#[test]
fn each_op_has_cases_with_unique_ids_that_make_valid_calls() {
    let context = reference();
    assert!(registry::ops().len() >= 16);
    for op in registry::ops() {
        let cases = op.cases();
        assert!(cases.iter().any(|case| case.is_real_shape() && !case.is_large()), "{}", op.name());
        assert_eq!(cases.iter().map(|case| case.id()).collect::<HashSet<_>>().len(), cases.len(), "{}", op.name());
        // The reference device runs a fused op as its parts.
        for case in cases.iter().filter(|case| !case.is_large() && !op.is_fused()) {
            let outcomes = case.run(op.name(), &context);
            assert!(matches!(outcomes[..], [(_, Outcome::Passed(_))]), "{} {}: {outcomes:?}", op.name(), case.id());
        }
    }
}
