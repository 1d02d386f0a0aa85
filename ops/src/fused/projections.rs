use super::{FusedOp, Parts};
use crate::conformance::{Case, WeightFormat};
use crate::ops::{PAST_128_MIB, PREFILL_TOKENS, WIDEST_HIDDEN};
use crate::{Cost, DType, Host, Matmul, MatmulArgs, Result, Shape, Tensor, Weight, WeightRole};

/// A [`Matmul`] of one input with each of up to four weights, such as those of queries, keys and values.
pub struct Projections;

/// The arguments of [`Projections`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProjectionsArgs<'a> {
    /// `[tokens, inputs]`.
    pub x: &'a Tensor,
    /// Each is `[outputs, inputs]`, with its own number of outputs and its own format.
    pub weights: &'a [&'a Weight],
}

impl<'a> ProjectionsArgs<'a> {
    /// `x · weightᵀ` for each weight.
    pub fn new(x: &'a Tensor, weights: &'a [&'a Weight]) -> Self {
        Self { x, weights }
    }
}

impl FusedOp for Projections {
    const NAME: &'static str = "Projections";
    type Args<'a> = ProjectionsArgs<'a>;
    type Output = Vec<Tensor>;
    crate::exportable!(ProjectionsArgs { x, weights });

    #[inline]
    fn decompose(args: &ProjectionsArgs<'_>, parts: &mut Parts<'_, '_>) -> Result<Vec<Tensor>> {
        args.weights.iter().map(|weight| parts.call::<Matmul>(MatmulArgs::new(args.x, weight))).collect()
    }

    fn cost(args: &ProjectionsArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::of_products(args.x, args.weights))
    }

    fn cases() -> Vec<Case> {
        // The formats take turns.
        let case = |formats: Vec<WeightFormat>, outputs: &'static [usize], inputs: usize, tokens: &'static [usize]| {
            let names: Vec<_> = formats.iter().map(ToString::to_string).collect();
            let sizes: Vec<_> = outputs.iter().map(ToString::to_string).collect();
            Case::new(format!("{}-n{}-k{inputs}", names.join("+"), sizes.join("+")), move |trial| {
                let weight =
                    |(&outputs, &format)| trial.weight(Shape::new(outputs, inputs), format, WeightRole::Matmul);
                let weights = outputs.iter().zip(formats.iter().cycle()).map(weight).collect::<Result<Vec<_>>>()?;
                tokens.iter().try_for_each(|&tokens| {
                    let x = trial.product_input(tokens, inputs)?;
                    trial.check::<Self>(ProjectionsArgs::new(&x, &weights.iter().collect::<Vec<_>>()))
                })
            })
        };
        let (bf16, q4, q8) = (WeightFormat::BF16, WeightFormat::Q4, WeightFormat::affine(8, 64, DType::BF16));
        let mut cases = vec![
            case(vec![bf16], &[33, 31, 31], 33, &[1, 2, 33]),
            case(vec![bf16], &[64, 32, 32], 64, &[1, 5, 32]),
            case(vec![WeightFormat::Dense(DType::F32)], &[130, 130], 200, &[1, 7]),
            case(vec![q4], &[33, 17, 17], 128, &[1, 5, 33]),
            case(vec![q4, q8, bf16], &[64, 32, 32, 48], 128, &[1, 9]),
        ];
        cases.extend([bf16, q4].map(|format| case(vec![format], &[576, 192, 192], 576, &[1, 16]).real_shape()));
        // A GGUF file mixes its types within a layer.
        let blocks = Vec::from_iter(WeightFormat::blocks().map(|(format, _)| format));
        cases.extend(blocks.chunks(3).map(|formats| case(formats.to_vec(), &[64, 32, 32], 512, &[1, 5]).real_shape()));
        let large = [
            case(vec![bf16], &[WIDEST_HIDDEN, 1024, 1024], 32, &[PREFILL_TOKENS]),
            case(vec![PAST_128_MIB[0].0], &[PAST_128_MIB[0].1, 64], PAST_128_MIB[0].2, &[1]),
        ];
        cases.extend(large.map(|case| case.real_shape().large()));
        cases
    }
}

crate::register_op!(Projections);
