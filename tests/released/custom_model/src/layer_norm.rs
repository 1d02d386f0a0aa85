//! The new op: its contract, validation, reference and conformance cases.

use opsel::ops::conformance::{Case, Tolerance, WeightFormat};
use opsel::ops::{Error, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec, Weight, WeightRole};

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias`, over each row.
pub struct LayerNorm;

#[derive(Debug)]
pub struct LayerNormArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// `[1, features]`, in the role `Vector`.
    pub scale: &'a Weight,
    /// Like `scale`.
    pub bias: &'a Weight,
    pub epsilon: f32,
}

impl Op for LayerNorm {
    const NAME: &'static str = "LayerNorm";
    type Args<'a> = LayerNormArgs<'a>;
    type Output = Tensor;

    fn validate(args: &LayerNormArgs<'_>) -> Result<TensorSpec> {
        let x = args.x.float_shape("x")?;
        for (argument, weight) in [("scale", args.scale), ("bias", args.bias)] {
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
        let (x, scale, bias) =
            (host.tensor(args.x)?, host.weight(args.scale).floats(), host.weight(args.bias).floats());
        let mut out = Vec::new();
        for row in x.floats().chunks(scale.len()) {
            let (row, len) = (row.iter().copied().map(f64::from), row.len() as f64);
            let mean = row.clone().sum::<f64>() / len;
            let variance = row.clone().map(|x| (x - mean).powi(2)).sum::<f64>() / len;
            let normalised = row.map(|x| ((x - mean) / (variance + f64::from(args.epsilon)).sqrt()) as f32);
            out.extend(normalised.zip(&scale).zip(&bias).map(|((x, scale), bias)| x * scale + bias));
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &LayerNormArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, rows: usize, cols: usize, mean: f32, deviation: f32| {
            Case::new(format!("{rows}x{cols}{name}"), move |trial| {
                let values = trial.values(rows * cols, deviation).iter().map(|value| value + mean).collect();
                let x = trial.tensor_of(rows, cols, values)?;
                let mut vector = || trial.weight(Shape::new(1, cols), WeightFormat::BF16, WeightRole::Vector);
                let (scale, bias) = (vector()?, vector()?);
                trial.check::<Self>(LayerNormArgs { x: &x, scale: &scale, bias: &bias, epsilon: 1e-5 })
            })
        };
        vec![
            case("", 1, 1, 0.0, 1.0),
            case("", 33, 65, 0.0, 1.0),
            case("-off-centre", 3, 128, 8.0, 1.0),
            case("-near-epsilon", 3, 128, 0.0, 0.003),
            case("", 5, 2560, 0.0, 1.0).real_shape(),
        ]
    }
}

opsel::ops::register_op!(LayerNorm);
