//! Follows one request's sequences through the engine, and turns their tokens into text that may be shown.

use std::sync::{Arc, mpsc};

use opsel_models::{FinishReason, PromptScore, StopStrings, TextStream, Tokenizer};
use serde_json::{Value, json};

use crate::api::Settings;
use crate::error::ApiResult;
use crate::grammar::Grammar;
use crate::http::Exchange;
use crate::worker::{Chosen, Command, Report, Watcher};

/// What one step adds to a choice.
pub(crate) struct Piece {
    pub text: String,
    /// None only for a choice that was to generate nothing.
    pub token: Option<Chosen>,
    /// The characters that came before the token's own.
    pub offset: usize,
    pub finish_reason: Option<&'static str>,
    /// The log-probs of the prompt, in the first piece.
    pub scores: Vec<PromptScore>,
}

/// Writes one choice in an endpoint's form.
pub(crate) trait Writer {
    /// The special tokens that it must see spelled out.
    const MARKERS: &[&str] = &[];

    /// The choice's part of a stream's chunk. With a `finish_reason` in it the choice ends, whatever the piece says.
    fn write(&mut self, piece: Piece) -> ApiResult<Value>;
}

#[derive(Default)]
pub(crate) struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl Usage {
    pub(crate) fn to_json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt, "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion, "prompt_tokens_details": {"cached_tokens": self.cached},
        })
    }
}

struct Choice<'a, W> {
    writer: W,
    text: TextStream<'a>,
    /// The characters that `text` has given out, and those that it holds back.
    chars: usize,
    held_chars: usize,
    stops: StopStrings,
    grammar: Option<Grammar>,
    scores: Vec<PromptScore>,
    /// The engine cancels the sequence when this goes.
    holder: Arc<()>,
}

/// Generates `n` choices for each prompt, and shows `emit` each new part with its choice's index.
pub(crate) fn generate<W: Writer>(
    exchange: &mut Exchange,
    settings: &Settings,
    prompts: &[Vec<u32>],
    writer: impl Fn(usize) -> W,
    mut emit: impl FnMut(&Exchange, usize, Value, &Usage) -> ApiResult<()>,
) -> ApiResult<Usage> {
    let shared = &exchange.shared.clone();
    let (model, n) = (&shared.model, settings.n);
    exchange.enqueue(prompts.len() * n)?;
    let grammar =
        settings.schema.as_ref().map(|schema| model.grammars()?.compile(schema, &exchange.client)).transpose()?;

    let (reports, inbox) = mpsc::channel();
    let (mut choices, mut sequences) = (Vec::new(), Vec::new());
    for index in 0..prompts.len() * n {
        let prompt = &prompts[index / n];
        let choice = Choice {
            writer: writer(index / n),
            text: model.tokenizer().stream().after(prompt)?,
            chars: 0,
            held_chars: 0,
            stops: StopStrings::new(settings.stop.clone())?,
            grammar: grammar.as_ref().map(Grammar::fork),
            scores: Vec::new(),
            holder: Arc::new(()),
        };
        if settings.max_tokens == 0 && !settings.scores_prompt {
            let _ = reports.send((index, Report::Finished));
        } else {
            let (request, mask) =
                (settings.request(model, prompt, index % n)?, choice.grammar.as_ref().map(Grammar::mask));
            let request = mask.iter().cloned().fold(request, |request, mask| request.with_constraint(mask));
            let holders = [exchange.client.clone(), Arc::downgrade(&choice.holder)];
            let (reports, top_logprobs, arrived) = (reports.clone(), settings.logprobs.unwrap_or(0), exchange.arrived);
            sequences.push((request, Watcher { index, reports, holders, top_logprobs, mask, arrived }));
        }
        choices.push(Some(choice));
    }
    drop(reports);
    shared.commands.send(Command::Submit(sequences)).map_err(|_| shared.unavailable())?;

    let mut usage = Usage { prompt: prompts.iter().map(Vec::len).sum(), ..Usage::default() };
    while choices.iter().any(Option::is_some) {
        let (index, report) = inbox.recv().map_err(|_| shared.unavailable())?;
        // The engine may run a step past a stop string before it hears of it.
        let Some(choice) = &mut choices[index] else { continue };
        let token = match report {
            Report::Started { reused_tokens } => {
                shared.metrics.prompt_tokens.inc_by(prompts[index / n].len() as u64);
                shared.metrics.reused_tokens.inc_by(reused_tokens as u64);
                usage.cached += if index % n == 0 { reused_tokens } else { 0 };
                continue;
            }
            Report::Scored(scores) => {
                choice.scores.extend(scores);
                continue;
            }
            Report::Failed(error) => return Err(error),
            Report::Finished => None,
            Report::Token(token) => Some(token),
        };
        let ids = Vec::from_iter(token.as_ref().map(|token| token.id));
        usage.completion += ids.len();
        shared.metrics.generated_tokens.inc_by(ids.len() as u64);
        let piece = choice.piece(model.tokenizer(), settings, token)?;
        let mut part = choice.writer.write(piece)?;
        if settings.returns_token_ids {
            part["token_ids"] = json!(ids);
        }
        if !part["finish_reason"].is_null() {
            choices[index] = None;
            exchange.dequeue();
        }
        if grammar.is_some() {
            let _ = shared.commands.send(Command::Wake);
        }
        emit(exchange, index, part, &usage)?;
    }
    Ok(usage)
}

impl<'a, W: Writer> Choice<'a, W> {
    fn piece(&mut self, tokenizer: &'a Tokenizer, settings: &Settings, token: Option<Chosen>) -> ApiResult<Piece> {
        let (mut text, mut end) = (String::new(), Some(FinishReason::Length));
        let offset = self.chars + self.held_chars;
        if let Some(Chosen { id, finish_reason, .. }) = token {
            end = finish_reason;
            if !settings.stop_token_ids.contains(&id) {
                text = self.text.push(id)?;
                text.extend(tokenizer.special_token(id).filter(|spelling| W::MARKERS.contains(&spelling.as_str())));
            }
            if self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.advance(id))? {
                end = Some(FinishReason::Stop);
            }
        }
        let held = self.text.held()?;
        self.held_chars = held.chars().count();
        if self.stops.would_stop(&text, &held) {
            end = Some(FinishReason::Stop);
        }
        if end.is_some() {
            text += &std::mem::replace(&mut self.text, tokenizer.stream()).finish()?;
        }
        self.chars += text.chars().count();
        let mut text = self.stops.push(&text);
        if self.stops.has_stopped() {
            end = Some(FinishReason::Stop);
        } else if end.is_some() {
            text += &self.stops.finish();
        }
        let finish_reason = end.map(|reason| if reason == FinishReason::Length { "length" } else { "stop" });
        Ok(Piece { text, token, offset, finish_reason, scores: std::mem::take(&mut self.scores) })
    }
}
