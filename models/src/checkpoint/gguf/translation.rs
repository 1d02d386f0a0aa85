//! From a GGUF file to the checkpoint that it was converted from.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use opsel_ops::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::form::GgufForm;
use super::names::Renames;
use super::{Gguf, GgufTensor};
use crate::Config;
use crate::checkpoint::tensors::{StoredTensor, Tensors};

/// The sampler's settings, as `generation_config.json` and as GGUF name them.
const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

/// A GGUF file on its way to being a `config.json` and tensors under Hugging Face's names. A function that
/// [`register_gguf!`](crate::register_gguf) registers is given one.
///
/// A *key* is one of the file's, without the architecture's name before it: `rope.freq_base`. A *field* is one of the
/// config's. A key that changes a model is refused unless the function has read it, so none is dropped in silence.
pub struct GgufTranslation<'a> {
    file: &'a Gguf,
    /// What comes before each key.
    prefix: String,
    read: RefCell<BTreeSet<String>>,
    pub(super) fields: Map<String, Value>,
    /// Under GGUF's names.
    tensors: BTreeMap<String, GgufTensor>,
    renames: Renames,
}

pub(super) fn translate(file: &Gguf, stored: BTreeMap<String, StoredTensor>) -> Result<(Config, Tensors)> {
    let meta = &file.scalars;
    if let Some(kind) = meta.get::<String>("general.type")?.filter(|kind| kind != "model") {
        return Err(meta.error("general.type", format!("is {kind:?}, but only a whole model can run")));
    }
    if let Some((key, _)) = meta.entries().find(|(key, _)| key.starts_with("prism.hadamard.")) {
        return Err(meta.error(key, "says that the weights are stored rotated, which is not supported"));
    }
    let form = GgufForm::find(meta)?;
    let view = |(name, tensor): (&String, &StoredTensor)| (name.clone(), GgufTensor::new(&file.label, name, tensor));
    let mut translation = GgufTranslation {
        file,
        prefix: format!("{}.", form.name),
        read: RefCell::default(),
        fields: Map::new(),
        tensors: stored.iter().map(view).collect(),
        renames: Renames::default(),
    };
    translation.drop_draft_layers()?;
    (form.translate)(&mut translation)?;
    translation.check_unread()?;
    translation.set("eos_token_id", file.stop_tokens()?);
    translation.set("suppress_tokens", file.listed_ids("tokenizer.ggml.suppress_tokens")?);
    for (field, key) in SAMPLING {
        translation.set(field, meta.value(&format!("general.sampling.{key}")).cloned());
    }

    let GgufTranslation { fields, tensors, renames, .. } = translation;
    let views = tensors.into_iter().map(|(name, tensor)| (renames.apply(&name).unwrap_or(name), tensor.into_view()));
    Ok((Config::from_value(&file.label, fields.into())?, Tensors::seen_as(&file.label, stored, views)?))
}

/// The keys and the fields.
impl GgufTranslation<'_> {
    /// An optional key of any type. A list may have up to 1,024 items.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read(key, self.value(key)?, Config::get)
    }

    /// A dimension that must be there. It may be stated for each layer, if all agree.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.missing(key))
    }

    /// The same for one that may be left out.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        let value = match self.value(key)? {
            Value::Array(items) if items.iter().any(|item| *item != items[0]) => {
                return Err(self.error(key, "differs between layers, which this architecture does not support"));
            }
            Value::Array(mut items) if !items.is_empty() => items.swap_remove(0),
            value => value,
        };
        self.read(key, value, Config::optional_size)
    }

    /// An optional number above zero.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, self.value(key)?, Config::positive)
    }

    /// An optional whole number for each layer, which may be stated once for all. `true` is 1.
    pub fn per_layer(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let layers = self.layers()?;
        let items = match self.value(key)? {
            Value::Null => return Ok(None),
            Value::Array(items) if items.len() >= layers => items,
            Value::Array(items) => {
                return Err(self.error(key, format!("has {} items for {layers} layers", items.len())));
            }
            value => vec![value; layers],
        };
        let number = |item: Value| item.as_bool().map_or(item, |flag| u8::from(flag).into());
        self.read(key, items.into_iter().take(layers).map(number).collect(), Config::get)
    }

    /// The number of layers, without those that only draft further tokens.
    pub fn layers(&self) -> Result<usize> {
        const DRAFTING: &str = "nextn_predict_layers";
        let all = self.read("block_count", self.value("block_count")?, Config::layers)?;
        let layers = all.checked_sub(self.get(DRAFTING)?.unwrap_or(0)).filter(|&layers| layers > 0);
        layers.ok_or_else(|| self.error(DRAFTING, format!("leaves none of the {all} layers")))
    }

    /// Refuses a key that has another value than this.
    pub fn expect(&self, key: &str, expected: impl Into<Value>) -> Result<()> {
        let expected = expected.into();
        let is_other =
            |value: &Value| *value != expected && value.as_f64().is_none_or(|n| Some(n) != expected.as_f64());
        match self.get::<Value>(key)?.filter(is_other) {
            Some(value) => Err(self.error(key, format!("is {value}, but only {expected} is supported"))),
            None => Ok(()),
        }
    }

    /// An input error that reads "FILE: \`ARCHITECTURE.KEY\` PROBLEM".
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        self.file.scalars.error(&format!("{}{key}", self.prefix), problem)
    }

    /// The error for a key that must be there.
    pub fn missing(&self, key: &str) -> Error {
        self.error(key, "is missing")
    }

    /// Sets a field.
    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.insert(field.to_owned(), value.into());
    }

    /// Sets each field to the dimension in its key.
    pub fn set_sizes(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (field, key) in pairs {
            self.set(field, self.size(key)?);
        }
        Ok(())
    }

    /// The value of a field that has been set.
    pub fn field(&self, field: &str) -> Option<&Value> {
        self.fields.get(field)
    }

    /// The keys that nothing has asked for.
    pub(super) fn unread(&self) -> Vec<&str> {
        let keys = self.file.scalars.entries().filter_map(|(key, _)| key.strip_prefix(&self.prefix));
        keys.filter(|key| !self.read.borrow().contains(*key)).collect()
    }

    pub(super) fn label(&self) -> &str {
        &self.file.label
    }

    fn value(&self, key: &str) -> Result<Value> {
        self.read.borrow_mut().insert(key.to_owned());
        let full = format!("{}{key}", self.prefix);
        match self.file.arrays.get(&full) {
            Some(array) => array.values().map(Value::from).map_err(|problem| self.error(key, problem)),
            None => Ok(self.file.scalars.value(&full).cloned().unwrap_or_default()),
        }
    }

    /// Reads `value` as a config reads its fields, so that errors name the key.
    fn read<T>(&self, key: &str, value: Value, get: impl FnOnce(&Config, &str) -> Result<T>) -> Result<T> {
        let full = format!("{}{key}", self.prefix);
        get(&Config::from_value(&self.file.label, json!({&full: value}))?, &full)
    }
}

/// The tensors. They keep GGUF's names until the function returns. A stack of experts, `blk.0.ffn_up_exps.weight`, is
/// here as its matrices `blk.0.ffn_up.N.weight`.
impl GgufTranslation<'_> {
    /// The tensor of this name, if there is one.
    pub fn tensor(&self, name: &str) -> Option<&GgufTensor> {
        self.tensors.get(name)
    }

    /// Takes a tensor out. Unless something made from it is put back, it has no part in the model.
    pub fn take(&mut self, name: &str) -> Option<GgufTensor> {
        self.tensors.remove(name)
    }

    /// The same for a tensor that must be there.
    pub fn require(&mut self, name: &str) -> Result<GgufTensor> {
        self.take(name).ok_or_else(|| Error::input(format!("{}: tensor {name} is missing", self.file.label)))
    }

    /// Adds a tensor.
    pub fn put(&mut self, name: &str, tensor: GgufTensor) -> Result<()> {
        match self.tensors.insert(name.to_owned(), tensor) {
            Some(_) => Err(Error::input(format!("{}: tensor {name} is stored twice", self.file.label))),
            None => Ok(()),
        }
    }

    /// Replaces each tensor whose name is `chosen` with what `change` makes of it.
    pub fn change(
        &mut self,
        chosen: impl Fn(&str) -> bool,
        change: impl Fn(&GgufTensor) -> Result<GgufTensor>,
    ) -> Result<()> {
        for (_, tensor) in self.tensors.iter_mut().filter(|(name, _)| chosen(name)) {
            *tensor = change(tensor)?;
        }
        Ok(())
    }

    /// Cuts each tensor of the module `stacked` into these modules, of so many rows. It does so in every layer and for
    /// every expert, to weights and biases.
    pub fn split(&mut self, stacked: &str, parts: &[(&str, usize)]) -> Result<()> {
        let infix = format!(".{stacked}.");
        let names: Vec<_> = self.tensors.keys().filter(|name| name.contains(&infix)).cloned().collect();
        for name in names {
            let sizes = Vec::from_iter(parts.iter().map(|&(_, rows)| rows));
            for ((module, _), part) in parts.iter().zip(self.require(&name)?.split(&sizes)?) {
                self.put(&name.replace(&infix, &format!(".{module}.")), part)?;
            }
        }
        Ok(())
    }

    /// Gives Hugging Face's name for each of GGUF's. A `*` stands for a number, and a module's name serves for its
    /// `.weight` and its `.bias`. A later pair wins over an earlier one.
    pub fn rename(&mut self, pairs: &[(&str, &str)]) {
        pairs.iter().for_each(|(ours, theirs)| self.renames.add(ours, theirs));
    }

    /// The same for names that follow `blk.*.` and `model.layers.*.`.
    pub fn rename_in_layers(&mut self, pairs: &[(&str, &str)]) {
        for (ours, theirs) in pairs {
            self.renames.add(&format!("blk.*.{ours}"), &format!("model.layers.*.{theirs}"));
        }
    }

    fn drop_draft_layers(&mut self) -> Result<()> {
        let drafting = self.layers()?..self.size("block_count")?;
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        if let Some(name) =
            self.tensors.keys().find(|name| layer(name).is_some_and(|layer: usize| layer >= drafting.end))
        {
            return Err(self.error("block_count", format!("is {}, but the file has the tensor {name}", drafting.end)));
        }
        self.tensors.retain(|name, _| layer(name).is_none_or(|layer| !drafting.contains(&layer)));
        Ok(())
    }
}
