use crate::conformance::{Case, Tolerance};
use crate::ops::{PREFILL, TILE_EDGES};
use crate::{DType, Error, Host, HostTensor, HostWeight, Op, Result, Shape, Tensor, TensorSpec, Weight, WeightRole};

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`, over each row. The variance divides by the row's
/// length.
pub struct LayerNorm;

/// The arguments of [`LayerNorm`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerNormArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// `[1, features]`, in the role [`WeightRole::Vector`].
    pub weight: &'a Weight,
    /// Like the weight.
    pub bias: &'a Weight,
    /// Added to the variance, under the root.
    pub epsilon: f32,
}

impl<'a> LayerNormArgs<'a> {
    /// The norm of `x`, scaled by `weight` and moved by `bias`.
    pub fn new(x: &'a Tensor, weight: &'a Weight, bias: &'a Weight, epsilon: f32) -> Self {
        Self { x, weight, bias, epsilon }
    }
}

impl Op for LayerNorm {
    const NAME: &'static str = "LayerNorm";
    type Args<'a> = LayerNormArgs<'a>;
    type Output = Tensor;
    crate::exportable!(LayerNormArgs { x, weight, bias, epsilon });

    #[inline]
    fn validate(args: &LayerNormArgs<'_>) -> Result<TensorSpec> {
        let x = args.x.float_shape("x")?;
        for (argument, weight) in [("weight", args.weight), ("bias", args.bias)] {
            let (found, expected) = (weight.shape_for(argument, WeightRole::Vector)?, Shape::new(1, x.cols()));
            if found != expected {
                return Err(Error::shape(argument, found, expected));
            }
        }
        if !(args.epsilon.is_finite() && args.epsilon > 0.0) {
            return Err(Error::input(format!("`epsilon` is {}, expected a finite number above 0", args.epsilon)));
        }
        Ok(TensorSpec::floats(x))
    }

    fn reference(args: &LayerNormArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let x = host.tensor(args.x)?;
        let (weight, bias) = (host.weight(args.weight).floats(), host.weight(args.bias).floats());
        let mut out = Vec::with_capacity(x.shape().elements());
        for row in x.floats().chunks(weight.len()) {
            let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / row.len() as f64;
            let centred = row.iter().map(|&x| f64::from(x) - mean);
            let variance = centred.clone().map(|x| x * x).sum::<f64>() / row.len() as f64;
            let deviation = (variance + f64::from(args.epsilon)).sqrt();
            let affine = weight.iter().zip(&bias).map(|(&weight, &bias)| (f64::from(weight), f64::from(bias)));
            out.extend(centred.zip(affine).map(|(x, (weight, bias))| (x / deviation * weight + bias) as f32));
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &LayerNormArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, (rows, cols): (usize, usize), dtype: DType, mean: f32, deviation: f32| {
            Case::new(format!("{dtype}-{rows}x{cols}{name}"), move |trial| {
                let values = trial.values(rows * cols, deviation).iter().map(|value| mean + value).collect();
                let x = trial.tensor_of(rows, cols, values)?;
                let mut vector = |around: f32| {
                    let values = trial.values(cols, 0.25).into_iter().map(|value| around + value);
                    let host = HostTensor::from_floats(Shape::new(1, cols), dtype, values)?;
                    trial.weight_of(HostWeight::Dense(host), WeightRole::Vector)
                };
                let (weight, bias) = (vector(1.0)?, vector(0.0)?);
                trial.check::<Self>(LayerNormArgs::new(&x, &weight, &bias, 1e-5))
            })
        };
        let plain = |shape| case("", shape, DType::BF16, 0.0, 1.0);
        let mut cases = Vec::from(TILE_EDGES.map(plain));
        cases.extend([
            // So short that a variance over one element fewer shows.
            plain((5, 6)),
            case("", (3, 64), DType::F32, 0.0, 1.0),
            case("", (3, 64), DType::F16, 0.0, 1.0),
            case("-off-centre", (3, 100), DType::BF16, 3.0, 1.0),
            case("-near-epsilon", (3, 128), DType::BF16, 0.0, 0.003),
            case("-zeros", (3, 128), DType::BF16, 0.0, 0.0),
            // Squares that overflow f16.
            case("-huge", (3, 128), DType::BF16, 0.0, 4000.0),
        ]);
        cases.extend([(1, 768), (70, 512), (3, 6144)].map(plain).map(Case::real_shape));
        cases.push(plain(PREFILL).real_shape().large());
        cases
    }
}

crate::register_op!(LayerNorm);
