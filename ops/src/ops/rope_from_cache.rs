use super::rotation::{self, check_heads, rotate};
use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Step, Tensor, TensorSpec};

/// The rotation of [`RopeNeox`](crate::RopeNeox), with each position's cosines and sines read from a table that
/// [`RopeCosSinCache`](crate::RopeCosSinCache) built.
pub struct RopeFromCache;

/// The arguments of [`RopeFromCache`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RopeFromCacheArgs<'a> {
    /// Queries or keys, `[tokens, heads * head_dim]`.
    pub x: &'a Tensor,
    /// `[positions, head_dim]`: cosines, then sines. After a fallback it is an ordinary upload.
    pub table: &'a Tensor,
    /// Gives the positions.
    pub step: &'a Step,
}

impl<'a> RopeFromCacheArgs<'a> {
    /// `x`, turned to the positions of `step`.
    pub fn new(x: &'a Tensor, table: &'a Tensor, step: &'a Step) -> Self {
        Self { x, table, step }
    }
}

impl Op for RopeFromCache {
    const NAME: &'static str = "RopeFromCache";
    type Args<'a> = RopeFromCacheArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RopeFromCacheArgs { x, table, step });

    #[inline]
    fn validate(args: &RopeFromCacheArgs<'_>) -> Result<TensorSpec> {
        let (table, position) = (args.table.float_shape("table")?, args.step.max_position());
        if !table.cols().is_multiple_of(2) || position as usize >= table.rows() {
            return Err(Error::shape("table", table, format!("an even head_dim and a row for position {position}")));
        }
        check_heads(args.x, table.cols(), args.step).map(TensorSpec::floats)
    }

    fn reference(args: &RopeFromCacheArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, table) = (host.tensor(args.x)?, host.tensor(args.table)?);
        let (mut cos_sin, mut out) = (vec![0.0; args.table.cols()], Vec::new());
        for (row, &position) in x.floats().chunks(args.x.cols()).zip(args.step.positions()) {
            table.read(position as usize * cos_sin.len(), &mut cos_sin);
            rotate(row, &cos_sin, &mut out);
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &RopeFromCacheArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        rotation::cases(|trial, x, frequencies, step| {
            // As many rows in every round, where the positions move by up to 2.
            let positions = step.max_position() + 3 - trial.round() as u32;
            let table =
                trial.tensor_of(positions as usize, frequencies.head_dim(), frequencies.cos_sin(0..positions))?;
            trial.check::<Self>(RopeFromCacheArgs::new(x, &table, step))
        })
    }
}

crate::register_op!(RopeFromCache);
