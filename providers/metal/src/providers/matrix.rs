//! The ops that read a dense or packed matrix.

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
        let (stream, x) = (&call.device().stream, call.tensor(args.x)?);
        match call.weight(args.weight)?.form()? {
            Form::Dense(weight) => stream.matmul(x, &stream.transpose(weight)?),
            Form::Affine(weight) => stream.quantized_matmul(x, weight),
        }
    }
}

impl<const GPU: bool> Provider<Embedding> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &EmbeddingArgs<'_>) -> Result<(), Decline> {
        Weight::accepts(args.table.host())
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &EmbeddingArgs<'_>) -> Result<Array> {
        let (stream, tokens) = (&call.device().stream, upload_ids(call, args.step.tokens())?);
        let rows = |table| stream.take(table, 0, &tokens);
        match call.weight(args.table)?.form()? {
            Form::Dense(table) => rows(table),
            Form::Affine(table) => {
                // The product and the bias nearly cancel, so they are rounded only as a sum.
                let wide_rows = |table| stream.astype(&rows(table)?, DType::F32);
                let (codes, scales, biases) =
                    (rows(&table.codes)?, wide_rows(&table.scales)?, wide_rows(&table.biases)?);
                stream.astype(&stream.dequantize(&Affine { codes, scales, biases, ..*table })?, call.device().dtype)
            }
        }
    }
}
