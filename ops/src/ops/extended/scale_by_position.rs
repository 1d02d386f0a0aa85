use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Step, Tensor, TensorSpec};

/// Multiplies each row by `1 + beta * ln(1 + floor(position / period))`, which sharpens attention in a long context.
pub struct ScaleByPosition;

/// The arguments of [`ScaleByPosition`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ScaleByPositionArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// Gives the positions.
    pub step: &'a Step,
    /// How fast the factor grows. It is finite.
    pub beta: f32,
    /// Positions between one rise of the factor and the next. It is above 0.
    pub period: usize,
}

impl<'a> ScaleByPositionArgs<'a> {
    /// `x`, scaled for the positions of `step`.
    pub fn new(x: &'a Tensor, step: &'a Step, beta: f32, period: usize) -> Self {
        Self { x, step, beta, period }
    }

    /// What the row at `position` is multiplied by. It depends on no activation, so a provider may upload it.
    #[inline]
    pub fn factor(&self, position: u32) -> f32 {
        1.0 + self.beta * ((position as usize / self.period) as f32).ln_1p()
    }
}

impl Op for ScaleByPosition {
    const NAME: &'static str = "ScaleByPosition";
    type Args<'a> = ScaleByPositionArgs<'a>;
    type Output = Tensor;
    crate::exportable!(ScaleByPositionArgs { x, step, beta, period });

    #[inline]
    fn validate(args: &ScaleByPositionArgs<'_>) -> Result<TensorSpec> {
        let (x, &ScaleByPositionArgs { beta, period, .. }) = (args.x.float_shape("x")?, args);
        if x.rows() != args.step.rows() {
            return Err(Error::shape("x", x, format!("{} rows", args.step.rows())));
        }
        if !beta.is_finite() || period == 0 {
            let expected = "expected a finite number and a period above 0";
            return Err(Error::input(format!("`beta` is {beta} and `period` {period}, {expected}")));
        }
        Ok(TensorSpec::floats(x))
    }

    fn reference(args: &ScaleByPositionArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let mut out = host.tensor(args.x)?.floats().into_owned();
        for (row, &position) in out.chunks_mut(args.x.cols()).zip(args.step.positions()) {
            let factor = args.factor(position);
            row.iter_mut().for_each(|x| *x *= factor);
        }
        HostTensor::from_f32(args.x.shape(), out)
    }

    fn tolerance(_: &ScaleByPositionArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        // Two settings meet one step, so factors that are kept for the step alone show.
        let case = |name: &str, cols: usize, period: usize, spans: &'static [(usize, usize)]| {
            Case::new(format!("n{cols}-period-{period}-{name}"), move |trial| {
                let step = trial.step(&trial.moved(spans))?;
                let x = trial.tensor(step.rows(), cols, 1.0)?;
                let check = |(beta, period)| trial.check::<Self>(ScaleByPositionArgs::new(&x, &step, beta, period));
                [(0.1, period), (0.5, period + 1)].into_iter().try_for_each(check)
            })
        };
        vec![
            case("one-element", 1, 1, &[(1, 1)]),
            case("prefill-33", 31, 8, &[(0, 33)]),
            case("ragged", 65, 16, &[(12, 9), (0, 1), (47, 1), (300, 2)]),
            case("decode", 4096, 16384, &[(262_140, 1)]).real_shape(),
            case("ragged", 4096, 16384, &[(16380, 8), (5, 1)]).real_shape(),
            case("chunk-512", 8192, 16384, &[(32500, 512)]).real_shape().large(),
        ]
    }
}

crate::register_op!(ScaleByPosition);
