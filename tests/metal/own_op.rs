//! An op of another crate, with a provider for both MLX devices.

use opsel::metal::{Array, Binary, Mlx, Unary};
use opsel::ops::conformance::{Case, Tolerance};
use opsel::ops::*;

/// `cap * tanh(x / cap)`.
pub struct SoftCap;

impl Op for SoftCap {
    const NAME: &'static str = "SoftCap";
    type Args<'a> = (&'a Tensor, f32);
    type Output = Tensor;

    fn validate((x, _): &Self::Args<'_>) -> Result<TensorSpec> {
        x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(&(x, cap): &Self::Args<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        HostTensor::from_f32(x.shape(), host.tensor(x)?.floats().iter().map(|x| cap * (x / cap).tanh()).collect())
    }

    fn tolerance(_: &Self::Args<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        vec![Case::new("3x33", |trial| {
            let x = trial.tensor(3, 33, 40.0)?;
            trial.check::<Self>((&x, 30.0))
        })]
    }
}

register_op!(SoftCap);

struct Capper<const GPU: bool>;

impl<const GPU: bool> Provider<SoftCap> for Capper<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = "capper";

    fn run(call: &Call<'_, Mlx<GPU>>, &(x, cap): &(&Tensor, f32)) -> Result<Array> {
        let stream = call.device().stream();
        let cap = stream.constant(cap)?;
        let squashed = stream.apply(Unary::Tanh, &stream.combine(Binary::Divide, call.tensor(x)?, &cap)?)?;
        stream.astype(&stream.combine(Binary::Multiply, &squashed, &cap)?, call.device().activation_dtype())
    }
}

register_provider!(Capper<true>: SoftCap);
register_provider!(Capper<false>: SoftCap);
