//! The row-wise ops of `opsel_ops::extended`, written apart from their references, with their planted faults.

use opsel_ops::extended::*;
use opsel_ops::*;

use crate::device::Rig;
use crate::faults::*;
use crate::kernels::*;

plant! { FAULTS:
    KeepsTheMean = "layer-norm-keeps-the-mean" in LayerNorm on "tiny-gpt2";
    SampleVariance = "variance-over-one-fewer" in LayerNorm on "tiny-gpt2";
    SigmoidGelu = "gelu-by-one-sigmoid" in Gelu on "tiny-gpt2";
    UpDropped = "gelu-ignores-up" in Gelu on "tiny-gemma3";
    WholeFactor = "scale-factor-truncated" in Scale on "tiny-gemma3";
    TableByRow = "position-table-by-row" in PositionEmbedding on "tiny-gpt2";
    TurnsTheEnd = "partial-rope-turns-the-end" in RopePartial on "tiny-phi3";
    HardCap = "cap-is-a-clamp" in SoftCap on "tiny-gemma2";
    SiluGate = "gate-by-silu-not-sigmoid" in Multiply on "tiny-qwen3.5";
    GateClampedBelow = "swiglu-clamps-gate-both-ways" in ClampedSwiglu on "tiny-gpt-oss";
    SmoothFactor = "position-factor-not-floored" in ScaleByPosition on "tiny-ministral3";
    FirstColumns = "slices-first-columns" in SliceColumns on "tiny-gemma4";
}

register_provider!(Kernels<Honest>: ClampedSwiglu, Gelu, LayerNorm, Multiply, PositionEmbedding, RopePartial, Scale);
register_provider!(Kernels<Honest>: ScaleByPosition, SliceColumns, SoftCap);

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

provide!(SoftCap -> HostTensor, |call, args| {
    let (x, cap) = (call.tensor(args.x)?.floats(), args.cap);
    let capped = |x: &f32| if is::<F, HardCap>() { x.clamp(-cap, cap) } else { (x / cap).tanh() * cap };
    call.device().store(args.x.shape(), x.iter().map(capped))
});

provide!(Multiply -> HostTensor, |call, args| {
    let (x, by) = (call.tensor(args.x)?.floats(), call.tensor(args.by)?.floats());
    let factor = |at: usize| match by[if by.len() == x.len() { at } else { at / args.x.cols() }] {
        by if args.sigmoid => sigmoid(by) * if is::<F, SiluGate>() { by } else { 1.0 },
        by => by,
    };
    call.device().store(args.x.shape(), x.iter().enumerate().map(|(at, x)| x * factor(at)))
});

provide!(ClampedSwiglu -> HostTensor, |call, args| {
    let (gate, up, limit) = (call.tensor(args.gate)?.floats(), call.tensor(args.up)?.floats(), args.limit);
    let gates = gate.iter().map(|gate| gate.clamp(if is::<F, GateClampedBelow>() { -limit } else { f32::MIN }, limit));
    let out = gates.zip(up.iter()).map(|(gate, up)| gate * sigmoid(args.alpha * gate) * (up.clamp(-limit, limit) + 1.0));
    call.device().store(args.gate.shape(), out)
});

provide!(ScaleByPosition -> HostTensor, |call, args| {
    let x = call.tensor(args.x)?.floats();
    let out = x.chunks(args.x.cols()).zip(args.step.positions()).flat_map(|(row, &position)| {
        let periods = position as f32 / args.period as f32;
        let factor = 1.0 + args.beta * (1.0 + if is::<F, SmoothFactor>() { periods } else { periods.floor() }).ln();
        row.iter().map(move |x| x * factor)
    });
    call.device().store(args.x.shape(), out)
});

provide!(SliceColumns -> HostTensor, |call, args| {
    let (x, start) = (call.tensor(args.x)?.floats(), if is::<F, FirstColumns>() { 0 } else { args.start });
    let out = x.chunks(args.x.cols()).flat_map(|row| &row[start..start + args.len]);
    call.device().store(Shape::new(args.x.rows(), args.len), out.copied())
});
