//! Chat templates, rendered as `transformers` renders them.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::{Environment, ErrorKind, context};
use opsel_ops::{Error, Result};
use serde::Serialize;
use serde_json::Value;

use super::{CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::files::{Config, Files};

/// Real templates take a few hundred instructions a message. This stops one that never ends.
const FUEL: u64 = 2_000_000;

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

/// A checkpoint's Jinja chat template. It can reach no file and no code, and its running time is bounded.
#[derive(Debug)]
pub struct ChatTemplate {
    file: String,
    source: String,
    /// `bos_token` and its kin.
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    pub(crate) fn load(files: &Files) -> Result<Self> {
        let config = files.json(TOKENIZER_CONFIG)?;
        let (file, source) = match files.text(CHAT_TEMPLATE)? {
            Some(source) => (CHAT_TEMPLATE, Some(source)),
            None => (TOKENIZER_CONFIG, config.as_ref().map(configured_template).transpose()?.flatten()),
        };
        let source = source.ok_or_else(|| {
            Error::input(format!(
                "{}: no chat template in {CHAT_TEMPLATE} or {TOKENIZER_CONFIG}; a base model takes a plain prompt",
                files.origin()
            ))
        })?;
        let special_tokens = [files.json(SPECIAL_TOKENS)?, config].iter().flatten().flat_map(special_tokens).collect();
        Ok(Self::new(files.label(file), &source, special_tokens))
    }

    /// Errors call the template `file`. `special_tokens` maps `bos_token` and its kin to their text.
    pub(crate) fn new(file: String, source: &str, special_tokens: BTreeMap<String, String>) -> Self {
        Self { file, source: portable(source), special_tokens }
    }

    /// The prompt for `messages`, ending where the assistant answers.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| -> Result<(), _> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", |format: &str| {
            strftime(format, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
        });
        let special_tokens = minijinja::Value::from_serialize(&self.special_tokens);
        let variables =
            context! { messages, add_generation_prompt => true, tools => (), documents => (), ..special_tokens };
        let text = jinja.render_str(&self.source, variables);
        text.map_err(|error| Error::input(format!("{}: the chat template failed: {error}", self.file)))
    }

    pub(super) fn bos_token(&self) -> Option<&str> {
        self.special_tokens.get("bos_token").map(String::as_str)
    }
}

/// The field is a template, or a list of named ones.
fn configured_template(config: &Config) -> Result<Option<String>> {
    let Some(Value::Array(named)) = config.value("chat_template") else {
        return config.get("chat_template");
    };
    let default = named.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str());
    default.map(|source| Some(source.to_owned())).ok_or_else(|| config.error("chat_template", "has no \"default\""))
}

/// A special token is written as its text, or as an object with the text under `content`.
fn special_tokens(config: &Config) -> impl Iterator<Item = (String, String)> {
    config.entries().filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, value)| {
        Some((key.to_owned(), value.as_str().or_else(|| value["content"].as_str())?.to_owned()))
    })
}

/// Does what Python's Jinja does and minijinja does not: it reads CRLF as a newline, and in `transformers` it has a
/// `generation` block that only marks text for training.
fn portable(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let rewrite = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(['-', '+', ' ']) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "if true")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("endgeneration", "endif")),
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// Formats a Unix time in UTC, with the directives that templates use to state today's date.
pub(super) fn strftime(format: &str, seconds: u64) -> Result<String, minijinja::Error> {
    const MONTHS: &str = "January February March April May June July August September October November December";
    const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
    let days = seconds / 86_400;
    let (year, month, day) = calendar_date(days);
    let month_name = MONTHS.split(' ').nth(month - 1).unwrap_or_default();
    let weekday = WEEKDAYS[(days % 7) as usize];

    let mut text = String::new();
    let mut chars = format.chars();
    while let Some(char) = chars.next() {
        if char != '%' {
            text.push(char);
            continue;
        }
        text += &match chars.next() {
            Some('Y') => year.to_string(),
            Some('y') => format!("{:02}", year % 100),
            Some('m') => format!("{month:02}"),
            Some('d') => format!("{day:02}"),
            Some('B') => month_name.to_owned(),
            Some('b') => month_name[..3].to_owned(),
            Some('A') => weekday.to_owned(),
            Some('a') => weekday[..3].to_owned(),
            Some('H') => format!("{:02}", seconds / 3600 % 24),
            Some('M') => format!("{:02}", seconds / 60 % 60),
            Some('S') => format!("{:02}", seconds % 60),
            Some('%') => "%".to_owned(),
            _ => {
                let message = format!("strftime_now does not support the format {format:?}");
                return Err(minijinja::Error::new(ErrorKind::InvalidOperation, message));
            }
        };
    }
    Ok(text)
}

/// The year, month and day that lie `days` after 1 January 1970.
fn calendar_date(mut days: u64) -> (u64, usize, u64) {
    let (mut year, mut month) = (1970_u64, 1);
    loop {
        let leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length = match month {
            2 => 28 + u64::from(leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = if month == 12 { (year + 1, 1) } else { (year, month + 1) };
    }
}
