//! Typed access to a checkpoint's JSON files, with errors that name the file and the field.

use std::collections::BTreeMap;
use std::fmt::Display;

use jiter::JsonValue;
use opsel_ops::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::architecture::MAX_LAYERS;

/// No real dimension comes near this, and the product of two of them cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// Here `null` is a value in every family: as many KV heads as heads, and no window.
const NULLABLE: [&str; 2] = ["num_key_value_heads", "sliding_window"];

/// The fields of a `config.json`, or of one object inside it.
///
/// Every getter treats `null` like an absent field. [`Config::has`] tells the two apart.
#[derive(Clone, Debug)]
pub struct Config {
    file: String,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    fields: Map<String, Value>,
    /// What errors call the fields that a default or an alias has filled.
    labels: BTreeMap<String, String>,
}

impl Config {
    /// Wraps a JSON object. Errors call it `file`.
    pub fn from_value(file: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(fields) => {
                Ok(Self { file: file.to_owned(), prefix: String::new(), fields, labels: BTreeMap::new() })
            }
            other => Err(Error::input(format!("{file}: expected a JSON object, found {}", brief(&other)))),
        }
    }

    /// Reads JSON as Python writes it, with `NaN` and `Infinity`.
    pub(crate) fn parse(file: &str, text: &str) -> Result<Self> {
        let value = JsonValue::parse(text.as_bytes(), true).map_err(|error| {
            Error::input(format!("{file}: not valid JSON: {}", error.description(text.as_bytes()))).with_source(error)
        })?;
        Self::from_value(file, standard(&value))
    }

    /// The fields as a JSON object.
    pub fn to_value(&self) -> Value {
        Value::Object(self.fields.clone())
    }

    /// Whether the field is written at all, even as `null`.
    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    /// The names of the fields.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// An optional field of any type.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| {
            T::deserialize(value).map_err(|error| self.error(key, format!("is wrong: {error}")).with_source(error))
        };
        self.value(key).map(parse).transpose()
    }

    /// A dimension that must be there: a whole number from 1 to 2²⁴.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.missing(key))
    }

    /// A number of layers that must be there: from 1 to 1,024.
    pub fn layers(&self, key: &str) -> Result<usize> {
        match self.length(key)?.ok_or_else(|| self.missing(key))? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => Err(self.error(key, format!("is {layers}; the limit is {MAX_LAYERS} layers"))),
        }
    }

    /// A dimension that may be left out.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        match self.length(key)? {
            Some(size) if size > MAX_SIZE => Err(self.error(key, format!("is {size}; the limit is {MAX_SIZE}"))),
            size => Ok(size),
        }
    }

    /// An optional length in tokens: a whole number of at least 1, with no upper limit.
    pub fn length(&self, key: &str) -> Result<Option<usize>> {
        let parse = |value: &Value| match value.as_f64() {
            Some(number) if number >= 1.0 && number.fract() == 0.0 => Ok(number as usize),
            _ => Err(self.error(key, format!("is {}; expected a whole number of at least 1", brief(value)))),
        };
        self.value(key).map(parse).transpose()
    }

    /// An optional number above zero, within the range of an `f32`.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        let parse = |value: &Value| match value.as_f64() {
            Some(number) if number > 0.0 && (number as f32).is_normal() => Ok(number),
            _ => Err(self.error(key, format!("is {}; expected a number above 0 that fits an f32", brief(value)))),
        };
        self.value(key).map(parse).transpose()
    }

    /// An optional object inside this one.
    pub fn section(&self, key: &str) -> Result<Option<Config>> {
        let parse = |value: &Value| match value {
            Value::Object(fields) => {
                let prefix = format!("{}{key}.", self.prefix);
                Ok(Self { file: self.file.clone(), prefix, fields: fields.clone(), labels: BTreeMap::new() })
            }
            other => Err(self.error(key, format!("is {}; expected an object", brief(other)))),
        };
        self.value(key).map(parse).transpose()
    }

    /// An input error that reads "FILE: \`KEY\` PROBLEM".
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        Error::input(format!("{}: {} {problem}", self.file, self.label(key)))
    }

    fn label(&self, key: &str) -> String {
        self.labels.get(key).cloned().unwrap_or_else(|| format!("`{}{key}`", self.prefix))
    }

    /// Whether the field is `true`. An absent one is not.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Refuses each of these settings, unless it is absent, `null` or `false`.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        let set = |key: &&str| self.value(key).filter(|value| **value != false).map(brief);
        match keys.iter().find_map(|key| Some((key, set(key)?))) {
            Some((key, value)) => Err(self.error(key, format!("is {value}, which this architecture does not support"))),
            None => Ok(()),
        }
    }

    /// Refuses the field, unless it is absent or has the one value that the architecture implements.
    pub fn require(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        match self.value(key).filter(|value| **value != supported) {
            Some(value) => Err(self.error(key, format!("is {}, but only {supported} is supported", brief(value)))),
            None => Ok(()),
        }
    }

    /// A copy with a value for each of these fields that is absent or `null`. A `null` stays in `num_key_value_heads`
    /// and `sliding_window`, where it has a meaning.
    pub fn with_defaults<V: Clone + Into<Value>>(&self, defaults: &[(&str, V)]) -> Self {
        let mut config = self.clone();
        let is_set = |key: &str| self.value(key).is_some() || self.has(key) && NULLABLE.contains(&key);
        for (key, value) in defaults.iter().filter(|(key, _)| !is_set(key)) {
            config.fields.insert((*key).to_owned(), value.clone().into());
            config.labels.insert((*key).to_owned(), format!("`{}{key}` is absent, and its default", self.prefix));
        }
        config
    }

    /// A copy without these fields. `section.key` names one inside an object.
    pub fn without(&self, keys: &[&str]) -> Self {
        let mut config = self.clone();
        config.fields.retain(|key, _| !keys.contains(&key.as_str()));
        for (section, inner) in keys.iter().filter_map(|key| key.split_once('.')) {
            if let Some(Value::Object(fields)) = config.fields.get_mut(section) {
                fields.retain(|key, _| key != inner);
            }
        }
        config
    }

    /// A copy in which the first name of each pair reads the field that has the second. Errors give the second.
    pub fn with_aliases(&self, aliases: &[(&str, &str)]) -> Self {
        let mut config = self.clone();
        for &(alias, key) in
            aliases.iter().filter(|(alias, key)| self.value(key).is_some() || self.value(alias).is_none())
        {
            config.fields.extend(self.fields.get(key).map(|value| (alias.to_owned(), value.clone())));
            config.labels.insert(alias.to_owned(), self.label(key));
        }
        config
    }

    pub(crate) fn missing(&self, key: &str) -> Error {
        self.error(key, "is missing")
    }

    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// A field that holds one token id or a list of them.
    pub(crate) fn token_ids(&self, key: &str) -> Result<Vec<u32>> {
        match self.value(key) {
            Some(Value::Array(_)) => Ok(self.get(key)?.unwrap_or_default()),
            _ => Ok(self.get::<u32>(key)?.into_iter().collect()),
        }
    }
}

/// A number that is not finite becomes its name. As `null` it would make a field that is used take its default.
fn standard(value: &JsonValue) -> Value {
    let float = |number: f64| if number.is_finite() { number.into() } else { number.to_string().into() };
    match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => (*flag).into(),
        JsonValue::Int(number) => (*number).into(),
        JsonValue::BigInt(number) => float(number.to_string().parse().unwrap_or(f64::INFINITY)),
        JsonValue::Float(number) => float(*number),
        JsonValue::Str(text) => text.as_ref().into(),
        JsonValue::Array(items) => items.iter().map(standard).collect(),
        JsonValue::Object(fields) => fields.iter().map(|(key, value)| (key.as_ref(), standard(value))).collect(),
    }
}

/// A value as an error message shows it: a container can be megabytes long.
fn brief(value: &Value) -> String {
    match value {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        scalar => scalar.to_string().chars().take(80).collect(),
    }
}
