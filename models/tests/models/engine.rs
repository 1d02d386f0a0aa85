//! Scheduling must never change a sequence's numbers, and must keep its memory bounded.

use opsel_models::{
    Architecture, Attention, Checkpoint, Engine, EngineOptions, FinishReason, KvSpec, Linear, Loader, Model, ModelSpec,
    OpCounts, Request, RopePath, Sampling, Token, TokenEmbedding, register_architecture,
};
use opsel_ops::{Error, ErrorKind, GatherRows, GatherRowsArgs, KvCache, Result, Site, Step, Tensor};
use proptest::prelude::*;
use serde_json::json;

use crate::{fixture, fixture_config, fixture_weights, in_memory, json, reference, seeded, with};

pub(crate) fn prompt(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| (seed * 101 + index * index * 7 + index * 31) % 320).collect()
}

/// Each request's tokens, with the bits of their log-probs.
fn bits(checkpoint: &Checkpoint, options: &EngineOptions, requests: &[Request]) -> Vec<Vec<(u32, Vec<u32>)>> {
    let mut engine = Engine::load(&reference(), checkpoint, options, requests).unwrap();
    let mut outputs = vec![Vec::new(); requests.len()];
    let record = |token: &Token| {
        let logprobs = token.logprobs.as_ref().unwrap().iter().map(|logprob| logprob.to_bits());
        outputs[token.request].push((token.id, logprobs.collect()));
    };
    engine.generate(requests, record).unwrap();
    outputs
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_prompt_gives_the_same_bits_alone_in_any_batch_and_at_any_chunk_size(
        name in proptest::sample::select(&["tiny-mistral", "tiny-mistral-4bit", "tiny-qwen3"]),
        shapes in proptest::collection::vec((1..50_usize, 0..10_usize, any::<bool>()), 1..6),
        chunk in 1..40_usize,
        max_batch in 1..6_usize,
        prefill_first: bool,
    ) {
        let request = |(seed, &(len, max_tokens, sampled))| {
            let request = Request::new(prompt(seed, len), max_tokens).with_logprobs(true);
            if sampled { request.with_sampling(Sampling::new(1.5, 0.9, seed.into()).unwrap()) } else { request }
        };
        let (checkpoint, requests) = (fixture(name), (0..).zip(&shapes).map(request).collect::<Vec<_>>());
        let alone: Vec<_> = requests.chunks(1).flat_map(|one| bits(&checkpoint, &EngineOptions::default(), one)).collect();
        prop_assert!(alone.iter().zip(&shapes).all(|(tokens, shape)| tokens.len() == shape.1));
        let options = EngineOptions::default().prefill_chunk(chunk).max_batch(max_batch).prefill_first(prefill_first);
        prop_assert!(bits(&checkpoint, &options, &requests) == alone);
    }
}

#[test]
fn the_peak_of_blocks_is_flat_over_20000_tokens_with_a_window() {
    let config = with(fixture_config("tiny-mistral-32-layers"), json!({"num_hidden_layers": 1, "sliding_window": 40}));
    let checkpoint = in_memory(&config, fixture_weights("tiny-mistral-32-layers")).unwrap();
    let requests = [Request::new(prompt(0, 1), 20_000)];
    let mut engine = Engine::load(&reference(), &checkpoint, &EngineOptions::default(), &requests).unwrap();
    let mut batch = engine.start(&requests).unwrap();
    let peaks: Vec<_> = std::iter::from_fn(|| batch.step().unwrap().map(|_| batch.usage().peak_kv_blocks)).collect();
    // 40 tokens lie in at most 4 blocks of 16.
    assert_eq!((peaks.len(), peaks[64], peaks[19_999]), (20_000, 4, 4));
}

#[test]
fn a_long_prompt_holds_only_its_window_and_a_chunk() {
    let requests = [Request::new(prompt(0, 640), 1)];
    let peak = |name| {
        let options = EngineOptions::default().prefill_chunk(64);
        let mut engine = Engine::load(&reference(), &fixture(name), &options, &requests).unwrap();
        engine.generate(&requests, |_| {}).unwrap();
        engine.usage().peak_kv_blocks
    };
    assert_eq!([peak("tiny-mistral"), peak("tiny-mistral-no-window")], [1 + 4, 40]);
}

#[test]
fn sequences_start_and_finish_on_their_own() {
    let requests = [(3, 2), (9, 3), (1, 2)].map(|(len, max_tokens)| Request::new(prompt(0, len), max_tokens));
    let options = EngineOptions::default().prefill_chunk(4).max_batch(2);
    let mut engine = Engine::load(&reference(), &fixture("tiny-llama"), &options, &requests).unwrap();
    let mut batch = engine.start(&requests).unwrap();
    let yielded = |tokens: Vec<Token>| tokens.iter().map(|token| token.request).collect();
    let passes: Vec<Vec<usize>> = std::iter::from_fn(|| batch.step().unwrap().map(yielded)).collect();
    assert_eq!(passes, [vec![0], vec![0], vec![1], vec![1, 2], vec![1, 2]]);
}

#[test]
fn forced_tokens_are_fed_and_the_devices_choice_is_reported() {
    let golden = &json("goldens/tiny-mistral/goldens.json")["prompts"][0];
    let ids = |key: &str| serde_json::from_value::<Vec<u32>>(golden[key].clone()).unwrap();
    let (prompt, oracle) = (ids("prompt_ids"), ids("token_ids"));
    // The oracle's prompt, but with its last two tokens forced, so the oracle's tokens follow only if they were fed.
    let (start, end) = prompt.split_at(prompt.len() - 2);
    let forced = [end, &oracle[..15], &[0]].concat();
    let requests = [Request::forced(start.to_vec(), forced.clone())];
    let mut engine =
        Engine::load(&reference(), &fixture("tiny-mistral"), &EngineOptions::default(), &requests).unwrap();
    let mut choices = Vec::new();
    let completions = engine.generate(&requests, |token| choices.push(token.argmax)).unwrap();
    assert_eq!(completions[0].token_ids, forced);
    assert_ne!(choices[..2], *end);
    assert_eq!(choices[2..], oracle);
}

#[test]
fn the_declared_counts_and_bytes_are_those_of_the_run_on_either_rope_path() {
    for name in ["tiny-mistral", "tiny-qwen3"] {
        for rope in [RopePath::Cache, RopePath::Direct] {
            let requests = [Request::new(prompt(0, 20), 3), Request::new(prompt(1, 2), 2).with_logprobs(true)];
            let (context, options) = (reference(), EngineOptions::default().rope(rope).prefill_chunk(8).max_batch(1));
            let mut engine = Engine::load(&context, &fixture(name), &options, &requests).unwrap();
            engine.generate(&requests, |_| {}).unwrap();

            let (usage, stats) = (engine.usage(), context.stats());
            assert_eq!((usage.forward_passes, usage.logits_passes), (7, 5));
            assert_eq!([usage.bytes_requested, stats.bytes_to_host], [5 * 4 + 2 * 320 * 4; 2]);
            let declared = engine.op_counts().alternatives().flatten();
            let declared: Vec<_> = declared.map(|(&op, count)| (op, count.total(&usage))).collect();
            assert_eq!(declared, stats.ops.iter().map(|row| (row.op, row.selections)).collect::<Vec<_>>());
        }
    }
}

#[test]
fn generation_ends_where_the_positions_do() {
    let config = with(fixture_config("tiny-llama"), json!({"max_position_embeddings": 6}));
    let checkpoint = in_memory(&config, fixture_weights("tiny-llama")).unwrap();
    let requests = [4, 6].map(|len| Request::new(prompt(0, len), usize::MAX));
    let mut engine = Engine::load(&reference(), &checkpoint, &EngineOptions::default(), &requests).unwrap();
    let completions = engine.generate(&requests, |_| {}).unwrap();
    let ends: Vec<_> = completions.iter().map(|done| (done.token_ids.len(), done.finish_reason)).collect();
    assert_eq!(ends, [(3, FinishReason::Length), (1, FinishReason::Length)]);
}

#[test]
fn an_engine_takes_more_work_of_the_same_size_even_after_an_abandoned_batch() {
    let one = [Request::new(prompt(0, 30), 3)];
    let mut engine = Engine::load(&reference(), &fixture("tiny-llama"), &EngineOptions::default(), &one).unwrap();
    let expected = engine.generate(&one, |_| {}).unwrap();
    engine.start(&one).unwrap().step().unwrap();
    let three = engine.generate(&vec![one[0].clone(); 3], |_| {}).unwrap();
    assert_eq!(three, vec![expected[0].clone(); 3]);
    assert_eq!(engine.usage().peak_kv_blocks, 2);

    let error = engine.generate(&[Request::new(prompt(0, 30), 4)], |_| {}).unwrap_err();
    assert!(error.to_string().contains("larger than the work"), "{error}");
}

#[test]
fn work_made_beside_the_load_is_checked_too() {
    let (checkpoint, options) = (fixture("tiny-llama"), EngineOptions::default());
    let refusal = |work| Engine::load_while(&reference(), &checkpoint, &options, || work).err().unwrap();
    assert_eq!(refusal(Err(Error::input("no tokenizer"))).to_string(), "no tokenizer");
    let error = refusal(Ok(vec![Request::new(vec![320], 1)]));
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains("token id 320"), "{error}");
}

/// Two bare attention layers over the tiny Llama's embedding: one with a window of 5, and one that sees everything.
#[derive(PartialEq)]
struct LocalAndGlobal;

struct LocalAndGlobalModel(TokenEmbedding, [Attention; 2], Site<GatherRows>, Linear);

register_architecture!("LocalAndGlobal", "local_and_global", |_| Ok(LocalAndGlobal));

impl Architecture for LocalAndGlobal {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(
            320,
            1000,
            vec![KvSpec::new(2, 64).with_window(Some(5)), KvSpec::new(4, 32)],
            OpCounts::default(),
        )
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        Ok(Box::new(LocalAndGlobalModel(
            loader.embedding("embed", "model.embed_tokens", 128)?,
            [loader.attention("local", 0)?, loader.attention("global", 1)?],
            loader.site("rows")?,
            loader.linear("head", "model.embed_tokens", 128, 320)?,
        )))
    }
}

impl Model for LocalAndGlobalModel {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let Self(embedding, layers, gather, head) = self;
        let attend = |x: Tensor, (layer, cache): (&Attention, _)| layer.forward(&x, &x, &x, cache, step);
        let x = layers.iter().zip(caches).try_fold(embedding.forward(step)?, attend)?;
        let logits = || head.forward(&gather.call(GatherRowsArgs::new(&x, step.logit_rows()))?);
        (!step.logit_rows().is_empty()).then(logits).transpose()
    }
}

#[test]
fn local_and_global_layers_page_apart() {
    let checkpoint = in_memory(&json!({"model_type": "local_and_global"}), fixture_weights("tiny-llama")).unwrap();
    let requests = [Request::new(prompt(0, 157), 4).with_logprobs(true)];
    let chunked = EngineOptions::default().prefill_chunk(4);
    assert!(bits(&checkpoint, &chunked, &requests) == bits(&checkpoint, &EngineOptions::default(), &requests));

    let mut engine = Engine::load(&reference(), &checkpoint, &chunked, &requests).unwrap();
    engine.generate(&requests, |_| {}).unwrap();
    assert_eq!(engine.usage().peak_kv_blocks, 2 + 10);
}
