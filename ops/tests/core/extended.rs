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
