//! Single tokens, as a server shows them and a grammar reads them.

use opsel_ops::{Error, Result};
use tokenizers::DecoderWrapper;

use super::{Tokenizer, guarded};

impl Tokenizer {
    /// The ids of `text`, with no token such as BOS added. A special token that it spells becomes that token.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    /// The text of `ids`, with special tokens spelled out.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, false))
            .map_err(|error| Error::input(format!("{}: cannot decode: {error}", self.file)))
    }

    /// The spelling of a special token, which [`decode`](Self::decode) leaves out. `None` for any other id.
    pub fn special_token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id).filter(|token| self.inner.get_added_vocabulary().is_special_token(token))
    }

    /// The special token that has this spelling.
    pub fn special_id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling).filter(|_| self.inner.get_added_vocabulary().is_special_token(spelling))
    }

    /// The bytes that a token adds to a text, which need not be whole characters. `None` for a special token and for an
    /// id that has no token.
    pub fn token_bytes(&self, id: u32) -> Option<Vec<u8>> {
        let token = self.token(id)?;
        if self.inner.get_decoder().is_some_and(is_byte_level) {
            return Some(token.chars().map(byte_spelled_by).collect::<Option<_>>().unwrap_or_else(|| token.into()));
        }
        let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
        let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
        Some(byte.map_or_else(|| token.replace('▁', " ").into(), |byte| vec![byte]))
    }
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        other => matches!(other, DecoderWrapper::ByteLevel(_)),
    }
}

/// In a byte-level vocabulary a printable byte spells itself, and the others take the characters from U+0100 in turn.
fn byte_spelled_by(char: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(char) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(char as usize - 0x100),
    }
}
