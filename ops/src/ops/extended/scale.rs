use crate::conformance::{Case, Tolerance};
use crate::ops::{PREFILL, TILE_EDGES};
use crate::{Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `x * factor`, element by element.
pub struct Scale;

/// The arguments of [`Scale`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ScaleArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// A finite number.
    pub factor: f32,
}

impl<'a> ScaleArgs<'a> {
    /// `x * factor`.
    pub fn new(x: &'a Tensor, factor: f32) -> Self {
        Self { x, factor }
    }
}

impl Op for Scale {
    const NAME: &'static str = "Scale";
    type Args<'a> = ScaleArgs<'a>;
    type Output = Tensor;
    crate::exportable!(ScaleArgs { x, factor });

    #[inline]
    fn validate(args: &ScaleArgs<'_>) -> Result<TensorSpec> {
        if !args.factor.is_finite() {
            return Err(Error::input(format!("`factor` is {}, expected a finite number", args.factor)));
        }
        args.x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(args: &ScaleArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        HostTensor::from_f32(args.x.shape(), host.tensor(args.x)?.floats().iter().map(|x| x * args.factor).collect())
    }

    fn tolerance(_: &ScaleArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        // Several factors meet one shape, so a kernel that is cached with the first of them shows.
        let case = |(rows, cols): (usize, usize)| {
            Case::new(format!("{rows}x{cols}"), move |trial| {
                let x = trial.tensor(rows, cols, 1.0)?;
                let factors = [(cols as f32).sqrt(), 0.22, -1.5];
                factors.into_iter().try_for_each(|factor| trial.check::<Self>(ScaleArgs::new(&x, factor)))
            })
        };
        let mut cases = Vec::from(TILE_EDGES.map(case));
        cases.extend([(1, 1152), (70, 640)].map(case).map(Case::real_shape));
        cases.push(case(PREFILL).real_shape().large());
        cases
    }
}

crate::register_op!(Scale);
