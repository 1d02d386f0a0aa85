//! The tokenizer, the chat template and the stop tokens that GGUF's metadata describes.

use std::collections::BTreeMap;

use opsel_ops::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::Gguf;
use super::header::Array;
use super::scheme::Scheme;
use crate::{ChatTemplate, Tokenizer};

const MODEL: &str = "tokenizer.ggml.model";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const TEMPLATE: &str = "tokenizer.chat_template";

/// Of the types of token: one that decoding leaves out, and one that is only kept whole.
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// A template's name for a special token, and GGUF's.
const NAMED: [(&str, &str); 4] = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
/// A file has room for one EOS where `generation_config.json` has a list, so these are known by their text.
const ENDS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];
/// Finding a piece's merges takes the square of its length. SentencePiece's default limit is 16 characters.
const MAX_PIECE_BYTES: usize = 1024;

impl Gguf {
    pub(super) fn stop_tokens(&self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for name in ["eos", "eot", "eom"] {
            ids.extend(self.token_id(&format!("tokenizer.ggml.{name}_token_id"))?);
        }
        let tokens = self.array(TOKENS, Array::strings)?.unwrap_or_default();
        Ok(ids
            .into_iter()
            .chain((0..).zip(tokens).filter(|(_, token)| ENDS.contains(token)).map(|(id, _)| id))
            .collect())
    }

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
        let (scheme, merges) = match model.as_str() {
            "gpt2" => (Scheme::byte_level(&self.label, meta)?, self.listed_merges(&vocab)?),
            "llama" => (Scheme::sentence_piece(meta)?, self.scored_merges(&tokens, &vocab)?),
            _ => return Err(meta.error(MODEL, format!("is {model:?}; the supported tokenizers are gpt2 and llama"))),
        };
        let mut bpe = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(scheme.prefers_whole_words);
        if model == "llama" {
            bpe = bpe.byte_fallback(true).fuse_unk(true);
            if let Some(&(_, unknown)) = named.get("unk") {
                bpe = bpe.unk_token(unknown.to_owned());
            }
        }
        let mut inner = tokenizers::Tokenizer::new(bpe.build().map_err(|error| self.invalid(error))?);
        inner.with_pre_tokenizer(Some(self.part::<PreTokenizerWrapper>(&scheme.pre_tokenizer)?));
        inner.with_decoder(Some(self.part::<DecoderWrapper>(&scheme.decoder)?));
        inner.with_post_processor(Some(self.post_processor(&named, scheme.adds_bos)?));

        let types = self.numbers(TYPES, tokens.len())?.unwrap_or_default();
        let typed = tokens.iter().zip(types).filter(|&(_, kind)| kind == CONTROL || kind == USER_DEFINED);
        let typed = typed.map(|(&token, kind)| (token, kind == CONTROL));
        let added = typed.chain(named.values().map(|&(_, token)| (token, true))).collect::<BTreeMap<_, _>>();
        let added = added.into_iter().map(|(token, special)| AddedToken::from(token, special).normalized(false));
        inner.add_tokens(&added.collect::<Vec<_>>());
        Tokenizer::new(self.label.clone(), inner).map(Some)
    }

    /// Some converters write -1 for none, signed or not.
    fn token_id(&self, key: &str) -> Result<Option<u32>> {
        if self.scalars.value(key).is_some_and(|id| id == -1 || id == u32::MAX) {
            return Ok(None);
        }
        self.scalars.get(key)
    }

    /// The id and text of each special token that the file names.
    fn named<'a>(&self, tokens: &[&'a str]) -> Result<BTreeMap<&'static str, (usize, &'a str)>> {
        let mut named = BTreeMap::new();
        for (name, key) in NAMED.map(|(name, ours)| (name, format!("tokenizer.ggml.{ours}_token_id"))) {
            let Some(id) = self.token_id(&key)? else { continue };
            let past = || self.scalars.error(&key, format!("is {id}, past the {} tokens", tokens.len()));
            named.insert(name, (id as usize, *tokens.get(id as usize).ok_or_else(past)?));
        }
        Ok(named)
    }

    /// An optional array with a number for each token.
    fn numbers(&self, key: &str, tokens: usize) -> Result<Option<Vec<f64>>> {
        self.array(key, |array| match array.numbers()? {
            numbers if numbers.len() == tokens => Ok(numbers),
            numbers => Err(format!("has {} items for {tokens} tokens", numbers.len())),
        })
    }

    fn listed_merges(&self, vocab: &Vocab) -> Result<Merges> {
        let pair = |merge: &str| {
            let (left, right) = merge.split_once(' ')?;
            let known = [left, right, &format!("{left}{right}")].iter().all(|&token| vocab.contains_key(token));
            known.then(|| (left.to_owned(), right.to_owned()))
        };
        let checked =
            |merge| pair(merge).ok_or_else(|| format!("has {merge:?}, which is not two tokens that make one"));
        let merges = self.array(MERGES, |array| array.strings()?.into_iter().map(checked).collect())?;
        merges.ok_or_else(|| self.scalars.missing(MERGES))
    }

    /// SentencePiece joins the two neighbours that make the piece of the highest score, so every way to cut a piece in
    /// two is a merge of that rank. Among equals the longer parts go first, as in `transformers`.
    fn scored_merges(&self, tokens: &[&str], vocab: &Vocab) -> Result<Merges> {
        if self.scalars.has(MERGES) {
            return self.listed_merges(vocab);
        }
        let scores = self.numbers(SCORES, tokens.len())?.ok_or_else(|| self.scalars.missing(SCORES))?;
        let mut merges = Vec::new();
        for (token, score) in tokens.iter().zip(scores) {
            if token.len() > MAX_PIECE_BYTES {
                return Err(self.scalars.error(TOKENS, format!("has a piece of over {MAX_PIECE_BYTES} bytes")));
            }
            let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            let known = cuts.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right));
            // Adding zero makes -0 equal to 0 in the total order.
            merges.extend(
                known.map(|(left, right)| (score + 0.0, [left, right].map(|p| p.chars().count()), left, right)),
            );
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
        Ok(merges.into_iter().map(|(.., left, right)| (left.to_owned(), right.to_owned())).collect())
    }

    fn post_processor(&self, named: &BTreeMap<&str, (usize, &str)>, adds_bos: bool) -> Result<PostProcessorWrapper> {
        let mut single = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
        let mut special = json!({});
        for (name, default) in [("bos", adds_bos), ("eos", false)] {
            let is_added = self.scalars.get(&format!("tokenizer.ggml.add_{name}_token"))?.unwrap_or(default);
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
