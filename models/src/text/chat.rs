//! Chat templates, rendered as `transformers` renders them.

use std::collections::BTreeMap;

use minijinja::context;
use opsel_ops::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::settings::Settings;
use super::{CHAT_TEMPLATE, TOKENIZER_CONFIG, jinja};
use crate::files::{Config, Files};

/// What a template may write of its own. The longest real ones write a few thousand bytes.
const OWN_BYTES: usize = 1 << 18;
/// What it may write for each message, and for each byte of one: JSON can spell a byte with six.
const MESSAGE_BYTES: usize = 1 << 10;
const GROWTH: usize = 8;

/// One turn of a conversation.
#[derive(Clone, Debug, Serialize)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// A turn by `role`, which is usually `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A checkpoint's Jinja chat template. It can reach no file and no code, and its instructions are counted.
///
/// A single instruction can still exhaust the memory or the stack. To render a stranger's template, serialise it to a
/// process of the same program that has limits, as `opsel run` does.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChatTemplate {
    file: String,
    source: String,
    /// `bos_token` and its kin.
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    pub(crate) fn load(files: &Files) -> Result<Self> {
        let settings = Settings::load(files)?;
        let (file, source) = match files.text(CHAT_TEMPLATE)? {
            Some(source) => (CHAT_TEMPLATE, Some(source)),
            None => (TOKENIZER_CONFIG, configured_template(&settings.config)?),
        };
        let source = source.ok_or_else(|| {
            Error::input(format!(
                "{}: no chat template in {CHAT_TEMPLATE} or {TOKENIZER_CONFIG}; a base model takes a plain prompt",
                files.origin()
            ))
        })?;
        let special_tokens = settings.named.into_iter().map(|(name, token)| (name, token.content)).collect();
        Ok(Self::new(files.label(file), &source, special_tokens))
    }

    /// Errors call the template `file`. `special_tokens` maps `bos_token` and its kin to their text.
    pub(crate) fn new(file: String, source: &str, special_tokens: BTreeMap<String, String>) -> Self {
        Self { file, source: jinja::portable(source), special_tokens }
    }

    /// The prompt for `messages`, ending where the assistant answers.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let special_tokens = minijinja::Value::from_serialize(&self.special_tokens);
        let variables =
            context! { messages, add_generation_prompt => true, tools => (), documents => (), ..special_tokens };
        let text = jinja::environment(chrono::Local::now().into()).render_str(&self.source, variables);
        let text = text.map_err(|error| self.error(&error).with_source(error))?;
        let limit = messages.iter().fold(OWN_BYTES, |sum, turn| sum + MESSAGE_BYTES + GROWTH * turn.content.len());
        if text.len() > limit {
            return Err(self.error(format!("it wrote {} bytes, and the limit for this chat is {limit}", text.len())));
        }
        Ok(text)
    }

    /// An input error that reads "FILE: the chat template failed: PROBLEM".
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::input(format!("{}: the chat template failed: {:.2000}", self.file, problem.to_string()))
    }
}

/// The field is a template, or named ones in a list or an object.
fn configured_template(config: &Config) -> Result<Option<String>> {
    let default = match config.value("chat_template") {
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        Some(Value::Object(named)) => named.get("default"),
        _ => return config.get("chat_template"),
    };
    let source = default.and_then(Value::as_str).ok_or_else(|| config.error("chat_template", "has no \"default\""))?;
    Ok(Some(source.to_owned()))
}
