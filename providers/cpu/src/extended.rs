//! The providers of [`opsel_ops::extended`].

use opsel_ops::extended::*;
use opsel_ops::{Call, Decline, Error, Result, Shape, Tensor};

use crate::kernels::{extended, matmul, rowwise};
use crate::panels::Format;
use crate::providers::{CpuOp, by_rows, look_up};
use crate::simd::Simd;
use crate::{Cpu, CpuTensor};

#[inline(always)]
fn row_of<T>(values: &[T], row: usize, cols: usize) -> &[T] {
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

impl CpuOp for RouteExperts {
    fn run<S: Simd>(_: S, call: &Call<'_, Cpu>, args: &RouteExpertsArgs<'_>) -> Result<CpuTensor> {
        let mut out = call.device().ids(args.logits.rows() * args.chosen)?;
        let rows = call.tensor(args.logits)?.values().chunks(args.logits.cols());
        for (logits, best) in rows.zip(out.ids_mut().chunks_mut(args.chosen)) {
            // An insertion sort that forgets whatever falls off its end.
            for (id, &logit) in logits.iter().enumerate() {
                let held = id.min(best.len());
                let rank = held - best[..held].iter().rev().take_while(|&&it| logits[it as usize] < logit).count();
                if rank < best.len() {
                    best[rank..].rotate_right(1);
                    best[rank] = id as u32;
                }
            }
        }
        Ok(out)
    }
}

fn expert_ids<'t>(call: &Call<'_, Cpu>, ids: &'t Tensor, experts: usize) -> Result<&'t [u32]> {
    let ids = call.tensor(ids)?.ids();
    match ids.iter().find(|&&id| id as usize >= experts) {
        None => Ok(ids),
        Some(id) => Err(Error::input(format!("`ids` names expert {id}, but there are {experts}"))),
    }
}

impl CpuOp for ExpertMatmul {
    const MULTIPLIES: bool = true;

    fn accepts(args: &ExpertMatmulArgs<'_>) -> Result<(), Decline> {
        let has_kernels = args.experts.iter().all(|expert| Format::of(expert.host()).is_some());
        Decline::unless(has_kernels, "no kernel for this weight format")
    }

    /// Gathers the tokens of each chosen expert, so that it is read once, by the kernel of an ordinary matmul.
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ExpertMatmulArgs<'_>) -> Result<CpuTensor> {
        let (cpu, x, ids) =
            (call.device(), call.tensor(args.x)?.values(), expert_ids(call, args.ids, args.experts.len())?);
        let (outputs, inputs) = (args.expert_shape().rows(), args.expert_shape().cols());
        let (mut order, mut out) = (cpu.ids(ids.len())?, cpu.floats(ids.len() * outputs)?);
        order.ids_mut().iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
        order.ids_mut().sort_unstable_by_key(|&index| ids[index as usize]);
        for served in order.ids().chunk_by(|&a, &b| ids[a as usize] == ids[b as usize]) {
            let (mut rows, mut products) = (cpu.floats(served.len() * inputs)?, cpu.floats(served.len() * outputs)?);
            for (row, &index) in rows.values_mut().chunks_mut(inputs).zip(served) {
                row.copy_from_slice(&x[args.input_start(index as usize)..][..inputs]);
            }
            let expert = call.weight(&args.experts[ids[served[0] as usize] as usize])?;
            matmul::matmul(s, cpu, rows.values(), expert.matrix()?, products.values_mut())?;
            for (product, &index) in products.values().chunks(outputs).zip(served) {
                out.values_mut()[index as usize * outputs..][..outputs].copy_from_slice(product);
            }
        }
        Ok(out)
    }
}

impl CpuOp for MixExperts {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &MixExpertsArgs<'_>) -> Result<CpuTensor> {
        let (outputs, logits) = (call.tensor(args.outputs)?.values(), call.tensor(args.logits)?.values());
        let (experts, chosen, normalise) = (args.logits.cols(), args.ids.cols(), args.normalise);
        let ids = expert_ids(call, args.ids, experts)?;
        by_rows(
            s,
            call.device(),
            Shape::new(args.ids.rows(), args.features()),
            #[inline(always)]
            |token, out| {
                let (logits, ids) = (row_of(logits, token, experts), row_of(ids, token, chosen));
                let of_chosen = ids.iter().map(|&id| logits[id as usize]);
                let (top, total) =
                    if normalise { softmax_terms(of_chosen.clone()) } else { softmax_terms(logits.iter().copied()) };
                out.fill(0.0);
                for (index, logit) in (token * chosen..).zip(of_chosen) {
                    extended::add_scaled(s, row_of(outputs, index, out.len()), (logit - top).exp() / total, out);
                }
            },
        )
    }
}

/// The largest logit, and the sum of the exponentials once that is subtracted.
fn softmax_terms(logits: impl Iterator<Item = f32> + Clone) -> (f32, f32) {
    let top = logits.clone().fold(f32::NEG_INFINITY, f32::max);
    (top, logits.map(|logit| (logit - top).exp()).sum())
}
