//! Between text and token ids.

mod chat;
mod stream;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use opsel_ops::{Error, Result};
use tokenizers::models::bpe::BPE;
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl};

use crate::files::Files;
pub use chat::{ChatTemplate, Message};
pub use stream::TextStream;

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Every file that this module reads.
pub(crate) const FILES: [&str; 4] = [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];

/// Nearly every model's tokenizer. Naming the type spares the copies of the vocabulary that finding it out would make.
type BpeTokenizer = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// A checkpoint's `tokenizer.json`.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    file: String,
}

impl Tokenizer {
    pub(crate) fn load(files: &Files) -> Result<Option<Self>> {
        files.text(TOKENIZER)?.map(|json| Self::parse(files.label(TOKENIZER), &json)).transpose()
    }

    fn parse(file: String, json: &str) -> Result<Self> {
        let invalid = |error| Error::input(format!("{file}: not a valid tokenizer: {error}"));
        // The library panics on some JSON that is cut off, so the syntax is checked first.
        serde_json::from_str::<serde::de::IgnoredAny>(json).map_err(|error| invalid(error.into()))?;
        let parse = || serde_json::from_str::<BpeTokenizer>(json).map(Into::into).or_else(|_| json.parse());
        let inner = guarded(parse).map_err(invalid)?;
        Self::new(file, inner)
    }

    /// Errors call the tokenizer `file`.
    pub(crate) fn new(file: String, mut inner: tokenizers::Tokenizer) -> Result<Self> {
        let invalid = |error| Error::input(format!("{file}: not a valid tokenizer: {error}"));
        // Training leaves these settings in the file. They would silently cut or pad a prompt.
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self { inner, file })
    }

    /// The ids of a plain prompt, with the special tokens that the tokenizer adds, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The ids of a conversation, up to where the assistant answers.
    ///
    /// If the model uses a BOS token, they start with exactly one, whether or not the template writes it.
    pub fn encode_chat(&self, template: &ChatTemplate, messages: &[Message]) -> Result<Vec<u32>> {
        let mut ids = self.ids(&template.render(messages)?, false)?;
        let bos = template.bos_token().and_then(|token| self.inner.token_to_id(token));
        if let Some(bos) = bos
            && ids.first() != Some(&bos)
            && self.encode("")?.first() == Some(&bos)
        {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, true))
            .map_err(|error| Error::input(format!("{}: cannot decode: {error}", self.file)))
    }

    /// A decoder for ids that arrive one at a time.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream::new(self)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = guarded(|| self.inner.encode_fast(text, add_special_tokens));
        let encoding = encoding.map_err(|error| Error::input(format!("{}: cannot encode: {error}", self.file)))?;
        Ok(encoding.get_ids().to_vec())
    }
}

/// The library panics on a file whose parts contradict each other, such as a template that names an undefined token.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("its parts contradict each other".into()))
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Tokenizer").field("file", &self.file).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
