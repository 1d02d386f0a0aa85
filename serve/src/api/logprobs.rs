//! Log-probs, in the two forms that OpenAI has for them.

use opsel_models::Tokenizer;
use serde_json::{Map, Value, json};

use crate::worker::Chosen;

/// JSON has no infinity. OpenAI writes this for a token that cannot occur.
const IMPOSSIBLE: f32 = -9999.0;

/// The columns of `/v1/completions`.
#[derive(Default)]
pub(super) struct Columns {
    tokens: Vec<Value>,
    own: Vec<Value>,
    top: Vec<Value>,
    offsets: Vec<Value>,
}

impl Columns {
    /// A prompt's first token has no log-prob.
    pub(super) fn push(
        &mut self,
        tokenizer: &Tokenizer,
        id: u32,
        logprob: Option<f32>,
        top: &[(u32, f32)],
        offset: usize,
    ) {
        let own = logprob.map(|logprob| (id, logprob));
        let mut best = Map::new();
        for &(id, logprob) in own.iter().chain(top.iter().filter(|(other, _)| *other != id)) {
            // Two tokens may have one spelling, and neither may take the other's place.
            let name = Some(name(tokenizer, id)).filter(|name| !best.contains_key(name));
            best.insert(name.unwrap_or_else(|| format!("token_id:{id}")), number(logprob));
        }
        self.tokens.push(name(tokenizer, id).into());
        self.own.push(logprob.map(number).into());
        self.top.push(logprob.map(|_| best).into());
        self.offsets.push(offset.into());
    }

    pub(super) fn into_json(self) -> Value {
        let columns = [
            ("tokens", self.tokens),
            ("token_logprobs", self.own),
            ("top_logprobs", self.top),
            ("text_offset", self.offsets),
        ];
        columns.into_iter().collect()
    }
}

/// One token of `/v1/chat/completions`.
pub(super) fn of_chat(tokenizer: &Tokenizer, token: &Chosen) -> Option<Value> {
    let entry = |&(id, logprob): &(u32, f32)| json!({"token": name(tokenizer, id), "logprob": number(logprob), "bytes": tokenizer.token_bytes(id)});
    let mut own = entry(&(token.id, token.logprob?));
    own["top_logprobs"] = token.top.iter().map(entry).collect();
    Some(json!({"content": [own], "refusal": null}))
}

/// A token's text. One that is not whole characters is spelled as OpenAI does, such as `bytes:\xe4\xbd`.
fn name(tokenizer: &Tokenizer, id: u32) -> String {
    match tokenizer.token_bytes(id).map(String::from_utf8) {
        Some(Ok(text)) => text,
        Some(Err(parts)) => {
            parts.as_bytes().iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"))
        }
        None => tokenizer.special_token(id).unwrap_or_else(|| format!("token_id:{id}")),
    }
}

fn number(logprob: f32) -> Value {
    if logprob.is_finite() { logprob } else { IMPOSSIBLE }.into()
}
