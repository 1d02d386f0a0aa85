//! Whole models against the reference, on a card or the simulator.

use opsel::ops::extended::{Scale, ScaleArgs};
use opsel::ops::{
    DType, GatherRows, GatherRowsArgs, GreedyArgmax, GreedyArgmaxArgs, HostWeight, Matmul, MatmulArgs, WeightRole,
};

use super::*;

/// The gate's limit on a prompt's mean error in the reduced class, in nats.
const LIMIT: f32 = 0.25;

/// Each step's log-probs, in the order that the engine gives them.
fn logprobs(device: ContextOptions, model: &str, options: &EngineOptions, work: &[Request]) -> Vec<Vec<f32>> {
    let context = Context::open(&device).unwrap();
    assert_ne!(context.info().platform, Platform::Mock);
    let mut steps = Vec::new();
    let mut engine = Engine::load(&context, &fixture(model), options, work).unwrap();
    engine.generate(work, |token| steps.push(token.logprobs.as_ref().unwrap().to_vec())).unwrap();
    context.close().unwrap();
    steps
}

/// Holds every step, and not only their mean, to the limit: a wrong key at one position must show.
#[track_caller]
fn assert_matches_the_reference(device: ContextOptions, model: &str, chunk: usize, lengths: &[(u32, u32)]) {
    let ids = |count: u32| (0..count).map(|index| (count + index * index * 7 + index * 31) % 320).collect();
    let request = |&(prompt, steps)| Request::forced(ids(prompt), ids(steps)).with_logprobs(true);
    let work: Vec<_> = lengths.iter().map(request).collect();
    let options = EngineOptions::default().prefill_chunk(chunk);
    let _turn = take_turn();
    let [expected, found] =
        [ContextOptions::new("reference"), device].map(|device| logprobs(device, model, &options, &work));
    assert_eq!(found.len() as u32, lengths.iter().map(|(_, steps)| steps).sum::<u32>());
    for (step, (expected, found)) in expected.iter().zip(&found).enumerate() {
        let mut best: Vec<_> = expected.iter().zip(found).collect();
        best.sort_by(|a, b| b.0.total_cmp(a.0));
        let error = best[..5].iter().map(|&(expected, found)| (expected - found).abs()).sum::<f32>() / 5.0;
        assert!(error <= LIMIT, "{model}, step {step}: {error} nats");
    }
}

fn strict() -> ContextOptions {
    ContextOptions::new("tenstorrent").strict(true)
}

/// The lanes record the gates with default options.
#[test]
#[ignore = "needs a card or the simulator"]
fn the_gate_passes_eagerly_and_with_bfp8_weights() {
    for (model, option) in [("tiny-mistral", "--no-replay"), ("tiny-mistral-no-window", "--device-opt weights=bfp8")] {
        expect_exit(&mut opsel(&format!("gate {model} --goldens ../goldens/{model} {option}")), 0, "");
    }
}

#[test]
#[ignore = "needs a card or the simulator"]
fn decoding_is_right_at_every_position_across_two_blocks_with_a_window() {
    assert_matches_the_reference(strict(), "tiny-mistral", 512, &[(1, 74)]);
}

#[test]
#[ignore = "needs a card or the simulator"]
fn a_ragged_batch_in_chunks_is_right_with_packed_and_with_tied_weights() {
    for model in ["tiny-mistral-4bit", "tiny-llama"] {
        assert_matches_the_reference(strict(), model, 50, &[(3, 7), (110, 3), (31, 4)]);
    }
}

#[test]
#[ignore = "needs a card or the simulator"]
fn a_fallback_reads_and_writes_what_the_providers_use() {
    for op in ["ReshapeAndCache", "PagedAttention", "RopeCosSinCache", "GreedyArgmax"] {
        let device = ContextOptions::new("tenstorrent").disable(format!("{op}:*"));
        assert_matches_the_reference(device, "tiny-mistral", 512, &[(31, 3)]);
    }
}

#[test]
#[ignore = "needs a card or the simulator"]
fn replay_is_right_across_the_edge_of_a_bucket() {
    // The fifth block doubles the plan, and splits attention between two cores.
    assert_matches_the_reference(strict(), "tiny-mistral-no-window", 512, &[(122, 12)]);
}

#[test]
#[ignore = "needs a card or the simulator"]
fn a_replay_leaves_alone_what_was_uploaded_after_its_recording() {
    let _turn = take_turn();
    let (context, work) = (open(), [Request::forced(vec![7], vec![9; 3])]);
    let mut engine = Engine::load(&context, &fixture("tiny-mistral"), &EngineOptions::default(), &work).unwrap();
    engine.generate(&work, |_| ()).unwrap();

    // One tile each, so that they take every gap in the chip's memory.
    let ones = HostTensor::from_f32(Shape::new(32, 32), vec![1.0; 1024]).unwrap();
    let later: Vec<_> = (0..64).map(|_| context.upload(&ones).unwrap()).collect();
    engine.generate(&work, |_| ()).unwrap();
    assert_eq!(context.stats().replayed_steps, 5);
    assert!(later.iter().all(|tensor| context.download(tensor).unwrap().floats() == ones.floats()));
}

#[test]
#[ignore = "needs a card or the simulator"]
fn a_decoding_step_is_one_trace_a_few_small_writes_and_a_read_of_its_id() {
    const TOKENS: u64 = 44;
    let _turn = take_turn();
    for (model, rope) in
        [("tiny-mistral", RopePath::Cache), ("tiny-mistral", RopePath::Direct), ("tiny-qwen3", RopePath::Cache)]
    {
        // It crosses into a second block, and with a window then leaves the first behind.
        let (context, work) = (open(), [Request::forced(vec![7], vec![9; TOKENS as usize])]);
        let options = EngineOptions::default().rope(rope);
        let mut engine = Engine::load(&context, &fixture(model), &options, &work).unwrap();
        let mut steps = Vec::new();
        engine.generate(&work, |_| steps.push(context.stats().device_counters)).unwrap();
        assert!(steps[0]["last_step_launches"] > 2 * steps[0]["programs_in_a_layer"], "{:?}", steps[0]);
        for step in &steps[1..] {
            let counts =
                ["traces", "launches", "writes", "bytes_read"].map(|name| step[format!("last_step_{name}").as_str()]);
            assert_eq!(counts, [1, 0, 4, 4], "{model}: {step:?}");
            assert!(step["last_step_bytes_written"] < if rope == RopePath::Cache { 1 << 10 } else { 5 << 10 });
            assert_eq!([step["programs"], step["programs_in_a_layer"]], [steps[0]["programs"], 9]);
        }
        let stats = context.stats();
        assert_eq!([stats.replayed_steps, stats.bytes_to_host], [TOKENS - 1, TOKENS * size_of::<u32>() as u64]);
        context.close().unwrap();
    }
}

#[test]
#[ignore = "needs a card or the simulator"]
fn steps_run_eagerly_when_asked_to_and_under_slow_dispatch() {
    let run = "run tiny-mistral --prompt-ids 7 --max-tokens 3 --ignore-eos --strict";
    let replayed = |command: &mut Command| report(command)["stats"]["replayed_steps"].take();
    assert_eq!(replayed(&mut opsel(run)), 2);
    assert_eq!(replayed(opsel(run).arg("--no-replay")), 0);
    assert_eq!(replayed(opsel(run).env("TT_METAL_SLOW_DISPATCH_MODE", "1")), 0);
}

#[test]
#[ignore = "needs a card or the simulator"]
fn logits_keep_the_bits_that_bf16_would_lose() {
    const INPUTS: usize = 768;
    let _turn = take_turn();
    let context = open();
    let x = context.upload(&HostTensor::from_f32(Shape::new(1, INPUTS), vec![1.0; INPUTS]).unwrap()).unwrap();
    // The terms lie apart, since the matrix unit rounds each 8 neighbouring products to the largest of them.
    let row = |small: f32| [small].into_iter().chain([0.0; 39]).chain([1024.0]).chain([0.0; INPUTS - 41]);
    let table = HostTensor::from_floats(Shape::new(2, INPUTS), DType::BF16, row(0.25).chain(row(0.5))).unwrap();
    let head = context.weight(HostWeight::Dense(table), WeightRole::Matmul).unwrap();

    let logits = context.site::<Matmul>("head").unwrap().call(MatmulArgs::new(&x, &head).for_logits()).unwrap();
    let halved = context.site::<Scale>("scale").unwrap().call(ScaleArgs::new(&logits, 0.5)).unwrap();
    let best = context.site::<GreedyArgmax>("argmax").unwrap().call(GreedyArgmaxArgs::new(&halved)).unwrap();
    assert_eq!(*context.download(&halved).unwrap().floats(), [512.125, 512.25]);
    assert_eq!(context.stats().bytes_to_host, 8);
    assert_eq!(context.download(&best).unwrap().ids().unwrap(), [1]);
    // Any other op takes them too.
    let copy = context.site::<GatherRows>("rows").unwrap().call(GatherRowsArgs::new(&halved, &[0, 0])).unwrap();
    assert_eq!(*context.download(&copy).unwrap().floats(), [512.0; 4]);
}
