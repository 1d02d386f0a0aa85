//! The gate's third phase: its prompts as a server's traffic, which shares, preempts, cancels and rolls back.
//!
//! Each prompt is two requests. The first is cancelled halfway. The second has the prompt and that half of the oracle's
//! tokens for its prompt, so it reuses the first one's blocks and goes on from there. Every token is thus checked once.

use std::collections::{HashMap, VecDeque};
use std::fmt;

use opsel_models::{Engine, Event, Request, Token};
use opsel_ops::Result;
use serde::{Deserialize, Serialize};

use super::PromptResult;
use super::goldens::GoldenPrompt;
use super::phase::{CHUNK, long_prompt_third, or_unfinished};
use crate::BackendProof;
use crate::prompts::{BATCH, STEPS};

const HALF: usize = STEPS / 2;
/// Tokens in a draft. Every fourth guess is wrong, so some drafts are right and some are not.
const DRAFT: usize = 3;
/// The pool is small, but whether it runs dry depends on the model. So every so many passes preempt in any case.
const PREEMPTING: usize = 7;

/// The gate's prompts as requests that come and go in a small pool.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ServedPhase {
    /// Prompts that are not divergent and whose log-probs are within the limit.
    pub passed: usize,
    /// Each prompt.
    pub results: Vec<PromptResult>,
    /// Whether the device did the work of this phase, and all that came before it.
    pub proof: BackendProof,
    /// What the engine really did.
    pub traffic: Traffic,
}

/// What the served phase put a device through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Prompt tokens that came from another request's blocks. It is `None` when no prompt is longer than a block.
    pub reused_tokens: Option<u64>,
    /// Times that a sequence lost its memory and was computed again.
    pub preemptions: u64,
    /// Requests that were cancelled while they ran.
    pub cancellations: u64,
    /// Drafted tokens that were fed and then taken back.
    pub rolled_back_tokens: u64,
}

impl Traffic {
    /// Each thing that the phase is there to do, and did not.
    pub(crate) fn problems(&self) -> impl Iterator<Item = String> {
        let counts = [
            (self.reused_tokens, "reused"),
            (Some(self.preemptions), "preempted"),
            (Some(self.cancellations), "cancelled"),
            (Some(self.rolled_back_tokens), "rolled back"),
        ];
        counts.into_iter().filter(|(count, _)| *count == Some(0)).map(|(_, what)| format!("nothing was {what}"))
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reused_tokens, preemptions, cancellations, rolled_back_tokens } = self;
        match reused_tokens {
            Some(tokens) => write!(f, "{tokens} tokens reused")?,
            None => write!(f, "no reuse, since no prompt is longer than a block")?,
        }
        write!(f, ", {preemptions} preemptions, {cancellations} cancellations, {rolled_back_tokens} tokens rolled back")
    }
}

/// A prompt's index, and the first of the oracle's tokens that the request generates.
type Half = (usize, usize);

/// Every second prompt has both of its requests at once. The others' second takes the place that the first leaves.
fn is_shared_at_once(index: usize) -> bool {
    index % 2 == 1
}

fn request(prompts: &[GoldenPrompt], (index, from): Half) -> Request {
    let (golden, (given, forced)) = (&prompts[index], prompts[index].token_ids.split_at(from));
    let guess = forced.iter().zip(0..).map(|(&id, at)| if at % 4 == 2 { u32::from(id == 0) } else { id });
    // Some never draft, so that there are plain decoding steps for a device to replay.
    let guess = guess.filter(|_| index.is_multiple_of(3)).collect();
    Request::forced([&golden.prompt_ids, given].concat(), forced.to_vec()).with_logprobs(true).with_guess(guess)
}

pub(super) fn run(engine: &mut Engine, prompts: &[GoldenPrompt]) -> Result<(Vec<PromptResult>, Traffic)> {
    let longest = prompts.iter().map(|golden| golden.prompt_ids.len()).max().unwrap_or(0);
    let kv_tokens = Some(longest + longest / 2 + STEPS);
    engine.reschedule(|options| options.prefix_cache(true).speculate(DRAFT).prefill_chunk(CHUNK), kv_tokens)?;
    let halves = |index| [(index, 0), (index, HALF)].into_iter().take(1 + usize::from(is_shared_at_once(index)));
    let mut queue: VecDeque<Half> = long_prompt_third(prompts.len()).into_iter().flat_map(halves).collect();

    let (before, mut cancellations) = (engine.usage(), 0);
    let (mut live, mut steps) =
        (HashMap::<usize, Half>::new(), vec![[const { Vec::<Token>::new() }; 2]; prompts.len()]);
    let mut results = vec![None; prompts.len()];
    for pass in 1.. {
        for half in queue.drain(..queue.len().min(BATCH - live.len())) {
            live.insert(engine.submit(request(prompts, half))?, half);
        }
        if live.is_empty() {
            break;
        }
        if pass % PREEMPTING == 0 && engine.occupancy().running > 1 {
            engine.preempt();
        }
        for event in engine.step()? {
            let Event::Token(token) = event else { continue };
            let (id, Some(&(index, from))) = (token.request, live.get(&token.request)) else { continue };
            steps[index][from / HALF].push(token);
            if steps[index][from / HALF].len() < HALF {
                continue;
            }
            live.remove(&id);
            cancellations += u64::from(engine.cancel(id));
            if from == 0 && !is_shared_at_once(index) {
                queue.push_front((index, HALF));
            } else if steps[index].iter().all(|half| half.len() == HALF) {
                results[index] = Some(PromptResult::new(&prompts[index], &std::mem::take(&mut steps[index]).concat()));
            }
        }
    }
    let after = engine.usage();
    let traffic = Traffic {
        reused_tokens: (longest > engine.block_size()).then_some(after.reused_tokens - before.reused_tokens),
        preemptions: after.preemptions - before.preemptions,
        cancellations,
        rolled_back_tokens: (after.drafted_tokens - after.accepted_tokens)
            - (before.drafted_tokens - before.accepted_tokens),
    };
    Ok((or_unfinished(results, prompts), traffic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_that_was_too_tame_is_a_problem() {
        let tame = Traffic { reused_tokens: Some(0), preemptions: 3, cancellations: 16, rolled_back_tokens: 0 };
        assert_eq!(Vec::from_iter(tame.problems()), ["nothing was reused", "nothing was rolled back"]);
    }
}
