use std::fmt;

use super::expert_matmul::{Alike, common_shape};
use crate::conformance::{Case, Tolerance, WeightFormat};
use crate::ops::matmul::{product, rounded};
use crate::{Cost, Error, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec, Weight, WeightRole};

/// A [`Matmul`](crate::Matmul) for each head, with a weight of its own. The output is `[tokens, heads * outputs]`.
///
/// `x` may be rounded wherever a `Matmul` with that weight may round it.
pub struct HeadMatmul;

/// The arguments of [`HeadMatmul`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct HeadMatmulArgs<'a> {
    /// `[tokens, heads * inputs]`.
    pub x: &'a Tensor,
    /// For each head `[outputs, inputs]`, in the role [`WeightRole::Matmul`].
    pub weights: &'a [Weight],
}

impl<'a> HeadMatmulArgs<'a> {
    /// Each head of `x`, through its own one of the `weights`.
    pub fn new(x: &'a Tensor, weights: &'a [Weight]) -> Self {
        Self { x, weights }
    }

    /// `[outputs, inputs]`.
    #[inline]
    pub fn head_shape(&self) -> Shape {
        self.weights.first().map_or(Shape::new(0, 0), Weight::shape)
    }
}

impl fmt::Debug for HeadMatmulArgs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeadMatmulArgs").field("x", self.x).field("weights", &Alike(self.weights)).finish()
    }
}

impl Op for HeadMatmul {
    const NAME: &'static str = "HeadMatmul";
    type Args<'a> = HeadMatmulArgs<'a>;
    type Output = Tensor;
    crate::exportable!(HeadMatmulArgs { x, weights });

    #[inline]
    fn validate(args: &HeadMatmulArgs<'_>) -> Result<TensorSpec> {
        let (x, shape, heads) = (args.x.float_shape("x")?, common_shape("weights", args.weights)?, args.weights.len());
        if x.cols() != heads * shape.cols() {
            return Err(Error::shape("x", x, format!("rows of {heads} heads of {}", shape.cols())));
        }
        Ok(TensorSpec::floats(Shape::new(x.rows(), heads * shape.rows())))
    }

    fn reference(args: &HeadMatmulArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        products(args, host, false)
    }

    fn rounded_reference(args: &HeadMatmulArgs<'_>, host: &mut Host<'_>) -> Result<Option<HostTensor>> {
        products(args, host, true).map(Some)
    }

    fn cost(args: &HeadMatmulArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::of_products(args.x, &Vec::from_iter(args.weights)))
    }

    fn tolerance(_: &HeadMatmulArgs<'_>) -> Tolerance {
        Tolerance::ACCUMULATION
    }

    fn cases() -> Vec<Case> {
        let case = |format: WeightFormat, [heads, outputs, inputs]: [usize; 3], tokens: &'static [usize]| {
            Case::new(format!("{format}-h{heads}-n{outputs}-k{inputs}"), move |trial| {
                let head = |_| trial.weight(Shape::new(outputs, inputs), format, WeightRole::Matmul);
                let weights: Vec<_> = (0..heads).map(head).collect::<Result<_>>()?;
                tokens.iter().try_for_each(|&tokens| {
                    let x = trial.product_input(tokens, heads * inputs)?;
                    trial.check::<Self>(HeadMatmulArgs::new(&x, &weights))
                })
            })
        };
        let mut cases = vec![case(WeightFormat::BF16, [1, 32, 32], &[1, 2])];
        cases.extend(WeightFormat::DENSE.iter().map(|&format| case(format, [3, 31, 33], &[1, 5, 33])));
        cases.extend(WeightFormat::AFFINE.iter().map(|&format| case(format, [3, 33, 256], &[1, 7])));
        cases.extend(WeightFormat::blocks().map(|(format, len)| case(format, [3, 33, 2 * len], &[1, 7]).real_shape()));
        // Into DeepSeek's latent space and out of it: with the heads of its small models, and then of V3.
        cases.extend([
            case(WeightFormat::BF16, [16, 512, 128], &[1, 9]).real_shape(),
            case(WeightFormat::Q4, [16, 128, 512], &[1, 9]).real_shape(),
            case(WeightFormat::BF16, [128, 512, 128], &[1, 3]).real_shape().large(),
            case(WeightFormat::BF16, [16, 128, 512], &[512]).real_shape().large(),
        ]);
        cases
    }
}

fn products(args: &HeadMatmulArgs<'_>, host: &mut Host<'_>, round: bool) -> Result<HostTensor> {
    let (x, heads) = (host.tensor(args.x)?, args.weights.len());
    let (x, outputs, inputs) = (x.floats(), args.head_shape().rows(), args.head_shape().cols());
    let mut out = vec![0.0; args.x.rows() * heads * outputs];
    for (head, weight) in args.weights.iter().enumerate() {
        let weight = host.weight(weight);
        let x: Vec<_> = x.chunks(inputs).skip(head).step_by(heads).flatten().copied().collect();
        let x = round.then(|| rounded(&x, weight)).flatten().unwrap_or(x);
        let places = out.chunks_mut(outputs).skip(head).step_by(heads);
        places.zip(product(&x, weight)?.floats().chunks(outputs)).for_each(|(out, row)| out.copy_from_slice(row));
    }
    HostTensor::from_f32(Shape::new(args.x.rows(), heads * outputs), out)
}

crate::register_op!(HeadMatmul);
