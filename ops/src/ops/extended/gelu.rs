use std::f64::consts::{FRAC_2_PI, SQRT_2};

use crate::conformance::{Case, Tolerance};
use crate::ops::{PREFILL, TILE_EDGES};
use crate::{Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `x * Φ(x)`, element by element, where `Φ` is the normal distribution function. In a gated MLP the result is also
/// multiplied by `up`.
pub struct Gelu;

/// How [`Gelu`] computes `Φ`. The results differ by up to 0.0005.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GeluForm {
    /// `(1 + erf(x / √2)) / 2`.
    Exact,
    /// `(1 + tanh(√(2 / π) * (x + 0.044715 * x³))) / 2`.
    Tanh,
}

/// The arguments of [`Gelu`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GeluArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// The form that the model was trained with.
    pub form: GeluForm,
    /// The same shape, when the MLP is gated.
    pub up: Option<&'a Tensor>,
}

impl<'a> GeluArgs<'a> {
    /// `gelu(x)`.
    pub fn new(x: &'a Tensor, form: GeluForm) -> Self {
        Self { x, form, up: None }
    }

    /// `gelu(x) * up`.
    pub fn times(self, up: &'a Tensor) -> Self {
        Self { up: Some(up), ..self }
    }
}

impl Op for Gelu {
    const NAME: &'static str = "Gelu";
    type Args<'a> = GeluArgs<'a>;
    type Output = Tensor;
    crate::exportable!(GeluArgs { x, form, up });

    #[inline]
    fn validate(args: &GeluArgs<'_>) -> Result<TensorSpec> {
        let x = args.x.float_shape("x")?;
        match args.up.map(|up| up.float_shape("up")).transpose()? {
            Some(up) if up != x => Err(Error::shape("up", up, x)),
            _ => Ok(TensorSpec::floats(x)),
        }
    }

    fn reference(args: &GeluArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let phi = |x: f64| match args.form {
            GeluForm::Exact => libm::erfc(-x / SQRT_2) / 2.0,
            GeluForm::Tanh => (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
        };
        let mut out: Vec<_> = host.tensor(args.x)?.floats().iter().map(|&x| x * phi(x.into()) as f32).collect();
        if let Some(up) = args.up {
            out.iter_mut().zip(host.tensor(up)?.floats().iter()).for_each(|(out, up)| *out *= up);
        }
        HostTensor::from_f32(args.x.shape(), out)
    }

    fn tolerance(_: &GeluArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        // Each row starts with `first`, which keeps its scale away from zero, where `1 + erf` has no digits left.
        let case = |name: &str, (rows, cols): (usize, usize), first: f32, rest: fn(f32) -> f32| {
            Case::new(format!("{rows}x{cols}{name}"), move |trial| {
                let mut x: Vec<_> = trial.values(rows * cols, 1.0).into_iter().map(rest).collect();
                let mut up = trial.values(rows * cols, 1.0);
                (0..x.len()).step_by(cols).for_each(|at| (x[at], up[at]) = (first, -3.0));
                let (x, up) = (trial.tensor_of(rows, cols, x)?, trial.tensor_of(rows, cols, up)?);
                let plain = [GeluForm::Exact, GeluForm::Tanh].map(|form| GeluArgs::new(&x, form));
                plain.into_iter().chain(plain.map(|args| args.times(&up))).try_for_each(|it| trial.check::<Self>(it))
            })
        };
        let plain = |shape| case("", shape, 1.25, |x| 2.0 * x);
        let mut cases = Vec::from(TILE_EDGES.map(plain));
        cases.extend([
            // Where cheaper approximations are furthest off, with nothing large in the row to hide behind.
            case("-negative", (2, 96), 0.625, |x| -2.0 * x.abs()),
            // The cube overflows f16, and its exponential f32.
            case("-saturated", (2, 64), 1.25, |x| 100.0 * x),
        ]);
        cases.extend([(1, 3072), (33, 2048), (2, 6912)].map(plain).map(Case::real_shape));
        cases.push(plain(PREFILL).real_shape().large());
        cases
    }
}

crate::register_op!(Gelu);
