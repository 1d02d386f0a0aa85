use super::rotation::{self, check_heads, rotate};
use crate::conformance::{Case, Tolerance};
use crate::{Host, HostTensor, Op, Result, RopeFrequencies, Step, Tensor, TensorSpec};

/// Rotate-half RoPE, with the angles computed in the call.
///
/// In each head, with `h = head_dim / 2` and the cosine and sine of pair `i` at the row's position:
/// `out[i] = x[i] * cos - x[i + h] * sin`, and `out[i + h] = x[i + h] * cos + x[i] * sin`.
pub struct RopeNeox;

/// The arguments of [`RopeNeox`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RopeNeoxArgs<'a> {
    /// Queries or keys, `[tokens, heads * head_dim]`.
    pub x: &'a Tensor,
    /// Gives the angles and `head_dim`.
    pub frequencies: &'a RopeFrequencies,
    /// Gives the positions.
    pub step: &'a Step,
}

impl<'a> RopeNeoxArgs<'a> {
    /// `x`, turned to the positions of `step`.
    pub fn new(x: &'a Tensor, frequencies: &'a RopeFrequencies, step: &'a Step) -> Self {
        Self { x, frequencies, step }
    }
}

impl Op for RopeNeox {
    const NAME: &'static str = "RopeNeox";
    type Args<'a> = RopeNeoxArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RopeNeoxArgs { x, frequencies, step });

    #[inline]
    fn validate(args: &RopeNeoxArgs<'_>) -> Result<TensorSpec> {
        check_heads(args.x, args.frequencies.head_dim(), args.step).map(TensorSpec::floats)
    }

    fn reference(args: &RopeNeoxArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, mut out) = (host.tensor(args.x)?, Vec::new());
        for (row, &position) in x.floats().chunks(args.x.cols()).zip(args.step.positions()) {
            rotate(row, &args.frequencies.cos_sin([position]), &mut out);
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(args: &RopeNeoxArgs<'_>) -> Tolerance {
        args.frequencies.tolerance(args.step.max_position() as usize)
    }

    fn cases() -> Vec<Case> {
        rotation::cases(|trial, x, frequencies, step| trial.check::<Self>(RopeNeoxArgs::new(x, frequencies, step)))
    }
}

crate::register_op!(RopeNeox);
