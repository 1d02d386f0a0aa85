//! The references of `extended` against values worked out on paper, and the calls that its ops refuse.

use std::f32::consts::FRAC_PI_2;

use opsel_ops::extended::*;
use opsel_ops::*;

use crate::contracts::assert_computes;
use crate::{reference, tensor, weight};

fn ids(context: &Context, rows: usize, ids: &[u32]) -> Tensor {
    context.upload(&HostTensor::from_u32(Shape::new(rows, ids.len() / rows), ids.to_vec()).unwrap()).unwrap()
}

#[track_caller]
fn assert_refused<O: Op<Output = Tensor>>(context: &Context, args: O::Args<'_>, cause: &str) {
    let error = context.site::<O>("test").unwrap().call(args).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn layer_norm_centres_and_divides_the_variance_by_the_length() {
    let context = reference();
    let vector = |values| weight(&context, 1, values, WeightRole::Vector);
    let (x, scale, bias, short) = (tensor(&context, 1, &[1., 7.]), vector(&[1., 2.]), vector(&[0., 1.]), vector(&[0.]));
    assert_computes::<LayerNorm>(&context, LayerNormArgs::new(&x, &scale, &bias, 16.0), &[-0.6, 2.2]);
    assert_refused::<LayerNorm>(&context, LayerNormArgs::new(&x, &scale, &short, 1.0), "`bias` is [1, 1]");
}

#[test]
fn gelu_has_two_forms_and_may_gate() {
    let context = reference();
    let (x, up) = (tensor(&context, 1, &[1., -2.]), tensor(&context, 1, &[2., -1.]));
    assert_computes::<Gelu>(&context, GeluArgs::new(&x, GeluForm::Exact), &[0.841_345, -0.045_500]);
    assert_computes::<Gelu>(&context, GeluArgs::new(&x, GeluForm::Tanh).times(&up), &[1.682_384, 0.045_402]);
    assert_computes::<Scale>(&context, ScaleArgs::new(&x, -0.5), &[-0.5, 1.]);
}

#[test]
fn positions_pick_a_row_of_a_table_and_turn_the_start_of_each_head() {
    let context = reference();
    let at = |position| Step::new(vec![Sequence::new(vec![0], position)], 16).unwrap();
    let table = weight(&context, 2, &[10., 11.], WeightRole::Embedding);
    assert_computes::<PositionEmbedding>(&context, PositionEmbeddingArgs::new(&table, &at(1)), &[11.]);
    assert_refused::<PositionEmbedding>(&context, PositionEmbeddingArgs::new(&table, &at(2)), "row for position 2");

    let table = tensor(&context, 2, &RopeFrequencies::new(vec![FRAC_PI_2], 2.0).unwrap().cos_sin(0..2));
    let x = tensor(&context, 1, &[1., 2., 3., 4., 5., 6.]);
    assert_computes::<RopePartial>(&context, RopePartialArgs::new(&x, 3, &table, &at(1)), &[-4., 2., 3., -10., 8., 6.]);
    assert_refused::<RopePartial>(&context, RopePartialArgs::new(&x, 2, &table, &at(1)), "even length below 2");
}

#[test]
fn a_token_goes_to_its_best_experts_and_their_outputs_are_mixed() {
    let context = reference();
    let logits = tensor(&context, 1, &[0., 3f32.ln(), 0.]);
    assert_computes::<RouteExperts>(&context, RouteExpertsArgs::new(&logits, 2), &[1., 0.]);
    assert_refused::<RouteExperts>(&context, RouteExpertsArgs::new(&logits, 4), "expected 1 to 3");

    let experts = [10., 20., 30.].map(|value| weight(&context, 1, &[value], WeightRole::Matmul));
    let (shared, parts, chosen) =
        (tensor(&context, 1, &[2.]), tensor(&context, 1, &[2., 4.]), ids(&context, 1, &[1, 0]));
    assert_computes::<ExpertMatmul>(&context, ExpertMatmulArgs::new(&shared, &experts, &chosen), &[40., 20.]);
    assert_computes::<ExpertMatmul>(&context, ExpertMatmulArgs::new(&parts, &experts, &chosen), &[40., 40.]);
    assert_refused::<ExpertMatmul>(&context, ExpertMatmulArgs::new(&shared, &experts[..1], &chosen), "names expert 1");
    assert_refused::<ExpertMatmul>(&context, ExpertMatmulArgs::new(&shared, &experts, &parts), "1 rows of ids");

    assert_computes::<MixExperts>(&context, MixExpertsArgs::new(&parts, &logits, &chosen, true), &[2.5]);
    assert_computes::<MixExperts>(&context, MixExpertsArgs::new(&parts, &logits, &chosen, false), &[2.0]);
}

#[test]
fn experts_may_have_biases_and_scales_and_be_ranked_by_sigmoids_in_groups() {
    let context = reference();
    let vector = |values| weight(&context, 1, values, WeightRole::Vector);
    // The sigmoids are 3/4, 1/4, 1/2 and 1/2. With the bias the best expert is in the worse group.
    let (logits, bias) = (tensor(&context, 1, &[3f32.ln(), -3f32.ln(), 0., 0.]), vector(&[0., 0., 0., 0.125]));
    let route = RouteExpertsArgs::new(&logits, 2).with_sigmoid_bias(Some(&bias));
    assert_computes::<RouteExperts>(&context, route, &[0., 3.]);
    assert_computes::<RouteExperts>(&context, route.with_groups(Some((2, 1))), &[3., 2.]);
    for groups in [(0, 0), (3, 1), (4, 2), (2, 3)] {
        assert_refused::<RouteExperts>(&context, route.with_groups(Some(groups)), "equal groups of 2 or more");
    }
    assert_refused::<RouteExperts>(&context, RouteExpertsArgs::new(&logits, 3).with_groups(Some((2, 1))), "1 to 2");

    let (chosen, parts, scales) =
        (ids(&context, 1, &[3, 0]), tensor(&context, 1, &[2., 4.]), vector(&[1., 0., 0., 2.]));
    let mix = |normalise| MixExpertsArgs::new(&parts, &logits, &chosen, normalise).with_sigmoid(true);
    assert_computes::<MixExperts>(&context, mix(false), &[4.]);
    assert_computes::<MixExperts>(&context, mix(true), &[3.2]);
    assert_computes::<MixExperts>(&context, mix(false).with_scales(Some(&scales)), &[5.]);

    let experts = [10., 20., 30., 40.].map(|value| weight(&context, 1, &[value], WeightRole::Matmul));
    let biased = |experts| ExpertMatmulArgs::new(&parts, experts, &chosen).with_biases(Some(&scales));
    assert_computes::<ExpertMatmul>(&context, biased(&experts), &[82., 41.]);
    assert_refused::<ExpertMatmul>(&context, biased(&experts[..3]), "`biases` is [1, 4]");
    assert_computes::<HeadMatmul>(&context, HeadMatmulArgs::new(&parts, &experts[..2]), &[20., 80.]);
    assert_refused::<HeadMatmul>(&context, HeadMatmulArgs::new(&parts, &experts), "rows of 4 heads of 1");
}

#[test]
fn rows_are_capped_gated_clamped_scaled_and_sliced() {
    let context = reference();
    let (x, by) = (tensor(&context, 2, &[2., -20., 4., 8.]), tensor(&context, 2, &[0., 3f32.ln()]));
    assert_computes::<SoftCap>(&context, SoftCapArgs::new(&x, 2.0), &[1.523_188, -2., 1.928_055, 1.998_659]);
    assert_refused::<SoftCap>(&context, SoftCapArgs::new(&x, 0.0), "`cap` is 0");
    assert_computes::<Multiply>(&context, MultiplyArgs::new(&x, &x), &[4., 400., 16., 64.]);
    assert_computes::<Multiply>(&context, MultiplyArgs::gated(&x, &by), &[1., -10., 3., 6.]);
    assert_refused::<Multiply>(&context, MultiplyArgs::new(&by, &x), "`by` is [2, 2]");
    assert_computes::<SliceColumns>(&context, SliceColumnsArgs::new(&x, 1..2), &[-20., 8.]);
    assert_refused::<SliceColumns>(&context, SliceColumnsArgs::new(&x, 1..3), "some of the 2");

    let (gate, up) = (tensor(&context, 1, &[5., -2.]), tensor(&context, 1, &[3., -0.5]));
    assert_computes::<ClampedSwiglu>(&context, ClampedSwigluArgs::new(&gate, &up, 3f32.ln(), 1.0), &[1.5, -0.1]);

    let (step, factor) = (Step::new(vec![Sequence::new(vec![0; 2], 7)], 16).unwrap(), 1.0 + 0.5 * 2f32.ln());
    let scaled = |period| ScaleByPositionArgs::new(&x, &step, 0.5, period);
    assert_computes::<ScaleByPosition>(&context, scaled(8), &[2., -20., 4. * factor, 8. * factor]);
    assert_refused::<ScaleByPosition>(&context, scaled(0), "a period above 0");
}

/// The first tokens of a sequence, in block 0.
fn first_tokens(count: usize) -> Step {
    Step::new(vec![Sequence::new(vec![0; count], 0).with_block_tables(vec![BlockTable::new(0, vec![0])])], 16).unwrap()
}

#[test]
fn a_cap_bends_a_score_and_a_sink_takes_a_share_of_the_softmax() {
    let context = reference();
    let (cache, step, x) =
        (context.kv_cache(DType::F32, 1, 1, 1, 0).unwrap(), first_tokens(1), tensor(&context, 1, &[100.]));
    context.site::<ReshapeAndCache>("kv").unwrap().call(ReshapeAndCacheArgs::new(&x, &x, &cache, &step)).unwrap();
    let [sink, two_sinks] = [&[0.][..], &[0., 0.]].map(|values| weight(&context, 1, values, WeightRole::Vector));
    let args = PagedAttentionArgs::new(&x, &cache, &step, 1.0).with_soft_cap(Some(3f32.ln()));
    assert_computes::<PagedAttention>(&context, args.with_sinks(Some(&sink)), &[75.]);
    assert_refused::<PagedAttention>(&context, args.with_sinks(Some(&two_sinks)), "`sinks` is [1, 2]");
    assert_refused::<PagedAttention>(&context, args.with_soft_cap(Some(f32::NAN)), "`soft_cap` is NaN");
}

#[test]
fn latent_attention_scores_both_parts_and_averages_the_latents() {
    let context = reference();
    let (cache, step) = (context.kv_cache(DType::F32, 1, 1, 2, 0).unwrap(), first_tokens(2));
    let (latents, rope_keys) = (tensor(&context, 2, &[4., 0., 8., 0., 4., 0.]), tensor(&context, 2, &[0., 1.]));
    // The second token scores 2 for the first by its latent, and 2 + ln 3 for itself by its rotary key.
    let queries = tensor(&context, 2, &[9., 9., 9., 1., 0., 0.]);
    let rope_queries = tensor(&context, 2, &[9., 4. + 9f32.ln()]);
    let attend = |cache| LatentAttentionArgs::new([&queries, &rope_queries], [&latents, &rope_keys], cache, &step, 0.5);
    assert_computes::<LatentAttention>(&context, attend(&cache), &[4., 0., 8., 1., 3., 2.]);
    let expanded = context.kv_cache(DType::F32, 1, 1, 4, 0).unwrap();
    assert_refused::<LatentAttention>(&context, attend(&expanded), "one head of (3 + 1) / 2");
}

#[test]
fn the_delta_rule_fades_its_state_and_moves_it_half_way_to_each_value() {
    let context = reference();
    let state = context.state_cache(1, Shape::new(1, 1)).unwrap();
    let step = |from| Step::new(vec![Sequence::new(vec![0], 0).with_state(StateSlots { from, to: 0 })], 16).unwrap();
    // With gates of zero, both the fade and the strength are a half.
    let (zero, zeros) = (tensor(&context, 1, &[0.]), weight(&context, 1, &[0.], WeightRole::Vector));
    for (from, qkv, expected) in [(None, [70., 50., 8.], 4.), (Some(0), [-30., 20., 10.], -6.)] {
        let (qkv, step) = (tensor(&context, 1, &qkv), step(from));
        let args = |key_heads| GatedDeltaRuleArgs::new(&qkv, [&zero; 2], [&zeros; 2], key_heads, &state, &step);
        assert_refused::<GatedDeltaRule>(&context, args(0), "`key_heads` is 0");
        assert_computes::<GatedDeltaRule>(&context, args(1), &[expected]);
    }
}
