//! The ops of a mixture, written apart from their references, with their planted faults.

use opsel_ops::extended::*;
use opsel_ops::*;

use crate::device::Rig;
use crate::faults::*;
use crate::kernels::*;

plant! { FAULTS:
    LastExpertUnseen = "routing-skips-last-expert" in RouteExperts on "tiny-mixtral";
    LastOfTiedExperts = "routing-takes-last-of-tie" in RouteExperts on "tiny-mixtral";
    BiasBeforeSigmoid = "routing-bias-inside-sigmoid" in RouteExperts on "tiny-deepseek-v3";
    GroupByItsBest = "routing-scores-group-by-its-best" in RouteExperts on "tiny-deepseek-v3";
    FirstPart = "experts-all-read-first-part" in ExpertMatmul on "tiny-mixtral";
    BiasByPlace = "expert-bias-by-place-not-id" in ExpertMatmul on "tiny-gpt-oss";
    AlwaysNormalised = "mixture-always-normalised" in MixExperts on "tiny-qwen3-moe";
    AlwaysSoftmax = "mixture-softmax-for-sigmoid" in MixExperts on "tiny-deepseek-v3";
    ScalesNormalised = "mixture-normalises-its-scales" in MixExperts on "tiny-deepseek-v3";
}

register_provider!(Kernels<Honest>: ExpertMatmul, MixExperts, RouteExperts);

/// Takes the largest of `left` out of it, and returns where it was and its value.
fn take_best<F: Flaw>(left: &mut [f32]) -> (usize, f32) {
    let top = left.iter().copied().fold(f32::MIN, f32::max);
    let mut tied = (0..left.len()).filter(|&id| left[id] == top);
    let id = if is::<F, LastOfTiedExperts>() { tied.next_back() } else { tied.next() }.unwrap_or(0);
    (id, std::mem::replace(&mut left[id], f32::NEG_INFINITY))
}

provide!(RouteExperts with [SIGMOID_BIAS, GROUPS] -> HostTensor, |call, args| {
    let (bias, mut ids) = (args.sigmoid_bias.map(|bias| bias.host().floats()), Vec::new());
    for row in call.tensor(args.logits)?.floats().chunks(args.logits.cols()) {
        let mut left = row.to_vec();
        for (rank, bias) in left.iter_mut().zip(bias.iter().flatten()) {
            *rank = if is::<F, BiasBeforeSigmoid>() { sigmoid(*rank + bias) } else { sigmoid(*rank) + bias };
        }
        if let Some((groups, kept)) = args.groups {
            let (len, counted) = (row.len() / groups, if is::<F, GroupByItsBest>() { 1 } else { 2 });
            let score = |run: &mut [f32]| (0..counted).map(|_| take_best::<F>(run).1).sum();
            let mut scores: Vec<f32> = left.clone().chunks_mut(len).map(score).collect();
            let best: Vec<_> = (0..kept).map(|_| take_best::<F>(&mut scores).0).collect();
            (0..row.len()).filter(|id| !best.contains(&(id / len))).for_each(|id| left[id] = f32::NEG_INFINITY);
        }
        left.truncate((row.len() - usize::from(is::<F, LastExpertUnseen>())).max(args.chosen));
        ids.extend((0..args.chosen).map(|_| take_best::<F>(&mut left).0 as u32));
    }
    HostTensor::from_u32(Shape::new(args.logits.rows(), args.chosen), ids)
});

provide!(ExpertMatmul with [BIASES] -> HostTensor, |call, args| {
    let (x, shape, chosen) = (call.tensor(args.x)?.floats(), args.expert_shape(), args.ids.cols());
    let (biases, mut out) = (args.biases.map(|biases| call.weight(biases)).transpose()?, Vec::new());
    for (index, id) in call.tensor(args.ids)?.ids()?.into_iter().enumerate() {
        let part = if is::<F, FirstPart>() || args.x.cols() == shape.cols() { 0 } else { index % chosen };
        let x = &x[index / chosen * args.x.cols() + part * shape.cols()..][..shape.cols()];
        let first_bias = shape.rows() * if is::<F, BiasByPlace>() { index % chosen } else { id as usize };
        let rows = call.weight(&args.experts[id as usize])?.chunks(shape.cols()).zip(first_bias..);
        out.extend(rows.map(|(row, at)| dot(x, row) + biases.map_or(0.0, |biases| biases[at])));
    }
    call.device().store(Shape::new(args.x.rows(), chosen * shape.rows()), out)
});

provide!(MixExperts with [SIGMOID, SCALES] -> HostTensor, |call, args| {
    let (outputs, logits) = (call.tensor(args.outputs)?.floats(), call.tensor(args.logits)?.floats());
    let (ids, features, mut out) = (call.tensor(args.ids)?.ids()?, args.features(), Vec::new());
    let scales = args.scales.map(|scales| call.weight(scales)).transpose()?;
    let is_softmax = !args.sigmoid || is::<F, AlwaysSoftmax>();
    for (token, (logits, ids)) in logits.chunks(args.logits.cols()).zip(ids.chunks(args.ids.cols())).enumerate() {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let all: Vec<_> = logits.iter().map(|&logit| if is_softmax { (logit - top).exp() } else { sigmoid(logit) }).collect();
        let chosen: Vec<_> = ids.iter().map(|&id| all[id as usize]).collect();
        let scaled: Vec<_> = ids.iter().map(|&id| all[id as usize] * scales.map_or(1.0, |it| it[id as usize])).collect();
        let total = match args.normalise || is::<F, AlwaysNormalised>() {
            true => if is::<F, ScalesNormalised>() { &scaled } else { &chosen }.iter().sum::<f32>() + 1e-20,
            false if is_softmax => all.iter().sum(),
            false => 1.0,
        };
        let row = &outputs[token * args.outputs.cols()..];
        let mixed = |i: usize| scaled.iter().enumerate().map(|(part, w)| w * row[part * features + i]).sum::<f32>();
        out.extend((0..features).map(|i| mixed(i) / total));
    }
    call.device().store(Shape::new(args.ids.rows(), features), out)
});
