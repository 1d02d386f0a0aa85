//! The ops that pick rows, or columns.

use opsel_ops::extended::{PositionEmbedding, PositionEmbeddingArgs, SliceColumns, SliceColumnsArgs};
use opsel_ops::{
    Embedding, EmbeddingArgs, GatherRows, GatherRowsArgs, GreedyArgmax, GreedyArgmaxArgs, Provider, Result, Shape,
    Step, Weight, WeightRole,
};

use super::matmul::mix_columns;
use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::inputs::{self, RowNumbers};
use crate::matrix::Matrix;
use crate::programs;
use crate::tiles::TILE;
use crate::ttnn::Format;

fn look_up(call: &Call<'_>, table: &Weight, step: &Step, rows: RowNumbers) -> Result<Matrix> {
    let (table, rows) = (call.weight(table)?.in_role(WeightRole::Embedding)?, call.step_input(step, rows)?);
    Ok(Matrix::new(table.buffer.lookup(&rows)?, Shape::new(step.rows(), table.shape().cols())))
}

impl Provider<Embedding> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &EmbeddingArgs<'_>) -> Result<Matrix> {
        look_up(call, args.table, args.step, RowNumbers::Tokens)
    }
}

impl Provider<PositionEmbedding> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &PositionEmbeddingArgs<'_>) -> Result<Matrix> {
        look_up(call, args.table, args.step, RowNumbers::Positions)
    }
}

impl Provider<GatherRows> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GatherRowsArgs<'_>) -> Result<Matrix> {
        let x = call.tensor(args.x)?;
        // A step that only decodes asks for every row in order, so it uploads nothing here and can be recorded.
        if args.rows.iter().map(|&row| row as usize).eq(0..args.x.rows()) {
            return Ok(x.clone());
        }
        let (size, mut rows) = (RowNumbers::size_for(args.rows.len()), args.rows.to_vec());
        rows.resize(size[1], 0);
        let numbers = x.chip().allocate(Format::Uint32Rows, size)?;
        inputs::write(call, &numbers, &rows)?;
        Ok(Matrix::new(x.alone()?.untilize()?.lookup(&numbers)?, Shape::new(args.rows.len(), args.x.cols())))
    }
}

impl Provider<SliceColumns> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &SliceColumnsArgs<'_>) -> Result<Matrix> {
        let (x, shape) = (call.tensor(args.x)?, Shape::new(args.x.rows(), args.len));
        if args.start.is_multiple_of(TILE) && args.len.is_multiple_of(TILE) {
            return Ok(Matrix::window(&x.buffer, x.first + args.start / TILE, shape));
        }
        mix_columns(call, ("slice", args.start), x, args.len, (0..args.len).map(|col| [args.start + col, col]))
    }
}

impl Provider<GreedyArgmax> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GreedyArgmaxArgs<'_>) -> Result<Matrix> {
        programs::argmax(call.tensor(args.logits)?)
    }
}

opsel_ops::register_provider!(Ttnn: Embedding, PositionEmbedding, GatherRows, SliceColumns, GreedyArgmax);
