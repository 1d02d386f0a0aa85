//! An engine that outlives its requests: what they share, and what stays each one's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opsel_models::{Capacity, Checkpoint, Constraint, Engine, EngineOptions, Event, Request};
use opsel_ops::{Error, Result};

use crate::engine::prompt;
use crate::{fixture, fixture_config, fixture_weights, in_memory, reference};

fn engine(checkpoint: &Checkpoint, capacity: Capacity<'_>) -> Engine {
    Engine::load(&reference(), checkpoint, &EngineOptions::default(), capacity).unwrap()
}

/// Runs `requests` to their ends, and returns all events.
fn run(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Event> {
    for request in requests {
        engine.submit(request).unwrap();
    }
    std::iter::from_fn(|| (!engine.is_idle()).then(|| engine.step().unwrap())).flatten().collect()
}

fn reused(events: &[Event]) -> Vec<usize> {
    events
        .iter()
        .filter_map(|event| if let Event::Started { reused_tokens, .. } = event { Some(*reused_tokens) } else { None })
        .collect()
}

fn tokens(events: &[Event], request: usize) -> Vec<u32> {
    let own = |event: &Event| {
        if let Event::Token(token) = event { (token.request == request).then_some(token.id) } else { None }
    };
    events.iter().filter_map(own).collect()
}

fn failures(events: &[Event]) -> Vec<(usize, String)> {
    events
        .iter()
        .filter_map(|event| {
            if let Event::Failed { request, error } = event { Some((*request, error.to_string())) } else { None }
        })
        .collect()
}

#[test]
fn requests_share_whole_blocks_even_when_they_arrive_together_but_never_across_salts() {
    let mut engine = engine(&fixture("tiny-llama"), Capacity::new(100));
    let ending = |last: u32| Request::new([prompt(0, 40), vec![last]].concat(), 2);
    assert_eq!(reused(&run(&mut engine, [ending(1), ending(2), ending(3)])), [0, 32, 32]);
    let salted = ["a", "b", "a"].map(|salt| ending(1).with_salt(salt));
    assert_eq!(reused(&run(&mut engine, salted)), [0, 0, 32]);
    // The last token is fed in any case, for its logits, and a prompt that is scored needs those of every token.
    assert_eq!(reused(&run(&mut engine, [Request::new(prompt(0, 32), 1), ending(1).with_prompt_scores(0)])), [16, 0]);
}

#[test]
fn a_dry_pool_preempts_the_youngest_which_then_goes_on_as_it_would_have() {
    let requests = [0, 1].map(|seed| Request::new(prompt(seed, 30), 20));
    let (checkpoint, capacity) = (fixture("tiny-llama"), Capacity::new(64));
    let (mut roomy, mut tight) = (engine(&checkpoint, capacity), engine(&checkpoint, capacity.kv_tokens(64)));
    let (expected, found) = (run(&mut roomy, requests.clone()), run(&mut tight, requests));
    assert_eq!([0, 1].map(|request| tokens(&found, request)), [0, 1].map(|request| tokens(&expected, request)));
    assert_eq!([roomy.usage().preemptions, tight.usage().preemptions], [0, 1]);
    assert!(matches!(
        found.iter().find(|it| matches!(it, Event::Finished { .. })),
        Some(Event::Finished { request: 0, .. })
    ));
}

#[test]
fn a_request_that_cannot_fit_is_refused_and_a_cancelled_one_frees_its_blocks_at_once() {
    let mut engine = engine(&fixture("tiny-llama"), Capacity::new(100).kv_tokens(48));
    assert_eq!(engine.positions(), 48);
    assert!(engine.submit(Request::new(prompt(0, 40), 10)).unwrap_err().to_string().contains("49 positions"));
    let id = engine.submit(Request::new(prompt(0, 40), 9)).unwrap();
    engine.step().unwrap();
    assert_eq!(engine.occupancy().kv_blocks_used, 3);
    assert!(engine.cancel(id) && !engine.cancel(id) && engine.is_idle());
    assert_eq!((engine.occupancy().kv_blocks_used, engine.occupancy().kv_blocks_cached), (0, 2));
}

#[test]
fn a_row_that_is_not_finite_ends_only_its_own_request_and_is_not_reused() {
    let mut weights = fixture_weights("tiny-mistral-no-window").to_vec();
    let (header, metadata) = safetensors::SafeTensors::read_metadata(&weights).unwrap();
    let table = metadata.info("model.embed_tokens.weight").unwrap();
    let row = 8 + header + table.data_offsets.0 + 319 * table.shape[1] * 2;
    weights[row..row + 2].fill(0xff);
    let checkpoint = in_memory(&fixture_config("tiny-mistral-no-window"), weights.leak()).unwrap();
    let (good, bad) = (Request::new(vec![5; 20], 6), Request::new([vec![319], vec![5; 20]].concat(), 6));

    let mut engine = engine(&checkpoint, Capacity::new(64));
    let events = run(&mut engine, [good.clone(), bad.clone()]);
    assert!(matches!(&failures(&events)[..], [(1, error)] if error.contains("not finite")), "{events:?}");
    assert_eq!(tokens(&events, 0), tokens(&run(&mut engine, [good]), 2));
    assert_eq!(reused(&run(&mut engine, [bad])), [0]);
}

/// Allows only token 9 once it is ready, and refuses to go on after it if it is `broken`.
struct OnlyNine {
    is_ready: Arc<AtomicBool>,
    broken: bool,
}

impl Constraint for OnlyNine {
    fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    fn apply(&self, logits: &mut [f32]) -> Result<()> {
        logits.iter_mut().enumerate().filter(|(id, _)| *id != 9).for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&self, _: u32) -> Result<()> {
        if self.broken { Err(Error::input("the grammar is too costly")) } else { Ok(()) }
    }
}

#[test]
fn a_constraint_that_is_slow_or_fails_holds_up_nobody_else() {
    let (mut engine, is_ready) = (engine(&fixture("tiny-llama"), Capacity::new(64)), Arc::new(AtomicBool::new(false)));
    for broken in [false, true] {
        engine
            .submit(Request::new(prompt(0, 5), 3).with_constraint(OnlyNine { is_ready: is_ready.clone(), broken }))
            .unwrap();
    }
    engine.submit(Request::new(prompt(1, 5), 3)).unwrap();
    let events: Vec<_> = (0..5).flat_map(|_| engine.step().unwrap()).collect();
    assert_eq!([0, 1, 2].map(|request| tokens(&events, request).len()), [0, 0, 3]);
    is_ready.store(true, Ordering::Relaxed);
    let events = run(&mut engine, []);
    assert_eq!(
        (tokens(&events, 0), failures(&events)),
        (vec![9; 3], vec![(1, "the grammar is too costly".to_owned())])
    );
}

#[test]
fn a_prompts_scores_are_the_logprobs_that_generation_gives() {
    let mut engine = engine(&fixture("tiny-llama"), Capacity::new(64));
    let (text, mut expected, mut found) = (prompt(0, 12), Vec::new(), Vec::new());
    let forced = Request::forced(text[..1].to_vec(), text[1..].to_vec()).with_logprobs(true);
    let note = |it: &opsel_models::Token| {
        expected.push((it.id, it.logprobs.as_ref().unwrap()[it.id as usize], it.top_logprobs(2)))
    };
    engine.generate(&[forced], note).unwrap();
    engine.score(Request::new(text, 0).with_prompt_scores(2), |it| found.push((it.id, it.logprob, it.top))).unwrap();
    assert_eq!(found, expected);
}
