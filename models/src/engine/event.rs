//! What the engine gives back.

use opsel_ops::Error;
use serde::Serialize;

use super::sampler;

/// What a step did for one request. Each request that is not cancelled ends with [`Event::Finished`] or [`Event::Failed`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// It has left the queue.
    Started {
        /// Its id.
        request: usize,
        /// The tokens at the start of its prompt that other requests had computed.
        reused_tokens: usize,
    },
    /// The next of its [prompt's scores](crate::Request::with_prompt_scores), which start at the prompt's second token.
    Scored {
        /// Its id.
        request: usize,
        /// One for each token, in order.
        scores: Vec<PromptScore>,
    },
    /// It has a new token. With speculation, one step can give it several.
    Token(Token),
    /// It has ended.
    Finished {
        /// Its id.
        request: usize,
        /// Why.
        reason: FinishReason,
    },
    /// It has ended in an error of its own. The other requests go on.
    Failed {
        /// Its id.
        request: usize,
        /// What went wrong.
        error: Error,
    },
}

/// One generated token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    /// Its request: the id that [`Engine::submit`](crate::Engine::submit) gave, or in a batch its index.
    pub request: usize,
    /// The token that continues the sequence: the greedy, sampled or forced one.
    pub id: u32,
    /// What the device's own `GreedyArgmax` chose. Under teacher forcing a faulty device's may be past the vocabulary.
    pub argmax: u32,
    /// The model's own log-probability of every token of the vocabulary at this step, if it was asked for.
    pub logprobs: Option<Vec<f32>>,
    /// Why the sequence ends here, if it does.
    pub finish_reason: Option<FinishReason>,
}

impl Token {
    /// The `count` likeliest ids with their log-probs, best first. Empty if log-probs were not asked for.
    pub fn top_logprobs(&self, count: usize) -> Vec<(u32, f32)> {
        sampler::top(self.logprobs.as_deref().unwrap_or_default(), count)
    }
}

/// How likely the model finds one token of a prompt, given those before it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PromptScore {
    /// The token.
    pub id: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// The likeliest ids in its place with their log-probs, best first.
    pub top: Vec<(u32, f32)>,
    /// The log-probability of every token of the vocabulary in its place, if
    /// [that was asked for](crate::Request::with_prompt_distributions).
    pub logprobs: Option<Vec<f32>>,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// It has all the tokens asked for, or the model has no more positions.
    Length,
    /// Its last token is a stop token, or completes a stop string.
    Stop,
}

/// What an engine has done since it loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Forward passes.
    pub forward_passes: u64,
    /// Those of them that yielded logits.
    pub logits_passes: u64,
    /// The bytes that the engine asked to download: ids, and logits for log-probs or sampling.
    pub bytes_requested: u64,
    /// The bytes that it and its model declare for the other ranks.
    pub bytes_for_peers: u64,
    /// The most KV blocks in use at once. A block stands for its tokens in all layers that share a window.
    pub peak_kv_blocks: usize,
    /// Prompt tokens that requests did not compute, since others had.
    pub reused_tokens: u64,
    /// Times that a sequence gave up its memory, to be computed again later.
    pub preemptions: u64,
    /// Tokens that were guessed ahead.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
}

/// What an engine holds between two steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Occupancy {
    /// Requests that have memory and take part in steps.
    pub running: usize,
    /// Requests that have yet to start, or were preempted.
    pub waiting: usize,
    /// KV blocks that running requests hold.
    pub kv_blocks_used: usize,
    /// KV blocks that are kept for reuse until their room is needed.
    pub kv_blocks_cached: usize,
    /// KV blocks in all.
    pub kv_blocks: usize,
}
