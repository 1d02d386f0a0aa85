//! The tokenizer and the chat template that GGUF's metadata describes.

use std::collections::{BTreeMap, HashSet};

use opsel_ops::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::Gguf;
use super::header::Array;
use super::scheme::Scheme;
use crate::text::{Scores, check_added};
use crate::{ChatTemplate, Tokenizer};

const MODEL: &str = "tokenizer.ggml.model";
pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const TEMPLATE: &str = "tokenizer.chat_template";

/// A template's name for a special token, and GGUF's.
const NAMED: [(&str, &str); 4] = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
/// The tokens that have SentencePiece's first ids, unless the file says otherwise.
const FIRST_PIECES: [&str; 3] = ["unknown", "bos", "eos"];

/// The id and text of special tokens, by a template's names for them.
type Named<'a> = BTreeMap<&'static str, (u32, &'a str)>;

impl Gguf {
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        let source: String = self.scalars.get(TEMPLATE)?.ok_or_else(|| {
            Error::input(format!("{}: no chat template in `{TEMPLATE}`; a base model takes a plain prompt", self.label))
        })?;
        let named = self.named(&self.array(TOKENS, Array::strings)?.unwrap_or_default())?;
        let special = named.into_iter().map(|(name, (_, token))| (format!("{name}_token"), token.to_owned()));
        Ok(ChatTemplate::new(self.label.clone(), &source, special.collect()))
    }

    /// `None` for a file without a vocabulary.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let meta = &self.scalars;
        let Some(model) = meta.get::<String>(MODEL)?.filter(|model| model != "none" && model != "no_vocab") else {
            return Ok(None);
        };
        let tokens = self.array(TOKENS, Array::strings)?.ok_or_else(|| meta.missing(TOKENS))?;
        let vocab: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
        let named = self.named(&tokens)?;
        let (scheme, merges, scores) = match model.as_str() {
            "gpt2" | "gemma4" => (Scheme::merged(&self.label, meta, &model)?, self.merges(&vocab)?, None),
            "llama" => {
                let scores = self.numbers(SCORES, tokens.len())?.ok_or_else(|| meta.missing(SCORES))?;
                let scores = Scores::new(&scores, named.get("unk").map(|&(id, _)| id));
                (Scheme::sentence_piece(meta)?, Vec::new(), Some(scores))
            }
            _ => {
                return Err(meta.error(MODEL, format!("is {model:?}; the supported ones are gemma4, gpt2 and llama")));
            }
        };
        let bpe = BPE::builder().vocab_and_merges(vocab, merges);
        let bpe = bpe.ignore_merges(scheme.prefers_whole_words).byte_fallback(scheme.has_byte_tokens).build();
        let mut inner = tokenizers::Tokenizer::new(bpe.map_err(|error| self.invalid(error))?);
        inner.with_normalizer(self.part::<Option<NormalizerWrapper>>(&scheme.normalizer)?);
        inner.with_pre_tokenizer(self.part::<Option<PreTokenizerWrapper>>(&scheme.pre_tokenizer)?);
        inner.with_decoder(self.part::<Option<DecoderWrapper>>(&scheme.decoder)?);
        inner.with_post_processor(Some(self.post_processor(&named, scheme.adds_bos)?));

        let bounds = Vec::from_iter(["bos", "eos"].iter().filter_map(|name| Some(named.get(name)?.1)));
        let added = self.added_tokens(&tokens, &bounds)?;
        check_added(added.iter().map(|token| &*token.content)).map_err(|error| self.invalid(error))?;
        inner.add_tokens(&added);
        let bos = named.get("bos").filter(|_| scheme.adds_bos).map(|&(id, _)| id);
        Ok(Some(Tokenizer::new(self.label.clone(), inner)?.with_scores(scores).with_chat_bos(bos)))
    }

    /// The id in `tokenizer.ggml.NAME_token_id`. Some converters write -1 for none, signed or not.
    pub(super) fn token_id(&self, name: &str) -> Result<Option<u32>> {
        let key = id_key(name);
        match self.scalars.value(&key) {
            Some(id) if id == -1 || id == u32::MAX => Ok(None),
            None if self.scalars.value(MODEL).is_some_and(|model| model == "llama") => {
                Ok(FIRST_PIECES.iter().position(|&piece| piece == name).map(|id| id as u32))
            }
            _ => self.scalars.get(&key),
        }
    }

    fn named<'a>(&self, tokens: &[&'a str]) -> Result<Named<'a>> {
        let mut named = BTreeMap::new();
        for (name, ours) in NAMED {
            let Some(id) = self.token_id(ours)? else { continue };
            let past = || self.scalars.error(&id_key(ours), format!("is {id}, past the {} tokens", tokens.len()));
            named.insert(name, (id, *tokens.get(id as usize).ok_or_else(past)?));
        }
        Ok(named)
    }

    /// An optional array with a number for each token.
    pub(super) fn numbers(&self, key: &str, tokens: usize) -> Result<Option<Vec<f64>>> {
        self.array(key, |array| match array.numbers()? {
            numbers if numbers.len() == tokens => Ok(numbers),
            numbers => Err(format!("has {} items for {tokens} tokens", numbers.len())),
        })
    }

    /// A merge that is listed twice has its first rank.
    fn merges(&self, vocab: &Vocab) -> Result<Merges> {
        let pair = |merge: &str| {
            let (left, right) = merge.split_once(' ')?;
            let known = [left, right, &format!("{left}{right}")].iter().all(|&token| vocab.contains_key(token));
            known.then(|| (left.to_owned(), right.to_owned()))
        };
        let checked =
            |merge| pair(merge).ok_or_else(|| format!("has {merge:?}, which is not two tokens that make one"));
        let merges = self.array(MERGES, |array| {
            let mut seen = HashSet::new();
            array.strings()?.into_iter().filter(|&merge| seen.insert(merge)).map(checked).collect()
        })?;
        merges.ok_or_else(|| self.scalars.missing(MERGES))
    }

    fn post_processor(&self, named: &Named, adds_bos: bool) -> Result<PostProcessorWrapper> {
        let mut single = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
        let mut special = json!({});
        for (name, is_added) in [("bos", adds_bos), ("eos", self.scalars.flag("tokenizer.ggml.add_eos_token")?)] {
            if let Some((id, token)) = named.get(name).filter(|_| is_added) {
                let at = if name == "bos" { 0 } else { single.len() };
                single.insert(at, json!({"SpecialToken": {"id": name, "type_id": 0}}));
                special[name] = json!({"id": name, "ids": [id], "tokens": [token]});
            }
        }
        self.part(&json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}))
    }

    /// A part of a tokenizer, from its form in `tokenizer.json`.
    fn part<T: DeserializeOwned>(&self, json: &Value) -> Result<T> {
        serde_json::from_str(&json.to_string()).map_err(|error| self.invalid(error.into()))
    }

    fn invalid(&self, error: tokenizers::Error) -> Error {
        Error::input(format!("{}: not a valid tokenizer: {error}", self.label)).with_source(error)
    }
}

fn id_key(name: &str) -> String {
    format!("tokenizer.ggml.{name}_token_id")
}
