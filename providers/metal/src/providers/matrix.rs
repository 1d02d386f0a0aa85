//! The ops that read a dense or packed matrix.

use opsel_ops::extended::{PositionEmbedding, PositionEmbeddingArgs};
use opsel_ops::{Call, DType, Decline, Embedding, EmbeddingArgs, Matmul, MatmulArgs, Provider, Result};

use super::{NAME, OnMlx, upload_ids};
use crate::device::Mlx;
use crate::form::Form;
use crate::mlx::{Array, Packed};
use crate::weight::Weight;

impl<const GPU: bool> Provider<Matmul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &MatmulArgs<'_>) -> Result<(), Decline> {
        Weight::accepts(args.weight.host())
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &MatmulArgs<'_>) -> Result<Array> {
        let (stream, weight, x) = (&call.device().stream, call.weight(args.weight)?, call.tensor(args.x)?);
        if !args.makes_logits {
            return weight.apply(stream, x);
        }
        weight.widen(stream)?;
        weight.apply(stream, &stream.astype(x, DType::F32)?)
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
    let rows = match table.form()?.map(|_, array| stream.take(array, 0, &ids))? {
        Form::Dense(rows) => rows,
        Form::Packed(rows @ Packed { biases: None, .. }) => stream.dequantize(&rows)?,
        Form::Packed(rows) => {
            // The product and the bias nearly cancel, so they are rounded only as a sum.
            let wide = |part: &Array| stream.astype(part, DType::F32);
            let (scales, biases) = (wide(&rows.scales)?, rows.biases.as_ref().map(wide).transpose()?);
            stream.dequantize(&Packed { scales, biases, ..rows })?
        }
    };
    call.device().narrow(&rows)
}
