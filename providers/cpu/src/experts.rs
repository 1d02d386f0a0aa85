//! The providers of the ops of a mixture, and of [`HeadMatmul`], which is a mixture with no choice.

use opsel_ops::extended::*;
use opsel_ops::{Call, Decline, Error, Feature, Result, Shape, Tensor, Weight};

use crate::extended::row_of;
use crate::kernels::extended::{add_scaled, exact_sigmoid};
use crate::kernels::matmul;
use crate::providers::{CpuOp, by_rows, has_kernels, vector};
use crate::simd::Simd;
use crate::{Cpu, CpuTensor};

impl CpuOp for RouteExperts {
    const FEATURES: &'static [Feature] = &[Self::SIGMOID_BIAS, Self::GROUPS];

    fn run<S: Simd>(_: S, call: &Call<'_, Cpu>, args: &RouteExpertsArgs<'_>) -> Result<CpuTensor> {
        route(call, args)
    }
}

fn route(call: &Call<'_, Cpu>, args: &RouteExpertsArgs<'_>) -> Result<CpuTensor> {
    let (experts, bias) = (args.logits.cols(), vector(call, args.sigmoid_bias)?);
    let mut out = call.device().ids(args.logits.rows() * args.chosen)?;
    let (mut biased, mut scores, mut kept) = (Vec::new(), Vec::new(), vec![0; args.groups.map_or(0, |(_, kept)| kept)]);
    let rows = call.tensor(args.logits)?.values().chunks(experts);
    for (mut ranks, best) in rows.zip(out.ids_mut().chunks_mut(args.chosen)) {
        if let Some(bias) = bias {
            biased.clear();
            biased.extend(ranks.iter().zip(bias).map(|(&logit, bias)| exact_sigmoid(logit) + bias));
            ranks = &biased;
        }
        let Some(len) = args.groups.map(|(groups, _)| experts / groups) else {
            keep_best(ranks, 0..experts, best);
            continue;
        };
        scores.clear();
        scores.extend(ranks.chunks(len).map(|run| {
            let mut two = [0; 2];
            keep_best(run, 0..len, &mut two);
            run[two[0] as usize] + run[two[1] as usize]
        }));
        keep_best(&scores, 0..scores.len(), &mut kept);
        kept.sort_unstable();
        keep_best(ranks, kept.iter().flat_map(|&group| group as usize * len..(group as usize + 1) * len), best);
    }
    Ok(out)
}

/// Fills `best` with those of the rising `ids` whose ranks are highest: an insertion sort that forgets whatever falls
/// off its end.
fn keep_best(ranks: &[f32], ids: impl Iterator<Item = usize>, best: &mut [u32]) {
    for (seen, id) in ids.enumerate() {
        let held = seen.min(best.len());
        let place = held - best[..held].iter().rev().take_while(|&&it| ranks[it as usize] < ranks[id]).count();
        if place < best.len() {
            best[place..].rotate_right(1);
            best[place] = id as u32;
        }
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
    const FEATURES: &'static [Feature] = &[Self::BIASES];

    fn accepts(args: &ExpertMatmulArgs<'_>) -> Result<(), Decline> {
        has_kernels(args.experts)
    }

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ExpertMatmulArgs<'_>) -> Result<CpuTensor> {
        let (x, ids) = (call.tensor(args.x)?.values(), expert_ids(call, args.ids, args.experts.len())?);
        let mut out = products(s, call, args.experts, ids, &|index| &x[args.input_start(index)..])?;
        if let Some(biases) = vector(call, args.biases)? {
            let outputs = args.expert_shape().rows();
            for (out, &id) in out.values_mut().chunks_mut(outputs).zip(ids) {
                out.iter_mut().zip(row_of(biases, id as usize, outputs)).for_each(|(out, bias)| *out += bias);
            }
        }
        Ok(out)
    }
}

impl CpuOp for HeadMatmul {
    const MULTIPLIES: bool = true;

    fn accepts(args: &HeadMatmulArgs<'_>) -> Result<(), Decline> {
        has_kernels(args.weights)
    }

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &HeadMatmulArgs<'_>) -> Result<CpuTensor> {
        let (x, heads, inputs) = (call.tensor(args.x)?.values(), args.weights.len(), args.head_shape().cols());
        let mut ids = call.device().ids(args.x.rows() * heads)?;
        ids.ids_mut().iter_mut().zip((0..heads as u32).cycle()).for_each(|(id, head)| *id = head);
        products(s, call, args.weights, ids.ids(), &|index| &x[index * inputs..])
    }
}

/// For each index of `ids`, the product of the start of its `input` with the weight that it names. The inputs of each
/// weight are gathered, so that it is read once, by the kernel of an ordinary matmul.
fn products<'x, S: Simd>(
    s: S,
    call: &Call<'_, Cpu>,
    weights: &[Weight],
    ids: &[u32],
    input: &dyn Fn(usize) -> &'x [f32],
) -> Result<CpuTensor> {
    let (cpu, outputs, inputs) = (call.device(), weights[0].shape().rows(), weights[0].shape().cols());
    let (mut order, mut out) = (cpu.ids(ids.len())?, cpu.floats(ids.len() * outputs)?);
    order.ids_mut().iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
    order.ids_mut().sort_unstable_by_key(|&index| ids[index as usize]);
    for served in order.ids().chunk_by(|&a, &b| ids[a as usize] == ids[b as usize]) {
        let (mut rows, mut products) = (cpu.floats(served.len() * inputs)?, cpu.floats(served.len() * outputs)?);
        for (row, &index) in rows.values_mut().chunks_mut(inputs).zip(served) {
            row.copy_from_slice(&input(index as usize)[..inputs]);
        }
        let weight = call.weight(&weights[ids[served[0] as usize] as usize])?;
        matmul::matmul(s, cpu, rows.values(), weight.matrix()?, products.values_mut())?;
        for (product, &index) in products.values().chunks(outputs).zip(served) {
            out.values_mut()[index as usize * outputs..][..outputs].copy_from_slice(product);
        }
    }
    Ok(out)
}

impl CpuOp for MixExperts {
    const FEATURES: &'static [Feature] = &[Self::SIGMOID, Self::SCALES];

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &MixExpertsArgs<'_>) -> Result<CpuTensor> {
        let (outputs, logits) = (call.tensor(args.outputs)?.values(), call.tensor(args.logits)?.values());
        let (experts, chosen, normalise, sigmoid) = (args.logits.cols(), args.ids.cols(), args.normalise, args.sigmoid);
        let (ids, scales) = (expert_ids(call, args.ids, experts)?, vector(call, args.scales)?);
        by_rows(
            s,
            call.device(),
            Shape::new(args.ids.rows(), args.features()),
            #[inline(always)]
            |token, out| {
                let (logits, ids) = (row_of(logits, token, experts), row_of(ids, token, chosen));
                let probabilities = Probabilities::new(logits, ids, normalise, sigmoid);
                out.fill(0.0);
                for (index, &id) in (token * chosen..).zip(ids) {
                    let share = probabilities.of(logits[id as usize]) * scales.map_or(1.0, |it| it[id as usize]);
                    add_scaled(s, row_of(outputs, index, out.len()), share, out);
                }
            },
        )
    }
}

/// How one token's logits become probabilities.
enum Probabilities {
    Softmax { top: f32, total: f32 },
    Sigmoid { total: f32 },
}

impl Probabilities {
    fn new(logits: &[f32], ids: &[u32], normalise: bool, sigmoid: bool) -> Self {
        let chosen = ids.iter().map(|&id| logits[id as usize]);
        match (sigmoid, normalise) {
            (false, false) => Self::softmax(logits.iter().copied()),
            (false, true) => Self::softmax(chosen),
            (true, false) => Self::Sigmoid { total: 1.0 },
            (true, true) => Self::Sigmoid { total: chosen.map(exact_sigmoid).sum::<f32>() + MixExpertsArgs::EPSILON },
        }
    }

    fn softmax(rivals: impl Iterator<Item = f32> + Clone) -> Self {
        let top = rivals.clone().fold(f32::NEG_INFINITY, f32::max);
        Self::Softmax { top, total: rivals.map(|logit| (logit - top).exp()).sum() }
    }

    fn of(&self, logit: f32) -> f32 {
        match *self {
            Self::Softmax { top, total } => (logit - top).exp() / total,
            Self::Sigmoid { total } => exact_sigmoid(logit) / total,
        }
    }
}
