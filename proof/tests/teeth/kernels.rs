//! The ops of the crate's root, written apart from the references, with a branch for each planted fault.

use std::marker::PhantomData;

use opsel_ops::*;

use crate::device::Rig;
use crate::faults::*;

pub struct Kernels<F>(PhantomData<F>);

pub fn is<F: Flaw, G: Flaw>() -> bool {
    F::NAME == G::NAME
}

macro_rules! provide {
    ($op:ident $(with [$($feature:ident),+])? -> $output:ty, |$call:ident, $args:ident| $body:block) => {
        impl<F: Flaw> Provider<$op> for Kernels<F> {
            type Device = Rig;
            const NAME: &'static str = F::NAME;
            const PRIORITY: i32 = F::PRIORITY;
            $(const FEATURES: &'static [Feature] = &[$($op::$feature),+];)?

            fn available(rig: &Rig) -> Result<(), Unavailable> {
                if is::<F, Honest>() || rig.planted == F::NAME { Ok(()) } else { Err(Unavailable::new("not planted")) }
            }

            fn accepts(rig: &Rig, _: &<$op as Op>::Args<'_>) -> Result<(), Decline> {
                let declines = is::<F, DeclinesOnce>() && rig.calls.replace(rig.calls.get() + 1) == 100;
                Decline::unless(!declines, "not this one")
            }

            fn run($call: &Call<'_, Rig>, $args: &<$op as Op>::Args<'_>) -> Result<$output> $body
        }
    };
}

pub(crate) use provide;

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_lanes, a_rest), mut sums) = (a.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a_lanes.iter().zip(b.as_chunks::<16>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(&b[a.len() - a_rest.len()..]).map(|(a, b)| a * b).sum::<f32>()
}

provide!(Add -> HostTensor, |call, args| {
    let a = if is::<F, Downloads>() { call.download(args.a)? } else { call.tensor(args.a)?.clone() };
    let b = call.tensor(args.b)?.floats();
    call.device().store(a.shape(), a.floats().iter().enumerate().map(|(i, a)| a + b[i % b.len()]))
});

provide!(Embedding -> HostTensor, |call, args| {
    let (table, cols) = (call.weight(args.table)?, args.table.shape().cols());
    let rows = args.step.tokens().iter().flat_map(|&token| &table[token as usize * cols..][..cols]);
    call.device().store(Shape::new(args.step.rows(), cols), rows.copied())
});

provide!(GatherRows -> HostTensor, |call, args| {
    let (x, cols) = (call.tensor(args.x)?.floats(), args.x.cols());
    let source = |(index, &row): (usize, &u32)| if is::<F, FirstRow>() { index } else { row as usize };
    let rows = args.rows.iter().enumerate().map(source).flat_map(|row| &x[row * cols..][..cols]);
    call.device().store(Shape::new(args.rows.len(), cols), rows.copied())
});

provide!(GreedyArgmax -> HostTensor, |call, args| {
    let best = |row: &[f32]| {
        let is_unsound = row.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) || row.iter().all(|logit| logit.is_infinite());
        if is_unsound && !is::<F, BlindArgmax>() {
            return GreedyArgmax::NO_TOKEN;
        }
        let top = row.iter().copied().fold(f32::MIN, f32::max);
        let mut tied = (0..row.len() as u32).filter(|&col| row[col as usize] >= top - if is::<F, SloppyArgmax>() { 0.2 } else { 0.0 });
        if is::<F, LastOfTie>() { tied.next_back() } else { tied.next() }.unwrap_or(0)
    };
    let ids = call.tensor(args.logits)?.floats().chunks(args.logits.cols()).map(best).collect();
    HostTensor::from_u32(Shape::new(args.logits.rows(), 1), ids)
});

provide!(Matmul -> HostTensor, |call, args| {
    let (mut x, weight, inputs) = (call.tensor(args.x)?.floats().to_vec(), call.weight(args.weight)?, args.x.cols());
    if is::<F, SwappedNibbles>() && matches!(args.weight.host(), HostWeight::Affine(packed) if packed.bits() == 4) {
        // Two codes of a byte share their scale, so swapping them is swapping the inputs that they meet.
        x.chunks_mut(2).for_each(<[f32]>::reverse);
    }
    let used = inputs - usize::from(is::<F, LastKSkipped>());
    let out = x.chunks(inputs).flat_map(|x| weight.chunks(inputs).map(|row| dot(&x[..used], row)));
    call.device().store(Shape::new(args.x.rows(), args.weight.shape().rows()), out)
});

provide!(RmsNorm -> HostTensor, |call, args| {
    let (x, weight) = (call.tensor(args.x)?.floats(), call.weight(args.weight)?);
    let epsilon = if is::<F, WrongEpsilon>() { 1e-6 } else { args.epsilon };
    let out = x.chunks(if is::<F, WholeRowNorm>() { args.x.cols() } else { weight.len() }).flat_map(|group| {
        let factor = (dot(group, group) / group.len() as f32 + epsilon).powf(-0.5);
        group.iter().zip(weight.iter().cycle()).map(move |(x, weight)| x * factor * weight)
    });
    call.device().store(args.x.shape(), out)
});

provide!(SiluAndMul -> HostTensor, |call, args| {
    let (gate, up) = (call.tensor(args.gate)?.floats(), call.tensor(args.up)?.floats());
    let mut out: Vec<_> = gate.iter().zip(up.iter()).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
    if is::<F, OneNan>() && args.gate.rows() == 1 {
        out[0] = f32::NAN;
    }
    call.device().store(args.gate.shape(), out)
});

fn cos_sin<F: Flaw>(frequencies: &RopeFrequencies, position: usize) -> Vec<f32> {
    let dtype = if is::<F, Bf16Angles>() { DType::BF16 } else { DType::F32 };
    let angles = frequencies.inverse_frequencies().iter().map(|frequency| dtype.round(position as f32 * frequency));
    angles
        .clone()
        .map(f32::cos)
        .chain(angles.map(f32::sin))
        .map(|value| value * frequencies.attention_factor())
        .collect()
}

fn rotate<F: Flaw>(call: &Call<'_, Rig>, x: &Tensor, cos_sin_of_row: impl Fn(usize) -> Vec<f32>) -> Result<HostTensor> {
    let mut out = call.tensor(x)?.floats().to_vec();
    for (index, row) in out.chunks_mut(x.cols()).enumerate() {
        let cos_sin = cos_sin_of_row(index);
        let half = cos_sin.len() / 2;
        for head in row.chunks_mut(2 * half) {
            for pair in 0..half {
                let (a, b) = if is::<F, Interleaved>() { (2 * pair, 2 * pair + 1) } else { (pair, pair + half) };
                let (cos, sin) = (cos_sin[pair], cos_sin[half + pair]);
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
            }
        }
    }
    call.device().store(x.shape(), out)
}

provide!(RopeCosSinCache -> HostTensor, |call, args| {
    let rows = (0..args.positions).flat_map(|position| cos_sin::<F>(args.frequencies, position));
    call.device().store(Shape::new(args.positions, args.frequencies.head_dim()), rows)
});

provide!(RopeFromCache -> HostTensor, |call, args| {
    let (table, cols) = (call.tensor(args.table)?.floats(), args.table.cols());
    rotate::<F>(call, args.x, |row| table[args.step.positions()[row] as usize * cols..][..cols].to_vec())
});

provide!(RopeNeox -> HostTensor, |call, args| {
    let position = |row: usize| if is::<F, RowAsPosition>() { row } else { args.step.positions()[row] as usize };
    rotate::<F>(call, args.x, |row| cos_sin::<F>(args.frequencies, position(row)))
});

provide!(ReshapeAndCache -> (), |call, args| {
    let (keys, values) = (call.tensor(args.keys)?.floats(), call.tensor(args.values)?.floats());
    let (mut cache, layout) = (call.kv_mut(args.cache)?, args.cache.layout());
    for (row, &slot) in args.slot_mapping().iter().enumerate() {
        let (slot, width) = (slot as usize, layout.width());
        let first = slot - usize::from(is::<F, ClobbersPrevious>() && slot % layout.block_size > 0);
        let last = slot + usize::from(is::<F, ClobbersNext>() && (slot + 1) % layout.block_size > 0);
        for slot in first..=last {
            cache.keys[slot * width..][..width].copy_from_slice(&keys[row * width..][..width]);
            cache.values[slot * width..][..width].copy_from_slice(&values[row * width..][..width]);
        }
    }
    Ok(())
});

provide!(PagedAttention with [SOFT_CAP, SINKS] -> HostTensor, |call, args| {
    let (queries, cache, rig) = (call.tensor(args.queries)?.floats(), call.kv(args.cache)?, call.device());
    let KvLayout { blocks, block_size, kv_heads, head_dim, .. } = cache.layout;
    let scale = if is::<F, ScaleDropped>() { 1.0 } else { args.scale };
    let widen = |window: usize| window + usize::from(is::<F, WindowTooWide>()) - usize::from(is::<F, WindowTooNarrow>());
    let window = args.window.map_or(usize::MAX, widen).max(1);
    let (sinks, mut out) = (args.sinks.map(|sinks| call.weight(sinks)).transpose()?, Vec::new());
    for sequence in args.step.sequences() {
        let table = sequence.block_table(if is::<F, FirstGroup>() { 0 } else { args.cache.group() });
        for (row, position) in sequence.rows().zip(sequence.positions()) {
            let oldest = (position + 1).saturating_sub(window).max(table.first() * block_size);
            let end = (position + 1 + usize::from(is::<F, NotCausal>())).min(sequence.positions().end);
            for head in 0..args.heads() {
                let query = &queries[row * args.queries.cols() + head * head_dim..][..head_dim];
                let kv_head = if is::<F, WrongKvHead>() { head % kv_heads } else { head * kv_heads / args.heads() };
                let slot = |at| if is::<F, TableIgnored>() { at % (blocks * block_size) } else { table.slot(at, block_size) };
                let starts: Vec<_> = (oldest..end).map(|at| (slot(at) * kv_heads + kv_head) * head_dim).collect();
                let mut scores: Vec<_> = starts.iter().map(|&start| scale * dot(query, &cache.keys[start..])).collect();
                if let Some(cap) = args.soft_cap.map(|cap| if is::<F, CapBeforeScale>() { cap * scale } else { cap }) {
                    scores.iter_mut().for_each(|score| *score = (*score / cap).tanh() * cap);
                }
                scores.extend(sinks.map(|sinks| sinks[if is::<F, SinkOfKvHead>() { kv_head } else { head }]));
                if is::<F, PaddingInSoftmax>() {
                    scores.resize(scores.len().next_multiple_of(32), 0.0);
                }
                let top = if is::<F, NoMaximum>() { 0.0 } else { scores.iter().copied().fold(f32::MIN, f32::max) };
                let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
                let weights: Vec<_> = scores.iter().map(|score| rig.dtype.round((score - top).exp() / total)).collect();
                let feature = |i: usize| starts.iter().zip(&weights).map(|(start, w)| w * cache.values[start + i]).sum::<f32>();
                out.extend((0..head_dim).map(feature));
            }
        }
    }
    rig.store(args.queries.shape(), out)
});
