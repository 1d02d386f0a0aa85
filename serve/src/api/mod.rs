//! The bodies of requests and answers.

mod answer;
mod chat;
mod completions;
mod fields;
mod logprobs;
mod messages;
mod response;
mod settings;
mod tokens;
mod tools;

pub(crate) use chat::chat;
pub(crate) use completions::completions;
pub(crate) use fields::Fields;
pub(crate) use settings::Settings;
pub(crate) use tokens::{detokenize, tokenize, tokenizer_info};
