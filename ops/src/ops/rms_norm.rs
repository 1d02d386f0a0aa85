use super::{PREFILL_TOKENS, TILE_EDGES, WIDEST_HIDDEN, dot};
use crate::conformance::{Case, Tolerance};
use crate::{DType, Error, Host, HostTensor, HostWeight, Op, Result, Shape, Tensor, TensorSpec, Weight, WeightRole};

/// `x / sqrt(mean(x²) + epsilon) * weight`, over each group of a row that is as long as the weight.
///
/// A weight as long as the row is a layer's norm, and one as long as a head is the per-head norm of queries and keys.
pub struct RmsNorm;

/// The arguments of [`RmsNorm`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNormArgs<'a> {
    /// `[tokens, groups * size]`.
    pub x: &'a Tensor,
    /// `[1, size]`, in the role [`WeightRole::Vector`].
    pub weight: &'a Weight,
    /// Added to the mean square, under the root.
    pub epsilon: f32,
}

impl<'a> RmsNormArgs<'a> {
    /// The norm of `x`, scaled by `weight`.
    pub fn new(x: &'a Tensor, weight: &'a Weight, epsilon: f32) -> Self {
        Self { x, weight, epsilon }
    }
}

impl Op for RmsNorm {
    const NAME: &'static str = "RmsNorm";
    type Args<'a> = RmsNormArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RmsNormArgs { x, weight, epsilon });

    #[inline]
    fn validate(args: &RmsNormArgs<'_>) -> Result<TensorSpec> {
        let (x, size) = (args.x.float_shape("x")?, args.weight.shape_for("weight", WeightRole::Vector)?.cols());
        if !x.cols().is_multiple_of(size) {
            return Err(Error::shape("x", x, format!("rows of whole groups of {size}")));
        }
        if !(args.epsilon.is_finite() && args.epsilon >= 0.0) {
            return Err(Error::input(format!("`epsilon` is {}, expected a finite number, 0 or more", args.epsilon)));
        }
        Ok(TensorSpec::floats(x))
    }

    fn reference(args: &RmsNormArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, weight) = (host.tensor(args.x)?, host.weight(args.weight).floats());
        let mut out = Vec::with_capacity(x.shape().elements());
        for group in x.floats().chunks(weight.len()) {
            let rms = (dot(group, group) / group.len() as f64 + f64::from(args.epsilon)).sqrt();
            out.extend(group.iter().zip(&weight).map(|(&x, &weight)| (f64::from(x) / rms * f64::from(weight)) as f32));
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &RmsNormArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, [rows, groups, size]: [usize; 3], dtype: DType, deviation: f32, epsilon: f32| {
            Case::new(format!("{dtype}-{rows}x{groups}x{size}{name}"), move |trial| {
                // Groups differ in size, so a norm over the whole row shows.
                let mut values = trial.values(rows * groups * size, deviation);
                for (index, group) in values.chunks_mut(size).enumerate() {
                    group.iter_mut().for_each(|value| *value *= [1.0, 2.0, 0.5][index % 3]);
                }
                let x = trial.tensor_of(rows, groups * size, values)?;
                let scales = trial.values(size, 0.25).into_iter().map(|value| 1.0 + value);
                let scales = HostWeight::Dense(HostTensor::from_floats(Shape::new(1, size), dtype, scales)?);
                let weight = trial.weight_of(scales, WeightRole::Vector)?;
                trial.check::<Self>(RmsNormArgs::new(&x, &weight, epsilon))
            })
        };
        let plain = |shape| case("", shape, DType::BF16, 1.0, 1e-5);
        let mut cases = Vec::from(TILE_EDGES.map(|(rows, size)| plain([rows, 1, size])));
        cases.extend([
            plain([3, 5, 24]),
            case("", [3, 2, 64], DType::F32, 1.0, 1e-5),
            case("", [3, 2, 64], DType::F16, 1.0, 1e-5),
            // The mean square is near epsilon, as it is in a model's first norm.
            case("-epsilon-1e-5", [3, 1, 128], DType::BF16, 0.003, 1e-5),
            case("-epsilon-1e-6", [3, 1, 128], DType::BF16, 0.001, 1e-6),
            case("-zeros", [3, 1, 128], DType::BF16, 0.0, 1e-5),
            // Squares that overflow f16.
            case("-huge", [3, 1, 128], DType::BF16, 4000.0, 1e-5),
        ]);
        let real = [[1, 1, 576], [70, 1, 576], [3, 1, 4096], [1, 16, 128], [33, 8, 128], [5, 4, 256]];
        cases.extend(real.map(plain).map(Case::real_shape));
        cases.push(plain([PREFILL_TOKENS, 1, WIDEST_HIDDEN]).real_shape().large());
        cases
    }
}

crate::register_op!(RmsNorm);
