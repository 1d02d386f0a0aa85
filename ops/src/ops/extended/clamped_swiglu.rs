use crate::conformance::{Case, Tolerance};
use crate::ops::{TILE_EDGES, check_positive, sigmoid};
use crate::{Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `g * sigmoid(alpha * g) * (u + 1)`, element by element, where `g` is `gate` held to at most `limit`, and `u` is `up`
/// held to within `±limit`.
pub struct ClampedSwiglu;

/// The arguments of [`ClampedSwiglu`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClampedSwigluArgs<'a> {
    /// `[tokens, features]`.
    pub gate: &'a Tensor,
    /// The same shape.
    pub up: &'a Tensor,
    /// The steepness of the sigmoid. It is above 0.
    pub alpha: f32,
    /// Where both are clamped. It is above 0.
    pub limit: f32,
}

impl<'a> ClampedSwigluArgs<'a> {
    /// The middle of a gated MLP, from its two projections.
    pub fn new(gate: &'a Tensor, up: &'a Tensor, alpha: f32, limit: f32) -> Self {
        Self { gate, up, alpha, limit }
    }
}

impl Op for ClampedSwiglu {
    const NAME: &'static str = "ClampedSwiglu";
    type Args<'a> = ClampedSwigluArgs<'a>;
    type Output = Tensor;
    crate::exportable!(ClampedSwigluArgs { gate, up, alpha, limit });

    #[inline]
    fn validate(args: &ClampedSwigluArgs<'_>) -> Result<TensorSpec> {
        check_positive("alpha", args.alpha)?;
        check_positive("limit", args.limit)?;
        let (gate, up) = (args.gate.float_shape("gate")?, args.up.float_shape("up")?);
        if up != gate {
            return Err(Error::shape("up", up, gate));
        }
        Ok(TensorSpec::floats(gate))
    }

    fn reference(args: &ClampedSwigluArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (gate, up) = (host.tensor(args.gate)?, host.tensor(args.up)?);
        let value = |(&gate, &up): (&f32, &f32)| {
            // Unlike `min`, `clamp` keeps a NaN.
            let (gate, up) = (gate.clamp(f32::NEG_INFINITY, args.limit), up.clamp(-args.limit, args.limit));
            (f64::from(gate) * sigmoid(args.alpha * gate) * (f64::from(up) + 1.0)) as f32
        };
        HostTensor::from_f32(gate.shape(), gate.floats().iter().zip(up.floats().iter()).map(value).collect())
    }

    fn tolerance(_: &ClampedSwigluArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        // Each row starts with a gate of 1, which keeps its scale away from zero.
        let case = |name: &str, (rows, cols): (usize, usize), gate: fn(f32) -> f32| {
            Case::new(format!("{rows}x{cols}{name}"), move |trial| {
                let mut gate: Vec<_> = trial.values(rows * cols, 5.0).into_iter().map(gate).collect();
                let mut up = trial.values(rows * cols, 5.0);
                (0..gate.len()).step_by(cols).for_each(|at| (gate[at], up[at]) = (1.0, 0.5));
                let (gate, up) = (trial.tensor_of(rows, cols, gate)?, trial.tensor_of(rows, cols, up)?);
                let check = |(alpha, limit)| trial.check::<Self>(ClampedSwigluArgs::new(&gate, &up, alpha, limit));
                [(1.702, 7.0), (0.75, 1.5)].into_iter().try_for_each(check)
            })
        };
        let plain = |shape| case("", shape, |gate| gate);
        let mut cases = Vec::from(TILE_EDGES.map(plain));
        // The gate has no lower limit, which shows only where nothing in the row is large.
        cases.extend([case("-negative", (2, 96), |gate| -gate.abs()), case("-saturated", (2, 64), |gate| 40.0 * gate)]);
        // GPT-OSS, with four experts for each token.
        cases.extend([plain((1, 11520)).real_shape(), plain((512, 11520)).real_shape().large()]);
        cases
    }
}

crate::register_op!(ClampedSwiglu);
