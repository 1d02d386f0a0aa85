//! The ops that read a dense or packed matrix.

use opsel_ops::extended::{PositionEmbedding, PositionEmbeddingArgs};
use opsel_ops::{Call, DType, Decline, Embedding, EmbeddingArgs, Matmul, MatmulArgs, Provider, Result};

use super::{NAME, OnMlx, upload_ids};
use crate::device::Mlx;
use crate::mlx::{Affine, Array};
use crate::weight::{Form, Weight};

impl<const GPU: bool> Provider<Matmul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &MatmulArgs<'_>) -> Result<(), Decline> {
        Weight::accepts(args.weight.host())
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &MatmulArgs<'_>) -> Result<Array> {
        call.weight(args.weight)?.apply(&call.device().stream, call.tensor(args.x)?)
    }
}

impl<const GPU: bool> Provider<Embedding> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &EmbeddingArgs<'_>) -> Result<(), Decline> {
        Weight::accepts(args.table.host())
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &EmbeddingArgs<'_>) -> Result<Array> {
        look_up(call, call.weight(args.table)?, args.step.tokens())
    }
}

impl<const GPU: bool> Provider<PositionEmbedding> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &PositionEmbeddingArgs<'_>) -> Result<(), Decline> {
        Weight::accepts(args.table.host())
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &PositionEmbeddingArgs<'_>) -> Result<Array> {
        look_up(call, call.weight(args.table)?, args.step.positions())
    }
}

fn look_up<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, table: &Weight, ids: &[u32]) -> Result<Array> {
    let (stream, ids) = (&call.device().stream, upload_ids(call, ids)?);
    match table.form()?.map(|_, array| stream.take(array, 0, &ids))? {
        Form::Dense(rows) => Ok(rows),
        Form::Affine(rows) => {
            // The product and the bias nearly cancel, so they are rounded only as a sum.
            let (scales, biases) = (stream.astype(&rows.scales, DType::F32)?, stream.astype(&rows.biases, DType::F32)?);
            stream.astype(&stream.dequantize(&Affine { scales, biases, ..rows })?, call.device().dtype)
        }
    }
}
