use super::{MLP_PREFILL, PAST_128_MIB, dot};
use crate::conformance::{Case, Tolerance, Trial, WeightFormat};
use crate::{
    Cost, DType, Error, Host, HostTensor, HostWeight, Op, Result, Shape, Tensor, TensorSpec, Weight, WeightRole,
};

/// `x · weightᵀ`, with the weight in any [`HostWeight`] format.
///
/// With a quantised weight, a provider of the reduced class may first round `x` to 8 bits: in each group of 32
/// features, to the nearest multiple of the group's largest magnitude over 127.
pub struct Matmul;

/// The arguments of [`Matmul`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MatmulArgs<'a> {
    /// `[tokens, inputs]`.
    pub x: &'a Tensor,
    /// `[outputs, inputs]`, in the role [`WeightRole::Matmul`].
    pub weight: &'a Weight,
    /// A hint that the result is a model's logits. They can be in the hundreds, where `bf16` steps by whole nats, so a
    /// provider should return them in `f32` whatever its activations are: see [`Device::holds_f32`](crate::Device).
    /// One that ignores the hint is still within its class.
    pub makes_logits: bool,
}

impl<'a> MatmulArgs<'a> {
    /// `x · weightᵀ`.
    pub fn new(x: &'a Tensor, weight: &'a Weight) -> Self {
        Self { x, weight, makes_logits: false }
    }

    /// Says that the result is a model's logits.
    pub fn for_logits(self) -> Self {
        Self { makes_logits: true, ..self }
    }
}

impl Op for Matmul {
    const NAME: &'static str = "Matmul";
    type Args<'a> = MatmulArgs<'a>;
    type Output = Tensor;
    crate::exportable!(MatmulArgs { x, weight; makes_logits });

    #[inline]
    fn validate(args: &MatmulArgs<'_>) -> Result<TensorSpec> {
        let (x, weight) = (args.x.float_shape("x")?, args.weight.shape_for("weight", WeightRole::Matmul)?);
        if x.cols() != weight.cols() {
            return Err(Error::shape("x", x, format!("rows of {} for the weight {weight}", weight.cols())));
        }
        Ok(TensorSpec::floats(Shape::new(x.rows(), weight.rows())))
    }

    fn reference(args: &MatmulArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        product(&host.tensor(args.x)?.floats(), host.weight(args.weight))
    }

    /// One outlier in a group coarsens the other 31, and real models have such features. The error that this is allowed
    /// to cause can pass any limit that would still catch a fault, so the check rounds too.
    fn rounded_reference(args: &MatmulArgs<'_>, host: &mut Host<'_>) -> Result<Option<HostTensor>> {
        let weight = host.weight(args.weight);
        rounded(&host.tensor(args.x)?.floats(), weight).map(|x| product(&x, weight)).transpose()
    }

    fn cost(args: &MatmulArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::of_products(args.x, &[args.weight]))
    }

    fn tolerance(_: &MatmulArgs<'_>) -> Tolerance {
        Tolerance::ACCUMULATION
    }

    fn cases() -> Vec<Case> {
        // One weight meets each number of tokens, since providers change kernels with it.
        let case = |format: WeightFormat, outputs: usize, inputs: usize, tokens: &'static [usize]| {
            Case::new(format!("{format}-n{outputs}-k{inputs}"), move |trial| {
                let weight = trial.weight(Shape::new(outputs, inputs), format, WeightRole::Matmul)?;
                tokens.iter().try_for_each(|&tokens| check(trial, &weight, tokens))
            })
        };
        let mut cases = Vec::new();
        for &format in WeightFormat::DENSE {
            cases.extend([
                case(format, 1, 1, &[1]),
                case(format, 1, 65, &[1, 3]),
                case(format, 31, 33, &[1, 2, 33]),
                case(format, 32, 32, &[1, 32]),
                case(format, 33, 31, &[1, 5, 31]),
                case(format, 130, 200, &[1, 7, 65]),
            ]);
        }
        for &format in WeightFormat::AFFINE {
            cases.extend([case(format, 1, 128, &[1, 3]), case(format, 33, 384, &[1, 2, 5, 33])]);
        }
        cases.push(case(WeightFormat::affine(4, 32, DType::BF16), 33, 96, &[1, 5]));
        // Three blocks, since a kernel may take them in pairs.
        cases
            .extend(WeightFormat::blocks().map(|(format, len)| case(format, 33, 3 * len, &[1, 2, 5, 33]).real_shape()));
        let rarer = [
            WeightFormat::Dense(DType::F32),
            WeightFormat::Dense(DType::F16),
            WeightFormat::affine(8, 64, DType::BF16),
        ];
        cases.extend(rarer.map(|format| case(format, 192, 576, &[1, 16]).real_shape()));
        for format in [WeightFormat::BF16, WeightFormat::Q4] {
            cases.push(Case::new(format!("{format}-unaligned"), move |trial| {
                let weight = trial.unaligned_weight(Shape::new(33, 128), format, WeightRole::Matmul)?;
                [1, 9].into_iter().try_for_each(|tokens| check(trial, &weight, tokens))
            }));
            cases.push(case(format, 64, 64, &[1, 2, 3, 4, 6, 8, 11, 12, 13, 16, 17, 24, 513]));
            let smollm2 = [case(format, 192, 576, &[1, 16, 70]), case(format, 576, 1536, &[1, 33])];
            cases.extend(smollm2.map(Case::real_shape));
            cases.push(case(format, 1024, 4096, &[1, 9]).real_shape());
            // SmolLM2's head, and Mistral-7B's longest rows.
            let large = [case(format, 49152, 576, &[1, 2]), case(format, 4096, 14336, &[1, 5])];
            cases.extend(large.map(|case| case.real_shape().large()));
            cases.push(case(format, MLP_PREFILL.1, 64, &[MLP_PREFILL.0]).real_shape().large());
            cases.push(logits_case(format).real_shape());
        }
        cases.extend(PAST_128_MIB.map(|(format, rows, cols)| case(format, rows, cols, &[1]).real_shape().large()));
        cases
    }
}

/// `x` as the contract lets a provider round it for this weight, if it does.
pub(super) fn rounded(x: &[f32], weight: &HostWeight) -> Option<Vec<f32>> {
    let (HostWeight::Affine(_) | HostWeight::Ggml(_)) = weight else { return None };
    let mut x = x.to_vec();
    for group in x.chunks_mut(32) {
        let step = group.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest)) / 127.0;
        group.iter_mut().for_each(|value| *value = (*value / step).round_ties_even() * step);
    }
    Some(x)
}

pub(super) fn product(x: &[f32], weight: &HostWeight) -> Result<HostTensor> {
    let (outputs, inputs) = (weight.shape().rows(), weight.shape().cols());
    let shape = Shape::new(x.len() / inputs, outputs);
    let (mut out, mut weight_row) = (vec![0.0; shape.elements()], vec![0.0; inputs]);
    for output in 0..outputs {
        weight.read_row(output, &mut weight_row);
        for (token, x) in x.chunks(inputs).enumerate() {
            out[token * outputs + output] = dot(x, &weight_row) as f32;
        }
    }
    HostTensor::from_f32(shape, out)
}

fn check(trial: &mut Trial<'_>, weight: &Weight, tokens: usize) -> Result<()> {
    let inputs = weight.shape().cols();
    let mut values = trial.values(tokens * inputs, 1.0);
    if weight.shape().rows() == 1 {
        // A lone output is its row's scale, so its terms must not cancel.
        let signs = weight.host().floats();
        values.iter_mut().zip(signs.iter().cycle()).for_each(|(value, sign)| *value = value.copysign(*sign));
    }
    let x = trial.product_input_of(inputs, values)?;
    trial.check::<Matmul>(MatmulArgs::new(&x, weight))
}

/// A device may convert the weight for the first product with the hint, so one without it follows.
fn logits_case(format: WeightFormat) -> Case {
    Case::new(format!("{format}-n321-k128-logits"), move |trial| {
        let weight = trial.weight(Shape::new(321, 128), format, WeightRole::Matmul)?;
        for tokens in [1, 33] {
            let x = trial.product_input(tokens, 128)?;
            trial.check::<Matmul>(MatmulArgs::new(&x, &weight).for_logits())?;
        }
        check(trial, &weight, 2)
    })
}

crate::register_op!(Matmul);
