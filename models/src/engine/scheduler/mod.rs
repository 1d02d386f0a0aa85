//! Decides which sequences run how many tokens next, who waits, and who is preempted. It knows no device.
//!
//! Age decides everything. Requests start in the order of their ids, and when the pools run dry the youngest gives up its
//! memory, so the oldest always finishes.

mod live;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem;

use opsel_ops::{Result, Sequence, Step};
use serde::{Deserialize, Serialize};

use super::memory::{Held, Key, Layout, Memory, Place, Prefix};
use super::{Event, FinishReason, Occupancy, Usage};
use live::End;
pub(super) use live::{Live, Row};

/// Shorter prompts are read one after another, which gives the earliest first tokens on average.
const LONG_PROMPT_CHUNKS: usize = 4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Policy {
    pub prefill_chunk: usize,
    pub max_batch: usize,
    pub prefill_first: bool,
    pub share_chunks: bool,
    pub prefix_cache: bool,
    pub speculate: usize,
}

/// A forward pass to run.
pub(super) struct Pass {
    pub step: Step,
    /// The last switch of RoPE's frequencies that its sequences have passed, or 0.
    pub rope_switch: usize,
    /// Whether the logits must come to the host, beside the ids.
    pub needs_logits: bool,
}

struct Running {
    live: Box<Live>,
    held: Held,
    rope_switch: usize,
    /// Where the pass under way takes it, which is where it is if it has no part in that.
    end: usize,
    draft: Vec<u32>,
}

/// A pass as it is put together.
struct Round {
    rope_switch: usize,
    decodes: bool,
    /// Prompt tokens that it can still take.
    budget: usize,
    sequences: Vec<Sequence>,
    needs_logits: bool,
    /// The first block that each prompt in it completes.
    computing: Vec<Key>,
}

pub(super) struct Scheduler {
    policy: Policy,
    memory: Memory,
    /// 0, and then each length past which RoPE has other frequencies.
    rope_switches: Vec<usize>,
    /// The index of the one that the last pass had.
    turn: usize,
    /// Oldest first. Each is older than all that wait.
    running: Vec<Running>,
    waiting: BTreeMap<usize, Box<Live>>,
    events: Vec<Event>,
    usage: Usage,
}

impl Scheduler {
    /// `usage` is what it counts on from.
    pub fn new(policy: Policy, layout: &Layout, rope_switches: &[usize], usage: Usage) -> Self {
        let (memory, rope_switches) = (Memory::new(layout, policy.prefix_cache), [&[0], rope_switches].concat());
        let (running, waiting, events) = Default::default();
        Self { policy, memory, rope_switches, turn: 0, running, waiting, events, usage }
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// Its id must be above all before it, and it must fit the pools by itself.
    pub fn submit(&mut self, live: Live) {
        if live.is_idle() {
            self.events.push(End::Finished(FinishReason::Length).event(live.id));
        } else {
            self.waiting.insert(live.id, Box::new(live));
        }
    }

    pub fn cancel(&mut self, id: usize) -> bool {
        match self.running.binary_search_by_key(&id, |running| running.live.id) {
            Ok(index) => self.memory.free(self.running.remove(index).held),
            Err(_) if self.waiting.remove(&id).is_some() => {}
            Err(_) => {
                let is_its_end = |event: &mut Event| matches!(event, Event::Finished { request, .. } if *request == id);
                return self.events.extract_if(.., is_its_end).count() > 0;
            }
        }
        true
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        mem::take(&mut self.events)
    }

    /// Its own counts. Those of passes are the runner's.
    pub fn usage(&self) -> Usage {
        Usage { peak_kv_blocks: self.memory.peak_blocks().max(self.usage.peak_kv_blocks), ..self.usage }
    }

    pub fn occupancy(&self) -> Occupancy {
        let [kv_blocks_used, kv_blocks_cached, kv_blocks] = self.memory.blocks();
        Occupancy {
            running: self.running.len(),
            waiting: self.waiting.len(),
            kv_blocks_used,
            kv_blocks_cached,
            kv_blocks,
        }
    }

    /// Sends the youngest running sequence back to wait, with its tokens and its sampler.
    pub fn preempt(&mut self) {
        if let Some(Running { live, held, .. }) = self.running.pop() {
            self.memory.free(held);
            self.waiting.insert(live.id, live);
            self.usage.preemptions += 1;
        }
    }

    /// The next pass, unless nothing can run. A pass has one set of RoPE's frequencies, so sequences on different sides
    /// of a switch take turns.
    pub fn plan(&mut self) -> Result<Option<Pass>> {
        let ways: &[bool] = if self.policy.prefill_first { &[false, true] } else { &[true] };
        for &decodes in ways {
            for _ in 0..self.rope_switches.len() {
                self.turn = (self.turn + 1) % self.rope_switches.len();
                let Round { rope_switch, sequences, needs_logits, .. } =
                    self.fill(self.rope_switches[self.turn], decodes);
                if !sequences.is_empty() {
                    let step = Step::new(sequences, self.memory.block_size())?;
                    return Ok(Some(Pass { step, rope_switch, needs_logits }));
                }
            }
        }
        Ok(None)
    }

    /// Gives the planned pass's rows of logits to their sequences. Returns the places that must be cleared, since a
    /// sequence has left values there that are not finite.
    pub fn absorb<'a>(&mut self, row: impl Fn(usize) -> Row<'a>) -> Vec<Place> {
        let (mut first_row, mut ended, mut spoiled) = (0, Vec::new(), Vec::new());
        self.events.reserve(self.running.len());
        for (index, Running { live, held, end, draft, .. }) in self.running.iter_mut().enumerate() {
            if *end == held.len() {
                continue;
            }
            let (rows, known) = (first_row..first_row + end.saturating_sub(live.next_row), live.tokens.len());
            first_row = rows.end;
            let outcome = live.absorb(rows.map(&row), draft, &mut self.events);
            if !draft.is_empty() {
                let accepted =
                    live.tokens[known..].iter().zip(&*draft).take_while(|(real, guess)| real == guess).count();
                live.drafter.judge(draft.len(), accepted);
                self.usage.drafted_tokens += draft.len() as u64;
                self.usage.accepted_tokens += accepted as u64;
            }
            if !matches!(outcome, Err(End::NotFinite)) {
                self.memory.truncate(held, &live.tokens[..live.next_row.min(*end)], *end);
                *end = held.len();
            }
            ended.extend(outcome.err().map(|why| (index, why)));
        }
        for (gone, (index, why)) in ended.into_iter().enumerate() {
            let Running { live, held, .. } = self.running.remove(index - gone);
            match why {
                End::NotFinite => spoiled.extend(self.memory.discard(held)),
                _ => self.memory.free(held),
            }
            self.events.push(why.event(live.id));
        }
        if self.rope_switches.len() > 1 {
            self.restart_those_past_a_switch();
        }
        spoiled
    }

    /// Their keys were turned by frequencies that no longer hold, and so was all that follows from them.
    fn restart_those_past_a_switch(&mut self) {
        for index in 0..self.running.len() {
            let rope_switch = self.switch_before(self.running[index].live.tokens.len());
            let running = &mut self.running[index];
            if rope_switch != running.rope_switch {
                let fresh =
                    self.memory.fork(self.memory.find(root(&running.live, rope_switch), reusable(&running.live)));
                (running.rope_switch, running.end) = (rope_switch, fresh.len());
                self.memory.free(mem::replace(&mut running.held, fresh));
            }
        }
    }

    fn switch_before(&self, len: usize) -> usize {
        self.rope_switches.iter().copied().filter(|&switch| switch < len).max().unwrap_or(0)
    }

    /// A token for each decoding sequence, and up to a chunk of prompt tokens, oldest prompt first.
    fn fill(&mut self, rope_switch: usize, decodes: bool) -> Round {
        let (budget, sequences) = (self.policy.prefill_chunk, Vec::with_capacity(self.running.len()));
        let mut round = Round { rope_switch, decodes, budget, sequences, needs_logits: false, computing: Vec::new() };
        let (mut index, preemptions) = (0, self.usage.preemptions);
        while index < self.running.len() || (self.usage.preemptions == preemptions && self.admit(&round)) {
            if self.running[index].rope_switch != rope_switch || self.feed(index, &mut round) {
                index += 1;
            } else {
                self.preempt();
            }
        }
        round
    }

    /// Starts the oldest waiting request, if the round and the pools have room for it.
    fn admit(&mut self, round: &Round) -> bool {
        let has_place = round.budget > 0 && self.running.len() < self.policy.max_batch;
        let Some(live) = self.waiting.values().next().filter(|_| has_place) else { return false };
        if self.switch_before(live.tokens.len()) != round.rope_switch {
            return false;
        }
        let found = self.memory.find(root(live, round.rope_switch), reusable(live));
        // By waiting for a pass, it can share what that pass computes.
        if found.unknown.as_ref().is_some_and(|key| round.computing.contains(key)) {
            return false;
        }
        let held = self.memory.fork(found);
        let fits = self.memory.has_room(&held, live.tokens.len(), self.policy.prefill_chunk);
        let Some((_, mut live)) = fits.then(|| self.waiting.pop_first()).flatten() else {
            self.memory.free(held);
            return false;
        };
        if !mem::replace(&mut live.has_started, true) {
            self.usage.reused_tokens += held.len() as u64;
            self.events.push(Event::Started { request: live.id, reused_tokens: held.len() });
        }
        self.running.push(Running { live, end: held.len(), held, rope_switch: round.rope_switch, draft: Vec::new() });
        true
    }

    /// Whether it has a long way to go in its prompt, while a younger prompt could be read.
    fn must_share(&self, index: usize) -> bool {
        let unread = |running: &Running| running.live.tokens.len() - running.held.len();
        let may_admit = !self.waiting.is_empty() && self.running.len() < self.policy.max_batch;
        self.policy.share_chunks
            && unread(&self.running[index]) > self.policy.prefill_chunk.saturating_mul(LONG_PROMPT_CHUNKS)
            && (may_admit || self.running[index + 1..].iter().any(|it| unread(it) > 1 || it.live.generated() == 0))
    }

    /// Gives a running sequence its share of the round, which may be none. False when the pools lack the room.
    fn feed(&mut self, index: usize, round: &mut Round) -> bool {
        // Drafts pay while a pass has few rows, so the sequences share one allowance of them.
        let (speculate, batch) = (self.policy.speculate, self.running.len());
        let share = if self.must_share(index) { round.budget.div_ceil(2) } else { round.budget };
        let Running { live, held, end, draft, .. } = &mut self.running[index];
        let (start, known) = (held.len(), live.tokens.len());
        let is_decoding = start + 1 == known && live.generated() > 0;
        let allowed = if is_decoding { usize::from(round.decodes) } else { share };
        let reach = self.memory.reach(held);
        let stop = (known - usize::from(!live.sampler.is_ready())).min(start.saturating_add(allowed)).min(reach);
        if stop == start {
            return true;
        }
        draft.clear();
        if is_decoding && speculate > 0 {
            let next_switch = self.rope_switches.iter().copied().find(|&switch| switch >= known);
            *draft = live.draft(speculate / batch, speculate);
            draft.truncate(next_switch.map_or(reach, |switch| switch.min(reach)) - known);
        }
        if draft.is_empty() || !self.memory.extend(held, stop + draft.len(), true) {
            draft.clear();
            if !self.memory.extend(held, stop, false) {
                return false;
            }
        }
        *end = stop + draft.len();
        if !is_decoding {
            round.budget -= stop - start;
            round.computing.extend(self.memory.next_key(held, &live.tokens, stop));
        }
        let logits = end.saturating_sub(live.next_row);
        round.needs_logits |= logits > 0 && live.needs_logits();
        let tokens = [&live.tokens[start..stop], draft].concat();
        round.sequences.push(self.memory.address(held, tokens).with_last_logits(logits));
        true
    }
}

fn root(live: &Live, rope_switch: usize) -> Prefix {
    Prefix::Root { salt: live.request.salt.clone(), rope_switch }
}

/// Its tokens before the first whose logits it needs.
fn reusable(live: &Live) -> &[u32] {
    &live.tokens[..live.next_row]
}
