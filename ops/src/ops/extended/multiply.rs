use crate::conformance::{Case, Tolerance};
use crate::ops::{TILE_EDGES, sigmoid};
use crate::{Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `x * by` or `x * sigmoid(by)`, element by element. A `by` of one column multiplies the whole of each row.
pub struct Multiply;

/// The arguments of [`Multiply`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MultiplyArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// The same shape, or `[tokens, 1]`.
    pub by: &'a Tensor,
    /// Whether `by` passes through a sigmoid first.
    pub sigmoid: bool,
}

impl<'a> MultiplyArgs<'a> {
    /// `x * by`.
    pub fn new(x: &'a Tensor, by: &'a Tensor) -> Self {
        Self { x, by, sigmoid: false }
    }

    /// `x * sigmoid(by)`.
    pub fn gated(x: &'a Tensor, by: &'a Tensor) -> Self {
        Self { x, by, sigmoid: true }
    }
}

impl Op for Multiply {
    const NAME: &'static str = "Multiply";
    type Args<'a> = MultiplyArgs<'a>;
    type Output = Tensor;
    crate::exportable!(MultiplyArgs { x, by, sigmoid });

    #[inline]
    fn validate(args: &MultiplyArgs<'_>) -> Result<TensorSpec> {
        let (x, by) = (args.x.float_shape("x")?, args.by.float_shape("by")?);
        if by.rows() != x.rows() || (by.cols() != x.cols() && by.cols() != 1) {
            return Err(Error::shape("by", by, format!("{x} or [{}, 1]", x.rows())));
        }
        Ok(TensorSpec::floats(x))
    }

    fn reference(args: &MultiplyArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, by) = (host.tensor(args.x)?, host.tensor(args.by)?);
        let mut out = x.floats().into_owned();
        for (run, &by) in out.chunks_mut(args.x.cols() / args.by.cols()).zip(by.floats().iter()) {
            let factor = if args.sigmoid { sigmoid(by) } else { by.into() };
            run.iter_mut().for_each(|x| *x = (f64::from(*x) * factor) as f32);
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &MultiplyArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |(rows, cols): (usize, usize)| {
            Case::new(format!("{rows}x{cols}"), move |trial| {
                let x = trial.tensor(rows, cols, 1.0)?;
                for by in [trial.tensor(rows, cols, 1.5)?, trial.tensor(rows, 1, 1.0)?] {
                    trial.check::<Self>(MultiplyArgs::new(&x, &by))?;
                    trial.check::<Self>(MultiplyArgs::gated(&x, &by))?;
                }
                Ok(())
            })
        };
        let mut cases = Vec::from(TILE_EDGES.map(case));
        // Past 88 either way, an exponential leaves the range of f32.
        cases.push(Case::new("2x64-saturated", |trial| {
            let (x, by) = (trial.tensor(2, 64, 1.0)?, trial.tensor(2, 64, 100.0)?);
            trial.check::<Self>(MultiplyArgs::gated(&x, &by))
        }));
        cases.extend([(1, 2048), (33, 1024)].map(case).map(Case::real_shape));
        cases.push(case((512, 8192)).real_shape().large());
        cases
    }
}

crate::register_op!(Multiply);
