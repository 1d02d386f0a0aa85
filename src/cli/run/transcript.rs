//! The text and log-probs of `run`, as they come.

use opsel_models::{FinishReason, Request, StopStrings, TextStream, Token, Tokenizer};
use opsel_ops::Error;
use serde::Serialize;

use crate::cli::{Failure, Output};

#[derive(Serialize)]
pub(super) struct Generated {
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    text: String,
    finish_reason: FinishReason,
    logprobs: Vec<Vec<Logprob>>,
}

#[derive(Serialize)]
struct Logprob {
    id: u32,
    logprob: f32,
}

/// What the prompts have generated so far. It prints them in order: the first streams, and each later one catches up
/// when the one before it ends.
pub(super) struct Transcript<'a> {
    pub outputs: Vec<Generated>,
    /// Gone once a sequence has ended. Without a tokenizer there are none, and ids are printed.
    streams: Vec<Option<TextStream<'a>>>,
    stops: Vec<StopStrings>,
    ended: Vec<bool>,
    unprinted: Vec<String>,
    printing: usize,
    best_logprobs: usize,
}

impl<'a> Transcript<'a> {
    pub(super) fn new(
        requests: &[Request],
        tokenizer: Option<&'a Tokenizer>,
        stops: &StopStrings,
        best_logprobs: usize,
    ) -> Result<Self, Error> {
        let output = |request: &Request| Generated {
            prompt_ids: request.prompt().to_vec(),
            token_ids: Vec::new(),
            text: String::new(),
            finish_reason: FinishReason::Length,
            logprobs: Vec::new(),
        };
        let heading = |number| if requests.len() > 1 { format!("--- prompt {number}\n") } else { String::new() };
        let stream = |request: &Request| tokenizer.map(|text| text.stream().after(request.prompt())).transpose();
        Ok(Self {
            outputs: requests.iter().map(output).collect(),
            streams: requests.iter().map(stream).collect::<Result<_, _>>()?,
            stops: vec![stops.clone(); requests.len()],
            ended: vec![false; requests.len()],
            unprinted: (1..=requests.len()).map(heading).collect(),
            printing: 0,
            best_logprobs,
        })
    }

    /// Returns whether the token's text has reached a stop string. Tokens after that are dropped.
    pub(super) fn push(&mut self, token: &Token) -> Result<bool, Error> {
        let index = token.request;
        let (output, stream, stops, unprinted) =
            (&mut self.outputs[index], &mut self.streams[index], &mut self.stops[index], &mut self.unprinted[index]);
        if stops.has_stopped() {
            return Ok(true);
        }
        let known = output.text.len();
        match stream {
            Some(stream) => output.text += &stops.push(&stream.push(token.id)?),
            None if output.token_ids.is_empty() => *unprinted += &token.id.to_string(),
            None => *unprinted += &format!(",{}", token.id),
        }
        let held = stream.as_ref().map(|stream| stream.held()).transpose()?.unwrap_or_default();
        if let Some(stream) = stream.take_if(|_| token.finish_reason.is_some() || stops.would_stop("", &held)) {
            output.text += &(stops.push(&stream.finish()?) + &stops.finish());
        }
        *unprinted += &output.text[known..];
        output.token_ids.push(token.id);
        if self.best_logprobs > 0 {
            let best = token.top_logprobs(self.best_logprobs);
            output.logprobs.push(best.into_iter().map(|(id, logprob)| Logprob { id, logprob }).collect());
        }
        if let Some(reason) = stops.has_stopped().then_some(FinishReason::Stop).or(token.finish_reason) {
            output.finish_reason = reason;
            self.ended[index] = true;
        }
        Ok(stops.has_stopped())
    }

    pub(super) fn print_news(&mut self, out: &mut Output) -> Result<(), Failure> {
        while let Some(unprinted) = self.unprinted.get_mut(self.printing) {
            out.text(&std::mem::take(unprinted))?;
            if !self.ended[self.printing] {
                break;
            }
            out.text("\n")?;
            for (step, best) in self.outputs[self.printing].logprobs.iter().enumerate() {
                let entries: Vec<_> =
                    best.iter().map(|Logprob { id, logprob }| format!("{id}: {logprob:.4}")).collect();
                out.text(&format!("step {step}  {}\n", entries.join("  ")))?;
            }
            self.printing += 1;
        }
        Ok(())
    }
}
