//! The ops in which each element of the output comes from one element of each input.

use opsel_ops::extended::{ClampedSwiglu, Gelu, GeluForm, Multiply, Scale, ScaleByPosition, SliceColumns, SoftCap};
use opsel_ops::kit::Table;
use opsel_ops::{Add, Result, Shape, SiluAndMul, Tensor};

use super::Call;
use crate::launch::{CELL_LANES, Launch};
use crate::matrix::Matrix;

/// The second input.
#[derive(Clone, Copy)]
enum Other<'a> {
    None,
    /// An element for each of the first input, or for each of its columns.
    Element(&'a Tensor),
    /// An element for each row.
    Column(&'a Matrix),
}

fn map(
    call: &Call<'_>,
    op: &'static str,
    x: &Tensor,
    other: Other<'_>,
    floats: &[(&'static str, f32)],
) -> Result<Matrix> {
    map_to(call, op, x, other, x.shape(), |launch| {
        floats.iter().fold(launch, |it, &(name, value)| it.float(name, value))
    })
}

fn map_to(
    call: &Call<'_>,
    op: &'static str,
    x: &Tensor,
    other: Other<'_>,
    shape: Shape,
    numbers: impl FnOnce(Launch<'_>) -> Launch<'_>,
) -> Result<Matrix> {
    let out = call.device().floats(shape)?;
    let launch = call.device().kernel("elementwise", CELL_LANES).choice("op", op).input("x", call.tensor(x)?);
    let launch = match other {
        Other::None => launch,
        Other::Element(y) => launch.choice("other", "element").input("y", call.tensor(y)?),
        Other::Column(y) => launch.choice("other", "column").input("y", y),
    };
    numbers(launch).output("out", &out).count("cols", shape.cols()).over_cells(shape.cols())?;
    Ok(out)
}

provide!(Add, |call, args| map(call, "add", args.a, Other::Element(args.b), &[]));

provide!(SiluAndMul, |call, args| map(call, "silu", args.gate, Other::Element(args.up), &[]));

provide!(Scale, |call, args| map(call, "scale", args.x, Other::None, &[("factor", args.factor)]));

provide!(SoftCap, |call, args| map(call, "soft_cap", args.x, Other::None, &[("cap", args.cap)]));

provide!(Gelu, |call, args| {
    let op = match args.form {
        GeluForm::Exact => "gelu",
        GeluForm::Tanh => "gelu_tanh",
    };
    map(call, op, args.x, args.up.map_or(Other::None, Other::Element), &[])
});

provide!(ClampedSwiglu, |call, args| {
    map(call, "clamped_swiglu", args.gate, Other::Element(args.up), &[("alpha", args.alpha), ("limit", args.limit)])
});

provide!(Multiply, |call, args| {
    let by =
        if args.by.cols() == args.x.cols() { Other::Element(args.by) } else { Other::Column(call.tensor(args.by)?) };
    map(call, if args.sigmoid { "gate" } else { "multiply" }, args.x, by, &[])
});

provide!(ScaleByPosition, |call, args| {
    let positions = call.step_input(args.step, Table::Positions)?;
    map_to(call, "scale_by_position", args.x, Other::Column(&positions), args.x.shape(), |launch| {
        launch.float("beta", args.beta).count("period", args.period)
    })
});

provide!(SliceColumns, |call, args| {
    let shape = Shape::new(args.x.rows(), args.len);
    map_to(call, "slice", args.x, Other::None, shape, |launch| launch.count("start", args.start))
});
