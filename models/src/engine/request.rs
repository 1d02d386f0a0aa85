//! What the engine is asked for, and what it gives back.

use opsel_ops::{Error, Result};
use serde::Serialize;

use super::sampling::{self, Sampling};
use crate::ModelSpec;

/// One prompt to continue. By default decoding is greedy, nothing stops it early, and only ids leave the device.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    max_tokens: usize,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) choice: Choice,
    pub(super) logprobs: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Choice {
    Greedy,
    Sampled(Sampling),
    Forced(Vec<u32>),
}

impl Request {
    /// Generates `max_tokens` tokens after `prompt`, or as many as the model has positions for.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self { prompt, max_tokens, stop_tokens: Vec::new(), choice: Choice::Greedy, logprobs: false }
    }

    /// Teacher forcing: the continuation is `tokens`, and each [`Token`] tells what the device would have chosen.
    pub fn forced(prompt: Vec<u32>, tokens: Vec<u32>) -> Self {
        let request = Self::new(prompt, tokens.len());
        Self { choice: Choice::Forced(tokens), ..request }
    }

    /// Ends the sequence at any of these tokens, which is then its last.
    pub fn with_stop_tokens(self, stop_tokens: &[u32]) -> Self {
        Self { stop_tokens: stop_tokens.to_vec(), ..self }
    }

    /// Samples each token instead.
    pub fn with_sampling(self, sampling: Sampling) -> Self {
        Self { choice: Choice::Sampled(sampling), ..self }
    }

    /// Says whether each [`Token`] carries its step's log-probs, for which the logits are downloaded.
    pub fn with_logprobs(self, logprobs: bool) -> Self {
        Self { logprobs, ..self }
    }

    /// The prompt's ids.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// The most tokens that it will generate. The last of them is never fed, so it needs no position.
    pub(super) fn token_limit(&self, spec: &ModelSpec) -> usize {
        self.max_tokens.min(spec.max_positions.saturating_sub(self.prompt.len()).saturating_add(1))
    }

    /// The most positions that it will use.
    pub(super) fn positions(&self, spec: &ModelSpec) -> usize {
        self.prompt.len().saturating_add(self.token_limit(spec).saturating_sub(1))
    }

    pub(super) fn needs_logits(&self) -> bool {
        self.logprobs || matches!(self.choice, Choice::Sampled(_))
    }

    pub(super) fn check_all(requests: &[Self], spec: &ModelSpec) -> Result<()> {
        requests.iter().enumerate().try_for_each(|(index, request)| {
            request.check(spec).map_err(|problem| match requests.len() {
                1 => Error::input(format!("the prompt {problem}")),
                _ => Error::input(format!("prompt {} {problem}", index + 1)),
            })
        })
    }

    fn check(&self, spec: &ModelSpec) -> Result<(), String> {
        let ModelSpec { vocab_size, max_positions, .. } = *spec;
        let forced = if let Choice::Forced(tokens) = &self.choice { tokens.as_slice() } else { &[] };
        let len = self.prompt.len() + forced.len().saturating_sub(1);
        if self.prompt.is_empty() {
            return Err("is empty; it needs at least one token".to_owned());
        }
        if len > max_positions {
            return Err(format!(
                "has {len} tokens, past the model's {max_positions} positions (max_position_embeddings)"
            ));
        }
        match self.prompt.iter().chain(forced).find(|&&id| id as usize >= vocab_size) {
            Some(id) => Err(format!("has the token id {id}, past the model's vocabulary of {vocab_size}")),
            None => Ok(()),
        }
    }
}

/// One generated token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    /// The index of its request.
    pub request: usize,
    /// The token that continues the sequence: the greedy, sampled or forced one.
    pub id: u32,
    /// What the device's own `GreedyArgmax` chose. Under teacher forcing a faulty device's may be past the vocabulary.
    pub argmax: u32,
    /// The log-probability of every token of the vocabulary at this step, before any temperature, if it was asked for.
    pub logprobs: Option<Vec<f32>>,
    /// Why the sequence ends here, if it does.
    pub finish_reason: Option<FinishReason>,
}

impl Token {
    /// The `count` likeliest ids with their log-probs, best first. Empty if log-probs were not asked for.
    pub fn top_logprobs(&self, count: usize) -> Vec<(u32, f32)> {
        sampling::top(self.logprobs.as_deref().unwrap_or_default(), count)
    }
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// It has all the tokens asked for, or the model has no more positions.
    Length,
    /// Its last token is a stop token.
    Stop,
}

/// All that one request generated.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The generated ids, with the stop token if there was one.
    pub token_ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
}
