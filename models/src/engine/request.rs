//! What the engine is asked for.

use std::sync::Arc;

use opsel_ops::{Error, Result};

use super::sampler::{Constraint, Filters, Penalties, Sampling};
use crate::ModelSpec;

/// One prompt to continue. By default decoding is greedy, nothing stops it early, and only ids leave the device.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    max_tokens: usize,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) forced: Option<Vec<u32>>,
    pub(super) filters: Filters,
    pub(super) logprobs: bool,
    pub(super) scores: Option<Scores>,
    pub(super) salt: Option<Arc<str>>,
    pub(super) guess: Option<Vec<u32>>,
}

/// What each score of a prompt holds beside its token's log-prob.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scores {
    Top(usize),
    All,
}

impl Request {
    /// Generates `max_tokens` tokens after `prompt`, or as many as the model has positions for.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        let (stop_tokens, forced, filters, logprobs, scores, salt, guess) = Default::default();
        Self { prompt, max_tokens, stop_tokens, forced, filters, logprobs, scores, salt, guess }
    }

    /// Teacher forcing: the continuation is `tokens`, and each [`Token`](crate::Token) tells what the device would have
    /// chosen.
    pub fn forced(prompt: Vec<u32>, tokens: Vec<u32>) -> Self {
        let request = Self::new(prompt, tokens.len());
        Self { forced: Some(tokens), ..request }
    }

    /// Ends the sequence at any of these tokens, which is then its last.
    pub fn with_stop_tokens(self, stop_tokens: &[u32]) -> Self {
        Self { stop_tokens: stop_tokens.to_vec(), ..self }
    }

    /// Samples each token instead.
    pub fn with_sampling(self, sampling: Sampling) -> Self {
        Self { forced: None, filters: Filters { sampling: Some(sampling), ..self.filters }, ..self }
    }

    /// Lowers the logits of tokens that the sequence already has, whether it is sampled or greedy.
    pub fn with_penalties(self, penalties: Penalties) -> Self {
        Self { filters: Filters { penalties, ..self.filters }, ..self }
    }

    /// Adds a number to the logit of each of these tokens, before any penalty.
    pub fn with_logit_bias(self, logit_bias: Vec<(u32, f32)>) -> Self {
        Self { filters: Filters { logit_bias, ..self.filters }, ..self }
    }

    /// Has `constraint` say which tokens may come next. A clone of the request shares it, so run only one of them.
    pub fn with_constraint(self, constraint: impl Constraint + 'static) -> Self {
        Self { filters: Filters { constraint: Some(Arc::new(constraint)), ..self.filters }, ..self }
    }

    /// Says whether each [`Token`](crate::Token) carries its step's log-probs, for which the logits are downloaded.
    pub fn with_logprobs(self, logprobs: bool) -> Self {
        Self { logprobs, ..self }
    }

    /// Also scores each token of the prompt after the first, with the `top` likeliest in its place. Such a prompt reuses
    /// nothing, and a pass holds a prefill chunk × the vocabulary of logits.
    pub fn with_prompt_scores(self, top: usize) -> Self {
        Self { scores: Some(Scores::Top(top)), ..self }
    }

    /// The same, with the log-probs of the whole vocabulary in each score.
    pub fn with_prompt_distributions(self) -> Self {
        Self { scores: Some(Scores::All), ..self }
    }

    /// Shares prefixes only with requests of the same salt, so that no other can tell by its speed what this one holds.
    pub fn with_salt(self, salt: &str) -> Self {
        Self { salt: Some(salt.into()), ..self }
    }

    /// Has an engine that speculates draft from this guess at the continuation, token for token, and not from the
    /// sequence's own text.
    pub fn with_guess(self, guess: Vec<u32>) -> Self {
        Self { guess: Some(guess), ..self }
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

    /// Refuses requests that the model cannot run, or that are longer than `positions`.
    pub(super) fn check_all(requests: &[Self], spec: &ModelSpec, positions: usize) -> Result<()> {
        requests.iter().enumerate().try_for_each(|(index, request)| {
            request.check(spec, positions).map_err(|problem| match requests.len() {
                1 => Error::input(format!("the prompt {problem}")),
                _ => Error::input(format!("prompt {} {problem}", index + 1)),
            })
        })
    }

    fn check(&self, spec: &ModelSpec, positions: usize) -> Result<(), String> {
        let ModelSpec { vocab_size, max_positions, .. } = *spec;
        let [forced, guess] = [&self.forced, &self.guess].map(|tokens| tokens.as_deref().unwrap_or_default());
        let len = self.prompt.len() + forced.len().saturating_sub(1);
        if self.prompt.is_empty() {
            return Err("is empty; it needs at least one token".to_owned());
        }
        if len > max_positions {
            return Err(format!(
                "has {len} tokens, past the model's {max_positions} positions (max_position_embeddings)"
            ));
        }
        if let Some(id) = self.prompt.iter().chain(forced).chain(guess).find(|&&id| id as usize >= vocab_size) {
            return Err(format!("has the token id {id}, past the model's vocabulary of {vocab_size}"));
        }
        let is_usable = |&&(id, bias): &&(u32, f32)| (id as usize) < vocab_size && bias < f32::INFINITY;
        if let Some((id, bias)) = self.filters.logit_bias.iter().find(|entry| !is_usable(entry)) {
            return Err(format!(
                "has the logit bias {bias} for token {id}; expected a number for an id below {vocab_size}"
            ));
        }
        match self.positions(spec) {
            needed if needed > positions => Err(format!(
                "and its continuation need {needed} positions, which is larger than the work that this engine was loaded \
                 for ({positions} positions)"
            )),
            _ => Ok(()),
        }
    }
}
