use super::{PREFILL_TOKENS, WIDEST_HIDDEN};
use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Sequence, Shape, Step, Tensor, TensorSpec};

/// Row `i` of the output is row `rows[i]` of `x`. Rows may repeat, in any order.
pub struct GatherRows;

/// The arguments of [`GatherRows`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GatherRowsArgs<'a> {
    /// `[tokens, features]`.
    pub x: &'a Tensor,
    /// At least one row of `x`: in a model, the step's [`logit_rows`](crate::Step::logit_rows).
    pub rows: &'a [u32],
    /// The step, when `rows` are its logit rows: a device that replays then reads them as a step's input.
    pub step: Option<&'a Step>,
}

impl<'a> GatherRowsArgs<'a> {
    /// These `rows` of `x`.
    pub fn new(x: &'a Tensor, rows: &'a [u32]) -> Self {
        Self { x, rows, step: None }
    }

    /// The rows of `x` that `step` needs logits for.
    pub fn logit_rows(x: &'a Tensor, step: &'a Step) -> Self {
        Self { x, rows: step.logit_rows(), step: Some(step) }
    }
}

impl Op for GatherRows {
    const NAME: &'static str = "GatherRows";
    type Args<'a> = GatherRowsArgs<'a>;
    type Output = Tensor;
    crate::exportable!(GatherRowsArgs { x, rows, step });

    #[inline]
    fn validate(args: &GatherRowsArgs<'_>) -> Result<TensorSpec> {
        let x = args.x.float_shape("x")?;
        match args.rows.iter().max() {
            None => Err(Error::input("`rows` is empty, expected at least one row")),
            Some(&row) if row as usize >= x.rows() => Err(Error::shape("x", x, format!("a row {row}"))),
            Some(_) => Ok(TensorSpec::floats(Shape::new(args.rows.len(), x.cols()))),
        }
    }

    fn reference(args: &GatherRowsArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, cols) = (host.tensor(args.x)?, args.x.cols());
        let x = x.floats();
        let rows = args.rows.iter().flat_map(|&row| &x[row as usize * cols..][..cols]);
        HostTensor::from_f32(Shape::new(args.rows.len(), cols), rows.copied().collect())
    }

    fn tolerance(_: &GatherRowsArgs<'_>) -> Tolerance {
        Tolerance::EXACT
    }

    fn cases() -> Vec<Case> {
        let case = |id: &str, tokens: usize, cols: usize, rows: Vec<u32>| {
            Case::new(format!("{tokens}x{cols}-{id}"), move |trial| {
                let x = trial.tensor(tokens, cols, 1.0)?;
                let rows: Vec<_> = rows.iter().map(|row| (row + trial.round() as u32) % tokens as u32).collect();
                trial.check::<Self>(GatherRowsArgs::new(&x, &rows))
            })
        };
        vec![
            case("only", 1, 1, vec![0]),
            case("repeats", 31, 33, vec![30, 0, 30, 7, 7]),
            case("reversed", 33, 64, (0..33).rev().collect()),
            case("tile-edge", 65, 32, vec![31, 32, 63, 64]),
            Case::new("41x64-logit-rows", |trial| {
                let first = 1 + trial.below(30);
                let sequence = |len: usize, wanted: bool| Sequence::new(vec![0; len], 0).with_logits(wanted);
                let sequences = vec![sequence(first, true), sequence(3, false), sequence(38 - first, true)];
                let (step, x) = (Step::new(sequences, trial.block_size())?, trial.tensor(41, 64, 1.0)?);
                trial.check::<Self>(GatherRowsArgs::logit_rows(&x, &step))
            }),
            case("only", 1, 576, vec![0]).real_shape(),
            case("all", 16, 576, (0..16).collect()).real_shape(),
            case("last", 300, 576, vec![299]).real_shape(),
            case("ragged", 40, 4096, vec![4, 5, 39]).real_shape(),
            case("reversed", PREFILL_TOKENS, WIDEST_HIDDEN, (0..PREFILL_TOKENS as u32).rev().collect())
                .real_shape()
                .large(),
        ]
    }
}

crate::register_op!(GatherRows);
