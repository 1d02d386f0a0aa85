//! The providers of the collectives. They only move memory, so they are portable, and ranks on different CPUs agree.

use opsel_ops::extended::{AllGather, AllGatherArgs, AllReduce, AllReduceArgs};
use opsel_ops::{Call, Device, Provider, Result, register_provider};

use crate::{Cpu, CpuTensor};

struct InPlace;

impl Provider<AllReduce> for InPlace {
    type Device = Cpu;
    const NAME: &'static str = "portable";

    fn run(call: &Call<'_, Cpu>, args: &AllReduceArgs<'_>) -> Result<CpuTensor> {
        let x = call.tensor(args.x)?.values();
        let mut out = call.device().floats(x.len())?;
        out.values_mut().copy_from_slice(x);
        call.sum_over_ranks(out.values_mut()).map(|()| out)
    }
}

impl Provider<AllGather> for InPlace {
    type Device = Cpu;
    const NAME: &'static str = "portable";

    fn run(call: &Call<'_, Cpu>, args: &AllGatherArgs<'_>) -> Result<CpuTensor> {
        call.device().upload(&args.side_by_side(&call.gather_from_ranks(call.tensor(args.x)?.values())?)?)
    }
}

register_provider!(InPlace: AllReduce, AllGather);
