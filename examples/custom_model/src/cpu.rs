//! The op's CPU provider. A device without one runs the reference, as a counted fallback.

use opsel::cpu::{Cpu, CpuTensor};
use opsel::ops::{Call, Provider, Result, Tensor};

use crate::squared_relu::SquaredRelu;

struct RowByRow;

impl Provider<SquaredRelu> for RowByRow {
    type Device = Cpu;
    const NAME: &'static str = "row-by-row";

    fn run(call: &Call<'_, Cpu>, x: &&Tensor) -> Result<CpuTensor> {
        let (values, cols) = (call.tensor(x)?.values(), x.cols());
        let mut out = call.device().floats(values.len())?;
        call.device().pool().for_each_chunk(out.values_mut(), cols, |row, out| {
            for (out, &x) in out.iter_mut().zip(&values[row * cols..]) {
                *out = if x > 0.0 { x * x } else { 0.0 };
            }
        });
        Ok(out)
    }
}

opsel::ops::register_provider!(RowByRow: SquaredRelu);
