use super::{FusedOp, Parts};
use crate::conformance::{Case, WeightFormat};
use crate::ops::{MLP_PREFILL, PAST_128_MIB};
use crate::{
    Cost, DType, Host, Matmul, MatmulArgs, Result, Shape, SiluAndMul, SiluAndMulArgs, Tensor, Weight, WeightRole,
};

/// A [`Matmul`] with the gate's weight and one with the up weight, then [`SiluAndMul`].
pub struct GatedProjection;

/// The arguments of [`GatedProjection`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GatedProjectionArgs<'a> {
    /// `[tokens, inputs]`.
    pub x: &'a Tensor,
    /// `[outputs, inputs]`.
    pub gate: &'a Weight,
    /// The same shape, in any format.
    pub up: &'a Weight,
}

impl<'a> GatedProjectionArgs<'a> {
    /// `silu(x · gateᵀ) * (x · upᵀ)`.
    pub fn new(x: &'a Tensor, gate: &'a Weight, up: &'a Weight) -> Self {
        Self { x, gate, up }
    }
}

impl FusedOp for GatedProjection {
    const NAME: &'static str = "GatedProjection";
    type Args<'a> = GatedProjectionArgs<'a>;
    type Output = Tensor;
    crate::exportable!(GatedProjectionArgs { x, gate, up });

    #[inline]
    fn decompose(args: &GatedProjectionArgs<'_>, parts: &mut Parts<'_, '_>) -> Result<Tensor> {
        let gate = parts.call::<Matmul>(MatmulArgs::new(args.x, args.gate))?;
        let up = parts.call::<Matmul>(MatmulArgs::new(args.x, args.up))?;
        parts.call::<SiluAndMul>(SiluAndMulArgs::new(&gate, &up))
    }

    fn cost(args: &GatedProjectionArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::of_products(args.x, &[args.gate, args.up]))
    }

    fn cases() -> Vec<Case> {
        let case = |[gate, up]: [WeightFormat; 2], outputs: usize, inputs: usize, tokens: &'static [usize]| {
            let formats = if gate == up { gate.to_string() } else { format!("{gate}+{up}") };
            Case::new(format!("{formats}-n{outputs}-k{inputs}"), move |trial| {
                let mut weight = |format| trial.weight(Shape::new(outputs, inputs), format, WeightRole::Matmul);
                let (gate, up) = (weight(gate)?, weight(up)?);
                tokens.iter().try_for_each(|&tokens| {
                    let x = trial.product_input(tokens, inputs)?;
                    trial.check::<Self>(GatedProjectionArgs::new(&x, &gate, &up))
                })
            })
        };
        let (bf16, q4, q8) = (WeightFormat::BF16, WeightFormat::Q4, WeightFormat::affine(8, 64, DType::BF16));
        let mut cases = vec![
            case([bf16; 2], 65, 33, &[1, 2, 33]),
            case([bf16; 2], 64, 64, &[1, 5, 32]),
            case([WeightFormat::Dense(DType::F32); 2], 130, 200, &[1, 7]),
            case([q4; 2], 65, 128, &[1, 5, 33]),
            case([q4, q8], 64, 128, &[1, 9]),
            case([bf16, q4], 64, 128, &[1, 9]),
        ];
        cases.extend([bf16, q4].map(|format| case([format; 2], 1536, 576, &[1, 9]).real_shape()));
        cases.extend(WeightFormat::blocks().map(|(format, len)| case([format; 2], 64, 2 * len, &[1]).real_shape()));
        let (format, outputs, inputs) = PAST_128_MIB[0];
        let large = [case([bf16; 2], MLP_PREFILL.1, 32, &[MLP_PREFILL.0]), case([format; 2], outputs, inputs, &[1])];
        cases.extend(large.map(|case| case.real_shape().large()));
        cases
    }
}

crate::register_op!(GatedProjection);
