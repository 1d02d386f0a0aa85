//! The ops that work on each row by itself.

use opsel_ops::extended::{LayerNorm, LayerNormArgs, SliceColumns, SliceColumnsArgs};
use opsel_ops::{
    Call, GatherRows, GatherRowsArgs, GreedyArgmax, GreedyArgmaxArgs, Provider, Result, RmsNorm, RmsNormArgs, Shape,
    Weight,
};

use super::{NAME, OnMlx, select, sized};
use crate::device::Mlx;
use crate::mlx::Array;

impl<const GPU: bool> Provider<RmsNorm> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RmsNormArgs<'_>) -> Result<Array> {
        rms_norm(call, call.tensor(args.x)?, args.x.shape(), args.weight, args.epsilon)
    }
}

/// The norm of each group of `x` that is as long as the weight.
pub(super) fn rms_norm<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    x: &Array,
    shape: Shape,
    weight: &Weight,
    epsilon: f32,
) -> Result<Array> {
    let (stream, size) = (&call.device().stream, weight.shape().cols());
    let groups = stream.reshape(x, &[shape.elements() / size, size])?;
    stream.reshape(&stream.rms_norm(&groups, &call.weight(weight)?.dense()?, epsilon)?, &[shape.rows(), shape.cols()])
}

impl<const GPU: bool> Provider<LayerNorm> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &LayerNormArgs<'_>) -> Result<Array> {
        let (weight, bias) = (call.weight(args.weight)?.dense()?, call.weight(args.bias)?.dense()?);
        call.device().stream.layer_norm(call.tensor(args.x)?, &weight, &bias, args.epsilon)
    }
}

impl<const GPU: bool> Provider<SliceColumns> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &SliceColumnsArgs<'_>) -> Result<Array> {
        call.device().stream.slice(call.tensor(args.x)?, 1, args.start..args.start + args.len)
    }
}

impl<const GPU: bool> Provider<GatherRows> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GatherRowsArgs<'_>) -> Result<Array> {
        select(call, args.rows)?.read(&call.device().stream, &sized(call, args.x)?, 0)
    }
}

impl<const GPU: bool> Provider<GreedyArgmax> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GreedyArgmaxArgs<'_>) -> Result<Array> {
        call.device().stream.argmax(call.tensor(args.logits)?)
    }
}
