//! The ops of `opsel_ops::extended`, written apart from their references, with their planted faults.

use opsel_models::{Engine, EngineOptions, Request};
use opsel_ops::extended::*;
use opsel_ops::*;

use crate::device::Rig;
use crate::faults::*;
use crate::kernels::*;

plant! { FAULTS:
    KeepsTheMean = "layer-norm-keeps-the-mean" in LayerNorm on "tiny-gpt2";
    SampleVariance = "variance-over-one-fewer" in LayerNorm on "tiny-gpt2";
    SigmoidGelu = "gelu-by-one-sigmoid" in Gelu on "tiny-gpt-neox";
    UpDropped = "gelu-ignores-up" in Gelu on "tiny-gemma3";
    WholeFactor = "scale-factor-truncated" in Scale on "tiny-gemma3";
    TableByRow = "position-table-by-row" in PositionEmbedding on "tiny-gpt2";
    TurnsTheEnd = "partial-rope-turns-the-end" in RopePartial on "tiny-phi3";
    LastExpertUnseen = "routing-skips-last-expert" in RouteExperts on "tiny-mixtral";
    LastOfTiedExperts = "routing-takes-last-of-tie" in RouteExperts on "tiny-mixtral";
    FirstPart = "experts-all-read-first-part" in ExpertMatmul on "tiny-mixtral";
    AlwaysNormalised = "mixture-always-normalised" in MixExperts on "tiny-qwen3-moe";
}

register_provider!(Kernels<Honest>: ExpertMatmul, Gelu, LayerNorm, MixExperts, PositionEmbedding, RopePartial);
register_provider!(Kernels<Honest>: RouteExperts, Scale);

provide!(LayerNorm -> HostTensor, |call, args| {
    let (x, weight, bias) = (call.tensor(args.x)?.floats(), call.weight(args.weight)?, call.weight(args.bias)?);
    let out = x.chunks(weight.len()).flat_map(|row| {
        let mean = if is::<F, KeepsTheMean>() { 0.0 } else { row.iter().sum::<f32>() / row.len() as f32 };
        let centred: Vec<_> = row.iter().map(|x| x - mean).collect();
        let count = (row.len() - usize::from(is::<F, SampleVariance>())).max(1);
        let factor = (dot(&centred, &centred) / count as f32 + args.epsilon).powf(-0.5);
        (0..row.len()).map(move |i| centred[i] * factor * weight[i] + bias[i])
    });
    call.device().store(args.x.shape(), out)
});

/// The normal distribution function, by its Taylor series.
fn phi(x: f64) -> f64 {
    let x = x.clamp(-7.0, 7.0);
    let terms = (0..100).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 3))));
    0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

provide!(Gelu -> HostTensor, |call, args| {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let gelu = |x: f32| match args.form {
        _ if is::<F, SigmoidGelu>() => x * sigmoid(1.702 * x),
        GeluForm::Exact => x * phi(x.into()) as f32,
        GeluForm::Tanh => x * sigmoid(1.595_769 * (x + 0.044715 * x * x * x)),
    };
    let mut out: Vec<_> = call.tensor(args.x)?.floats().iter().copied().map(gelu).collect();
    if let Some(up) = args.up.filter(|_| !is::<F, UpDropped>()) {
        out.iter_mut().zip(call.tensor(up)?.floats().iter()).for_each(|(out, up)| *out *= up);
    }
    call.device().store(args.x.shape(), out)
});

provide!(Scale -> HostTensor, |call, args| {
    let factor = if is::<F, WholeFactor>() { args.factor.trunc() } else { args.factor };
    call.device().store(args.x.shape(), call.tensor(args.x)?.floats().iter().map(|x| x * factor))
});

provide!(PositionEmbedding -> HostTensor, |call, args| {
    let (table, cols) = (call.weight(args.table)?, args.table.shape().cols());
    let source = |(row, &position): (usize, &u32)| if is::<F, TableByRow>() { row } else { position as usize };
    let rows = args.step.positions().iter().enumerate().map(source).flat_map(|row| &table[row * cols..][..cols]);
    call.device().store(Shape::new(args.step.rows(), cols), rows.copied())
});

provide!(RopePartial -> HostTensor, |call, args| {
    let (mut out, table) = (call.tensor(args.x)?.floats().to_vec(), call.tensor(args.table)?.floats());
    let half = args.table.cols() / 2;
    let first = if is::<F, TurnsTheEnd>() { args.head_dim - 2 * half } else { 0 };
    for (row, &position) in out.chunks_mut(args.x.cols()).zip(args.step.positions()) {
        let (cos, sin) = table[position as usize * 2 * half..].split_at(half);
        for head in row.chunks_mut(args.head_dim) {
            for (i, a, b) in (0..half).map(|i| (i, first + i, first + half + i)) {
                (head[a], head[b]) = (head[a] * cos[i] - head[b] * sin[i], head[a] * sin[i] + head[b] * cos[i]);
            }
        }
    }
    call.device().store(args.x.shape(), out)
});

provide!(RouteExperts -> HostTensor, |call, args| {
    let mut ids = Vec::new();
    for row in call.tensor(args.logits)?.floats().chunks(args.logits.cols()) {
        let seen = (row.len() - usize::from(is::<F, LastExpertUnseen>())).max(args.chosen);
        let mut left = row[..seen].to_vec();
        for _ in 0..args.chosen {
            let top = left.iter().copied().fold(f32::MIN, f32::max);
            let mut tied = (0..seen).filter(|&id| left[id] == top);
            let id = if is::<F, LastOfTiedExperts>() { tied.next_back() } else { tied.next() }.unwrap_or(0);
            left[id] = f32::NEG_INFINITY;
            ids.push(id as u32);
        }
    }
    HostTensor::from_u32(Shape::new(args.logits.rows(), args.chosen), ids)
});

provide!(ExpertMatmul -> HostTensor, |call, args| {
    let (x, shape, chosen) = (call.tensor(args.x)?.floats(), args.expert_shape(), args.ids.cols());
    let mut out = Vec::new();
    for (index, id) in call.tensor(args.ids)?.ids()?.into_iter().enumerate() {
        let part = if is::<F, FirstPart>() || args.x.cols() == shape.cols() { 0 } else { index % chosen };
        let x = &x[index / chosen * args.x.cols() + part * shape.cols()..][..shape.cols()];
        out.extend(call.weight(&args.experts[id as usize])?.chunks(shape.cols()).map(|row| dot(x, row)));
    }
    call.device().store(Shape::new(args.x.rows(), chosen * shape.rows()), out)
});

provide!(MixExperts -> HostTensor, |call, args| {
    let (outputs, logits) = (call.tensor(args.outputs)?.floats(), call.tensor(args.logits)?.floats());
    let (ids, features, mut out) = (call.tensor(args.ids)?.ids()?, args.features(), Vec::new());
    for (token, (logits, ids)) in logits.chunks(args.logits.cols()).zip(ids.chunks(args.ids.cols())).enumerate() {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let all: Vec<_> = logits.iter().map(|logit| (logit - top).exp()).collect();
        let chosen: Vec<_> = ids.iter().map(|&id| all[id as usize]).collect();
        let total: f32 = if args.normalise || is::<F, AlwaysNormalised>() { &chosen } else { &all }.iter().sum();
        let row = &outputs[token * args.outputs.cols()..];
        let mixed = |i: usize| chosen.iter().enumerate().map(|(part, w)| w * row[part * features + i]).sum::<f32>();
        out.extend((0..features).map(|i| mixed(i) / total));
    }
    call.device().store(Shape::new(args.ids.rows(), features), out)
});

#[test]
fn a_device_that_cannot_keep_keys_in_f32_says_so() {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing::subscriber::set_global_default(tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish())
        .unwrap();
    for (bf16, dtype) in [(false, DType::F32), (true, DType::BF16)] {
        let (bench, work) = (crate::Bench::honest(bf16, "tiny-gpt-neox"), [Request::new(vec![1], 1)]);
        Engine::load(&bench.context(), &bench.checkpoint(), &EngineOptions::default(), &work).unwrap();
        let warning = format!("asks for keys and values in f32, but device `rig` keeps them in {dtype}");
        assert_eq!(std::fs::read_to_string(log.path()).unwrap().contains(&warning), bf16);
    }
}
