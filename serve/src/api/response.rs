//! The envelope of a completion. A whole answer is its stream's parts joined, so the two cannot differ.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use super::Settings;
use crate::error::ApiResult;
use crate::generation::{Usage, Writer, generate};
use crate::http::Exchange;
use crate::model;

/// How an endpoint names its answers.
pub(super) struct Names {
    pub id: &'static str,
    pub whole: &'static str,
    pub chunk: &'static str,
}

/// Generates, and sends the stream or returns the whole answer.
pub(super) fn respond<W: Writer>(
    exchange: &mut Exchange,
    names: &Names,
    settings: &Settings,
    prompts: &[Vec<u32>],
    writer: impl Fn(usize) -> W,
) -> ApiResult<Option<Value>> {
    let object = if settings.stream.is_some() { names.chunk } else { names.whole };
    let head = json!({"id": unique_id(names.id), "object": object, "created": model::now(), "model": exchange.shared.model.name});
    let envelope = |choices: Vec<Value>, usage: Option<&Usage>| {
        let mut envelope = head.clone();
        envelope["choices"] = choices.into();
        envelope["usage"] = usage.map(Usage::to_json).into();
        envelope
    };
    let mut choices = vec![Value::Null; prompts.len() * settings.n];
    let usage = generate(exchange, settings, prompts, writer, |exchange, index, mut part, usage| {
        part["index"] = index.into();
        match settings.stream {
            Some(stream) => exchange.send(&envelope(vec![part], stream.usage_throughout.then_some(usage)))?,
            None => join(&mut choices[index], part),
        }
        Ok(())
    })?;
    if settings.stream.is_some_and(|stream| stream.usage_at_end) {
        exchange.send(&envelope(Vec::new(), Some(&usage)))?;
    }
    Ok(settings.stream.is_none().then(|| envelope(choices, Some(&usage))))
}

pub(super) fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}

/// Strings and arrays grow, as they do in a client that reads a stream.
fn join(whole: &mut Value, part: Value) {
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => *text += &more,
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (Value::Object(fields), Value::Object(more)) => {
            more.into_iter().for_each(|(name, value)| join(fields.entry(name).or_insert(Value::Null), value));
        }
        (whole, part) => *whole = part,
    }
}
