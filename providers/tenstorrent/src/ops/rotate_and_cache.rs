//! Rotating heads and storing them, apart or together. Each op is one program.

use opsel_ops::extended::{RopePartial, RopePartialArgs};
use opsel_ops::fused::{Angles, RotateAndCache, RotateAndCacheArgs};
use opsel_ops::{
    Decline, Provider, ReshapeAndCache, ReshapeAndCacheArgs, Result, RopeFromCache, RopeFromCacheArgs, RopeNeox,
    RopeNeoxArgs, Step, Tensor, Weight,
};

use super::rope::{kernel_takes, rotation};
use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::inputs::RowNumbers;
use crate::matrix::Matrix;
use crate::programs::{self, Part, Target};
use crate::tiles::TILE;

fn rotate(call: &Call<'_>, x: &Tensor, head_dim: usize, angles: Angles<'_>, step: &Step) -> Result<Matrix> {
    let (x, rotation) = (call.tensor(x)?, rotation(call, step, angles, head_dim)?);
    let out = Matrix::allocate(x.chip(), x.shape())?;
    programs::heads(&[Part { x, norm: None, rotates: true, target: Target::Rows(&out) }], Some(&rotation))?;
    Ok(out)
}

impl Provider<RopeNeox> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RopeNeoxArgs<'_>) -> Result<(), Decline> {
        kernel_takes(args.frequencies.head_dim())
    }

    fn run(call: &Call<'_>, args: &RopeNeoxArgs<'_>) -> Result<Matrix> {
        rotate(call, args.x, args.frequencies.head_dim(), Angles::Direct(args.frequencies), args.step)
    }
}

impl Provider<RopeFromCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RopeFromCacheArgs<'_>) -> Result<(), Decline> {
        kernel_takes(args.table.cols())
    }

    fn run(call: &Call<'_>, args: &RopeFromCacheArgs<'_>) -> Result<Matrix> {
        rotate(call, args.x, args.table.cols(), Angles::Table(args.table), args.step)
    }
}

impl Provider<RopePartial> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RopePartialArgs<'_>) -> Result<(), Decline> {
        kernel_takes(args.head_dim)
    }

    fn run(call: &Call<'_>, args: &RopePartialArgs<'_>) -> Result<Matrix> {
        rotate(call, args.x, args.head_dim, Angles::Table(args.table), args.step)
    }
}

impl Provider<ReshapeAndCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &ReshapeAndCacheArgs<'_>) -> Result<()> {
        let (pool, slots) =
            (call.kv_mut(args.cache)?, call.step_input(args.step, RowNumbers::Slots(args.cache.group()))?);
        let part = |x, pool| Part { x, norm: None, rotates: false, target: Target::Pool(pool, &slots) };
        programs::heads(
            &[part(call.tensor(args.keys)?, &pool.keys), part(call.tensor(args.values)?, &pool.values)],
            None,
        )
    }
}

impl Provider<RotateAndCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RotateAndCacheArgs<'_>) -> Result<(), Decline> {
        let head_dim = args.cache.layout().head_dim;
        Decline::unless(args.norms.is_none() || head_dim.is_multiple_of(TILE), "head_dim is not a multiple of 32")?;
        kernel_takes(head_dim)
    }

    fn run(call: &Call<'_>, args: &RotateAndCacheArgs<'_>) -> Result<Matrix> {
        let (pool, slots) =
            (call.kv_mut(args.cache)?, call.step_input(args.step, RowNumbers::Slots(args.cache.group()))?);
        let rotation = rotation(call, args.step, args.angles, args.cache.layout().head_dim)?;
        let out = Matrix::allocate(&call.device().chip, args.queries.shape())?;
        let part = |x, norm: Option<&Weight>, rotates, target| -> Result<_> {
            let weight = norm.map(|weight| call.weight(weight)?.row()).transpose()?;
            Ok(Part { x: call.tensor(x)?, norm: weight.map(|weight| (weight, args.epsilon)), rotates, target })
        };
        let (query_norm, key_norm) = args.norms.unzip();
        let parts = [
            part(args.queries, query_norm, true, Target::Rows(&out))?,
            part(args.keys, key_norm, true, Target::Pool(&pool.keys, &slots))?,
            part(args.values, None, false, Target::Pool(&pool.values, &slots))?,
        ];
        programs::heads(&parts, Some(&rotation))?;
        Ok(out)
    }
}

opsel_ops::register_provider!(Ttnn: RopeNeox, RopeFromCache, RopePartial, ReshapeAndCache, RotateAndCache);
