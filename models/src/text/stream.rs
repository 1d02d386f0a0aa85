//! Incremental decoding.

use opsel_ops::Result;

use super::Tokenizer;

/// A character has at most this many bytes, and so spans at most this many tokens.
const CONTEXT: usize = 4;

/// Turns ids into text as they arrive. The pieces, joined, equal [`Tokenizer::decode`] of all the ids.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last few ids that were given out, then those that were not. A decoder treats its first token specially (it
    /// drops a leading space), so new ids are decoded after old ones.
    ids: Vec<u32>,
    /// The part of their text that was given out.
    given: String,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, ids: Vec::new(), given: String::new() }
    }

    /// Makes the text a continuation of `prompt`, so that a space at its start is kept.
    pub fn after(mut self, prompt: &[u32]) -> Result<Self> {
        if prompt.iter().all(|&id| self.tokenizer.token(id).is_none()) {
            return Ok(self);
        }
        // Any token of whole characters can stand for the prompt, whose own last bytes could merge with new ones.
        let vocabulary = 0..self.tokenizer.inner.get_vocab_size(false) as u32;
        for id in prompt.iter().rev().copied().chain(vocabulary) {
            if self.tokenizer.token(id).is_some_and(|token| !is_byte(&token)) {
                let text = self.tokenizer.decode(&[id])?;
                if !text.contains(char::REPLACEMENT_CHARACTER) {
                    (self.ids, self.given) = (vec![id], text);
                    break;
                }
            }
        }
        Ok(self)
    }

    /// The text that `id` settles, which is empty in the middle of a character.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let Some(token) = self.tokenizer.token(id) else { return Ok(String::new()) };
        self.ids.push(id);
        // A run of byte tokens decodes as a whole: one bad byte at its end replaces every character before it.
        if is_byte(&token) {
            return Ok(String::new());
        }
        let piece = self.news(&self.settled()?);
        self.ids.drain(..self.ids.len().saturating_sub(CONTEXT));
        self.given = self.settled()?;
        Ok(piece)
    }

    /// The text that was held back.
    pub fn finish(self) -> Result<String> {
        Ok(self.news(&self.tokenizer.decode(&self.ids)?))
    }

    /// The whole characters that it holds back, as it does a newline that is a byte token.
    pub fn held(&self) -> Result<String> {
        match self.ids.last().and_then(|&id| self.tokenizer.token(id)).is_some_and(|token| is_byte(&token)) {
            true => Ok(self.news(&self.tokenizer.decode(&self.ids)?).replace(char::REPLACEMENT_CHARACTER, "")),
            false => Ok(String::new()),
        }
    }

    /// Only the last character can be the start of one that later bytes complete.
    fn settled(&self) -> Result<String> {
        let text = self.tokenizer.decode(&self.ids)?;
        Ok(text.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(&text).to_owned())
    }

    fn news(&self, text: &str) -> String {
        let given = text.chars().zip(self.given.chars()).take_while(|(new, old)| new == old).count();
        text.chars().skip(given).collect()
    }
}

fn is_byte(token: &str) -> bool {
    token.len() == 6 && token.starts_with("<0x") && token.ends_with('>')
}
