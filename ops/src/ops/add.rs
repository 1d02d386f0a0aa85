use super::{PREFILL_TOKENS, TILE_EDGES, WIDEST_HIDDEN};
use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `a + b`, element by element. A `b` of one row is added to every row of `a`.
pub struct Add;

/// The arguments of [`Add`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AddArgs<'a> {
    /// `[tokens, features]`.
    pub a: &'a Tensor,
    /// `[tokens, features]` or `[1, features]`.
    pub b: &'a Tensor,
}

impl<'a> AddArgs<'a> {
    /// `a + b`.
    pub fn new(a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { a, b }
    }
}

impl Op for Add {
    const NAME: &'static str = "Add";
    type Args<'a> = AddArgs<'a>;
    type Output = Tensor;
    crate::exportable!(AddArgs { a, b });

    #[inline]
    fn validate(args: &AddArgs<'_>) -> Result<TensorSpec> {
        let (a, b) = (args.a.float_shape("a")?, args.b.float_shape("b")?);
        if b.cols() != a.cols() || (b.rows() != a.rows() && b.rows() != 1) {
            return Err(Error::shape("b", b, format!("{a}, or one such row")));
        }
        Ok(TensorSpec::floats(a))
    }

    fn reference(args: &AddArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (a, b) = (host.tensor(args.a)?, host.tensor(args.b)?);
        let sums = a.floats().iter().zip(b.floats().iter().cycle()).map(|(a, b)| a + b).collect();
        HostTensor::from_f32(a.shape(), sums)
    }

    fn tolerance(_: &AddArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |rows: usize, cols: usize, b_rows: usize| {
            Case::new(format!("{rows}x{cols}{}", if b_rows == rows { "" } else { "-row" }), move |trial| {
                let (a, b) = (trial.tensor(rows, cols, 1.0)?, trial.tensor(b_rows, cols, 1.0)?);
                trial.check::<Self>(AddArgs::new(&a, &b))
            })
        };
        let mut cases: Vec<_> = TILE_EDGES.iter().map(|&(rows, cols)| case(rows, cols, rows)).collect();
        cases.extend([case(33, 65, 1), case(5, 576, 1)]);
        cases.extend([case(1, 576, 1), case(70, 576, 70), case(3, 4096, 3)].map(Case::real_shape));
        cases.push(case(PREFILL_TOKENS, WIDEST_HIDDEN, PREFILL_TOKENS).real_shape().large());
        cases
    }
}

crate::register_op!(Add);
