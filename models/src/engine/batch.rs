//! A closed set of requests, for a caller that has all its work at hand.

use std::ops::Range;

use opsel_ops::{Error, Result};

use super::{Engine, Event, FinishReason, PromptScore, Request, Token, Usage};

/// Requests that an engine is running. Dropping it abandons them.
pub struct Batch<'a> {
    engine: &'a mut Engine,
    ids: Range<usize>,
    completions: Vec<Completion>,
    failed: bool,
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

impl Engine {
    /// Runs `requests` to their ends as one ragged batch, and shows `on_token` each token as it comes.
    pub fn generate(&mut self, requests: &[Request], mut on_token: impl FnMut(&Token)) -> Result<Vec<Completion>> {
        let mut batch = self.start(requests)?;
        while let Some(tokens) = batch.step()? {
            tokens.iter().for_each(&mut on_token);
        }
        Ok(batch.into_completions())
    }

    /// Begins `requests` on an idle engine, for a caller that wants to take each forward pass itself.
    pub fn start(&mut self, requests: &[Request]) -> Result<Batch<'_>> {
        self.abandon_batch();
        if !self.is_idle() {
            return Err(Error::input(
                "a batch needs the engine to itself: finish or cancel the submitted requests first",
            ));
        }
        Request::check_all(requests, &self.runner.part.spec, self.positions())?;
        let first = self.next_id;
        requests.iter().for_each(|request| self.enqueue(request.clone()));
        self.batch = first..self.next_id;
        let empty = Completion { token_ids: Vec::new(), finish_reason: FinishReason::Length };
        Ok(Batch { ids: self.batch.clone(), engine: self, completions: vec![empty; requests.len()], failed: false })
    }

    /// The log-probability of each token of `prompt` after the first, given those before it. They are NaN from the first
    /// token on whose logits are not finite.
    ///
    /// It is one prefill with logits for every row, so a pass holds a prefill chunk × the vocabulary of floats. The
    /// engine must have been loaded for a prompt at least this long.
    pub fn prompt_logprobs(&mut self, prompt: &[u32]) -> Result<Vec<f32>> {
        let mut logprobs = Vec::with_capacity(prompt.len());
        self.score(Request::new(prompt.to_vec(), 0).with_prompt_scores(0), |score| logprobs.push(score.logprob))?;
        logprobs.resize(prompt.len() - 1, f32::NAN);
        Ok(logprobs)
    }

    /// Runs one request on an idle engine, and shows `on_score` each of its [prompt's scores](Request::with_prompt_scores).
    /// They end early after a pass in which one is NaN.
    pub fn score(&mut self, request: Request, mut on_score: impl FnMut(PromptScore)) -> Result<()> {
        let engine = self.start(&[request])?.engine;
        while !engine.scheduler.is_idle() {
            for event in engine.advance()? {
                if let Event::Scored { scores, .. } = event {
                    scores.into_iter().for_each(&mut on_score);
                }
            }
        }
        Ok(())
    }
}

impl Batch<'_> {
    /// Runs one forward pass and returns its tokens, of which there are none in the middle of a long prompt. Returns
    /// `None` once every request has finished. One request's error ends the batch.
    pub fn step(&mut self) -> Result<Option<Vec<Token>>> {
        if self.failed {
            return Err(Error::input("this batch cannot go on after an error"));
        }
        if self.engine.scheduler.is_idle() {
            return Ok(None);
        }
        self.advance().map(Some).inspect_err(|_| self.failed = true)
    }

    /// Ends the request of this index where it is, as when its text has reached a stop string.
    pub fn stop(&mut self, index: usize) {
        if let Some(completion) = self.completions.get_mut(index)
            && self.engine.cancel(self.ids.start + index)
        {
            completion.finish_reason = FinishReason::Stop;
        }
    }

    /// What the engine has done so far.
    pub fn usage(&self) -> Usage {
        self.engine.usage()
    }

    /// What each request has generated, in their order.
    pub fn into_completions(self) -> Vec<Completion> {
        self.completions
    }

    fn advance(&mut self) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for event in self.engine.advance()? {
            match event {
                Event::Token(token) => {
                    let request = token.request - self.ids.start;
                    self.completions[request].token_ids.push(token.id);
                    tokens.push(Token { request, ..token });
                }
                Event::Finished { request, reason } => {
                    self.completions[request - self.ids.start].finish_reason = reason
                }
                Event::Failed { error, .. } => return Err(error),
                Event::Started { .. } | Event::Scored { .. } => {}
            }
        }
        Ok(tokens)
    }
}
