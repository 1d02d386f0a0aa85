//! Rotary position embedding, by both paths.

use opsel_ops::{
    Call, Provider, Result, RopeCosSinCache, RopeCosSinCacheArgs, RopeFrequencies, RopeFromCache, RopeFromCacheArgs,
    RopeNeox, RopeNeoxArgs,
};

use super::{NAME, OnMlx, select, upload_floats, upload_ids};
use crate::device::Mlx;
use crate::mlx::Array;

impl<const GPU: bool> Provider<RopeCosSinCache> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopeCosSinCacheArgs<'_>) -> Result<Array> {
        let (stream, frequencies) = (&call.device().stream, args.frequencies);
        let table = stream.cos_sin(args.positions, &upload_floats(call, frequencies.inverse_frequencies())?)?;
        let factor = upload_floats(call, &[frequencies.attention_factor()])?;
        stream.astype(&stream.multiply(&table, &factor)?, call.device().dtype)
    }
}

/// The two columns of each pair's rotation matrix at a step's positions, each `[tokens, 1, 2, head_dim / 2]`.
struct Rotation {
    cos_sin: Array,
    minus_sin_cos: Array,
    /// Keeps the key that this is stored under from naming another table.
    _table: Array,
}

impl<const GPU: bool> Provider<RopeFromCache> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopeFromCacheArgs<'_>) -> Result<Array> {
        let (stream, table) = (&call.device().stream, call.tensor(args.table)?);
        let (tokens, cols, head_dim) = (args.x.rows(), args.x.cols(), args.table.cols());
        let split = |rows: &Array, heads: usize| stream.reshape(rows, &[tokens, heads, 2, head_dim / 2]);
        let half = |split: &Array, index: usize| stream.slice(split, 2, index..index + 1);

        let rotation = call.per_step(args.step, table.id(), || {
            let cos_sin = split(&select(call, args.step.positions())?.read(stream, table, 0)?, 1)?;
            let minus_sin_cos = stream.concatenate(&[stream.negative(&half(&cos_sin, 1)?)?, half(&cos_sin, 0)?], 2)?;
            Ok(Rotation { cos_sin, minus_sin_cos, _table: table.clone() })
        })?;
        // Each half of a head is broadcast over its column, so the halves need no copy to change places.
        let x = split(call.tensor(args.x)?, cols / head_dim)?;
        let (low, high) = (half(&x, 0)?, half(&x, 1)?);
        let turned = stream.sum_of_products([&low, &rotation.cos_sin], [&high, &rotation.minus_sin_cos])?;
        stream.reshape(&turned, &[tokens, cols])
    }
}

/// What MLX's RoPE kernel takes for a step.
struct Angles {
    positions: Array,
    divisors: Array,
    /// `None` for a factor of 1.
    attention_factor: Option<Array>,
    /// Keeps the key that this is stored under from naming other frequencies.
    _frequencies: RopeFrequencies,
}

impl<const GPU: bool> Provider<RopeNeox> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RopeNeoxArgs<'_>) -> Result<Array> {
        let (stream, frequencies) = (&call.device().stream, args.frequencies);
        let (inverse, factor) = (frequencies.inverse_frequencies(), frequencies.attention_factor());
        let angles = call.per_step(args.step, inverse.as_ptr().addr() as u64, || {
            Ok(Angles {
                positions: upload_ids(call, args.step.positions())?,
                divisors: upload_floats(call, &inverse.iter().map(|value| value.recip()).collect::<Vec<_>>())?,
                attention_factor: (factor != 1.0).then(|| upload_floats(call, &[factor])).transpose()?,
                _frequencies: frequencies.clone(),
            })
        })?;
        // Each token is a sequence of its own to MLX, so a ragged batch is one call.
        let (tokens, cols, head_dim) = (args.x.rows(), args.x.cols(), frequencies.head_dim());
        let x = stream.reshape(call.tensor(args.x)?, &[tokens, cols / head_dim, 1, head_dim])?;
        let turned = stream.reshape(&stream.rope(&x, &angles.positions, &angles.divisors)?, &[tokens, cols])?;
        match &angles.attention_factor {
            Some(factor) => stream.astype(&stream.multiply(&turned, factor)?, call.device().dtype),
            None => Ok(turned),
        }
    }
}
