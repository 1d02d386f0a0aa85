//! The provider of [`CausalConv`].

use opsel_ops::extended::{CausalConv, CausalConvArgs};
use opsel_ops::{Call, HostState, Result};

use crate::providers::{CpuOp, by_rows};
use crate::simd::{LANES, Simd};
use crate::{Cpu, CpuTensor};

impl CpuOp for CausalConv {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &CausalConvArgs<'_>) -> Result<CpuTensor> {
        let (x, weight) = (call.tensor(args.x)?.values(), call.weight(args.weight)?.vector()?);
        let (channels, kept, silu) = (args.x.cols(), args.width() - 1, args.silu);
        let mut store = call.state::<HostState>(args.state)?;
        let (sequences, mut states) = (args.step.sequences(), store.begin(args.step));
        let out = by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| {
                let index = sequences.partition_point(|sequence| sequence.rows().end <= row);
                let (before, state) = (row - sequences[index].rows().start, &*states[index]);
                for (at, out) in (0..).step_by(LANES).zip(out.chunks_mut(LANES)) {
                    let mut sum = s.splat(0.0);
                    for tap in 0..=kept {
                        let input = match before + tap < kept {
                            true => &state[(before + tap) * channels + at..],
                            false => &x[(row + tap - kept) * channels + at..],
                        };
                        sum = s.mul_add(s.load_some(input, 0.0), s.load_some(&weight[tap * channels + at..], 0.0), sum);
                    }
                    if silu {
                        sum = s.div(sum, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), sum))));
                    }
                    s.store_some(sum, out);
                }
            },
        )?;
        for (sequence, state) in sequences.iter().zip(&mut states) {
            let new = sequence.rows().len().min(kept) * channels;
            state.copy_within(new.., 0);
            state[kept * channels - new..].copy_from_slice(&x[sequence.rows().end * channels - new..][..new]);
        }
        Ok(out)
    }
}
