use crate::conformance::{Case, Tolerance};
use crate::ops::PREFILL_TOKENS;
use crate::ops::rotation::{check_heads, rotate};
use crate::{Error, Host, HostTensor, Op, Result, RopeFrequencies, Step, Tensor, TensorSpec};

/// The rotation of [`RopeFromCache`](crate::RopeFromCache) on the first features of each head, as many as a row of the
/// table is long. Feature `i` pairs with the one half of that many later, and the rest of the head is copied.
pub struct RopePartial;

/// The arguments of [`RopePartial`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RopePartialArgs<'a> {
    /// Queries or keys, `[tokens, heads * head_dim]`.
    pub x: &'a Tensor,
    /// Features in a head, turned or not.
    pub head_dim: usize,
    /// `[positions, turned features]`, as [`RopeCosSinCache`](crate::RopeCosSinCache) builds it.
    pub table: &'a Tensor,
    /// Gives the positions.
    pub step: &'a Step,
}

impl<'a> RopePartialArgs<'a> {
    /// `x`, with a part of each head turned to the positions of `step`.
    pub fn new(x: &'a Tensor, head_dim: usize, table: &'a Tensor, step: &'a Step) -> Self {
        Self { x, head_dim, table, step }
    }
}

impl Op for RopePartial {
    const NAME: &'static str = "RopePartial";
    type Args<'a> = RopePartialArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RopePartialArgs { x, head_dim, table, step });

    #[inline]
    fn validate(args: &RopePartialArgs<'_>) -> Result<TensorSpec> {
        let (table, position, head_dim) = (args.table.float_shape("table")?, args.step.max_position(), args.head_dim);
        if !table.cols().is_multiple_of(2) || table.cols() >= head_dim || position as usize >= table.rows() {
            let expected = format!("rows of an even length below {head_dim}, with one for position {position}");
            return Err(Error::shape("table", table, expected));
        }
        check_heads(args.x, head_dim, args.step).map(TensorSpec::floats)
    }

    fn reference(args: &RopePartialArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, table) = (host.tensor(args.x)?, host.tensor(args.table)?);
        let (mut cos_sin, mut out) = (vec![0.0; args.table.cols()], Vec::new());
        for (row, &position) in x.floats().chunks(args.x.cols()).zip(args.step.positions()) {
            table.read(position as usize * cos_sin.len(), &mut cos_sin);
            for (turned, kept) in row.chunks(args.head_dim).map(|head| head.split_at(cos_sin.len())) {
                rotate(turned, &cos_sin, &mut out);
                out.extend(kept);
            }
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &RopePartialArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, [heads, head_dim, turned]: [usize; 3], spans: &'static [(usize, usize)]| {
            let scaled = name == "scaled";
            Case::new(format!("h{heads}-d{head_dim}-r{turned}-{name}"), move |trial| {
                let step = trial.step(spans)?;
                let (x, positions) = (trial.tensor(step.rows(), heads * head_dim, 1.0)?, step.max_position() + 1);
                let table = RopeFrequencies::for_case(turned, scaled)?.cos_sin(0..positions);
                let table = trial.tensor_of(positions as usize, turned, table)?;
                trial.check::<Self>(RopePartialArgs::new(&x, head_dim, &table, &step))
            })
        };
        vec![
            case("one-pair", [2, 3, 2], &[(1, 1)]),
            case("prefill-31", [3, 24, 6], &[(0, 31)]),
            case("chunk-33", [2, 64, 32], &[(31, 33)]),
            case("scaled", [2, 64, 48], &[(500, 5)]),
            case("decode", [8, 64, 16], &[(301, 1)]).real_shape(),
            case("ragged", [32, 80, 20], &[(0, 9), (257, 1), (7, 1)]).real_shape(),
            case("ragged", [8, 128, 96], &[(0, 40), (4095, 3)]).real_shape(),
            case("ragged", [2, 256, 64], &[(0, 5), (70, 1)]).real_shape(),
            case("prefill-512", [64, 128, 32], &[(0, PREFILL_TOKENS)]).real_shape().large(),
        ]
    }
}

crate::register_op!(RopePartial);
