//! Incremental decoding.

use opsel_ops::Result;

use super::Tokenizer;

/// Turns ids into text as they arrive. The pieces, joined, equal [`Tokenizer::decode`] of all the ids.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The ids of the last piece, then those not yet given out. A decoder treats its first token specially (it drops a
    /// leading space), so new ids are decoded after old ones.
    ids: Vec<u32>,
    given_ids: usize,
    given_text: String,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, ids: Vec::new(), given_ids: 0, given_text: String::new() }
    }

    /// The text that `id` settles, which is empty in the middle of a character.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let inner = &self.tokenizer.inner;
        let Some(token) = inner.id_to_token(id).filter(|token| !inner.get_added_vocabulary().is_special_token(token))
        else {
            return Ok(String::new());
        };
        self.ids.push(id);
        // A run of byte tokens decodes as a whole: one bad byte at its end replaces every character before it.
        if token.len() == 6 && token.starts_with("<0x") && token.ends_with('>') {
            return Ok(String::new());
        }
        let piece = self.pending()?;
        if piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.given_ids);
        self.given_ids = self.ids.len();
        self.given_text = self.tokenizer.decode(&self.ids)?;
        Ok(piece)
    }

    /// The text that was held back.
    pub fn finish(self) -> Result<String> {
        self.pending()
    }

    fn pending(&self) -> Result<String> {
        let text = self.tokenizer.decode(&self.ids)?;
        let given = text.chars().zip(self.given_text.chars()).take_while(|(new, old)| new == old).count();
        Ok(text.chars().skip(given).collect())
    }
}
