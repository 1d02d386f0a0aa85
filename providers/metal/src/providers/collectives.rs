//! The collectives. Each evaluates the graph up to its input, whose memory the host then gives to the other ranks.

use opsel_ops::extended::{AllGather, AllGatherArgs, AllReduce, AllReduceArgs};
use opsel_ops::{Call, Device, HostTensor, Provider, Result, Tensor};

use super::{NAME, OnMlx};
use crate::device::Mlx;
use crate::mlx::Array;

/// These bytes count as sent to the peers, and not as a download: MLX's memory is the host's.
fn values<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, x: &Tensor) -> Result<Vec<f32>> {
    Ok(call.device().download(call.tensor(x)?, x.shape())?.floats().into_owned())
}

impl<const GPU: bool> Provider<AllReduce> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &AllReduceArgs<'_>) -> Result<Array> {
        let mut sum = values(call, args.x)?;
        call.sum_over_ranks(&mut sum)?;
        call.device().upload(&HostTensor::from_f32(args.x.shape(), sum)?)
    }
}

impl<const GPU: bool> Provider<AllGather> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &AllGatherArgs<'_>) -> Result<Array> {
        let all = args.side_by_side(&call.gather_from_ranks(&values(call, args.x)?)?)?;
        // An upload would round logits to the type of the activations.
        let array = Array::of_floats(&all.floats(), &[all.shape().rows(), all.shape().cols()])?;
        call.device().stream.astype(&array, args.x.dtype())
    }
}
