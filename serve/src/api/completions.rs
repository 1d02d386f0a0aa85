//! `/v1/completions`

use opsel_models::{PromptScore, Tokenizer};
use serde_json::{Value, json};

use super::logprobs::Columns;
use super::response::{Names, respond};
use super::{Fields, Settings};
use crate::error::{ApiError, ApiResult};
use crate::generation::{Piece, Writer};
use crate::http::Exchange;
use crate::limits;
use crate::model::{Model, too_long};

const NAMES: Names = Names { id: "cmpl-", whole: "text_completion", chunk: "text_completion" };
const DEFAULT_MAX_TOKENS: usize = 16;

pub(crate) fn completions(exchange: &mut Exchange, mut fields: Fields) -> ApiResult<Option<Value>> {
    let model = &exchange.shared.clone().model;
    let given = list_prompts(fields.require("prompt")?);
    let asked = fields.take("max_tokens")?;
    let mut settings = Settings::take(&mut fields, model, asked, DEFAULT_MAX_TOKENS)?;
    let (echo, add_special_tokens) = (fields.flag("echo")?, fields.take("add_special_tokens")?.unwrap_or(true));
    settings.logprobs = fields.count("logprobs", 0..=limits::TOP_LOGPROBS)?;
    settings.scores_prompt = echo && settings.logprobs.is_some();
    fields.finish()?;

    if given.len() * settings.n > limits::CHOICES {
        return Err(ApiError::field(
            "prompt",
            format_args!("the prompts times `n` may be at most {}", limits::CHOICES),
        ));
    }
    settings.limit_logprobs(model, given.len() * settings.n)?;
    let prompts: Vec<_> =
        given.iter().map(|prompt| ids_of(model, prompt, add_special_tokens)).collect::<ApiResult<_>>()?;
    let logprobs = prompts.iter().map(Vec::len).sum::<usize>() * settings.n * (settings.logprobs.unwrap_or(0) + 1);
    if settings.scores_prompt && logprobs > limits::PROMPT_LOGPROBS {
        let limit = limits::PROMPT_LOGPROBS;
        return Err(ApiError::field(
            "logprobs",
            format_args!("the prompts would have {logprobs}, and the limit is {limit}"),
        ));
    }
    respond(exchange, &NAMES, &settings, &prompts, |prompt| Text {
        tokenizer: model.tokenizer(),
        echo: echo.then(|| (given[prompt].as_str(), &prompts[prompt][..])),
        has_logprobs: settings.logprobs.is_some(),
        start: 0,
    })
}

/// The field is a text, a list of ids, or a list of either.
fn list_prompts(prompt: Value) -> Vec<Value> {
    match prompt {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        one => vec![one],
    }
}

fn ids_of(model: &Model, prompt: &Value, add_special_tokens: bool) -> ApiResult<Vec<u32>> {
    let tokenizer = model.tokenizer();
    let ids = match prompt.as_str() {
        Some(text) => {
            tokenizer.check_length(text, model.positions).map_err(|error| too_long("prompt", error))?;
            if add_special_tokens { tokenizer.encode(text)? } else { tokenizer.encode_bare(text)? }
        }
        None => serde::Deserialize::deserialize(prompt)
            .map_err(|_| ApiError::field("prompt", "must be a text, a list of token ids, or a list of either"))?,
    };
    model.check_prompt("prompt", &ids).map(|()| ids)
}

struct Text<'a> {
    tokenizer: &'a Tokenizer,
    /// The prompt that is still to be echoed: its text if it was given as one, and its ids.
    echo: Option<(Option<&'a str>, &'a [u32])>,
    has_logprobs: bool,
    /// The characters of the echo.
    start: usize,
}

impl Writer for Text<'_> {
    fn write(&mut self, piece: Piece) -> ApiResult<Value> {
        let (mut text, mut columns) = (String::new(), Columns::default());
        if let Some((given, ids)) = self.echo.take() {
            text = given.map_or_else(|| self.tokenizer.decode(ids), |given| Ok(given.to_owned()))?;
            self.start = text.chars().count();
            if self.has_logprobs {
                self.score_prompt(&text, ids, &piece.scores, &mut columns)?;
            }
        }
        if let Some(token) = piece.token.filter(|_| self.has_logprobs) {
            columns.push(self.tokenizer, token.id, token.logprob, &token.top, self.start + piece.offset);
        }
        let mut part = json!({"text": text + &piece.text, "logprobs": null, "finish_reason": piece.finish_reason});
        part["logprobs"] = self.has_logprobs.then(|| columns.into_json()).into();
        Ok(part)
    }
}

impl Text<'_> {
    fn score_prompt(&self, text: &str, ids: &[u32], scores: &[PromptScore], columns: &mut Columns) -> ApiResult<()> {
        // An evaluation would sum a short list in silence.
        if scores.len() + 1 != ids.len() {
            return Err(ApiError::internal(format_args!(
                "a prompt of {} tokens got {} scores",
                ids.len(),
                scores.len()
            )));
        }
        let (mut stream, mut rest, mut offset) = (self.tokenizer.stream(), text.chars(), 0);
        for (&id, score) in ids.iter().zip([None].into_iter().chain(scores.iter().map(Some))) {
            columns.push(self.tokenizer, id, score.map(|it| it.logprob), score.map_or(&[], |it| &it.top), offset);
            let mut own = stream.push(id)?;
            own.extend(self.tokenizer.special_token(id).filter(|spelling| rest.as_str().starts_with(spelling)));
            offset += rest.by_ref().take(own.chars().count()).count();
        }
        Ok(())
    }
}
