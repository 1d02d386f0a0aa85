//! Norms. Each is one program.

use opsel_ops::extended::{LayerNorm, LayerNormArgs};
use opsel_ops::fused::{AddNorm, AddNormArgs};
use opsel_ops::{Decline, Provider, Result, RmsNorm, RmsNormArgs};

use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::matrix::Matrix;
use crate::programs::{self, LONGEST_NORM};
use crate::tiles::TILE;

fn fits_a_core(size: usize) -> Result<(), Decline> {
    Decline::unless(size <= LONGEST_NORM, "a norm is over more than 16,384 features")
}

impl Provider<RmsNorm> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RmsNormArgs<'_>) -> Result<(), Decline> {
        let size = args.weight.shape().cols();
        Decline::unless(size == args.x.cols() || size.is_multiple_of(TILE), "a group's size is not a multiple of 32")?;
        fits_a_core(size)
    }

    fn run(call: &Call<'_>, args: &RmsNormArgs<'_>) -> Result<Matrix> {
        Ok(programs::norm(call.tensor(args.x)?, None, &call.weight(args.weight)?.row()?, args.epsilon)?.1)
    }
}

impl Provider<AddNorm> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &AddNormArgs<'_>) -> Result<(), Decline> {
        fits_a_core(args.a.cols())
    }

    fn run(call: &Call<'_>, args: &AddNormArgs<'_>) -> Result<(Matrix, Matrix)> {
        programs::norm(
            call.tensor(args.a)?,
            Some(call.tensor(args.b)?),
            &call.weight(args.weight)?.row()?,
            args.epsilon,
        )
    }
}

impl Provider<LayerNorm> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &LayerNormArgs<'_>) -> Result<Matrix> {
        let (x, weight, bias) =
            (call.tensor(args.x)?, call.weight(args.weight)?.row()?, call.weight(args.bias)?.row()?);
        Ok(Matrix::new(x.alone()?.layer_norm(args.x.cols(), &weight.buffer, &bias.buffer, args.epsilon)?, x.shape()))
    }
}

opsel_ops::register_provider!(Ttnn: RmsNorm, AddNorm, LayerNorm);
