//! Values written as Python writes them, since a chat template puts that text into the prompt.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Value, ValueKind};
use minijinja::{Error, ErrorKind};

use super::meter;

/// A list that prints in parentheses.
#[derive(Debug)]
pub(super) struct Tuple(pub(super) Vec<Value>);

impl Tuple {
    pub(super) fn of(items: &Value) -> Result<Value, Error> {
        Ok(Value::from_object(Self(items.try_iter()?.collect())))
    }

    pub(super) fn is(value: &Value) -> bool {
        value.downcast_object_ref::<Self>().is_some()
    }
}

impl Object for Tuple {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.0.get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.len())
    }
}

/// What Python computes lazily. It is true even when it has no items, and has no text.
#[derive(Debug)]
pub(super) struct Lazy(pub(super) Vec<Value>);

impl Object for Lazy {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// The library takes `none` as empty.
pub(super) fn require_iterable(value: &Value) -> Result<(), Error> {
    if value.is_none() { Err(invalid("none is not iterable")) } else { Ok(()) }
}

/// Jinja's `round`. A half goes to the even digit, as it does when Rust prints a number.
pub(super) fn round(value: &Value, digits: Option<u8>, method: Option<&str>, named: Kwargs) -> Result<Value, Error> {
    let digits = digits.or(named.get("precision")?).unwrap_or(0);
    let method = method.or(named.get("method")?).unwrap_or("common");
    named.assert_all_used()?;
    let (number, scale) = (f64::try_from(value.clone())?, 10_f64.powi(digits.into()));
    Ok(match method {
        "common" if value.is_integer() => value.clone(),
        "common" => format!("{number:.*}", digits.into()).parse().unwrap_or(number).into(),
        "ceil" => ((number * scale).ceil() / scale + 0.0).into(),
        "floor" => ((number * scale).floor() / scale + 0.0).into(),
        _ => return Err(invalid("round's method is common, ceil or floor")),
    })
}

/// `str(value)`
pub(super) fn text(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map | ValueKind::Number => {
            Layout::new(|value| Ok(repr(value))).write(value, 0)
        }
        ValueKind::Plain => Err(invalid("a function or a method cannot be printed")),
        _ => Ok(value.to_string()),
    }
}

/// `json.dumps(value)`, with the arguments and defaults that `transformers` gives its `tojson`.
pub(super) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let mut layout = Layout::new(if ensure_ascii { |value| json(value).map(ascii) } else { json });
    layout.is_json = true;
    layout.sort_keys = options.get::<Option<Value>>("sort_keys")?.is_some_and(|flag| flag.is_true());
    if let Some(indent) = options.get::<Option<Value>>("indent")? {
        let spaces = || u8::try_from(indent.clone()).map(|width| " ".repeat(width.into()));
        layout.indent = Some(indent.as_str().map_or_else(spaces, |text| Ok(text.to_owned()))?);
        layout.separators[0] = ",".to_owned();
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        layout.separators = separators.try_into().map_err(|_| invalid("tojson takes two separators"))?;
    }
    options.assert_all_used()?;
    layout.write(value, 0)
}

/// The `method` of `text` that is called `strip`, `lstrip` or `rstrip`.
pub(super) fn strip(text: &str, method: &str, chars: Option<&str>) -> Value {
    let chars = chars.map(|chars| chars.chars().collect::<BTreeSet<_>>());
    let is_cut = |char: char| match &chars {
        Some(chars) => chars.contains(&char),
        None => is_space(char),
    };
    match method {
        "lstrip" => text.trim_start_matches(is_cut).into(),
        "rstrip" => text.trim_end_matches(is_cut).into(),
        _ => text.trim_matches(is_cut).into(),
    }
}

/// Python counts ASCII's four separators as spaces.
pub(super) fn is_space(char: char) -> bool {
    char.is_whitespace() || ('\x1c'..='\x1f').contains(&char)
}

/// `markupsafe.escape(value)`, whose entities are not the library's.
pub(super) fn escape(value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Ok(Value::from_safe_string(
        entities.into_iter().fold(text(value)?, |text, (char, entity)| text.replace(char, entity)),
    ))
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// `repr` and JSON lay out lists and dicts alike, and differ in their scalars. The meter has bounded a value's depth.
struct Layout {
    scalar: fn(&Value) -> Result<String, Error>,
    /// After an item, and after a key.
    separators: [String; 2],
    indent: Option<String>,
    sort_keys: bool,
    is_json: bool,
}

impl Layout {
    fn new(scalar: fn(&Value) -> Result<String, Error>) -> Self {
        Self { scalar, separators: [", ", ": "].map(String::from), indent: None, sort_keys: false, is_json: false }
    }

    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let is_tuple = !self.is_json && Tuple::is(value);
        let (open, items, close): (_, Result<Vec<_>, _>, _) = match value.kind() {
            _ if value.downcast_object_ref::<Lazy>().is_some() => {
                return Err(invalid("the result of a filter such as `map` or `select` needs `| list` to be printed"));
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect();
                if is_tuple { ('(', items, if value.len() == Some(1) { ",)" } else { ")" }) } else { ('[', items, "]") }
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                ('{', keys.iter().map(|key| self.entry(key, &value.get_item(key)?, depth + 1)).collect(), "}")
            }
            _ => return (self.scalar)(value),
        };
        let items = items?;
        let indent = self.indent.as_ref().map_or(0, |indent| indent.len().saturating_mul(depth + 1));
        meter::charge(items.len() + 1, indent.saturating_add(self.separators[0].len()))?;
        meter::charge(1, items.iter().map(String::len).sum())?;
        let line = |depth| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let between = format!("{}{}", self.separators[0], line(depth + 1));
        Ok(format!("{open}{}{}{}{close}", line(depth + 1), items.join(&between), line(depth)))
    }

    fn entry(&self, key: &Value, value: &Value, depth: usize) -> Result<String, Error> {
        meter::charge(1, self.separators[1].len())?;
        let quote = if self.is_json && key.as_str().is_none() { "\"" } else { "" };
        Ok(format!("{quote}{}{quote}{}{}", self.write(key, depth)?, self.separators[1], self.write(value, depth)?))
    }
}

fn json(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Undefined => Err(invalid("tojson was given an undefined value")),
        ValueKind::Number => Ok(number(value).replace("inf", "Infinity").replace("nan", "NaN")),
        _ => serde_json::to_string(value).map_err(|error| invalid("tojson failed").with_source(error)),
    }
}

fn ascii(json: String) -> String {
    let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    json.encode_utf16().map(escape).collect()
}

fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else {
        return if value.is_number() { number(value) } else { value.to_string() };
    };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |char: char| match (char, u32::from(char)) {
        ('\\' | '\n' | '\r' | '\t', _) => char.escape_default().to_string(),
        _ if char == quote => format!("\\{quote}"),
        // Rust leaves the same characters unescaped as Python does, except at the start of a string.
        _ if matches!(char, '"' | '\'') || format!(" {char}").escape_debug().nth(1) == Some(char) => char.to_string(),
        (_, code @ ..=0xff) => format!("\\x{code:02x}"),
        (_, code @ ..=0xffff) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// Rust's `Debug` turns to an exponent where Python does, but gives it no sign and no second digit.
fn number(value: &Value) -> String {
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
