//! The providers of the ops that keep a state.

use opsel_ops::extended::{CausalConv, CausalConvArgs, GatedDeltaRule, GatedDeltaRuleArgs};
use opsel_ops::{Call, HostState, Result};

use crate::kernels::delta_rule::{self, Inputs};
use crate::kernels::rowwise::gate;
use crate::providers::{CpuOp, by_rows};
use crate::simd::{LANES, Simd};
use crate::{Cpu, CpuTensor};

impl CpuOp for GatedDeltaRule {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &GatedDeltaRuleArgs<'_>) -> Result<CpuTensor> {
        let inputs = Inputs {
            qkv: call.tensor(args.qkv)?.values(),
            a: call.tensor(args.a)?.values(),
            b: call.tensor(args.b)?.values(),
            a_log: call.weight(args.a_log)?.vector()?,
            dt_bias: call.weight(args.dt_bias)?.vector()?,
        };
        let mut out = call.device().floats(inputs.a.len() * args.value_dim())?;
        let mut store = call.state::<HostState>(args.state)?;
        delta_rule::run(s, call.device(), args, inputs, store.begin(args.step), out.values_mut());
        Ok(out)
    }
}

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
                let before = kept.min(row - sequences[index].rows().start);
                let inputs = [&states[index][before * channels..], &x[(row - before) * channels..(row + 1) * channels]];
                convolve(s, inputs, weight, silu, out);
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

/// One row of a convolution. The rows of the two `inputs`, one after the other, meet the rows of `weight`.
#[inline(always)]
fn convolve<S: Simd>(s: S, inputs: [&[f32]; 2], weight: &[f32], silu: bool, out: &mut [f32]) {
    /// Vectors that share one pass over the taps.
    const RUN: usize = 4;
    let channels = out.len();
    let (runs, rest) = out.as_chunks_mut::<{ RUN * LANES }>();
    for (run, out) in runs.iter_mut().enumerate() {
        convolve_at::<S, RUN>(s, inputs, weight, silu, [run * RUN * LANES, channels], out);
    }
    for (at, out) in (channels - rest.len()..).step_by(LANES).zip(rest.chunks_mut(LANES)) {
        convolve_at::<S, 1>(s, inputs, weight, silu, [at, channels], out);
    }
}

#[inline(always)]
fn convolve_at<S: Simd, const VECTORS: usize>(
    s: S,
    inputs: [&[f32]; 2],
    weight: &[f32],
    silu: bool,
    [at, channels]: [usize; 2],
    out: &mut [f32],
) {
    let mut sums = [s.splat(0.0); VECTORS];
    let mut tap = at;
    while tap < weight.len() {
        let input = if tap < inputs[0].len() { &inputs[0][tap..] } else { &inputs[1][tap - inputs[0].len()..] };
        let (input, weight) = (&input[..out.len()], &weight[tap..][..out.len()]);
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = s.mul_add(
                s.load_some(&input[vector * LANES..], 0.0),
                s.load_some(&weight[vector * LANES..], 0.0),
                *sum,
            );
        }
        tap += channels;
    }
    for (vector, sum) in sums.into_iter().enumerate() {
        s.store_some(if silu { gate(s, sum, s.splat(1.0)) } else { sum }, &mut out[vector * LANES..]);
    }
}
