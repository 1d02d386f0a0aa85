//! The providers of [`opsel_ops::fused`]. Each gives the same bits as its parts.

use opsel_ops::fused::*;
use opsel_ops::{Call, Decline, Result};

use crate::kernels::matmul;
use crate::kernels::rowwise::{self, for_each_row_of_two};
use crate::providers::{CpuOp, has_kernels, step_angles};
use crate::simd::Simd;
use crate::{Cpu, CpuTensor};

impl CpuOp for AddNorm {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &AddNormArgs<'_>) -> Result<(CpuTensor, CpuTensor)> {
        let (a, b, cpu) = (call.tensor(args.a)?.values(), call.tensor(args.b)?.values(), call.device());
        let (weight, epsilon, cols) = (call.weight(args.weight)?.vector()?, args.epsilon, args.a.cols());
        let (mut sum, mut normed) = (cpu.floats(a.len())?, cpu.floats(a.len())?);
        for_each_row_of_two(
            s,
            cpu.pool(),
            [sum.values_mut(), normed.values_mut()],
            args.a.rows(),
            #[inline(always)]
            |row, sum, normed| {
                rowwise::add(s, &a[row * cols..], &b[row * cols..], sum);
                rowwise::rms_norm(s, sum, weight, epsilon, normed);
            },
        );
        Ok((sum, normed))
    }
}

impl CpuOp for Projections {
    const MULTIPLIES: bool = true;

    #[inline]
    fn accepts(args: &ProjectionsArgs<'_>) -> Result<(), Decline> {
        has_kernels(args.weights.iter().copied())
    }

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ProjectionsArgs<'_>) -> Result<Vec<CpuTensor>> {
        let (x, cpu) = (call.tensor(args.x)?.values(), call.device());
        let (mut matrices, mut outs) = (Vec::new(), Vec::new());
        for weight in args.weights {
            matrices.push(call.weight(weight)?.matrix()?);
            outs.push(cpu.floats(args.x.rows() * weight.shape().rows())?);
        }
        matmul::projections(s, cpu, x, matrices.into_iter().zip(outs.iter_mut().map(CpuTensor::values_mut)))?;
        Ok(outs)
    }
}

impl CpuOp for GatedProjection {
    const MULTIPLIES: bool = true;

    #[inline]
    fn accepts(args: &GatedProjectionArgs<'_>) -> Result<(), Decline> {
        has_kernels([args.gate, args.up])
    }

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &GatedProjectionArgs<'_>) -> Result<CpuTensor> {
        let matrices = [call.weight(args.gate)?.matrix()?, call.weight(args.up)?.matrix()?];
        let mut out = call.device().floats(args.x.rows() * args.gate.shape().rows())?;
        matmul::gated(s, call.device(), call.tensor(args.x)?.values(), matrices, out.values_mut())?;
        Ok(out)
    }
}

impl CpuOp for RotateAndCache {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &RotateAndCacheArgs<'_>) -> Result<CpuTensor> {
        let (queries, keys, cpu) =
            (call.tensor(args.queries)?.values(), call.tensor(args.keys)?.values(), call.device());
        let norm = |weight| call.weight(weight)?.vector().map(|weight| Some((weight, args.epsilon)));
        let norms = args.norms.map_or(Ok([None; 2]), |(queries, keys)| Result::Ok([norm(queries)?, norm(keys)?]))?;
        let direct;
        let (table, positions) = match args.angles {
            Angles::Table(table) => (call.tensor(table)?.values(), Some(args.step.positions())),
            Angles::Direct(frequencies) => {
                direct = step_angles(s, call, args.step, frequencies)?;
                (direct.values(), None)
            }
        };
        let (mut turned_queries, mut turned_keys) = (cpu.floats(queries.len())?, cpu.floats(keys.len())?);
        let head_dim = args.cache.layout().head_dim;
        for_each_row_of_two(
            s,
            cpu.pool(),
            [turned_queries.values_mut(), turned_keys.values_mut()],
            args.step.rows(),
            #[inline(always)]
            |row, query, key| {
                let cos_sin =
                    &table[positions.map_or(row, |positions| positions[row] as usize) * head_dim..][..head_dim];
                for (x, norm, out) in [(queries, norms[0], query), (keys, norms[1], key)] {
                    rowwise::norm_and_rotate(s, &x[row * out.len()..], norm, cos_sin, out);
                }
            },
        );
        let (slots, values) = (args.step.slot_mapping(args.cache.group()), call.tensor(args.values)?.values());
        call.kv_mut(args.cache)?.store(s, cpu, slots, turned_keys.values(), values)?;
        Ok(turned_queries)
    }
}
