//! The rounding of activations that the reduced class allows.

use opsel::ops::conformance::{Case, Outcome};
use opsel::ops::*;

#[test]
fn allowed_rounding_beside_an_outlier_is_no_fault() {
    // The first input is 127 and its weight 0; the other 31 are 1.25 and their weights 1. Rounded to whole steps of 1
    // they sum to 31, where the exact sum is 38.75.
    let case = Case::new("outlier", |trial| {
        let codes = HostTensor::from_u32(Shape::new(1, 4), vec![0x1111_1110, 0x1111_1111, 0x1111_1111, 0x1111_1111])?;
        let [scale, bias] = [1.0, 0.0].map(|value| HostTensor::from_f32(Shape::new(1, 1), vec![value]));
        let weight = HostWeight::Affine(AffineWeight::new(codes, scale?, bias?, 4, 32)?);
        let weight = trial.weight_of(weight, WeightRole::Matmul)?;
        let x = trial.tensor_of(1, 32, [127.0].into_iter().chain([1.25; 31]).collect())?;
        trial.check::<Matmul>(MatmulArgs::new(&x, &weight))
    });
    let outcomes = case.run("Matmul", &Context::open(&ContextOptions::new("cpu")).unwrap());
    assert!(!outcomes.is_empty());
    assert!(outcomes.iter().all(|(_, outcome)| matches!(outcome, Outcome::Passed(_))), "{outcomes:?}");
}
