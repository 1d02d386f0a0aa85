//! Random traffic through the scheduler and the memory, on a make-believe model that checks every read.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::*;
use crate::engine::memory::Paging;
use crate::{ModelSpec, OpCounts, Request};

const VOCABULARY: u64 = 3;
const POSITIONS: usize = 60;

/// Stands for all that a model has computed of a sequence up to some token.
type Digest = u64;

fn fold(digest: Digest, token: u32, rope_switch: usize) -> Digest {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((digest, token, rope_switch))
}

/// Keeps each token's digest in its KV slots and state slots. A token's digest follows from all that it can see.
struct Model {
    layout: Layout,
    slots: HashMap<(usize, usize), Digest>,
    states: HashMap<u32, Digest>,
}

impl Model {
    fn run(&mut self, Pass { step, rope_switch, .. }: &Pass) -> Vec<u32> {
        let mut digests = Vec::new();
        for sequence in step.sequences() {
            let slots = step.max_state_slot().map(|_| sequence.state());
            let mut state = slots.and_then(|slots| slots.from).map_or(0, |slot| self.states[&slot]);
            for (row, position) in sequence.rows().zip(sequence.positions()) {
                let mut digest = state;
                let slot = |group, at| (group, sequence.block_table(group).slot(at, step.block_size()));
                for (group, (paging, blocks)) in self.layout.groups.iter().enumerate() {
                    assert!((step.max_block(group).unwrap() as usize) < *blocks);
                    let seen = paging.window.map_or(0, |window| (position + 1).saturating_sub(window))..position;
                    digest = seen.fold(digest, |digest, at| digest.rotate_left(7) ^ self.slots[&slot(group, at)]);
                }
                digest = fold(digest, step.tokens()[row], *rope_switch);
                self.slots.extend((0..step.kv_groups()).map(|group| (slot(group, position), digest)));
                state = if slots.is_some() { digest } else { 0 };
                digests.push(digest);
            }
            self.states.extend(slots.map(|slots| (slots.to, state)));
        }
        step.logit_rows().iter().map(|&row| (digests[row as usize] % VOCABULARY) as u32).collect()
    }
}

/// What a fresh pass over all of a sequence's tokens gives, token by token.
fn alone(layout: &Layout, switches: &[usize], prompt: &[u32], count: usize) -> Vec<u32> {
    let (mut tokens, mut digests, mut last_switch) = (prompt.to_vec(), Vec::<Digest>::new(), 0);
    for _ in 0..count {
        let switch = switches.iter().copied().rfind(|&switch| switch < tokens.len()).unwrap_or(0);
        if mem::replace(&mut last_switch, switch) != switch {
            digests.clear();
        }
        for position in digests.len()..tokens.len() {
            let state = digests.last().copied().filter(|_| layout.state_slots > 0).unwrap_or(0);
            let seen = layout.groups.iter().flat_map(|(paging, _)| {
                &digests[paging.window.map_or(0, |window| (position + 1).saturating_sub(window))..]
            });
            digests.push(fold(seen.fold(state, |digest, seen| digest.rotate_left(7) ^ seen), tokens[position], switch));
        }
        tokens.push((digests[tokens.len() - 1] % VOCABULARY) as u32);
    }
    tokens.split_off(prompt.len())
}

fn random_engine(rng: &mut impl Rng) -> (Policy, Layout, Vec<usize>) {
    let policy = Policy {
        prefill_chunk: rng.random_range(1..30),
        max_batch: rng.random_range(1..7),
        prefill_first: rng.random_ratio(1, 5),
        prefix_cache: rng.random_ratio(4, 5),
        speculate: rng.random_range(0..8),
        share_chunks: rng.random(),
    };
    let (block_size, groups) = (rng.random_range(1..9), rng.random_range(0..3));
    let group = |_| {
        let paging = Paging { block_size, window: rng.random::<bool>().then(|| rng.random_range(1..20)) };
        (paging, paging.peak_blocks(POSITIONS, 1) + rng.random_range(0..12))
    };
    let groups: Vec<_> = (0..groups).map(group).collect();
    let state_slots = if groups.is_empty() || rng.random_ratio(1, 3) { 2 * policy.max_batch } else { 0 };
    let switches = [rng.random_range(5..25), rng.random_range(25..50)].into_iter().filter(|_| rng.random_ratio(1, 5));
    (policy, Layout { block_size, groups, state_slots }, switches.collect())
}

#[test]
fn every_request_gets_its_own_tokens_nothing_leaks_and_nobody_starves() {
    let (spec, mut total) = (ModelSpec::new(VOCABULARY as usize, POSITIONS, Vec::new(), OpCounts::default()), [0; 4]);
    for seed in 0..1500 {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let (policy, layout, switches) = random_engine(&mut rng);
        let mut scheduler = Scheduler::new(policy, &layout, &switches, Usage::default());
        let mut model = Model { layout: layout.clone(), slots: HashMap::new(), states: HashMap::new() };
        let (mut expected, mut texts) = (BTreeMap::<usize, Vec<u32>>::new(), vec![Vec::new()]);
        // The oldest request, and the passes that it has had to wait.
        let mut oldest = (None, 0);
        for id in 0.. {
            if id < 200 && rng.random_ratio(1, 5) {
                let earlier = &texts[rng.random_range(0..texts.len())];
                let mut prompt = earlier[..rng.random_range(0..=earlier.len().min(35))].to_vec();
                prompt.extend((0..rng.random_range(1..8)).map(|_| rng.random_range(0..VOCABULARY as u32)));
                let tokens = alone(&layout, &switches, &prompt, rng.random_range(0..18));
                texts.push([&prompt[..], &tokens].concat());
                scheduler.submit(Live::new(id, Request::new(prompt, tokens.len()), &spec));
                expected.insert(id, tokens);
            } else if id < 200 && rng.random_ratio(1, 3) {
                let victim = rng.random_range(id.saturating_sub(40)..=id);
                assert_eq!(scheduler.cancel(victim), expected.remove(&victim).is_some(), "seed {seed}");
            } else if id >= 200 && scheduler.is_idle() {
                break;
            } else if let Some(pass) = scheduler.plan().unwrap() {
                let ids = model.run(&pass);
                assert!(scheduler.absorb(|row| Row { argmax: ids[row], logits: &[] }).is_empty());
                let first = expected.keys().next().copied();
                oldest = (first, if oldest.0 == first { oldest.1 + 1 } else { 0 });
                assert!(policy.prefill_first || oldest.1 < 9 * POSITIONS, "seed {seed}: request {first:?} starves");
            } else {
                assert!(scheduler.running.is_empty() && scheduler.waiting.is_empty(), "seed {seed}: nothing can run");
            }
            for event in scheduler.take_events() {
                match event {
                    Event::Token(token) => {
                        assert_eq!(token.id, expected.get_mut(&token.request).unwrap().remove(0), "seed {seed}");
                    }
                    Event::Finished { request, .. } => assert_eq!(expected.remove(&request), Some(Vec::new())),
                    other => assert!(matches!(other, Event::Started { .. }), "seed {seed}: {other:?}"),
                }
            }
            assert!(id < 100_000, "seed {seed}: the requests never end");
        }
        assert!(expected.is_empty() && scheduler.memory.has_no_leftovers(), "seed {seed}");
        let Usage { reused_tokens, preemptions, drafted_tokens, accepted_tokens, .. } = scheduler.usage();
        let counts = [reused_tokens, preemptions, accepted_tokens, drafted_tokens - accepted_tokens];
        total.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    assert!(total.iter().all(|&count| count > 1000), "the traffic is too tame: {total:?}");
}
