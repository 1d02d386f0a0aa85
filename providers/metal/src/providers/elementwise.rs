//! The ops that work on each element by itself. Each is one kernel, and keeps logits in `f32`.

use opsel_ops::extended::{
    ClampedSwiglu, ClampedSwigluArgs, Gelu, GeluArgs, GeluForm, Multiply, MultiplyArgs, Scale, ScaleArgs,
    ScaleByPosition, ScaleByPositionArgs, SoftCap, SoftCapArgs,
};
use opsel_ops::{Add, AddArgs, Call, Provider, Result, SiluAndMul, SiluAndMulArgs, Tensor};

use super::{NAME, OnMlx, upload_floats};
use crate::device::Mlx;
use crate::mlx::{Array, Binary, Fused};

/// `function` of `tensors`, and then of `numbers`.
fn fuse<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    function: Fused,
    tensors: &[&Tensor],
    numbers: &[f32],
) -> Result<Array> {
    let numbers = numbers.iter().map(|&number| upload_floats(call, &[number])).collect::<Result<Vec<_>>>()?;
    let inputs = tensors.iter().map(|tensor| call.tensor(tensor)).chain(numbers.iter().map(Ok));
    call.device().stream.fuse(function, &inputs.collect::<Result<Vec<_>>>()?)
}

impl<const GPU: bool> Provider<Add> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &AddArgs<'_>) -> Result<Array> {
        call.device().stream.combine(Binary::Add, call.tensor(args.a)?, call.tensor(args.b)?)
    }
}

impl<const GPU: bool> Provider<SiluAndMul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &SiluAndMulArgs<'_>) -> Result<Array> {
        fuse(call, Fused::Silu, &[args.gate, args.up], &[])
    }
}

impl<const GPU: bool> Provider<Gelu> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GeluArgs<'_>) -> Result<Array> {
        let function = if args.form == GeluForm::Tanh { Fused::TanhGelu } else { Fused::ExactGelu };
        fuse(call, function, &Vec::from_iter([args.x].into_iter().chain(args.up)), &[])
    }
}

impl<const GPU: bool> Provider<ClampedSwiglu> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ClampedSwigluArgs<'_>) -> Result<Array> {
        fuse(call, Fused::ClampedSwiglu, &[args.gate, args.up], &[args.alpha, args.limit])
    }
}

impl<const GPU: bool> Provider<Multiply> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &MultiplyArgs<'_>) -> Result<Array> {
        fuse(call, if args.sigmoid { Fused::SigmoidGate } else { Fused::Product }, &[args.x, args.by], &[])
    }
}

impl<const GPU: bool> Provider<Scale> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ScaleArgs<'_>) -> Result<Array> {
        fuse(call, Fused::Product, &[args.x], &[args.factor])
    }
}

impl<const GPU: bool> Provider<SoftCap> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &SoftCapArgs<'_>) -> Result<Array> {
        fuse(call, Fused::SoftCap, &[args.x], &[args.cap])
    }
}

impl<const GPU: bool> Provider<ScaleByPosition> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ScaleByPositionArgs<'_>) -> Result<Array> {
        let (stream, positions) = (&call.device().stream, args.step.positions());
        let factors = call.per_step(args.step, (args.beta, args.period), || {
            let factors: Vec<_> = positions.iter().map(|&position| args.factor(position)).collect();
            stream.reshape(&upload_floats(call, &factors)?, &[positions.len(), 1])
        })?;
        stream.fuse(Fused::Product, &[call.tensor(args.x)?, &factors])
    }
}
