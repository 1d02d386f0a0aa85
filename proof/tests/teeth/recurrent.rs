//! The ops that keep a state, written apart from their references, with their planted faults.

use opsel_ops::extended::*;
use opsel_ops::*;

use crate::device::Rig;
use crate::faults::*;
use crate::kernels::*;

plant! { FAULTS:
    TapsReversed = "convolution-taps-reversed" in CausalConv on "tiny-lfm2";
    ForgetsTheLastStep = "convolution-forgets-the-last-step" in CausalConv on "tiny-lfm2";
    DirtyStart = "new-sequence-starts-in-dirty-slot" in CausalConv on "tiny-lfm2";
    ForkHarmsSource = "fork-writes-its-source" in CausalConv on "tiny-lfm2";
    RecallsBeforeFading = "delta-recalls-before-fading" in GatedDeltaRule on "tiny-qwen3.5";
    KeyHeadsTiled = "delta-key-heads-tiled" in GatedDeltaRule on "tiny-qwen3.5";
    ReadsBeforeWriting = "delta-reads-before-writing" in GatedDeltaRule on "tiny-qwen3.5";
    StateInBf16 = "delta-state-in-bf16" in GatedDeltaRule on "tiny-qwen3.5";
}

register_provider!(Kernels<Honest>: CausalConv, GatedDeltaRule);

/// Calls `advance` on each row of the step, with the state of that row's sequence.
fn each_row<F: Flaw>(
    call: &Call<'_, Rig>,
    cache: &StateCache,
    step: &Step,
    mut advance: impl FnMut(usize, &mut Vec<f32>),
) -> Result<()> {
    let mut store = call.state::<HostState>(cache)?;
    for sequence in step.sequences() {
        let StateSlots { from, to } = sequence.state();
        let mut state = store.read(from.unwrap_or(to) as usize)?;
        if (from.is_none() && !is::<F, DirtyStart>()) || is::<F, ForgetsTheLastStep>() {
            state.fill(0.0);
        }
        sequence.rows().for_each(|row| advance(row, &mut state));
        for slot in from.filter(|_| is::<F, ForkHarmsSource>()).into_iter().chain([to]) {
            store.write(slot as usize, &state)?;
        }
    }
    Ok(())
}

provide!(CausalConv -> HostTensor, |call, args| {
    let (x, weight, channels) = (call.tensor(args.x)?.floats(), call.weight(args.weight)?, args.x.cols());
    let (mut taps, mut out) = (Vec::from_iter(weight.chunks(channels)), Vec::new());
    if is::<F, TapsReversed>() {
        taps.reverse();
    }
    each_row::<F>(call, args.state, args.step, |row, state| {
        state.extend(&x[row * channels..][..channels]);
        let sum = |i: usize| state.chunks(channels).zip(&taps).map(|(input, tap)| input[i] * tap[i]).sum::<f32>();
        out.extend((0..channels).map(sum).map(|sum| if args.silu { sum * sigmoid(sum) } else { sum }));
        state.drain(..channels);
    })?;
    call.device().store(args.x.shape(), out)
});

provide!(GatedDeltaRule -> HostTensor, |call, args| {
    let (qkv, a, b) = (call.tensor(args.qkv)?.floats(), call.tensor(args.a)?.floats(), call.tensor(args.b)?.floats());
    let (a_log, dt_bias) = (args.a_log.host().floats(), args.dt_bias.host().floats());
    let (key_heads, heads, key_dim, value_dim) = (args.key_heads, args.value_heads(), args.key_dim(), args.value_dim());
    let kept = if is::<F, StateInBf16>() { DType::BF16 } else { DType::F32 };
    let times = |state: &[f32], by: &[f32]| {
        let add_row = |sums: Vec<f32>, (row, by): (&[f32], &f32)| sums.iter().zip(row).map(|(sum, x)| sum + by * x).collect();
        state.chunks(value_dim).zip(by).fold(vec![0.0; value_dim], add_row)
    };
    let mut out = Vec::new();
    each_row::<F>(call, args.state, args.step, |row, state| {
        let qkv = &qkv[row * args.qkv.cols()..];
        for (head, state) in state.chunks_mut(key_dim * value_dim).enumerate() {
            let key_head = if is::<F, KeyHeadsTiled>() { head % key_heads } else { head * key_heads / heads };
            let [query, key] = [key_head, key_heads + key_head].map(|index| {
                let x = &qkv[index * key_dim..][..key_dim];
                let factor = (dot(x, x) + 1e-6).powf(-0.5);
                Vec::from_iter(x.iter().map(|x| x * factor))
            });
            let time = a[row * heads + head] + dt_bias[head];
            let fade = (-a_log[head].exp() * if time > 20.0 { time } else { time.exp().ln_1p() }).exp();
            let unfaded = is::<F, RecallsBeforeFading>().then(|| times(state, &key));
            state.iter_mut().for_each(|held| *held *= fade);
            let (recalled, early) = (unfaded.unwrap_or_else(|| times(state, &key)), is::<F, ReadsBeforeWriting>().then(|| times(state, &query)));
            let (value, strength) = (&qkv[2 * key_heads * key_dim + head * value_dim..], sigmoid(b[row * heads + head]));
            for (state, key) in state.chunks_mut(value_dim).zip(&key) {
                (0..value_dim).for_each(|j| state[j] = kept.round(state[j] + key * strength * (value[j] - recalled[j])));
            }
            out.extend(early.unwrap_or_else(|| times(state, &query)).iter().map(|x| x / (key_dim as f32).sqrt()));
        }
    })?;
    call.device().store(Shape::new(args.step.rows(), heads * value_dim), out)
});
