//! What the files beside `tokenizer.json` say, each with the precedence that `transformers` gives it.

use std::collections::BTreeMap;

use opsel_ops::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::class::Class;
use super::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::files::{Config, Files};

/// Those of these that the vocabulary lacks get their ids in this order.
const STANDARD: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const DECODER: &str = "added_tokens_decoder";
const EXTRA: &str = "extra_special_tokens";
const ADDITIONAL: &str = "additional_special_tokens";

pub(super) struct Settings {
    /// `tokenizer_config.json`, which is empty if there is none.
    pub config: Config,
    pub class: Option<Class>,
    /// That of `config.json`, or empty.
    pub model_type: String,
    /// `bos_token` and its kin.
    pub named: Vec<(String, AddedToken)>,
    /// Special tokens without a name.
    unnamed: Vec<AddedToken>,
    /// The added tokens that these files declare, by id.
    pub declared: BTreeMap<u32, AddedToken>,
}

impl Settings {
    pub fn load(files: &Files) -> Result<Self> {
        let empty = |name| Config::from_value(&files.label(name), json!({}));
        let read = |name| files.json(name)?.map_or_else(|| empty(name), Ok);
        let config = read(TOKENIZER_CONFIG)?;
        // A config that lists its added tokens is whole, and the files that did so before it are left over.
        let older = |name| if config.has(DECODER) { empty(name) } else { read(name) };
        let (map, added) = (older(SPECIAL_TOKENS)?, older(ADDED_TOKENS)?);
        let model = read("config.json")?;
        let class = Class::choose(files, &config, &model)?;
        let model_type = model.value("model_type").and_then(Value::as_str).unwrap_or_default().to_owned();
        let (named, unnamed) = (named(class, [&config, &map])?, unnamed(&config, &map)?);

        let mut settings = Self { config, class, model_type, named, unnamed, declared: BTreeMap::new() };
        if let Some(decoder) = settings.config.section(DECODER)? {
            for (key, value) in decoder.entries() {
                let id = key.parse().map_err(|_| decoder.error(key, "is not a token id"))?;
                let is_named = settings.named.iter().any(|(_, token)| value["content"] == token.content);
                settings.declared.insert(id, token(&decoder, key, value, is_named)?);
            }
        }
        for (content, _) in added.entries() {
            let id = added.get(content)?.ok_or_else(|| added.missing(content))?;
            let special = settings.special().any(|token| token.content == content);
            settings.declared.insert(id, AddedToken::from(content, special));
        }
        Ok(settings)
    }

    pub fn special(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.unnamed)
    }

    pub fn eos(&self) -> Option<&str> {
        self.named.iter().find(|(name, _)| name == "eos_token").map(|(_, token)| token.content.as_str())
    }

    /// The added tokens by id, given those of `tokenizer.json`.
    pub fn added(&self, own: impl IntoIterator<Item = (u32, AddedToken)>) -> BTreeMap<u32, AddedToken> {
        let own = own.into_iter().filter(|_| !self.config.has(DECODER));
        self.declared.clone().into_iter().chain(own).collect()
    }
}

/// Each source overrides the one before it, and with `null` takes a token away.
fn named(class: Option<Class>, sources: [&Config; 2]) -> Result<Vec<(String, AddedToken)>> {
    let defaults = class.map(Class::default_tokens).unwrap_or_default();
    let mut named: BTreeMap<_, _> =
        defaults.iter().map(|&(name, content)| (name.to_owned(), AddedToken::from(content, true))).collect();
    for source in sources {
        let extra = source.value(EXTRA).and_then(Value::as_object).into_iter().flatten();
        let entries = source.entries().filter(|(name, _)| name.ends_with("_token"));
        for (name, value) in entries.chain(extra.map(|(name, value)| (name.as_str(), value))) {
            if value.is_null() {
                named.remove(name);
            } else if STANDARD.contains(&name) || value.is_string() || value["content"].is_string() {
                named.insert(name.to_owned(), token(source, name, value, true)?);
            }
        }
    }
    let mut named = Vec::from_iter(named);
    named.sort_by_key(|(name, _)| STANDARD.iter().position(|standard| standard == name).unwrap_or(usize::MAX));
    Ok(named)
}

fn unnamed(config: &Config, map: &Config) -> Result<Vec<AddedToken>> {
    let list = |(source, key): (&Config, &str)| {
        let values = source.value(key)?.as_array()?;
        Some(values.iter().map(|value| token(source, key, value, true)).collect::<Vec<_>>())
    };
    let first = list((config, EXTRA)).filter(|tokens| !tokens.is_empty());
    let first = first.or_else(|| [(config, ADDITIONAL), (map, ADDITIONAL)].into_iter().find_map(list));
    first.into_iter().chain(list((map, EXTRA))).flatten().collect()
}

/// A token is written as its text, or as an object with the text under `content`.
fn token(source: &Config, key: &str, value: &Value, special: bool) -> Result<AddedToken> {
    #[derive(Deserialize)]
    struct Written {
        content: String,
        single_word: Option<bool>,
        lstrip: Option<bool>,
        rstrip: Option<bool>,
        normalized: Option<bool>,
        special: Option<bool>,
    }
    if let Some(content) = value.as_str() {
        return Ok(AddedToken::from(content, special));
    }
    let written = Written::deserialize(value)
        .map_err(|error| source.error(key, format!("is not a token: {error}")).with_source(error))?;
    let special = special || written.special == Some(true);
    Ok(AddedToken::from(written.content, special)
        .single_word(written.single_word == Some(true))
        .lstrip(written.lstrip == Some(true))
        .rstrip(written.rstrip == Some(true))
        .normalized(written.normalized.unwrap_or(!special)))
}
