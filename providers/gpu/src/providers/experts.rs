//! Mixtures of experts. The choice of experts stays on the device.

use opsel_ops::extended::{ExpertMatmul, HeadMatmul, MixExperts, RouteExperts};
use opsel_ops::kit::Refill;
use opsel_ops::{Decline, Result, Shape, Tensor, Weight};

use super::Call;
use super::products::{FEW_ROWS, TILE, product};
use crate::format::Format;
use crate::launch::CELL_LANES;
use crate::matrix::Matrix;
use crate::weight;

/// The choices of tokens among which a workgroup of the tiled kernel gathers those of its expert.
const WINDOW: usize = 2048;
/// What the router's shared memory holds.
const MOST_EXPERTS: usize = 4096;
const ROUTER_LANES: usize = 128;

fn have_one_format(weights: &[Weight]) -> Result<(), Decline> {
    let is_like_first = |weight: &Weight| Format::of(weight.host()) == Format::of(weights[0].host());
    Decline::unless(weights.iter().all(is_like_first), "the weights differ in their formats")
}

/// The products of `x` with the `weights` that `ids` name, or without ids with each of them in turn.
fn routed(
    call: &Call<'_>,
    x: &Tensor,
    weights: &[Weight],
    ids: Option<&Tensor>,
    biases: Option<&Weight>,
) -> Result<Matrix> {
    let (outputs, inputs) = (weights[0].shape().rows(), weights[0].shape().cols());
    let (chosen, part_stride) = (ids.map_or(weights.len(), Tensor::cols), if x.cols() == inputs { 0 } else { inputs });
    let (stack, biases) = (weight::stacked(call, weights)?, biases.map(|it| weight::matrix(call, it)).transpose()?);
    let out = call.device().floats(Shape::new(x.rows(), chosen * outputs))?;

    // Tiles pay once an expert serves several tokens.
    let is_tiled = x.rows() > FEW_ROWS && x.rows() * chosen >= 4 * weights.len();
    let launch = match is_tiled {
        true => call.device().kernel("tiled", 128).constant("window", WINDOW),
        false => call.device().kernel("few_rows", 64).constant("tokens", 1).constant("weights", 1),
    };
    product(launch, call.tensor(x)?, inputs, part_stride.is_multiple_of(4))
        .choice("routing", if ids.is_some() { "ids" } else { "heads" })
        .with(ids.map(|ids| call.tensor(ids)).transpose()?, |launch, ids| launch.input("ids", ids))
        .with(biases.as_deref(), |launch, biases| launch.flag("biases", true).vector("biases", biases))
        .table("w0", &stack)
        .output("out0", &out)
        .count("outputs", outputs)
        .count("chosen", chosen)
        .count("part_stride", part_stride)
        .costing(chosen * outputs * inputs)
        .over(|span| match is_tiled {
            true => (span.rows.len() * chosen).div_ceil(WINDOW) * outputs.div_ceil(TILE) * weights.len(),
            false => span.rows.len() * chosen * outputs.div_ceil(4),
        })?;
    Ok(out)
}

provide!(ExpertMatmul[BIASES], accepts: |args| have_one_format(args.experts), |call, args| {
    routed(call, args.x, args.experts, Some(args.ids), args.biases)
});

provide!(HeadMatmul, accepts: |args| have_one_format(args.weights), |call, args| {
    routed(call, args.x, args.weights, None, None)
});

fn fits_router(args: &opsel_ops::extended::RouteExpertsArgs<'_>) -> Result<(), Decline> {
    let fits = args.logits.cols() <= MOST_EXPERTS && args.groups.is_none_or(|(groups, _)| groups <= ROUTER_LANES);
    Decline::unless(fits, "there are more than 4096 experts, or more than 128 groups of them")
}

provide!(RouteExperts[SIGMOID_BIAS, GROUPS], accepts: fits_router, |call, args| {
    let bias = args.sigmoid_bias.map(|bias| weight::matrix(call, bias)).transpose()?;
    let out = call.device().new_tensor(Shape::new(args.logits.rows(), args.chosen), false)?;
    call.device()
        .kernel("route", ROUTER_LANES)
        .constant("room", MOST_EXPERTS)
        .input("logits", call.tensor(args.logits)?)
        .with(bias.as_deref(), |launch, bias| launch.flag("sigmoid_bias", true).vector("bias", bias))
        .with(args.groups, |launch, (runs, kept)| launch.flag("groups", true).count("runs", runs).count("kept", kept))
        .output("out", &out)
        .count("experts", args.logits.cols())
        .count("chosen", args.chosen)
        .over(|span| span.rows.len())?;
    Ok(out)
});

provide!(MixExperts[SIGMOID, SCALES], |call, args| {
    let scales = args.scales.map(|scales| weight::matrix(call, scales)).transpose()?;
    let out = call.device().floats(Shape::new(args.outputs.rows(), args.features()))?;
    call.device()
        .kernel("mix", CELL_LANES)
        .flag("normalise", args.normalise)
        .flag("sigmoid", args.sigmoid)
        .input("outputs", call.tensor(args.outputs)?)
        .input("logits", call.tensor(args.logits)?)
        .input("ids", call.tensor(args.ids)?)
        .with(scales.as_deref(), |launch, scales| launch.flag("scales", true).vector("scales", scales))
        .output("out", &out)
        .count("cols", args.features())
        .count("chosen", args.ids.cols())
        .count("rivals", if args.normalise { args.ids.cols() } else { args.logits.cols() })
        .over_cells(args.features())?;
    Ok(out)
});
