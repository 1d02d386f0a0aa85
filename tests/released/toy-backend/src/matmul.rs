//! A provider that takes every call.

use opsel::ops::{Call, DType, Matmul, MatmulArgs, Provider, Result, register_provider};

use crate::chip::Buffer;
use crate::device::Toy;

struct ToyMatmul;

impl Provider<Matmul> for ToyMatmul {
    type Device = Toy;
    const NAME: &'static str = "toy";

    fn run(call: &Call<'_, Toy>, args: &MatmulArgs<'_>) -> Result<(Buffer, DType)> {
        let (x, _) = call.tensor(args.x)?;
        Ok((x.matmul_transposed(call.weight(args.weight)?), DType::F32))
    }
}

register_provider!(ToyMatmul: Matmul);
