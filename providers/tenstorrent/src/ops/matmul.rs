//! Matmuls. The weights of a fused call lie side by side, so it takes one.

use opsel_ops::fused::{GatedProjection, GatedProjectionArgs, Projections, ProjectionsArgs};
use opsel_ops::{Matmul, MatmulArgs, Provider, Result, Shape, Tensor, Weight};

use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::matrix::Matrix;
use crate::programs::{self, Combine, Function};
use crate::tiles::{TILE, Tiles};
use crate::ttnn::Format;
use crate::weight::ChipWeight;

fn project(call: &Call<'_>, x: &Tensor, weights: &[&Weight]) -> Result<Vec<Matrix>> {
    let weights = weights.iter().map(|weight| call.weight(weight)).collect::<Result<Vec<_>>>()?;
    ChipWeight::join(&weights)?;
    ChipWeight::project(call.tensor(x)?, &weights, Format::Bf16Tiles)
}

/// A matrix of `cols` columns, in which each `[from, to]` of `moves` adds a column of `x` to a column of the result.
/// Within a tile, only a product moves columns. `pattern` and the two widths must determine the moves.
pub(super) fn mix_columns(
    call: &Call<'_>,
    pattern: (&'static str, usize),
    x: &Matrix,
    cols: usize,
    moves: impl Iterator<Item = [usize; 2]>,
) -> Result<Matrix> {
    let size = [x.shape().cols(), cols];
    let picks = call.constant((pattern, size), || {
        let mut picks = Tiles::zeros(size.map(|size| size.next_multiple_of(TILE)));
        moves.for_each(|[from, to]| picks.set(from, to, 1.0));
        call.count_upload(size_of_val(picks.values()));
        picks.upload(x.chip())
    })?;
    Ok(Matrix::new(x.alone()?.matmul(&picks, Format::Bf16Tiles)?, Shape::new(x.shape().rows(), cols)))
}

impl Provider<Matmul> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &MatmulArgs<'_>) -> Result<Matrix> {
        let format = if args.makes_logits { Format::F32Tiles } else { Format::Bf16Tiles };
        Ok(ChipWeight::project(call.tensor(args.x)?, &[call.weight(args.weight)?], format)?.remove(0))
    }
}

impl Provider<Projections> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &ProjectionsArgs<'_>) -> Result<Vec<Matrix>> {
        project(call, args.x, args.weights)
    }
}

impl Provider<GatedProjection> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GatedProjectionArgs<'_>) -> Result<Matrix> {
        let both = project(call, args.x, &[args.gate, args.up])?;
        programs::elementwise(&both[0], Some(Function::Silu), Some((Combine::Multiply, &both[1])))
    }
}

opsel_ops::register_provider!(Ttnn: Matmul, Projections, GatedProjection);
