//! Chat templates, rendered as `transformers` renders them.

mod conversation;
mod prompt;

use std::collections::BTreeMap;

use opsel_ops::{Error, Result};
use serde_json::Value;

pub use self::conversation::{Conversation, Ending, Message};
pub use self::prompt::ChatPrompt;
pub(super) use self::prompt::Markers;
use super::jinja::Program;
use super::settings::Settings;
use super::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use crate::files::{Config, Files};

/// What a template may write of its own. The longest real ones write a few thousand bytes.
const OWN_BYTES: usize = 1 << 18;
/// What it may write for each message, and for each byte of one: JSON can spell a byte with six.
const MESSAGE_BYTES: usize = 1 << 10;
const GROWTH: usize = 8;

/// A checkpoint's Jinja chat template. It can reach no file and no code, and its work is counted and limited, so a
/// stranger's template is safe to render.
#[derive(Debug)]
pub struct ChatTemplate {
    file: String,
    program: Program,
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
        Self { file, program: Program::new(source), special_tokens }
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        self.program.source()
    }

    /// The text of the token that the template calls `name`, such as `bos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name).map(String::as_str)
    }

    /// The prompt for `messages`, ending where the assistant answers. It is for reading: only
    /// [`Tokenizer::encode_chat`](crate::Tokenizer::encode_chat) can tell a special token from a message that spells one.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.render_conversation(&Conversation::of(messages))
    }

    fn render_conversation(&self, conversation: &Conversation) -> Result<String> {
        let mut variables: serde_json::Map<_, _> =
            self.special_tokens.iter().map(|(name, text)| (name.clone(), text.as_str().into())).collect();
        variables.extend(conversation.variables()?);
        let variables = Value::Object(variables);
        let bytes = variables.to_string().len();
        let text = self.program.render(minijinja::Value::from_serialize(&variables), bytes);
        let text = text.map_err(|error| self.error(&error).with_source(error))?;
        let limit = OWN_BYTES + MESSAGE_BYTES * conversation.len() + GROWTH * bytes;
        if text.len() > limit {
            return Err(self.error(format!("it wrote {} bytes, and the limit for this chat is {limit}", text.len())));
        }
        conversation
            .cut(text)
            .ok_or_else(|| self.error("it does not write the last message, which was to be continued"))
    }

    fn error(&self, problem: impl std::fmt::Display) -> Error {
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
