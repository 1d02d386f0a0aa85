//! `/v1/chat/completions`

use opsel_models::{Conversation, Tokenizer};
use serde_json::{Value, json};

use super::answer::{Answer, CALL, Place, THINK};
use super::response::{Names, respond, unique_id};
use super::tools::{Call, ToolChoice, Tools};
use super::{Fields, Settings, logprobs, messages};
use crate::error::{ApiError, ApiResult};
use crate::generation::{Piece, Writer};
use crate::http::Exchange;
use crate::limits;
use crate::model::{Model, too_long};

const NAMES: Names = Names { id: "chatcmpl-", whole: "chat.completion", chunk: "chat.completion.chunk" };

pub(crate) fn chat(exchange: &mut Exchange, mut fields: Fields) -> ApiResult<Option<Value>> {
    let model = &exchange.shared.clone().model;
    let tools = Tools::take(&mut fields, model)?;
    let conversation = messages::conversation(&mut fields, model, &tools)?;
    let limit = fields.count("max_completion_tokens", 1..=usize::MAX)?.or(fields.count("max_tokens", 1..=usize::MAX)?);
    let mut settings = Settings::take(&mut fields, model, limit, model.positions)?;
    settings.logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?) {
        (false, Some(1..)) => return Err(fields.error("top_logprobs", "needs `logprobs` to be true")),
        (wanted, top) => wanted.then(|| top.unwrap_or(0)),
    };
    if settings.schema.is_some() && tools.choice != ToolChoice::None {
        return Err(fields.error("response_format", "cannot go with tools, unless `tool_choice` is none"));
    }
    settings.limit_logprobs(model, settings.n)?;
    fields.finish()?;

    let prompt = encode(model, conversation)?;
    model.check_prompt("messages", &prompt)?;
    let place = match (tools.schema(), &settings.schema) {
        (Some(call), _) => {
            settings.schema = Some(call);
            Place::BareCall
        }
        (None, Some(_)) => Place::Content,
        (None, None) if opens_reasoning(model.tokenizer(), &prompt)? => Place::Reasoning,
        (None, None) => Place::Start,
    };
    let mut whole = respond(exchange, &NAMES, &settings, &[prompt], |_| Reply {
        tokenizer: model.tokenizer(),
        answer: Answer::new(&tools, place),
        most_calls: if tools.parallel { usize::MAX } else { 1 },
        calls: 0,
        has_begun: false,
    })?;
    whole.iter_mut().filter_map(|whole| whole["choices"].as_array_mut()).flatten().for_each(delta_to_message);
    Ok(whole)
}

pub(super) fn encode(model: &Model, conversation: Conversation) -> ApiResult<Vec<u32>> {
    let (tokenizer, named) = (model.tokenizer(), |error| ApiError::field("messages", error));
    let prompt = tokenizer.chat_prompt(model.template()?, conversation).map_err(named)?;
    tokenizer.check_length(&prompt.text(), model.positions).map_err(|error| too_long("messages", error))?;
    prompt.encode().map_err(named)
}

/// Some templates write the opening tag for the model.
fn opens_reasoning(tokenizer: &Tokenizer, prompt: &[u32]) -> ApiResult<bool> {
    Ok(tokenizer.decode_all(&prompt[prompt.len().saturating_sub(16)..])?.trim_end().ends_with(THINK[0]))
}

struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    answer: Answer<'a>,
    most_calls: usize,
    calls: usize,
    has_begun: bool,
}

impl Writer for Reply<'_> {
    const MARKERS: &'static [&'static str] = &[THINK[0], THINK[1], CALL[0], CALL[1]];

    fn write(&mut self, piece: Piece) -> ApiResult<Value> {
        let sorted = self.answer.push(&piece.text, piece.finish_reason.is_some());
        // The role comes with the first token. In a chunk before it, it would stop a benchmark's clock early.
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let mut delta = if is_first { json!({"role": "assistant"}) } else { json!({}) };
        delta["content"] = sorted.content.into();
        if !sorted.reasoning.is_empty() {
            // Clients look for one name or the other.
            delta["reasoning"] = sorted.reasoning.clone().into();
            delta["reasoning_content"] = sorted.reasoning.into();
        }
        let calls = Vec::from_iter(sorted.calls.into_iter().zip(self.calls..self.most_calls).map(call_to_json));
        self.calls += calls.len();
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        let has_called = self.calls == self.most_calls || self.calls > 0 && piece.finish_reason == Some("stop");
        Ok(json!({
            "delta": delta,
            "logprobs": piece.token.and_then(|token| logprobs::of_chat(self.tokenizer, &token)),
            "finish_reason": if has_called { Some("tool_calls") } else { piece.finish_reason },
        }))
    }
}

fn call_to_json((Call { name, arguments }, index): (Call, usize)) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    json!({"index": index, "id": unique_id("call_"), "type": "function", "function": function})
}

fn delta_to_message(choice: &mut Value) {
    let mut message = choice.as_object_mut().and_then(|choice| choice.shift_remove("delta")).unwrap_or_default();
    if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
        calls.iter_mut().filter_map(Value::as_object_mut).for_each(|call| drop(call.shift_remove("index")));
        if message["content"] == "" {
            message["content"] = Value::Null;
        }
    }
    choice["message"] = message;
}
