//! The ops that reduce a row: the norms and the argmax.

use opsel_ops::extended::LayerNorm;
use opsel_ops::fused::AddNorm;
use opsel_ops::kit::Refill;
use opsel_ops::{GreedyArgmax, Result, RmsNorm, Shape, Tensor, Weight};

use super::Call;
use crate::matrix::{Element, Matrix};
use crate::weight;

/// The norm of `x`. With `addend` it is the norm of a sum, which it stores too, and with `bias` a layer norm.
fn norm(
    call: &Call<'_>,
    x: &Tensor,
    addend: Option<(&Matrix, &Matrix)>,
    (scale, bias): (&Weight, Option<&Weight>),
    epsilon: f32,
) -> Result<Matrix> {
    let (size, out) = (scale.shape().cols(), call.device().floats(x.shape())?);
    let (scale, bias) = (weight::matrix(call, scale)?, bias.map(|bias| weight::matrix(call, bias)).transpose()?);
    call.device()
        .kernel("norm", if size > 1024 { 256 } else { 64 })
        .input("x", call.tensor(x)?)
        .with(addend, |it, (y, sum)| it.flag("adds", true).input("y", y).output("sum", sum))
        .vector("weight", &scale)
        .with(bias.as_deref(), |it, bias| it.flag("centres", true).vector("bias", bias))
        .output("out", &out)
        .count("size", size)
        .count("groups_in_row", x.cols() / size)
        .float("epsilon", epsilon)
        .over(|span| span.rows.len() * (x.cols() / size))?;
    Ok(out)
}

provide!(RmsNorm, |call, args| norm(call, args.x, None, (args.weight, None), args.epsilon));

provide!(LayerNorm, |call, args| norm(call, args.x, None, (args.weight, Some(args.bias)), args.epsilon));

provide!(AddNorm, |call, args| {
    let sum = call.device().floats(args.a.shape())?;
    let normed = norm(call, args.a, Some((call.tensor(args.b)?, &sum)), (args.weight, None), args.epsilon)?;
    Ok((sum, normed))
});

provide!(GreedyArgmax, |call, args| {
    let out = call.device().new_tensor(Shape::new(args.logits.rows(), 1), false)?;
    call.device()
        .kernel("argmax", 256)
        .input("logits", call.tensor(args.logits)?)
        .seen_as(Element::FloatQuad)
        .output("out", &out)
        .count("cols", args.logits.cols())
        .over(|span| span.rows.len())?;
    Ok(out)
});
