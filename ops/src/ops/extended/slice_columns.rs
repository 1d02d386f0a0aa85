use std::ops::Range;

use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec};

/// A run of columns from every row: `[tokens, len]`.
pub struct SliceColumns;

/// The arguments of [`SliceColumns`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SliceColumnsArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// The first column that is kept.
    pub start: usize,
    /// How many are kept. It is above 0.
    pub len: usize,
}

impl<'a> SliceColumnsArgs<'a> {
    /// These `columns` of `x`.
    pub fn new(x: &'a Tensor, columns: Range<usize>) -> Self {
        Self { x, start: columns.start, len: columns.len() }
    }
}

impl Op for SliceColumns {
    const NAME: &'static str = "SliceColumns";
    type Args<'a> = SliceColumnsArgs<'a>;
    type Output = Tensor;
    crate::exportable!(SliceColumnsArgs { x, start, len });

    #[inline]
    fn validate(args: &SliceColumnsArgs<'_>) -> Result<TensorSpec> {
        let (x, columns) = (args.x.float_shape("x")?, args.start..args.start.saturating_add(args.len));
        if columns.is_empty() || columns.end > x.cols() {
            return Err(Error::input(format!("the columns are {columns:?}, expected some of the {} of `x`", x.cols())));
        }
        Ok(TensorSpec::floats(Shape::new(x.rows(), args.len)))
    }

    fn reference(args: &SliceColumnsArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let x = host.tensor(args.x)?;
        let out = x.floats().chunks(args.x.cols()).flat_map(|row| &row[args.start..][..args.len]).copied().collect();
        HostTensor::from_f32(Shape::new(args.x.rows(), args.len), out)
    }

    fn tolerance(_: &SliceColumnsArgs<'_>) -> Tolerance {
        Tolerance::EXACT
    }

    fn cases() -> Vec<Case> {
        let case = |[rows, cols, len]: [usize; 3]| {
            Case::new(format!("{rows}x{cols}-n{len}"), move |trial| {
                let x = trial.tensor(rows, cols, 1.0)?;
                let check = |start| trial.check::<Self>(SliceColumnsArgs::new(&x, start..start + len));
                [0, len.min(cols - len), cols - len].into_iter().try_for_each(check)
            })
        };
        let mut cases = Vec::from([[1, 1, 1], [1, 31, 7], [31, 33, 1], [32, 96, 32], [33, 100, 33]].map(case));
        // Gemma-4's embeddings for 35 layers.
        cases.extend([[1, 8960, 256], [9, 8960, 256]].map(case).map(Case::real_shape));
        cases.push(case([512, 8960, 256]).real_shape().large());
        cases
    }
}

crate::register_op!(SliceColumns);
