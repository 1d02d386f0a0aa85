//! Between text and token ids.

mod chat;
mod class;
mod jinja;
mod long;
mod repairs;
mod scores;
mod settings;
mod stream;
pub(crate) mod turns;
mod vocabulary;
pub(crate) mod words;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;

use opsel_ops::{Error, Result};
use serde::Deserialize;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, Decoder, DecoderWrapper, Encoding, Model, NormalizedString, Normalizer, NormalizerWrapper, OffsetType,
    PostProcessorWrapper, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, Token, TokenizerImpl,
};

use crate::files::Files;
use chat::Markers;
pub use chat::{ChatPrompt, ChatTemplate, Conversation, Ending, Message};
pub(crate) use scores::Scores;
use settings::Settings;
pub use stream::TextStream;

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Every file that this module reads.
pub(crate) const FILES: [&str; 5] = [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE];

/// The longest in published vocabularies are runs of blanks, of about 100 bytes.
const MAX_ADDED_BYTES: usize = 256;
/// All of them together. Finding them takes 50 bytes of memory for each.
const MAX_ALL_ADDED_BYTES: usize = 4 << 20;

/// Nearly every model's tokenizer. Naming the type spares the copies of the vocabulary that finding it out would make.
type BpeTokenizer = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// A checkpoint's tokenizer: its `tokenizer.json`, with what the files beside it change.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    file: String,
    eos: Option<u32>,
    /// The BOS that a conversation starts with even if its template writes none.
    chat_bos: Option<u32>,
    /// With these, `inner`'s model is only a vocabulary.
    scores: Option<Scores>,
    /// Found for the first conversation.
    markers: OnceLock<Result<Markers, String>>,
}

impl Tokenizer {
    pub(crate) fn load(files: &Files) -> Result<Option<Self>> {
        let Some(json) = files.text(TOKENIZER)? else { return Ok(None) };
        let (file, settings) = (files.label(TOKENIZER), Settings::load(files)?);
        let mut inner = guarded(|| parse(&json, &settings)).map_err(|error| invalid(&file, error))?;
        inner.set_encode_special_tokens(settings.config.get("split_special_tokens")?.unwrap_or(false));
        let eos = settings.eos().and_then(|token| inner.token_to_id(token));
        Ok(Some(Self { eos, ..Self::new(file, inner)? }))
    }

    /// Errors call the tokenizer `file`.
    pub(crate) fn new(file: String, mut inner: tokenizers::Tokenizer) -> Result<Self> {
        // Training leaves these settings in the file. They would silently cut or pad a prompt.
        inner.with_padding(None).with_truncation(None).map_err(|error| invalid(&file, error))?;
        Ok(Self { inner, file, eos: None, chat_bos: None, scores: None, markers: OnceLock::new() })
    }

    /// Makes it join pieces by their scores, as SentencePiece does, and not by its model's merges.
    pub(crate) fn with_scores(self, scores: Option<Scores>) -> Self {
        Self { scores, ..self }
    }

    pub(crate) fn with_chat_bos(self, chat_bos: Option<u32>) -> Self {
        Self { chat_bos, ..self }
    }

    /// Those of its special tokens that are known to end a turn.
    pub(crate) fn turn_ends(&self) -> Vec<u32> {
        let added = self.inner.get_added_vocabulary();
        let special = |token: &str| self.inner.token_to_id(token).filter(|_| added.is_special_token(token));
        turns::ends(|token| special(token).is_some()).into_iter().filter_map(special).collect()
    }

    /// The id of the tokenizer's own `eos_token`.
    pub(crate) fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// The ids of a plain prompt, with the special tokens that the tokenizer adds, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let tokens: Vec<_> = ids.iter().filter_map(|&id| self.token(id)).collect();
        let decode = || match self.inner.get_decoder() {
            Some(decoder) => decoder.decode(tokens),
            None => Ok(tokens.join(" ")),
        };
        guarded(decode)
            .map_err(|error| Error::input(format!("{}: cannot decode: {error}", self.file)).with_source(error))
    }

    /// A decoder for ids that arrive one at a time.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream::new(self)
    }

    /// `None` for an id that has no text. An added token that is matched after the normaliser stands for its
    /// normalised text, which may start with a space.
    fn token(&self, id: u32) -> Option<String> {
        let added = self.inner.get_added_vocabulary();
        let token = self.inner.id_to_token(id).filter(|token| !added.is_special_token(token))?;
        let is_normalized = added.get_added_tokens_decoder().get(&id).is_some_and(|token| token.normalized);
        let Some(normalizer) = self.inner.get_normalizer().filter(|_| is_normalized) else { return Some(token) };
        let mut text = NormalizedString::from(token);
        normalizer.normalize(&mut text).ok()?;
        Some(text.get().to_owned())
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        if text.len() <= long::WHOLE_BYTES {
            return self.ids_at_once(text, add_special_tokens);
        }
        // What the tokenizer adds around one token, it adds around any text.
        let one = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let frame = guarded(|| self.inner.post_process(one, None, add_special_tokens));
        let (frame, ids) = (frame.map_err(|error| invalid(&self.file, error))?, self.ids_in_parts(text)?);
        Ok(Vec::from_iter(frame.get_ids().split(|&id| id == u32::MAX)).join(&ids[..]))
    }

    fn ids_at_once(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.encoding(|| {
            let pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
            self.inner.post_process(self.encode_pieces(pieces)?, None, add_special_tokens)
        })?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Runs the library's stages of encoding, and names the file in their error.
    fn encoding<T>(&self, stages: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
        guarded(stages)
            .map_err(|error| Error::input(format!("{}: cannot encode: {error}", self.file)).with_source(error))
    }

    /// Encodes normalised text, whose added tokens have been found.
    fn encode_pieces(&self, mut pieces: PreTokenizedString) -> tokenizers::Result<Encoding> {
        if let Some(words) = self.inner.get_pre_tokenizer() {
            words.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.tokenize(word.get()))?;
        pieces.into_encoding(None, 0, OffsetType::None)
    }

    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        match &self.scores {
            Some(scores) => scores.tokenize(self.inner.get_model(), word),
            None => self.inner.get_model().tokenize(word),
        }
    }
}

fn parse(json: &str, settings: &Settings) -> tokenizers::Result<tokenizers::Tokenizer> {
    #[derive(Deserialize)]
    struct Outline {
        #[serde(default)]
        added_tokens: Vec<Added>,
    }
    #[derive(Deserialize)]
    struct Added {
        content: String,
    }
    // This checks the syntax too: the library panics on some JSON that is cut off.
    let outline: Outline = serde_json::from_str(json)?;
    let own = outline.added_tokens.iter().map(|token| &*token.content);
    check_added(own.chain(settings.special().chain(settings.declared.values()).map(|token| &*token.content)))?;

    let mut tokenizer: tokenizers::Tokenizer =
        serde_json::from_str::<BpeTokenizer>(json).map(Into::into).or_else(|_| json.parse())?;
    repairs::apply(&mut tokenizer, settings)?;
    let added = settings.added(tokenizer.get_added_tokens_decoder());
    add_tokens(&mut tokenizer, &added, settings);
    Ok(tokenizer)
}

/// The time to build the search for added tokens grows with the square of their length.
pub(crate) fn check_added<'a>(tokens: impl Iterator<Item = &'a str>) -> tokenizers::Result<()> {
    let mut all = 0;
    let Some(token) = tokens.inspect(|token| all += token.len()).find(|token| token.len() > MAX_ADDED_BYTES) else {
        let too_many =
            || format!("the added tokens have {all} bytes in all; the limit is {MAX_ALL_ADDED_BYTES}").into();
        return (all <= MAX_ALL_ADDED_BYTES).then_some(()).ok_or_else(too_many);
    };
    let (start, len) = (String::from_iter(token.chars().take(20)), token.len());
    Err(format!("the added token that starts with {start:?} has {len} bytes; the limit is {MAX_ADDED_BYTES}").into())
}

/// Adds those of `added`, and then of the special tokens, that the tokenizer lacks.
fn add_tokens(tokenizer: &mut tokenizers::Tokenizer, added: &BTreeMap<u32, AddedToken>, settings: &Settings) {
    let present: HashSet<_> = tokenizer.get_added_tokens_decoder().into_values().collect();
    let mut known: HashSet<_> = present.iter().chain(added.values()).map(|token| &token.content).collect();
    let is_named = |token: &AddedToken| settings.named.iter().any(|(_, named)| named.content == token.content);
    let lacking = added.values().filter(|token| !present.contains(token));
    let lacking = lacking.map(|token| token.clone().special(token.special || is_named(token)));
    let special = settings.special().filter(|token| known.insert(&token.content)).cloned();
    tokenizer.add_tokens(&lacking.chain(special).collect::<Vec<_>>());

    let given = |token: &AddedToken| tokenizer.token_to_id(&token.content);
    if let Some((id, token)) = added.iter().find(|&(&id, token)| given(token).is_some_and(|given| given != id)) {
        tracing::warn!(
            "the added token {:?} is declared as {id}, but gets another id, as in transformers",
            token.content
        );
    }
}

fn invalid(file: &str, error: tokenizers::Error) -> Error {
    Error::input(format!("{file}: not a valid tokenizer: {error}")).with_source(error)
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
mod expected;
#[cfg(test)]
mod tests;
