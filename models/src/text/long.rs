//! Long texts. Encoding takes some 200 bytes of memory for each byte, so they are counted and encoded in parts.

use opsel_ops::{Error, Result};

use super::Tokenizer;

/// A text is counted in parts of this size, and encoded in parts of at least this size.
const PART_BYTES: usize = 1 << 16;
/// More tokens than a cut between two counted parts adds.
const TOKENS_PER_CUT: usize = 64;
/// A text up to this size is encoded at once.
pub(super) const WHOLE_BYTES: usize = 1 << 20;
/// The most that is encoded at once, where no cut is safe.
const UNCUT_BYTES: usize = 4 << 20;
/// The text on each side of a cut that shows whether a token or a word would cross it.
const MARGIN_BYTES: usize = 1 << 10;
/// The places that are tried for one cut.
const TRIES: usize = 64;

impl Tokenizer {
    /// Refuses a text that has far more tokens than `positions`, in much less time and memory than encoding it takes. A
    /// text that passes may still be too long by a little.
    pub fn check_length(&self, text: &str, positions: usize) -> Result<()> {
        let (mut rest, mut tokens) = (text, 0);
        while rest.len() > PART_BYTES {
            let (part, tail) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
            (rest, tokens) = (tail, tokens + self.ids(part, false)?.len().saturating_sub(TOKENS_PER_CUT));
            if tokens > positions {
                let (read, all) = (text.len() - rest.len(), text.len());
                return Err(Error::input(format!(
                    "the prompt is longer than the model's limit of {positions} positions: the first {read} of its \
                     {all} bytes already have more tokens"
                )));
            }
        }
        Ok(())
    }

    /// The ids that the whole text would give, without added special tokens. A tokenizer treats the start of a text
    /// specially, so each part is encoded after the margin before it, whose ids are then dropped.
    pub(super) fn ids_in_parts(&self, text: &str) -> Result<Vec<u32>> {
        let (mut ids, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let (margin, end) = (margin_before(text, start), self.next_cut(text, start)?);
            check_uncut(end - start)?;
            let known = self.ids_at_once(&text[margin..start], false)?.len();
            ids.extend(&self.ids_at_once(&text[margin..end], false)?[known..]);
            start = end;
        }
        Ok(ids)
    }

    /// A place before a single space or after a single newline that no token crosses, or else the text's end.
    fn next_cut(&self, text: &str, start: usize) -> Result<usize> {
        let around = text.as_bytes().array_windows().enumerate().skip(start + PART_BYTES);
        let places = around.filter_map(|(at, &[before, blank, after])| match blank {
            _ if before.is_ascii_whitespace() || after.is_ascii_whitespace() => None,
            b' ' => Some(at + 1),
            b'\n' => Some(at + 2),
            _ => None,
        });
        for cut in places.take(TRIES) {
            let (first, last) = (margin_before(text, cut), text.floor_char_boundary(cut + MARGIN_BYTES));
            if self.ids_at_once(&text[first..last], false)?.starts_with(&self.ids_at_once(&text[first..cut], false)?) {
                return Ok(cut);
            }
        }
        Ok(text.len())
    }
}

fn margin_before(text: &str, cut: usize) -> usize {
    text.floor_char_boundary(cut.saturating_sub(MARGIN_BYTES))
}

pub(super) fn check_uncut(bytes: usize) -> Result<()> {
    if bytes > UNCUT_BYTES {
        return Err(Error::input(format!(
            "the text has {bytes} bytes that can only be encoded at once, and the limit is {UNCUT_BYTES}"
        )));
    }
    Ok(())
}
