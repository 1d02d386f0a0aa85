//! Rotation, and the writing of keys and values.
//!
//! Cosines and sines come from the host. WGSL promises only 11 bits of them, and only between -π and π.

use std::rc::Rc;

use opsel_ops::extended::RopePartial;
use opsel_ops::fused::{Angles, RotateAndCache};
use opsel_ops::kit::Table;
use opsel_ops::{
    DType, HostTensor, KvCache, ReshapeAndCache, Result, RopeCosSinCache, RopeFromCache, RopeNeox, Shape, Step, Tensor,
};

use super::Call;
use crate::launch::{CELL_LANES, Launch};
use crate::matrix::Matrix;
use crate::weight;

/// Cosines and sines on the device.
enum Turns<'a> {
    /// A row for each position, and each token's position.
    ByPosition(&'a Matrix, Rc<Matrix>),
    /// A row for each token.
    ByRow(Rc<Matrix>),
}

impl<'a> Turns<'a> {
    fn new(call: &Call<'_>, angles: Angles<'a>, step: &Step) -> Result<Self> {
        Ok(match angles {
            Angles::Table(table) => Self::ByPosition(call.tensor(table)?, call.step_input(step, Table::Positions)?),
            Angles::Direct(frequencies) => Self::ByRow(call.step_input(step, Table::CosSin(frequencies.clone()))?),
        })
    }

    fn bind<'l>(launch: Launch<'l>, turns: &'l Self) -> Launch<'l> {
        match turns {
            Self::ByPosition(table, at) => {
                launch.flag("by_position", true).table("table", table).input("positions", at)
            }
            Self::ByRow(table) => launch.table("table", table),
        }
    }
}

/// Turns the first `turned` features of each head.
fn rotate(
    call: &Call<'_>,
    x: &Tensor,
    [head_dim, turned]: [usize; 2],
    angles: Angles<'_>,
    step: &Step,
) -> Result<Matrix> {
    let (turns, out) = (Turns::new(call, angles, step)?, call.device().floats(x.shape())?);
    Turns::bind(call.device().kernel("rope", CELL_LANES), &turns)
        .input("x", call.tensor(x)?)
        .output("out", &out)
        .count("cols", x.cols())
        .count("head_dim", head_dim)
        .count("turned", turned)
        .over_cells(x.cols())?;
    Ok(out)
}

provide!(RopeCosSinCache, |call, args| {
    let shape = Shape::new(args.positions, args.frequencies.head_dim());
    call.upload(&HostTensor::from_f32(shape, args.frequencies.cos_sin(0..args.positions as u32))?)
});

provide!(RopeFromCache, |call, args| rotate(
    call,
    args.x,
    [args.table.cols(); 2],
    Angles::Table(args.table),
    args.step
));

provide!(RopePartial, |call, args| {
    rotate(call, args.x, [args.head_dim, args.table.cols()], Angles::Table(args.table), args.step)
});

provide!(RopeNeox, |call, args| {
    rotate(call, args.x, [args.frequencies.head_dim(); 2], Angles::Direct(args.frequencies), args.step)
});

/// The beginning of a launch that writes keys and values.
pub(super) fn storing<'a>(call: &Call<'a>, keys: &'a Tensor, values: &'a Tensor) -> Result<Launch<'a>> {
    Ok(call.device().kernel("store", 64).input("keys", call.tensor(keys)?).input("values", call.tensor(values)?))
}

/// Runs such a launch, with a workgroup for each of `heads` in each row.
pub(super) fn store(call: &Call<'_>, launch: Launch<'_>, cache: &KvCache, step: &Step, heads: usize) -> Result<()> {
    let (slots, stored) = (call.step_input(step, Table::Slots(cache.group()))?, call.kv_mut(cache)?);
    launch
        .flag("wide_cache", cache.layout().dtype == DType::F32)
        .input("slots", &slots)
        .cache("cache", &stored.matrix)
        .count("heads", heads)
        .count("head_dim", cache.layout().head_dim)
        .over(|span| span.rows.len() * heads)
}

provide!(ReshapeAndCache, |call, args| {
    store(call, storing(call, args.keys, args.values)?, args.cache, args.step, args.cache.layout().kv_heads)
});

provide!(RotateAndCache, |call, args| {
    let (turns, out) = (Turns::new(call, args.angles, args.step)?, call.device().floats(args.queries.shape())?);
    let norms = match args.norms {
        Some((queries, keys)) => Some((weight::matrix(call, queries)?, weight::matrix(call, keys)?)),
        None => None,
    };
    let layout = args.cache.layout();
    let launch = Turns::bind(storing(call, args.keys, args.values)?, &turns)
        .flag("rotates", true)
        .input("queries", call.tensor(args.queries)?)
        .output("out", &out)
        .count("kv_heads", layout.kv_heads)
        .with(norms.as_ref(), |it, (queries, keys)| {
            it.flag("norms", true).vector("query_norm", queries).vector("key_norm", keys).float("epsilon", args.epsilon)
        });
    store(call, launch, args.cache, args.step, layout.kv_heads + args.queries.cols() / layout.head_dim)?;
    Ok(out)
});
