//! Rotary position embedding, by both paths.

use opsel_ops::extended::{RopePartial, RopePartialArgs};
use opsel_ops::{
    Call, Provider, Result, RopeCosSinCache, RopeCosSinCacheArgs, RopeFrequencies, RopeFromCache, RopeFromCacheArgs,
    RopeNeox, RopeNeoxArgs, Step, Tensor,
};

use super::{NAME, OnMlx, select, sized, upload_floats, upload_ids};
use crate::device::Mlx;
use crate::mlx::{Array, Binary, Fused, Unary};

impl<const GPU: bool> Provider<RopeCosSinCache> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopeCosSinCacheArgs<'_>) -> Result<Array> {
        let (stream, frequencies) = (&call.device().stream, args.frequencies);
        let table = stream.cos_sin(args.positions, &upload_floats(call, frequencies.inverse_frequencies())?)?;
        let factor = upload_floats(call, &[frequencies.attention_factor()])?;
        call.device().narrow(&stream.combine(Binary::Multiply, &table, &factor)?)
    }
}

impl<const GPU: bool> Provider<RopeFromCache> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopeFromCacheArgs<'_>) -> Result<Array> {
        rotate_by_table(call, call.tensor(args.x)?, args.x.cols(), args.table, args.step)
    }
}

impl<const GPU: bool> Provider<RopePartial> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopePartialArgs<'_>) -> Result<Array> {
        let (stream, tokens, part) = (&call.device().stream, args.x.rows(), args.table.cols());
        let heads = args.x.cols() / args.head_dim;
        let x = stream.reshape(call.tensor(args.x)?, &[tokens, heads, args.head_dim])?;
        let turned = rotate_by_table(call, &stream.slice(&x, 2, 0..part)?, heads * part, args.table, args.step)?;
        let parts = [stream.reshape(&turned, &[tokens, heads, part])?, stream.slice(&x, 2, part..args.head_dim)?];
        stream.reshape(&stream.concatenate(&parts, 2)?, &[tokens, args.x.cols()])
    }
}

impl<const GPU: bool> Provider<RopeNeox> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopeNeoxArgs<'_>) -> Result<Array> {
        rotate_by_frequencies(call, call.tensor(args.x)?, args.x.cols(), args.frequencies, args.step)
    }
}

/// A table, as the key of what a step derives from it.
struct Table(Array);

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.0.is(&other.0)
    }
}

/// Turns `x`, which has `cols` features for each token, in heads as long as a row of `table`.
pub(super) fn rotate_by_table<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    x: &Array,
    cols: usize,
    table: &Tensor,
    step: &Step,
) -> Result<Array> {
    let (stream, tokens, head_dim) = (&call.device().stream, step.rows(), table.cols());
    let split = |rows: &Array, heads: usize| stream.reshape(rows, &[tokens, heads, 2, head_dim / 2]);
    let half = |split: &Array, index: usize| stream.slice(split, 2, index..index + 1);

    // The two columns of each pair's rotation matrix, each `[tokens, 1, 2, head_dim / 2]`.
    let columns = call.per_step(step, Table(call.tensor(table)?.clone()), || {
        let cos_sin = split(&select(call, step.positions())?.read(stream, &sized(call, table)?, 0)?, 1)?;
        let minus_sin = stream.apply(Unary::Negative, &half(&cos_sin, 1)?)?;
        let minus_sin_cos = stream.concatenate(&[minus_sin, half(&cos_sin, 0)?], 2)?;
        Ok([cos_sin, minus_sin_cos])
    })?;
    // Each half of a head is broadcast over its column, so the halves need no copy to change places.
    let x = split(x, cols / head_dim)?;
    let turned = stream.fuse(Fused::SumOfProducts, &[&half(&x, 0)?, &columns[0], &half(&x, 1)?, &columns[1]])?;
    stream.reshape(&turned, &[tokens, cols])
}

/// What MLX's RoPE kernel takes for a step.
struct Angles {
    positions: Array,
    divisors: Array,
    /// `None` for a factor of 1.
    attention_factor: Option<Array>,
}

/// Turns `x`, which has `cols` features for each token, with angles that the kernel computes.
pub(super) fn rotate_by_frequencies<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    x: &Array,
    cols: usize,
    frequencies: &RopeFrequencies,
    step: &Step,
) -> Result<Array> {
    let (stream, tokens, head_dim) = (&call.device().stream, step.rows(), frequencies.head_dim());
    let angles = call.per_step(step, frequencies.clone(), || {
        let (inverse, factor) = (frequencies.inverse_frequencies(), frequencies.attention_factor());
        Ok(Angles {
            positions: upload_ids(call, step.positions())?,
            divisors: upload_floats(call, &inverse.iter().map(|value| value.recip()).collect::<Vec<_>>())?,
            attention_factor: (factor != 1.0).then(|| upload_floats(call, &[factor])).transpose()?,
        })
    })?;
    // Each token is a sequence of its own to MLX, so a ragged batch is one call.
    let x = stream.reshape(x, &[tokens, cols / head_dim, 1, head_dim])?;
    let turned = stream.reshape(&stream.rope(&x, &angles.positions, &angles.divisors)?, &[tokens, cols])?;
    angles
        .attention_factor
        .as_ref()
        .map_or(Ok(turned.clone()), |factor| stream.fuse(Fused::Product, &[&turned, factor]))
}
