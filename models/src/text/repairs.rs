//! The few cases in which `tokenizer.json` is not what its model was trained with, or is to be run with.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{ModelWrapper, Tokenizer};

use super::class::Class;
use super::settings::Settings;
use super::words;

pub(super) fn apply(tokenizer: &mut Tokenizer, settings: &Settings) -> tokenizers::Result<()> {
    let (is_tekken, tokenizer) = (is_tekken(tokenizer, &settings.model_type), &mut **tokenizer);
    // Dropout is for training, where it skips merges at random.
    if let ModelWrapper::BPE(model) = tokenizer.get_model()
        && model.dropout.is_some()
    {
        let mut model = model.clone();
        model.dropout = None;
        tokenizer.with_model(model);
    }
    if is_tekken {
        let (wrong, right) = (json!({"Regex": words::llama3()}), json!({"Regex": words::tekken()}));
        let mend = |value: &mut Value| {
            if *value == wrong {
                *value = right.clone();
            }
        };
        tokenizer.with_pre_tokenizer(edited(tokenizer.get_pre_tokenizer(), &mend)?);
    }
    // Every version of `transformers` lets this setting overrule the file, and publishers correct a file with it.
    match (settings.class, settings.config.get("add_prefix_space")?) {
        (Some(Class::Llama), Some(false)) => {
            tokenizer.with_normalizer(edited(tokenizer.get_normalizer(), &drop_prefix)?);
            tokenizer.with_pre_tokenizer(edited(tokenizer.get_pre_tokenizer(), &drop_prefix)?);
            tokenizer.with_decoder(edited(tokenizer.get_decoder(), &drop_prefix)?);
        }
        (Some(Class::Gpt2), Some(true)) => {
            tokenizer.with_pre_tokenizer(edited(tokenizer.get_pre_tokenizer(), &add_prefix)?);
        }
        _ => {}
    }
    Ok(())
}

/// Mistral's vocabulary was long published with Llama 3's pattern, which was the converter's default. A vocabulary that
/// was really trained with that pattern has a token for each group of three digits.
fn is_tekken(tokenizer: &Tokenizer, model_type: &str) -> bool {
    let has = |token| tokenizer.token_to_id(token).is_some();
    let is_mistral = ["mistral", "ministral", "pixtral", "voxtral"].iter().any(|name| model_type.starts_with(name));
    (is_mistral || has("<SPECIAL_999>")) && !has("999")
}

fn drop_prefix(value: &mut Value) {
    if let Some(steps) = value.as_array_mut() {
        steps.retain(|step| step["type"] != "Prepend" && !(step["type"] == "Strip" && step["content"] == " "));
    } else if value["type"] == "Metaspace" {
        value["prepend_scheme"] = json!("never");
    }
}

fn add_prefix(value: &mut Value) {
    if value["type"] == "ByteLevel" {
        value["add_prefix_space"] = json!(true);
    }
}

/// A part of a tokenizer, once `edit` has seen each value of its JSON.
fn edited<T: Serialize + DeserializeOwned>(
    part: Option<&T>,
    edit: &dyn Fn(&mut Value),
) -> serde_json::Result<Option<T>> {
    let mut json = serde_json::to_value(part)?;
    visit(&mut json, edit);
    serde_json::from_str(&json.to_string())
}

fn visit(value: &mut Value, edit: &dyn Fn(&mut Value)) {
    edit(value);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, edit)),
        Value::Object(fields) => fields.values_mut().for_each(|field| visit(field, edit)),
        _ => {}
    }
}
