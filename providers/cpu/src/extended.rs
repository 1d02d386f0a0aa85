//! The providers of [`opsel_ops::extended`], but for those of mixtures and of recurrent layers.

use opsel_ops::extended::*;
use opsel_ops::{Call, Result, Shape};

use crate::kernels::{extended, latent, rowwise};
use crate::providers::{CpuOp, by_rows, look_up};
use crate::simd::{LANES, Simd};
use crate::{Cpu, CpuTensor};

#[inline(always)]
pub(crate) fn row_of<T>(values: &[T], row: usize, cols: usize) -> &[T] {
    &values[row * cols..][..cols]
}

impl CpuOp for Scale {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ScaleArgs<'_>) -> Result<CpuTensor> {
        let (x, cols, factor) = (call.tensor(args.x)?.values(), args.x.cols(), args.factor);
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| extended::scale(s, row_of(x, row, cols), factor, out),
        )
    }
}

impl CpuOp for LayerNorm {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &LayerNormArgs<'_>) -> Result<CpuTensor> {
        let (weight, bias) = (call.weight(args.weight)?.vector()?, call.weight(args.bias)?.vector()?);
        let (x, epsilon) = (call.tensor(args.x)?.values(), args.epsilon);
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| extended::layer_norm(s, row_of(x, row, weight.len()), weight, bias, epsilon, out),
        )
    }
}

impl CpuOp for Gelu {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &GeluArgs<'_>) -> Result<CpuTensor> {
        let (x, cols, form) = (call.tensor(args.x)?.values(), args.x.cols(), args.form);
        let up = args.up.map(|up| call.tensor(up)).transpose()?.map(CpuTensor::values);
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| extended::gelu(s, form, row_of(x, row, cols), up.map(|up| row_of(up, row, cols)), out),
        )
    }
}

impl CpuOp for PositionEmbedding {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &PositionEmbeddingArgs<'_>) -> Result<CpuTensor> {
        look_up(s, call.device(), args.table.host(), args.step.positions())
    }
}

impl CpuOp for RopePartial {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &RopePartialArgs<'_>) -> Result<CpuTensor> {
        let (x, table) = (call.tensor(args.x)?.values(), call.tensor(args.table)?.values());
        let (positions, turned, head_dim) = (args.step.positions(), args.table.cols(), args.head_dim);
        let heads = args.x.cols() / head_dim;
        by_rows(
            s,
            call.device(),
            Shape::new(positions.len() * heads, head_dim),
            #[inline(always)]
            |head, out| {
                let (x, cos_sin) = (row_of(x, head, head_dim), row_of(table, positions[head / heads] as usize, turned));
                rowwise::rotate(s, &x[..turned], cos_sin, &mut out[..turned]);
                out[turned..].copy_from_slice(&x[turned..]);
            },
        )
    }
}

impl CpuOp for ScaleByPosition {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ScaleByPositionArgs<'_>) -> Result<CpuTensor> {
        let (x, cols) = (call.tensor(args.x)?.values(), args.x.cols());
        let factors: Vec<_> = args.step.positions().iter().map(|&position| args.factor(position)).collect();
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| extended::scale(s, row_of(x, row, cols), factors[row], out),
        )
    }
}

impl CpuOp for SliceColumns {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &SliceColumnsArgs<'_>) -> Result<CpuTensor> {
        let (x, cols) = (&call.tensor(args.x)?.values()[args.start..], args.x.cols());
        let copy = |row: usize, out: &mut [f32]| out.copy_from_slice(&x[row * cols..][..out.len()]);
        by_rows(s, call.device(), Shape::new(args.x.rows(), args.len), copy)
    }
}

/// A new tensor of `combine(a[i], b[i])`. Its tasks ignore the rows, so that threads share even one long row.
#[inline(always)]
fn elementwise<S: Simd>(
    s: S,
    cpu: &Cpu,
    [a, b]: [&[f32]; 2],
    combine: impl Fn(S::F, S::F) -> S::F + Sync + Copy,
) -> Result<CpuTensor> {
    const RUN: usize = 64 * LANES;
    let mut out = cpu.floats(a.len())?;
    rowwise::for_each_row(
        s,
        cpu.pool(),
        out.values_mut(),
        RUN,
        #[inline(always)]
        |run, out| rowwise::zip_with(s, &a[run * RUN..], &b[run * RUN..], out, combine),
    );
    Ok(out)
}

impl CpuOp for SoftCap {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &SoftCapArgs<'_>) -> Result<CpuTensor> {
        let (x, cap) = (call.tensor(args.x)?.values(), args.cap);
        elementwise(
            s,
            call.device(),
            [x, x],
            #[inline(always)]
            move |x, _| extended::soft_cap(s, x, cap),
        )
    }
}

impl CpuOp for ClampedSwiglu {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ClampedSwigluArgs<'_>) -> Result<CpuTensor> {
        let (alpha, limit) = (args.alpha, args.limit);
        elementwise(
            s,
            call.device(),
            [call.tensor(args.gate)?.values(), call.tensor(args.up)?.values()],
            #[inline(always)]
            move |gate, up| extended::clamped_swiglu(s, gate, up, alpha, limit),
        )
    }
}

impl CpuOp for Multiply {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &MultiplyArgs<'_>) -> Result<CpuTensor> {
        let (x, by, sigmoid) = (call.tensor(args.x)?.values(), call.tensor(args.by)?.values(), args.sigmoid);
        if by.len() == x.len() {
            return elementwise(
                s,
                call.device(),
                [x, by],
                #[inline(always)]
                move |x, by| s.mul(x, if sigmoid { extended::sigmoid(s, by) } else { by }),
            );
        }
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| {
                let factor = if sigmoid { extended::exact_sigmoid(by[row]) } else { by[row] };
                extended::scale(s, row_of(x, row, out.len()), factor, out);
            },
        )
    }
}

impl CpuOp for LatentAttention {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &LatentAttentionArgs<'_>) -> Result<CpuTensor> {
        let (cpu, half, mut cache) = (call.device(), args.cache.layout().head_dim, call.kv_mut(args.cache)?);
        let latents = call.tensor(args.latents)?.values().chunks(args.rank());
        let entries = latents.zip(call.tensor(args.rope_keys)?.values().chunks(args.rope_dim()));
        let (mut keys, mut values) = (cpu.floats(args.step.rows() * half)?, cpu.floats(args.step.rows() * half)?);
        let halves = keys.values_mut().chunks_mut(half).zip(values.values_mut().chunks_mut(half));
        for ((latent, rope_key), (key, value)) in entries.zip(halves) {
            key.iter_mut().chain(value).zip(latent.iter().chain(rope_key)).for_each(|(to, from)| *to = *from);
        }
        cache.store(s, cpu, args.step.slot_mapping(args.cache.group()), keys.values(), values.values())?;

        let queries = [call.tensor(args.queries)?.values(), call.tensor(args.rope_queries)?.values()];
        let mut out = cpu.floats(queries[0].len())?;
        latent::attend(s, cpu, args, queries, &cache, out.values_mut())?;
        Ok(out)
    }
}
