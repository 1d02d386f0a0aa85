//! The ops that work on each row by itself.

use opsel_ops::{
    Add, AddArgs, Call, Error, GatherRows, GatherRowsArgs, GreedyArgmax, GreedyArgmaxArgs, Provider, Result, RmsNorm,
    RmsNormArgs, SiluAndMul, SiluAndMulArgs,
};

use super::{NAME, OnMlx, select};
use crate::device::Mlx;
use crate::mlx::Array;
use crate::weight::Form;

impl<const GPU: bool> Provider<Add> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &AddArgs<'_>) -> Result<Array> {
        call.device().stream.add(call.tensor(args.a)?, call.tensor(args.b)?)
    }
}

impl<const GPU: bool> Provider<SiluAndMul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &SiluAndMulArgs<'_>) -> Result<Array> {
        call.device().stream.silu_and_mul(call.tensor(args.gate)?, call.tensor(args.up)?)
    }
}

impl<const GPU: bool> Provider<RmsNorm> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RmsNormArgs<'_>) -> Result<Array> {
        let Form::Dense(weight) = call.weight(args.weight)?.form()? else {
            return Err(Error::device("the norm's weight is not dense"));
        };
        let (stream, shape, size) = (&call.device().stream, args.x.shape(), args.weight.shape().cols());
        let groups = stream.reshape(call.tensor(args.x)?, &[shape.elements() / size, size])?;
        stream.reshape(&stream.rms_norm(&groups, weight, args.epsilon)?, &[shape.rows(), shape.cols()])
    }
}

impl<const GPU: bool> Provider<GatherRows> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GatherRowsArgs<'_>) -> Result<Array> {
        select(call, args.rows)?.read(&call.device().stream, call.tensor(args.x)?, 0)
    }
}

impl<const GPU: bool> Provider<GreedyArgmax> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GreedyArgmaxArgs<'_>) -> Result<Array> {
        call.device().stream.argmax(call.tensor(args.logits)?)
    }
}
