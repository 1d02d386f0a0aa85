//! The ops that keep a state for each sequence, which they update in place.

use opsel_ops::extended::{CausalConv, GatedDeltaRule};
use opsel_ops::kit::Table;
use opsel_ops::{Result, Sequence, Shape, StateCache, Step};

use super::Call;
use crate::cache::State;
use crate::launch::{CELL_LANES, Launch};
use crate::weight;

const LANES: usize = 64;

/// Runs `launch` with a lane for each of `cols` in each sequence, whose state is then in the slot where it will stay.
fn advance(call: &Call<'_>, launch: Launch<'_>, cache: &StateCache, step: &Step, cols: usize) -> Result<()> {
    let (slots, spans) = (call.step_input(step, Table::StateSlots)?, call.step_input(step, Table::SequenceRows)?);
    let (state, sequences) = (call.state::<State>(cache)?, step.sequences());
    let moves = |sequence: &Sequence| sequence.state().from != Some(sequence.state().to);
    // Such steps have a bucket of their own.
    if sequences.iter().any(moves) {
        let len = cache.layout().shape.elements();
        let spare = call.device().floats(Shape::new(sequences.len(), len))?;
        for is_back in [false, true] {
            let launch = call.device().kernel("move_state", CELL_LANES).flag("is_back", is_back).input("slots", &slots);
            launch.cache("state", &state.matrix).output("spare", &spare).count("cols", len).over_cells(len)?;
        }
    }
    let launch = launch.table("slots", &slots).table("spans", &spans).cache("state", &state.matrix);
    launch.over(|_| (sequences.len() * cols).div_ceil(LANES))
}

provide!(CausalConv, |call, args| {
    let (taps, out) = (weight::matrix(call, args.weight)?, call.device().floats(args.x.shape())?);
    let launch = call.device().kernel("causal_conv", LANES).constant("width", args.width()).flag("silu", args.silu);
    let launch = launch.input("x", call.tensor(args.x)?).vector("weight", &taps).output("out", &out);
    advance(call, launch.count("channels", args.x.cols()), args.state, args.step, args.x.cols())?;
    Ok(out)
});

provide!(GatedDeltaRule, |call, args| {
    let (a_log, dt_bias) = (weight::matrix(call, args.a_log)?, weight::matrix(call, args.dt_bias)?);
    let cols = args.value_heads() * args.value_dim();
    let out = call.device().floats(Shape::new(args.qkv.rows(), cols))?;
    let launch = call
        .device()
        .kernel("delta_rule", LANES)
        .constant("key_dim", args.key_dim())
        .input("qkv", call.tensor(args.qkv)?)
        .input("a", call.tensor(args.a)?)
        .input("b", call.tensor(args.b)?)
        .vector("a_log", &a_log)
        .vector("dt_bias", &dt_bias)
        .output("out", &out)
        .count("key_heads", args.key_heads)
        .count("value_heads", args.value_heads())
        .count("value_dim", args.value_dim());
    advance(call, launch, args.state, args.step, cols)?;
    Ok(out)
});
