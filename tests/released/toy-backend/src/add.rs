//! A provider that declines what its chip cannot do.

use opsel::ops::{Add, AddArgs, Call, DType, Decline, Provider, Result, register_provider};

use crate::chip::Buffer;
use crate::device::Toy;

struct ToyAdd;

impl Provider<Add> for ToyAdd {
    type Device = Toy;
    const NAME: &'static str = "toy";

    fn accepts(_: &Toy, args: &AddArgs<'_>) -> Result<(), Decline> {
        Decline::unless(args.a.shape() == args.b.shape(), "the chip cannot broadcast a row")
    }

    fn run(call: &Call<'_, Toy>, args: &AddArgs<'_>) -> Result<(Buffer, DType)> {
        let ((a, _), (b, _)) = (call.tensor(args.a)?, call.tensor(args.b)?);
        Ok((a.add(b), DType::F32))
    }
}

register_provider!(ToyAdd: Add);
