//! The op's CPU provider. A device without one runs the reference, as a counted fallback.

use opsel::cpu::{Cpu, CpuTensor};
use opsel::ops::{Call, Provider, Result};

use crate::layer_norm::{LayerNorm, LayerNormArgs};

struct RowByRow;

impl Provider<LayerNorm> for RowByRow {
    type Device = Cpu;
    const NAME: &'static str = "row-by-row";

    fn run(call: &Call<'_, Cpu>, args: &LayerNormArgs<'_>) -> Result<CpuTensor> {
        let (scale, bias) = (call.weight(args.scale)?.vector()?, call.weight(args.bias)?.vector()?);
        let (x, cols, epsilon) = (call.tensor(args.x)?.values(), args.x.cols(), args.epsilon);
        let mut out = call.device().floats(x.len())?;
        call.device().pool().for_each_chunk(out.values_mut(), cols, |row, out| {
            let x = &x[row * cols..][..cols];
            let mean = x.iter().sum::<f32>() / cols as f32;
            let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / cols as f32;
            let gain = (variance + epsilon).sqrt().recip();
            for (col, out) in out.iter_mut().enumerate() {
                *out = (x[col] - mean) * gain * scale[col] + bias[col];
            }
        });
        Ok(out)
    }
}

opsel::ops::register_provider!(RowByRow: LayerNorm);
