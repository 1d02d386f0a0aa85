use super::{FusedOp, Parts};
use crate::conformance::Case;
use crate::ops::PREFILL;
use crate::{Add, AddArgs, Error, Result, RmsNorm, RmsNormArgs, Tensor, Weight};

/// The residual [`Add`], then [`RmsNorm`] over whole rows. It returns the sum and its norm.
pub struct AddNorm;

/// The arguments of [`AddNorm`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AddNormArgs<'a> {
    /// `[tokens, features]`.
    pub a: &'a Tensor,
    /// The same shape.
    pub b: &'a Tensor,
    /// `[1, features]`, in the role [`WeightRole::Vector`](crate::WeightRole::Vector).
    pub weight: &'a Weight,
    /// Added to the mean square, under the root.
    pub epsilon: f32,
}

impl<'a> AddNormArgs<'a> {
    /// `a + b`, and its norm scaled by `weight`.
    pub fn new(a: &'a Tensor, b: &'a Tensor, weight: &'a Weight, epsilon: f32) -> Self {
        Self { a, b, weight, epsilon }
    }
}

impl FusedOp for AddNorm {
    const NAME: &'static str = "AddNorm";
    type Args<'a> = AddNormArgs<'a>;
    type Output = (Tensor, Tensor);
    crate::exportable!(AddNormArgs { a, b, weight, epsilon });

    #[inline]
    fn decompose(args: &AddNormArgs<'_>, parts: &mut Parts<'_, '_>) -> Result<(Tensor, Tensor)> {
        let (a, b, weight) = (args.a.shape(), args.b.shape(), args.weight.shape());
        if b != a || weight.cols() != a.cols() {
            return Err(Error::shape(
                "a",
                a,
                format!("the shape {b} of `b`, with rows as long as the weight {weight}"),
            ));
        }
        let sum = parts.call::<Add>(AddArgs::new(args.a, args.b))?;
        let normed = parts.call::<RmsNorm>(RmsNormArgs::new(&sum, args.weight, args.epsilon))?;
        Ok((sum, normed))
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, (rows, cols): (usize, usize), deviation: f32| {
            Case::new(format!("{rows}x{cols}{name}"), move |trial| {
                let (a, b) = (trial.tensor(rows, cols, deviation)?, trial.tensor(rows, cols, deviation / 2.0)?);
                let weight = trial.norm_weight(cols)?;
                trial.check::<Self>(AddNormArgs::new(&a, &b, &weight, 1e-5))
            })
        };
        let plain = |shape| case("", shape, 1.0);
        let mut cases = Vec::from([(1, 31), (31, 33), (32, 32), (33, 65)].map(plain));
        // A mean square near epsilon, and squares that overflow f16.
        cases.extend([case("-epsilon", (3, 128), 0.003), case("-huge", (3, 128), 4000.0)]);
        cases.extend([(1, 576), (70, 576), (3, 4096)].map(plain).map(Case::real_shape));
        cases.push(plain(PREFILL).real_shape().large());
        cases
    }
}

crate::register_op!(AddNorm);
