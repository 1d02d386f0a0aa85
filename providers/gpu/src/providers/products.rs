//! Products with a weight: three kernels, by the number of tokens and what the GPU has.

use opsel_ops::fused::{GatedProjection, GatedProjectionArgs, Projections, ProjectionsArgs};
use opsel_ops::{Decline, Matmul, MatmulArgs, Provider, Result, Shape, Tensor, Unavailable, Weight};

use super::Call;
use crate::format::Format;
use crate::launch::{Launch, Span};
use crate::matrix::{Element, Matrix};
use crate::{Gpu, weight};

/// Up to this many tokens, reading the weights takes longer than multiplying by them.
pub(super) const FEW_ROWS: usize = 16;
/// The tokens and the outputs of a workgroup of the kernel for more.
pub(super) const TILE: usize = 64;
/// The names of the weights that can share a dispatch, and of their outputs.
const OPERANDS: [[&str; 2]; 3] = [["w0", "out0"], ["w1", "out1"], ["w2", "out2"]];

/// Begins a launch of a product of `x`, whose rows have parts of `inputs` features.
pub(super) fn product<'a>(launch: Launch<'a>, x: &'a Matrix, inputs: usize, is_aligned: bool) -> Launch<'a> {
    let element = if is_aligned { Element::FloatQuad } else { Element::Float };
    launch.flag("aligned", is_aligned).input("x", x).seen_as(element).count("inputs", inputs)
}

fn output(call: &Call<'_>, x: &Tensor, weight: &Weight) -> Result<Matrix> {
    call.device().floats(Shape::new(x.rows(), weight.shape().rows()))
}

/// One dispatch for up to three weights. With `is_gated` two of them make one output.
fn few_rows(call: &Call<'_>, x: &Tensor, weights: &[&Weight], is_gated: bool) -> Result<Vec<Matrix>> {
    let matrices = weights.iter().map(|it| weight::matrix(call, it)).collect::<Result<Vec<_>>>()?;
    let outs = weights[usize::from(is_gated)..].iter().map(|it| output(call, x, it)).collect::<Result<Vec<_>>>()?;
    let tokens = if x.rows() == 1 { 1 } else { 4 };
    let launch = product(call.device().kernel("few_rows", 64), call.tensor(x)?, x.cols(), true);
    let launch = launch.constant("tokens", tokens).constant("weights", weights.len()).flag("gated", is_gated);
    let launch = matrices.iter().zip(OPERANDS).fold(launch, |launch, (matrix, [name, _])| launch.weight(name, matrix));
    let launch = outs.iter().zip(OPERANDS).fold(launch, |launch, (out, [_, name])| launch.output(name, out));
    launch.costing(weights.iter().map(|it| it.shape().elements()).sum()).over(|Span { rows, outputs }| {
        let tiles = matrices[..outs.len()].iter().map(|it| (outputs.start..outputs.end.min(it.rows)).len().div_ceil(4));
        rows.len().div_ceil(tokens) * tiles.sum::<usize>()
    })?;
    Ok(outs)
}

fn tiles(span: &Span, side: usize) -> usize {
    span.rows.len().div_ceil(side) * span.outputs.len().div_ceil(side)
}

provide!(Matmul, |call, args| {
    if args.x.rows() <= FEW_ROWS {
        return Ok(few_rows(call, args.x, &[args.weight], false)?.remove(0));
    }
    let (matrix, out) = (weight::matrix(call, args.weight)?, output(call, args.x, args.weight)?);
    product(call.device().kernel("tiled", 128), call.tensor(args.x)?, args.x.cols(), true)
        .weight("w0", &matrix)
        .output("out0", &out)
        .count("outputs", matrix.rows)
        .costing(args.weight.shape().elements())
        .over(|span| tiles(span, TILE))?;
    Ok(out)
});

/// Products of many tokens on the matrix units.
struct Cooperative;

/// Fills `scales` with what brings each row of `matrix` into the range of `f16`.
fn row_scales(gpu: &Gpu, matrix: &Matrix, format: Format, cols: usize, scales: Matrix) -> Result<Matrix> {
    gpu.kernel("row_scales", 64)
        .input("matrix", matrix)
        .seen_as(Element::Packed(format))
        .output("out", &scales)
        .count("inputs", cols)
        .over(|span| span.rows.len())?;
    Ok(scales)
}

impl Provider<Matmul> for Cooperative {
    type Device = Gpu;
    const NAME: &'static str = "cooperative";
    const PRIORITY: i32 = 1;
    const SPECIALIST: bool = true;

    fn available(gpu: &Gpu) -> Result<(), Unavailable> {
        let lacking = || Unavailable::new("the adapter lists no square cooperative matrices of f16 with f32 sums");
        gpu.abilities.cooperative_side.map(drop).ok_or_else(lacking)
    }

    fn accepts(_: &Gpu, args: &MatmulArgs<'_>) -> Result<(), Decline> {
        Decline::unless(args.x.rows() > FEW_ROWS, "it takes more than 16 rows")
    }

    fn run(call: &Call<'_>, args: &MatmulArgs<'_>) -> Result<Matrix> {
        let (gpu, x, inputs) = (call.device(), call.tensor(args.x)?, args.x.cols());
        let (matrix, out) = (weight::matrix(call, args.weight)?, output(call, args.x, args.weight)?);
        let x_scales = row_scales(gpu, x, Format::F32, inputs, gpu.floats(Shape::new(x.rows, 1))?)?;
        let kept = &call.weight(args.weight)?.row_scales;
        let w_scales = match kept.get() {
            Some(scales) => scales,
            None => {
                let (format, scales) =
                    (Format::of(args.weight.host()), gpu.memory.lasting(matrix.rows, 4, Element::Float)?);
                let scales = row_scales(gpu, &matrix, format, inputs, scales)?;
                kept.get_or_init(|| scales)
            }
        };
        let side = gpu.abilities.cooperative_side.expect("the provider is available");
        // Four subgroups at the least, whichever size the driver gives them.
        product(gpu.kernel("cooperative", (4 * gpu.abilities.largest_subgroup).max(32)), x, inputs, true)
            .constant("cooperative", side)
            .input("x_scales", &x_scales)
            .weight("w0", &matrix)
            .weight("w_scales", w_scales)
            .output("out0", &out)
            .costing(args.weight.shape().elements())
            .over(|span| tiles(span, 4 * side))?;
        Ok(out)
    }
}

opsel_ops::register_provider!(Cooperative: Matmul);

/// The fused products. With many tokens a dispatch costs little beside its work, so they run as their parts.
struct FewRows;

fn has_few_rows(x: &Tensor) -> Result<(), Decline> {
    Decline::unless(x.rows() <= FEW_ROWS, "it takes up to 16 rows")
}

impl Provider<Projections> for FewRows {
    type Device = Gpu;
    const NAME: &'static str = "gpu";
    const PRIORITY: i32 = 1;
    const SPECIALIST: bool = true;

    fn accepts(_: &Gpu, args: &ProjectionsArgs<'_>) -> Result<(), Decline> {
        has_few_rows(args.x)
    }

    fn run(call: &Call<'_>, args: &ProjectionsArgs<'_>) -> Result<Vec<Matrix>> {
        let outs = args.weights.chunks(OPERANDS.len()).map(|weights| few_rows(call, args.x, weights, false));
        Ok(outs.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

impl Provider<GatedProjection> for FewRows {
    type Device = Gpu;
    const NAME: &'static str = "gpu";
    const PRIORITY: i32 = 1;
    const SPECIALIST: bool = true;

    fn accepts(_: &Gpu, args: &GatedProjectionArgs<'_>) -> Result<(), Decline> {
        has_few_rows(args.x)
    }

    fn run(call: &Call<'_>, args: &GatedProjectionArgs<'_>) -> Result<Matrix> {
        Ok(few_rows(call, args.x, &[args.gate, args.up], true)?.remove(0))
    }
}

opsel_ops::register_provider!(FewRows: Projections, GatedProjection);
