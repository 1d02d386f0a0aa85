//! The ops that know nothing of positions. Each is one TT-NN call, or two.

use opsel_ops::{
    Add, AddArgs, Decline, Embedding, EmbeddingArgs, GatherRows, GatherRowsArgs, GreedyArgmax, GreedyArgmaxArgs,
    Matmul, MatmulArgs, Provider, Result, RmsNorm, RmsNormArgs, Shape, SiluAndMul, SiluAndMulArgs,
};

use super::{Call, NAME, Ttnn, activation, upload_row_numbers};
use crate::device::{Activation, Tenstorrent};
use crate::tiles::{TILE, padded};
use crate::ttnn::Buffer;

/// These `rows` of a row-major table, and then its first to fill the bucket.
fn look_up(call: &Call<'_>, table: &Buffer, rows: &[u32]) -> Result<Activation> {
    let mut rows = rows.to_vec();
    rows.resize(padded(Shape::new(rows.len(), 1))[0], 0);
    table.lookup(&upload_row_numbers(call, &rows)?).map(Activation::floats)
}

impl Provider<Embedding> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &EmbeddingArgs<'_>) -> Result<Activation> {
        look_up(call, call.weight(args.table)?, args.step.tokens())
    }
}

impl Provider<GatherRows> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GatherRowsArgs<'_>) -> Result<Activation> {
        let x = &call.tensor(args.x)?.buffer;
        // A step that only decodes asks for every row in order.
        if args.rows.iter().map(|&row| row as usize).eq(0..args.x.rows()) {
            return Ok(Activation::floats(x.clone()));
        }
        look_up(call, &x.untilize()?, args.rows)
    }
}

impl Provider<Matmul> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &MatmulArgs<'_>) -> Result<Activation> {
        call.tensor(args.x)?.buffer.matmul(call.weight(args.weight)?).map(Activation::floats)
    }
}

impl Provider<RmsNorm> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RmsNormArgs<'_>) -> Result<(), Decline> {
        let size = args.weight.shape().cols();
        Decline::unless(size == args.x.cols() || size.is_multiple_of(TILE), "a group's size is not a multiple of 32")
    }

    fn run(call: &Call<'_>, args: &RmsNormArgs<'_>) -> Result<Activation> {
        let size = args.weight.shape().cols();
        let groups = padded(args.x.shape())[0] * (args.x.cols() / size);
        let x = call.tensor(args.x)?.buffer.view([1, 1, groups, size])?;
        let weight = call.weight(args.weight)?.view([1, 1, 1, size])?;
        activation(&x.rms_norm(&weight, args.epsilon)?, args.x.shape())
    }
}

impl Provider<Add> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &AddArgs<'_>) -> Result<Activation> {
        let (a, b) = (&call.tensor(args.a)?.buffer, &call.tensor(args.b)?.buffer);
        let b = if args.b.rows() == args.a.rows() { b } else { &b.view([1, 1, 1, padded(args.b.shape())[1]])? };
        a.add(b).map(Activation::floats)
    }
}

impl Provider<SiluAndMul> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &SiluAndMulArgs<'_>) -> Result<Activation> {
        call.tensor(args.gate)?.buffer.silu_and_mul(&call.tensor(args.up)?.buffer).map(Activation::floats)
    }
}

impl Provider<GreedyArgmax> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GreedyArgmaxArgs<'_>) -> Result<Activation> {
        // The kernel compares one element at a time, so it is shown few of the extra rows, and no extra column.
        let rows = args.logits.rows().next_power_of_two().min(padded(args.logits.shape())[0]);
        call.tensor(args.logits)?.buffer.view([1, 1, rows, args.logits.cols()])?.argmax().map(Activation::ids)
    }
}

opsel_ops::register_provider!(Ttnn: Embedding, GatherRows, Matmul, RmsNorm, Add, SiluAndMul, GreedyArgmax);
