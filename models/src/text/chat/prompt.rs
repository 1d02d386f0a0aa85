//! The ids of a conversation, in which only the template can write a token that marks a turn.
//!
//! Wherever a message spells such a token, a *break* is put inside the spelling: a noncharacter that the conversation
//! does not have. It passes through the template, keeps the tokenizer from finding the token, and is then taken out.
//! A template that looks for such a spelling would miss it, so the conversation is also rendered without breaks.

use std::collections::{BTreeSet, HashMap};
use std::ops::BitOr;

use aho_corasick::AhoCorasick;
use opsel_ops::{Error, Result};
use serde_json::Value;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizer};

use super::{ChatTemplate, Conversation, Message};
use crate::text::{Tokenizer, long};

const TOOL_TURN: [&str; 2] = ["<tool_response>", "</tool_response>"];

/// The special tokens, and those added ones that have the form `<|…|>`: some files leave their turns' markers ordinary.
/// Qwen's templates also tell a tool's turn from a user's by ordinary added tokens.
pub(in crate::text) struct Markers {
    spellings: BTreeSet<String>,
    longest: usize,
    by_id: HashMap<u32, String>,
    finder: AhoCorasick,
}

impl Markers {
    fn of(tokenizer: &tokenizers::Tokenizer) -> Result<Self, String> {
        let added = tokenizer.get_added_vocabulary();
        let has_bars = |text: &str| {
            [("<|", "|>"), ("<｜", "｜>")].iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
        };
        let is_marker = |text: &str| {
            text.chars().nth(1).is_some()
                && (added.is_special_token(text) || has_bars(text) || TOOL_TURN.contains(&text))
        };
        let markers = added.get_added_tokens_decoder().iter().filter(|(_, token)| is_marker(&token.content));
        let by_id: HashMap<_, _> = markers.map(|(&id, token)| (id, token.content.clone())).collect();
        let spellings = BTreeSet::from_iter(by_id.values().cloned());
        let finder = AhoCorasick::new(&spellings).map_err(|error| error.to_string())?;
        Ok(Self { longest: spellings.iter().map(String::len).max().unwrap_or(0), spellings, by_id, finder })
    }

    /// Breaks each spelling in `text`, and one that it only starts: a template may put another message right after it.
    fn break_text(&self, text: &mut String, with: char) -> bool {
        let mut starts: BTreeSet<_> = self.finder.find_overlapping_iter(&*text).map(|found| found.start()).collect();
        let trimmed = text.trim_end_matches(|char: char| char.is_whitespace() || char.is_control());
        let is_begun = |start: &usize| {
            let tail = &trimmed[*start..];
            self.spellings.range(tail.to_owned()..).next().is_some_and(|spelling| spelling.starts_with(tail))
        };
        starts.extend(trimmed.char_indices().rev().take(self.longest).map(|(start, _)| start).filter(is_begun));
        if starts.is_empty() {
            return false;
        }
        let mut broken = String::with_capacity(text.len());
        let mut done = 0;
        for start in starts {
            let end = text.ceil_char_boundary(start + 1);
            broken += &text[done..end];
            broken.push(with);
            done = end;
        }
        *text = broken + &text[done..];
        true
    }

    /// Breaks every text in `value`, and says whether any has changed.
    fn break_value(&self, value: &mut Value, with: char) -> bool {
        match value {
            Value::String(text) => self.break_text(text, with),
            Value::Array(items) => self.break_values(items, with),
            Value::Object(fields) => {
                let mut has_changed = self.break_values(fields.values_mut(), with);
                for (mut key, field) in std::mem::take(fields) {
                    has_changed |= self.break_text(&mut key, with);
                    fields.insert(key, field);
                }
                has_changed
            }
            _ => false,
        }
    }

    fn break_values<'a>(&self, values: impl IntoIterator<Item = &'a mut Value>, with: char) -> bool {
        values.into_iter().map(|value| self.break_value(value, with)).fold(false, BitOr::bitor)
    }
}

/// A conversation as its template wrote it.
pub struct ChatPrompt<'a> {
    tokenizer: &'a Tokenizer,
    markers: &'a Markers,
    broken: String,
    with: char,
}

impl Tokenizer {
    /// The ids of `messages`, up to where the assistant answers. It has a BOS only if the template writes one or a
    /// GGUF file asks for one. Text that spells a special token stays text, so no message can forge a turn.
    pub fn encode_chat(&self, template: &ChatTemplate, messages: &[Message]) -> Result<Vec<u32>> {
        self.chat_prompt(template, Conversation::of(messages))?.encode()
    }

    /// Renders a whole conversation, for [`ChatPrompt::encode`].
    pub fn chat_prompt(&self, template: &ChatTemplate, mut conversation: Conversation) -> Result<ChatPrompt<'_>> {
        let markers = self.markers.get_or_init(|| Markers::of(&self.inner)).as_ref();
        let markers = markers.map_err(|error| Error::input(format!("{}: {error}", self.file)))?;

        // `tojson` and a printed list may escape the break.
        let escaped = |char: char| format!("\\u{:x}", u32::from(char));
        let all: String = conversation.values_mut().map(|value| value.to_string()).collect();
        let unused = ('\u{fdd0}'..='\u{fdef}').find(|&char| !all.contains(char) && !all.contains(&escaped(char)));
        let with =
            unused.ok_or_else(|| Error::input("the conversation has every noncharacter from U+FDD0 to U+FDEF"))?;

        let plain = template.render_conversation(&conversation)?;
        if !markers.break_values(conversation.values_mut(), with) {
            return Ok(ChatPrompt { tokenizer: self, markers, broken: plain, with });
        }
        let mut broken = template.render_conversation(&conversation)?.replace(&escaped(with), &with.to_string());
        if broken.replace(with, "") != plain {
            // The template has acted on a spelling, as one does that drops old reasoning. That is safe if none is left
            // beyond those that the template writes by itself.
            let markers_in = |text| markers.finder.find_iter(text).map(|found| found.pattern());
            if !markers_in(&plain).eq(markers_in(&broken)) {
                return Err(Error::input(
                    "a message spells a special token that this chat template acts on, so it cannot be kept as text",
                ));
            }
            broken = plain;
        }
        Ok(ChatPrompt { tokenizer: self, markers, broken, with })
    }
}

impl ChatPrompt<'_> {
    /// The prompt, for reading.
    pub fn text(&self) -> String {
        self.broken.replace(self.with, "")
    }

    /// Its ids, in which only the template has written special tokens.
    pub fn encode(&self) -> Result<Vec<u32>> {
        let mut ids = if self.broken.contains(self.with) {
            long::check_uncut(self.broken.len())?;
            self.tokenizer.encoding(|| self.encode_broken())?
        } else {
            self.tokenizer.encode_bare(&self.broken)?
        };
        if let Some(bos) = self.tokenizer.chat_bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The tokenizer's own stages, with the breaks taken out once the added tokens have been found.
    fn encode_broken(&self) -> tokenizers::Result<Vec<u32>> {
        let inner = &self.tokenizer.inner;
        let mut pieces = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), &self.broken);
        pieces.normalize(|piece| {
            piece.filter(|char| char != self.with);
            Ok(())
        })?;
        if let Some(words) = inner.get_pre_tokenizer() {
            words.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| {
            let tokens = self.tokenizer.tokenize(word.get())?;
            // The unknown token is special too, and stands for other text than its own.
            let mut markers = tokens.iter().filter_map(|token| self.markers.by_id.get(&token.id));
            match markers.find(|spelling| word.get().contains(*spelling)) {
                Some(spelling) => Err(format!("a message has {spelling:?}, which it cannot keep as text").into()),
                None => Ok(tokens),
            }
        })?;
        let pieces = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(pieces.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten().map(|token| token.id)).collect())
    }
}
