//! RoPE. Both paths give TT-NN's rotary kernel the cosines and sines of the step's rows, made once a step.

use opsel_ops::{
    DType, Decline, HostTensor, Provider, Result, RopeCosSinCache, RopeCosSinCacheArgs, RopeFromCache,
    RopeFromCacheArgs, RopeNeox, RopeNeoxArgs, Shape, Step, Tensor,
};

use super::{Call, NAME, Ttnn, activation, once_a_step, upload_row_numbers, upload_tiles};
use crate::device::{Activation, Tenstorrent};
use crate::tiles::{TILE, Tiles, padded};
use crate::ttnn::Buffer;

/// Each is `[rows, head_dim]`, with the same values in both halves of a row.
struct Angles {
    cos: Buffer,
    sin: Buffer,
}

fn kernel_takes(head_dim: usize) -> Result<(), Decline> {
    let is_whole_tiles = head_dim == TILE || head_dim.is_multiple_of(2 * TILE);
    Decline::unless(is_whole_tiles, "head_dim is neither 32 nor a multiple of 64")
}

/// How many times the angles of 32 tokens are repeated. The kernel shares them among heads only when each head's rows
/// lie together, which holds for one row of tiles.
fn copies(x: &Tensor, head_dim: usize) -> usize {
    if x.rows() <= TILE { 1 } else { x.cols() / head_dim }
}

/// The position of each row of the angles.
fn positions(step: &Step, copies: usize) -> Vec<u32> {
    let mut positions = step.positions().to_vec();
    positions.resize(padded(Shape::new(step.rows(), 1))[0], 0);
    positions.chunks(TILE).flat_map(|tile| tile.repeat(copies)).collect()
}

fn rotate(call: &Call<'_>, x: &Tensor, head_dim: usize, angles: &Angles) -> Result<Activation> {
    let (heads, copies) = (x.cols() / head_dim, copies(x, head_dim));
    let by_head = call.tensor(x)?.buffer.view([1, heads / copies, padded(x.shape())[0] * copies, head_dim])?;
    activation(&by_head.rotary_embedding(&angles.cos, &angles.sin)?, x.shape())
}

impl Provider<RopeNeox> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RopeNeoxArgs<'_>) -> Result<(), Decline> {
        kernel_takes(args.frequencies.head_dim())
    }

    fn run(call: &Call<'_>, args: &RopeNeoxArgs<'_>) -> Result<Activation> {
        let head_dim = args.frequencies.head_dim();
        let copies = copies(args.x, head_dim);
        let angles = once_a_step(call, args.step, (args.frequencies.clone(), copies), || {
            let positions = positions(args.step, copies);
            let (size, cos_sin) = ([positions.len(), head_dim], args.frequencies.cos_sin(positions));
            let upload = |half: usize| {
                let rows = cos_sin.chunks(head_dim / 2).skip(half).step_by(2).flat_map(|half| half.repeat(2));
                upload_tiles(call, &Tiles::from_rows(size, &rows.collect::<Vec<_>>(), head_dim))
            };
            Ok(Angles { cos: upload(0)?, sin: upload(1)? })
        })?;
        rotate(call, args.x, head_dim, &angles)
    }
}

impl Provider<RopeCosSinCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &RopeCosSinCacheArgs<'_>) -> Result<Activation> {
        let shape = Shape::new(args.positions, args.frequencies.head_dim());
        let table = args.frequencies.cos_sin(0..args.positions as u32);
        call.upload(&HostTensor::from_floats(shape, DType::BF16, table)?)
    }
}

/// A table in the form that a step reads it in.
pub struct RopeTable {
    /// Row-major, for a lookup.
    rows: Buffer,
    /// Matrices of ones and zeros. Each copies one half of a row, the cosines or the sines, to both halves.
    spread: [Buffer; 2],
}

impl RopeTable {
    fn of<'a>(call: &Call<'_>, table: &'a Tensor) -> Result<&'a Self> {
        let (head_dim, half, table) = (table.cols(), table.cols() / 2, call.tensor(table)?);
        if let Some(known) = table.as_rope_table.get() {
            return Ok(known);
        }
        let spread_from = |first: usize| {
            let mut matrix = Tiles::filled([head_dim, head_dim], 0.0);
            (0..head_dim).for_each(|col| matrix.set(first + col % half, col, 1.0));
            upload_tiles(call, &matrix)
        };
        let made = Self { rows: table.buffer.untilize()?, spread: [spread_from(0)?, spread_from(half)?] };
        Ok(table.as_rope_table.get_or_init(|| made))
    }
}

impl Provider<RopeFromCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RopeFromCacheArgs<'_>) -> Result<(), Decline> {
        kernel_takes(args.table.cols())
    }

    fn run(call: &Call<'_>, args: &RopeFromCacheArgs<'_>) -> Result<Activation> {
        let (table, head_dim) = (RopeTable::of(call, args.table)?, args.table.cols());
        let copies = copies(args.x, head_dim);
        let angles = once_a_step(call, args.step, (table.rows.clone(), copies), || {
            let cos_sin = table.rows.lookup(&upload_row_numbers(call, &positions(args.step, copies))?)?;
            Ok(Angles { cos: cos_sin.matmul(&table.spread[0])?, sin: cos_sin.matmul(&table.spread[1])? })
        })?;
        rotate(call, args.x, head_dim, &angles)
    }
}

opsel_ops::register_provider!(Ttnn: RopeNeox, RopeCosSinCache, RopeFromCache);
