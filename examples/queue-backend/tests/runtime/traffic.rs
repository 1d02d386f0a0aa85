//! Requests that come and go in a small pool must get the very bits that they get alone.

use std::collections::BTreeMap;

use opsel::models::*;
use opsel::ops::*;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

const POSITIONS: usize = 96;
const TABLE: &str = "model.embed_tokens";

/// Over the tiny Llama's embedding: attention with a window, a convolution if `has_state`, and attention over all.
#[derive(PartialEq)]
struct Hybrid {
    has_state: bool,
}

struct Layers {
    embedding: TokenEmbedding,
    attention: [Attention; 2],
    convolution: Option<CausalConvolution>,
    add: Site<Add>,
    rows: Site<GatherRows>,
    head: Linear,
}

register_architecture!("Hybrid", "hybrid", |config: &Config| Ok(Hybrid { has_state: config.flag("state")? }));

impl Architecture for Hybrid {
    fn spec(&self) -> ModelSpec {
        let kv = vec![KvSpec::new(2, 64).with_window(Some(21)), KvSpec::new(4, 32)];
        let state = Vec::from_iter(self.has_state.then_some(Shape::new(3, 128)));
        ModelSpec::new(320, POSITIONS, kv, OpCounts::default()).with_state_layers(state)
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        let taps = loader.stored_matrix(TABLE, Shape::new(320, 128))?.rows(0..4)?.transposed()?;
        Ok(Box::new(Layers {
            embedding: loader.embedding("embed", TABLE, 128)?,
            attention: [loader.attention("local", 0)?, loader.attention("global", 1)?],
            convolution: self.has_state.then(|| loader.causal_conv("conv", &taps, true, 0)).transpose()?,
            add: loader.site("residual")?,
            rows: loader.site("rows")?,
            head: loader.linear("head", TABLE, 128, 320)?,
        }))
    }
}

impl Model for Layers {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let mut x = self.embedding.forward(step)?;
        for (index, (attention, cache)) in self.attention.iter().zip(caches).enumerate() {
            x = self.add.call(AddArgs::new(&x, &attention.forward(&x, &x, &x, cache, step)?))?;
            if let Some(convolution) = self.convolution.as_ref().filter(|_| index == 0) {
                x = self.add.call(AddArgs::new(&x, &convolution.forward(&x, step)?))?;
            }
        }
        let logits = || self.head.forward(&self.rows.call(GatherRowsArgs::logit_rows(&x, step))?);
        (!step.logit_rows().is_empty()).then(logits).transpose()
    }

    fn replay_key(&self, _: &Step) -> Option<u64> {
        Some(0)
    }
}

fn hybrid(has_state: bool) -> Checkpoint {
    let config = format!(r#"{{"model_type": "hybrid", "state": {has_state}}}"#);
    let weights = std::fs::read("../../fixtures/tiny-llama/model.safetensors").unwrap();
    Checkpoint::from_files([("config.json", config.leak().as_bytes()), ("model.safetensors", &*weights.leak())])
        .unwrap()
}

/// The tiny Phi-3 with whole heads that turn by other frequencies past 40 tokens.
fn switching() -> Checkpoint {
    let read = |name: &str| std::fs::read(format!("../../fixtures/tiny-phi3/{name}")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&read("config.json")).unwrap();
    config["original_max_position_embeddings"] = 40.into();
    config["rope_parameters"] = serde_json::json!({
        "rope_type": "longrope", "rope_theta": 10000.0, "short_factor": vec![1.0; 16], "long_factor": vec![3.0; 16],
    });
    let (config, weights) = (config.to_string().leak().as_bytes(), &*read("model.safetensors").leak());
    Checkpoint::from_files([("config.json", config), ("model.safetensors", weights)]).unwrap()
}

/// A token and the bits of its log-probs.
type Bits = (u32, Vec<u32>);

fn bits(token: &Token) -> Bits {
    (token.id, token.logprobs.iter().flatten().map(|logprob| logprob.to_bits()).collect())
}

fn random_request(rng: &mut impl Rng, earlier: &[Vec<u32>]) -> Request {
    let start = &earlier[rng.random_range(0..earlier.len())];
    let mut prompt = start[..start.len().min(rng.random_range(0..70))].to_vec();
    prompt.extend((0..rng.random_range(1..8)).map(|_| rng.random_range(0..320)));
    let request = Request::new(prompt, rng.random_range(0..20)).with_logprobs(true);
    match rng.random_range(0..3) {
        0 => request,
        1 => request.with_penalties(Penalties::default().frequency(0.5).unwrap()),
        _ => request.with_sampling(Sampling::new(4.0, 0.95, rng.random()).unwrap().with_top_k(50)),
    }
}

fn drive(device: &str, checkpoint: &Checkpoint) {
    let open = |replay| Context::open(&ContextOptions::new(device).strict(true).replay(replay)).unwrap();
    let plain = EngineOptions::default().prefix_cache(false);
    let mut alone = Engine::load(&open(false), checkpoint, &plain, Capacity::new(POSITIONS)).unwrap();
    let (context, options) = (open(true), EngineOptions::default().prefill_chunk(23).max_batch(5).speculate(3));
    let mut engine = Engine::load(&context, checkpoint, &options, Capacity::new(POSITIONS).kv_tokens(128)).unwrap();

    let (mut rng, mut texts) = (Xoshiro256PlusPlus::seed_from_u64(21), vec![Vec::new()]);
    let (mut expected, mut submitted) = (BTreeMap::<usize, Vec<Bits>>::new(), 0);
    for _ in 0..5000 {
        if submitted < 120 && rng.random_ratio(1, 4) {
            let (mut request, mut tokens) = (random_request(&mut rng, &texts), Vec::new());
            let ids = alone.generate(&[request.clone()], |token| tokens.push(bits(token))).unwrap().remove(0).token_ids;
            if rng.random_ratio(1, 3) {
                request =
                    request.with_guess(ids.iter().map(|&id| if rng.random_ratio(1, 4) { 7 } else { id }).collect());
            }
            texts.push([request.prompt(), &ids].concat());
            expected.insert(engine.submit(request).unwrap(), tokens);
            submitted += 1;
        } else if rng.random_ratio(1, 8) {
            let victim = rng.random_range(0..=submitted);
            assert_eq!(engine.cancel(victim), expected.remove(&victim).is_some());
        }
        for event in engine.step().unwrap() {
            match event {
                Event::Token(token) => assert!(bits(&token) == expected.get_mut(&token.request).unwrap().remove(0)),
                Event::Finished { request, .. } => assert_eq!(expected.remove(&request), Some(Vec::new())),
                other => assert!(matches!(other, Event::Started { .. }), "{other:?}"),
            }
        }
    }
    assert!(submitted == 120 && expected.is_empty() && engine.is_idle(), "{:?} starve", expected.keys());
    assert_eq!(engine.occupancy().kv_blocks_used, 0);
    let Usage { reused_tokens, preemptions, drafted_tokens, accepted_tokens, .. } = engine.usage();
    let replayed = if device == "queue" { context.stats().replayed_steps } else { 1 };
    let seen = [reused_tokens, preemptions, accepted_tokens, drafted_tokens - accepted_tokens, replayed];
    assert!(!seen.contains(&0), "the traffic is too tame: {seen:?}");
}

#[test]
fn with_windows_every_request_gets_what_it_gets_alone() {
    ["cpu", "queue"].into_iter().for_each(|device| drive(device, &hybrid(false)));
}

#[test]
fn with_state_every_request_gets_what_it_gets_alone() {
    ["cpu", "queue"].into_iter().for_each(|device| drive(device, &hybrid(true)));
}

#[test]
fn across_a_switch_of_rope_every_request_gets_what_it_gets_alone() {
    ["cpu", "queue"].into_iter().for_each(|device| drive(device, &switching()));
}

#[test]
fn with_packed_weights_every_request_gets_what_it_gets_alone() {
    drive("cpu", &Checkpoint::open("../../fixtures/tiny-mistral-4bit").unwrap());
}
