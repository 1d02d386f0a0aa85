//! The ops that pick rows, or one column of each.

use opsel_ops::extended::{PositionEmbedding, PositionEmbeddingArgs};
use opsel_ops::{
    Embedding, EmbeddingArgs, GatherRows, GatherRowsArgs, GreedyArgmax, GreedyArgmaxArgs, Provider, Result, Shape,
    Step, Weight, WeightRole,
};

use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::inputs::{self, RowNumbers};
use crate::matrix::Matrix;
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

impl Provider<GreedyArgmax> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GreedyArgmaxArgs<'_>) -> Result<Matrix> {
        let (logits, rows) = (call.tensor(args.logits)?.alone()?, args.logits.rows());
        // The kernel compares one element at a time, so it is shown few of the extra rows, and no extra column.
        let ids = logits.argmax(rows.next_power_of_two().min(logits.size()[0]), args.logits.cols())?;
        Ok(Matrix::new(ids, Shape::new(rows, 1)))
    }
}

opsel_ops::register_provider!(Ttnn: Embedding, PositionEmbedding, GatherRows, GreedyArgmax);
