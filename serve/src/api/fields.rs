//! A request's JSON object. Each field is taken out as it is understood, and one that is left over is refused.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, ApiResult};

/// These never change an answer. There is one model, and the answer names it.
const IGNORED: [&str; 10] = [
    "metadata",
    "model",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// Fields that are not implemented, each with the value at which it changes nothing.
fn neutral_values() -> Value {
    json!({
        "best_of": 1, "echo": false, "functions": [], "include_stop_str_in_output": false, "length_penalty": 1,
        "min_tokens": 0, "modalities": ["text"], "skip_special_tokens": true, "suffix": "", "typical_p": 1,
        "use_beam_search": false,
    })
}

/// `null` is the same as leaving a field out.
pub(crate) struct Fields {
    /// How errors name this object, with a dot at the end unless it is the body.
    path: String,
    fields: Map<String, Value>,
}

impl Fields {
    pub(crate) fn parse(body: Vec<u8>) -> ApiResult<Self> {
        let bad =
            |problem: &dyn Display| ApiError::new(StatusCode::BAD_REQUEST, format_args!("the body is not {problem}"));
        // Windows's tools save a byte-order mark.
        match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body)) {
            Ok(Value::Object(fields)) => Ok(Self { path: String::new(), fields }),
            Ok(_) => Err(bad(&"a JSON object")),
            Err(error) => Err(bad(&format_args!("valid JSON: {error}"))),
        }
    }

    /// The object `value`, which errors call `name`.
    pub(super) fn of(name: &str, value: Value) -> ApiResult<Self> {
        match value {
            Value::Object(fields) => Ok(Self { path: format!("{name}."), fields }),
            _ => Err(ApiError::field(name, "must be an object")),
        }
    }

    pub(super) fn error(&self, name: &str, problem: impl Display) -> ApiError {
        ApiError::field(&format!("{}{name}", self.path), problem)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|value| !value.is_null())
    }

    pub(super) fn value(&mut self, name: &str) -> Option<Value> {
        self.fields.shift_remove(name).filter(|value| !value.is_null())
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        self.value(name).map(serde_json::from_value).transpose().map_err(|error| self.error(name, error))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is required"))
    }

    pub(super) fn flag(&mut self, name: &str) -> ApiResult<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub(super) fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> ApiResult<Option<usize>> {
        match self.take(name)? {
            Some(count) if count < *range.start() => {
                Err(self.error(name, format_args!("must be at least {}", range.start())))
            }
            Some(count) if count > *range.end() => {
                Err(self.error(name, format_args!("must be at most {}", range.end())))
            }
            count => Ok(count),
        }
    }

    pub(super) fn object(&mut self, name: &str) -> ApiResult<Option<Self>> {
        self.value(name).map(|value| Self::of(&format!("{}{name}", self.path), value)).transpose()
    }

    /// The fields that were not taken.
    pub(super) fn into_rest(self) -> Map<String, Value> {
        self.fields
    }

    /// Refuses the first field that was not taken and might change the answer.
    pub(super) fn finish(self) -> ApiResult<()> {
        let neutral = neutral_values();
        let is_harmless = |name: &str, value: &Value| {
            let is_neutral =
                *value == neutral[name] || value.as_f64().is_some_and(|it| Some(it) == neutral[name].as_f64());
            value.is_null() || IGNORED.contains(&name) || is_neutral
        };
        match self.fields.iter().find(|(name, value)| !is_harmless(name, value)) {
            Some((name, _)) => Err(self.error(name, "is not supported").with_code("unsupported_parameter")),
            None => Ok(()),
        }
    }
}
