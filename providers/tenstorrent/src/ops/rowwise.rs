//! Norms. Each is one program, unless its groups cut through tiles.

use opsel_ops::extended::{LayerNorm, LayerNormArgs};
use opsel_ops::fused::{AddNorm, AddNormArgs};
use opsel_ops::{Decline, Provider, Result, RmsNorm, RmsNormArgs};

use super::matmul::mix_columns;
use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::matrix::Matrix;
use crate::programs::{self, Function, LONGEST_NORM};
use crate::tiles::TILE;

fn fits_a_core(size: usize) -> Result<(), Decline> {
    Decline::unless(size <= LONGEST_NORM, "a norm is over more than 16,384 features")
}

/// The norm of groups that share tiles. Products sum each group, and spread its factor and the weight over the row.
fn norm_within_tiles(call: &Call<'_>, x: &Matrix, weight: &Matrix, epsilon: f32) -> Result<Matrix> {
    let (cols, size) = (x.shape().cols(), weight.shape().cols());
    let (columns, groups) = (0..cols, cols / size);
    let sums = mix_columns(call, ("sum", size), &x.multiply(x)?, groups, columns.clone().map(|col| [col, col / size]))?;
    let factors = sums.map(Function::Scale(1.0 / size as f32))?.map(Function::Offset(epsilon))?.map(Function::Rsqrt)?;
    let factors = mix_columns(call, ("spread", size), &factors, cols, columns.clone().map(|col| [col / size, col]))?;
    let weights = mix_columns(call, ("repeat", size), weight, cols, columns.map(|col| [col % size, col]))?;
    x.multiply(&factors)?.multiply(&weights)
}

impl Provider<RmsNorm> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(_: &Tenstorrent, args: &RmsNormArgs<'_>) -> Result<(), Decline> {
        fits_a_core(args.weight.shape().cols())
    }

    fn run(call: &Call<'_>, args: &RmsNormArgs<'_>) -> Result<Matrix> {
        let (x, weight) = (call.tensor(args.x)?, call.weight(args.weight)?.row()?);
        let size = weight.shape().cols();
        if size == args.x.cols() || size.is_multiple_of(TILE) {
            Ok(programs::norm(x, None, &weight, args.epsilon)?.1)
        } else {
            norm_within_tiles(call, x, &weight, args.epsilon)
        }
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
