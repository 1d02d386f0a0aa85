//! The ops that carry something from one step of a sequence to the next.

use opsel_ops::extended::*;

use super::*;

/// The rows of `values` at `positions`, on the device.
fn rows(context: &Context, values: &[f32], cols: usize, positions: &Range<usize>) -> Tensor {
    upload(context, cols, &values[positions.start * cols..positions.end * cols])
}

/// Checks that `run`, which takes one sequence through some of its positions, gives the same bits in steps of any size.
fn assert_any_cut_is_alike(tokens: usize, run: impl Fn(Range<usize>) -> Vec<f32>) {
    let whole = run(0..tokens);
    assert!(whole.iter().all(|value| value.is_finite()));
    for chunk in [1, 2, 7, 65] {
        let cut: Vec<_> = (0..tokens).step_by(chunk).flat_map(|first| run(first..tokens.min(first + chunk))).collect();
        assert!(cut == whole, "chunks of {chunk}");
    }
}

/// A step in slot 0.
fn state_step(positions: &Range<usize>) -> Step {
    let slots = StateSlots { from: (positions.start > 0).then_some(0), to: 0 };
    Step::new(vec![Sequence::new(vec![0; positions.len()], positions.start).with_state(slots)], 16).unwrap()
}

fn vector(context: &Context, seed: u32, len: usize) -> Weight {
    context.weight(HostWeight::Dense(floats(seed, Shape::new(1, len), DType::F32)), WeightRole::Vector).unwrap()
}

#[test]
fn a_row_of_the_delta_rule_is_the_same_bits_at_any_chunk_size() {
    let (tokens, cols) = (150, 2 * 24 + 2 * 128);
    let (qkv, a, b) = (noise(1, tokens * cols), noise(2, tokens * 2), noise(3, tokens * 2));
    for context in &each_tier(3) {
        let state = context.state_cache(1, Shape::new(2 * 24, 128)).unwrap();
        let (a_log, dt_bias) = (vector(context, 4, 2), vector(context, 5, 2));
        assert_any_cut_is_alike(tokens, |at| {
            let (qkv, step) = (rows(context, &qkv, cols, &at), state_step(&at));
            let gates = [&a, &b].map(|gate| rows(context, gate, 2, &at));
            let args = GatedDeltaRuleArgs::new(&qkv, gates.each_ref(), [&a_log, &dt_bias], 1, &state, &step);
            result_of::<GatedDeltaRule>(context, args)
        });
    }
}

#[test]
fn a_row_of_a_convolution_is_the_same_bits_at_any_chunk_size() {
    let (tokens, channels) = (70, 85);
    let x = noise(1, tokens * channels);
    for context in &each_tier(3) {
        let (state, weight) =
            (context.state_cache(1, Shape::new(3, channels)).unwrap(), vector(context, 2, 4 * channels));
        assert_any_cut_is_alike(tokens, |at| {
            let (x, step) = (rows(context, &x, channels, &at), state_step(&at));
            result_of::<CausalConv>(context, CausalConvArgs::new(&x, &weight, &state, &step).with_silu(true))
        });
    }
}

#[test]
fn a_row_of_latent_attention_is_the_same_bits_at_any_chunk_size_and_over_stale_nans() {
    let (tokens, widths) = (530, [3 * 40, 3 * 8, 40, 8]);
    let inputs = [0, 1, 2, 3].map(|part| noise(part as u32, tokens * widths[part]));
    for (context, dtype) in each_tier(3).iter().flat_map(|it| [(it, DType::F16), (it, DType::F32)]) {
        let cache = context.kv_cache(dtype, tokens.div_ceil(16), 1, 24, 0).unwrap();
        let (stale, soil) =
            (upload(context, 24, &vec![f32::NAN; tokens * 24]), context.site::<ReshapeAndCache>("soil"));
        let soil = soil.unwrap();
        assert_any_cut_is_alike(tokens, |at| {
            if at.start == 0 {
                soil.call(ReshapeAndCacheArgs::new(&stale, &stale, &cache, &step(0..tokens))).unwrap();
            }
            let [q, rope_q, k, rope_k] = [0, 1, 2, 3].map(|part| rows(context, &inputs[part], widths[part], &at));
            let step = step(at);
            result_of::<LatentAttention>(
                context,
                LatentAttentionArgs::new([&q, &rope_q], [&k, &rope_k], &cache, &step, 1.0),
            )
        });
    }
}

#[test]
fn a_soft_cap_keeps_its_digits_at_every_magnitude() {
    let x: Vec<_> = (-400..120).map(|step| 1.05f32.powi(step)).flat_map(|x| [x, -x]).collect();
    for context in each_tier(1) {
        let found = result_of::<SoftCap>(&context, SoftCapArgs::new(&upload(&context, x.len(), &x), 30.0));
        for (&x, found) in x.iter().zip(found) {
            let expected = 30.0 * (f64::from(x) / 30.0).tanh();
            assert!((f64::from(found) / expected - 1.0).abs() < 1e-6, "{found} for {x}");
        }
    }
}
