//! The ops that pick rows.

use opsel_ops::extended::PositionEmbedding;
use opsel_ops::kit::Table;
use opsel_ops::{Embedding, GatherRows, HostTensor, Result, Shape, Step, Weight};

use super::Call;
use crate::format::Format;
use crate::launch::CELL_LANES;
use crate::matrix::{Element, Matrix};
use crate::weight;

fn look_up(call: &Call<'_>, table: &Matrix, format: Format, cols: usize, rows: &Matrix) -> Result<Matrix> {
    let out = call.device().floats(Shape::new(rows.rows, cols))?;
    call.device()
        .kernel("lookup", CELL_LANES)
        .table("table", table)
        .seen_as(Element::Packed(format))
        .input("rows", rows)
        .output("out", &out)
        .seen_as(Element::FloatQuad)
        .count("inputs", cols)
        .over_cells(cols.div_ceil(format.unit()))?;
    Ok(out)
}

fn embed(call: &Call<'_>, table: &Weight, step: &Step, rows: Table) -> Result<Matrix> {
    let (matrix, rows) = (weight::matrix(call, table)?, call.step_input(step, rows)?);
    look_up(call, &matrix, Format::of(table.host()), table.shape().cols(), &rows)
}

provide!(Embedding, |call, args| embed(call, args.table, args.step, Table::Tokens));

provide!(PositionEmbedding, |call, args| embed(call, args.table, args.step, Table::Positions));

provide!(GatherRows, |call, args| {
    let rows = match args.step {
        Some(step) => call.step_input(step, Table::LogitRows)?,
        None => call.upload(&HostTensor::from_u32(Shape::new(args.rows.len(), 1), args.rows.to_vec())?)?.into(),
    };
    look_up(call, call.tensor(args.x)?, Format::F32, args.x.cols(), &rows)
});
