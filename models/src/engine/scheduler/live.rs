//! A request while the engine has it: its tokens so far, and what it makes of the rows of logits that it gets.

use std::mem;

use opsel_ops::{Error, Result};

use crate::engine::draft::Drafter;
use crate::engine::request::Scores;
use crate::engine::sampler::{Sampler, log_softmax, normaliser, top};
use crate::{Event, FinishReason, ModelSpec, PromptScore, Request, Token};

pub(in crate::engine) struct Live {
    pub(super) id: usize,
    /// The prompt, and then what it has generated.
    pub(super) tokens: Vec<u32>,
    /// The position of the first token whose logits it still needs.
    pub(super) next_row: usize,
    pub(super) has_started: bool,
    /// Without its prompt and its filters.
    pub(super) request: Request,
    pub(super) sampler: Sampler,
    pub(super) drafter: Drafter,
    prompt_len: usize,
    /// The most tokens that it will have.
    final_len: usize,
    vocab_size: usize,
}

/// One token's output of a pass. Its logits are there if any sequence of the pass needs them.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Row<'a> {
    pub argmax: u32,
    pub logits: &'a [f32],
}

/// Why a sequence cannot go on.
pub(super) enum End {
    Finished(FinishReason),
    Refused(Error),
    NotFinite,
}

impl Live {
    pub fn new(id: usize, mut request: Request, spec: &ModelSpec) -> Self {
        let (limit, tokens) = (request.token_limit(spec), mem::take(&mut request.prompt));
        Self {
            id,
            next_row: if request.scores.is_some() { 0 } else { tokens.len() - 1 },
            has_started: false,
            sampler: Sampler::new(mem::take(&mut request.filters), &tokens),
            drafter: Drafter::default(),
            prompt_len: tokens.len(),
            final_len: tokens.len() + limit,
            vocab_size: spec.vocab_size,
            tokens,
            request,
        }
    }

    /// Whether it asks for nothing that takes a pass.
    pub(super) fn is_idle(&self) -> bool {
        self.final_len == self.prompt_len && self.request.scores.is_none()
    }

    pub(super) fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    pub(super) fn needs_logits(&self) -> bool {
        self.request.logprobs || !self.sampler.is_plain() || self.next_row + 1 < self.prompt_len
    }

    /// A guess at its next tokens: `own` of them at most from its own text, or `guessed` from its request's guess.
    pub(super) fn draft(&self, own: usize, guessed: usize) -> Vec<u32> {
        // The last token is never fed. A constraint is asked once a step.
        let room = if self.sampler.is_constrained() { 0 } else { self.final_len - self.tokens.len() - 1 };
        match &self.request.guess {
            Some(guess) => guess.iter().skip(self.generated()).take(guessed.min(room)).copied().collect(),
            None => self.drafter.draft(&self.tokens, own.min(room)),
        }
    }

    /// Takes its rows of a pass, the last of which are those of `draft`, until it ends or the draft proves wrong.
    pub(super) fn absorb<'a>(
        &mut self,
        mut rows: impl Iterator<Item = Row<'a>>,
        draft: &[u32],
        events: &mut Vec<Event>,
    ) -> Result<(), End> {
        let unscored = self.prompt_len.saturating_sub(self.next_row + 1);
        let scores: Vec<_> = rows.by_ref().take(unscored).map(|row| self.score(row.logits)).collect();
        if scores.iter().any(|score| score.logprob.is_nan()) {
            events.push(Event::Scored { request: self.id, scores });
            return Err(End::NotFinite);
        }
        events.extend((!scores.is_empty()).then_some(Event::Scored { request: self.id, scores }));
        for (index, row) in rows.enumerate() {
            self.next_row += 1;
            if self.tokens.len() == self.final_len {
                return Err(End::Finished(FinishReason::Length));
            }
            let token = self.choose(row)?;
            let (id, finish_reason) = (token.id, token.finish_reason);
            events.push(Event::Token(token));
            if let Some(reason) = finish_reason {
                return Err(End::Finished(reason));
            }
            if draft.get(index) != Some(&id) {
                break;
            }
        }
        Ok(())
    }

    fn score(&mut self, logits: &[f32]) -> PromptScore {
        self.next_row += 1;
        let (id, logprob_of) = (self.tokens[self.next_row], normaliser(logits));
        let (best, logprobs) = match self.request.scores {
            Some(Scores::Top(count)) => (top(logits, count), None),
            _ => (Vec::new(), Some(logits.iter().copied().map(&logprob_of).collect())),
        };
        let top = best.into_iter().map(|(id, logit)| (id, logprob_of(logit))).collect();
        PromptScore { id, logprob: logprob_of(logits[id as usize]), top, logprobs }
    }

    fn choose(&mut self, Row { argmax, logits }: Row<'_>) -> Result<Token, End> {
        // With no early exit the loop is vectorised.
        let is_finite = || logits.iter().fold(true, |good, &logit| good & (logit < f32::INFINITY));
        let id = match &self.request.forced {
            Some(forced) => forced[self.generated()],
            None if argmax as usize >= self.vocab_size || (self.needs_logits() && !is_finite()) => {
                return Err(End::NotFinite);
            }
            None if self.sampler.is_plain() => argmax,
            None => self.sampler.choose(logits).map_err(End::Refused)?,
        };
        self.tokens.push(id);
        let finish_reason = match self.request.stop_tokens.contains(&id) {
            true => Some(FinishReason::Stop),
            false => (self.tokens.len() == self.final_len).then_some(FinishReason::Length),
        };
        let logprobs = self.request.logprobs.then(|| log_softmax(logits));
        Ok(Token { request: self.id, id, argmax, logprobs, finish_reason })
    }
}

impl End {
    pub(super) fn event(self, request: usize) -> Event {
        let error = match self {
            Self::Finished(reason) => return Event::Finished { request, reason },
            Self::Refused(error) => error,
            Self::NotFinite => Error::device(
                "a logit is NaN or not finite: a weight is, or a value has passed the range of the device's type (65,504 \
                 for keys and values in f16); `opsel diff` names the call where that begins",
            ),
        };
        Event::Failed { request, error }
    }
}
