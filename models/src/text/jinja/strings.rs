//! Python's methods of strings. The library's own serve only where they are known to agree.

use minijinja::value::{Value, from_args};
use minijinja::{Error, ErrorKind};

use super::python::{self, invalid, is_space};

const LINE_ENDS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

/// `text.name(args)`. `library` gives the library's answer.
pub(super) fn method(
    text: &str,
    name: &str,
    args: &[Value],
    library: impl Fn() -> Result<Value, Error>,
) -> Result<Value, Error> {
    let argument = || from_args(args).map(|(argument,): (&str,)| argument);
    let position = |found: Option<usize>| Value::from(found.map_or(-1, |byte| text[..byte].chars().count() as i64));
    let is_all = |test: fn(char) -> bool| from_args(args).map(|()| !text.is_empty() && text.chars().all(test));
    // Python and Rust draw these classes differently among other scripts' marks and numerals.
    let is_all_ascii = |test: fn(char) -> bool| match text.chars().any(|char| char.is_ascii() && !test(char)) {
        false if !text.is_ascii() => Err(invalid(format!("{name} is supported only for ASCII text"))),
        _ => is_all(test),
    };
    Ok(match name {
        "endswith" | "isascii" | "lower" | "replace" | "startswith" | "upper" => library()?,
        "capitalize" => capitalize(text)?.into(),
        "count" => text.matches(argument()?).count().into(),
        "find" => position(text.find(argument()?)),
        "isalnum" => is_all_ascii(char::is_alphanumeric)?.into(),
        "isalpha" => is_all_ascii(char::is_alphabetic)?.into(),
        "isdigit" | "isnumeric" => is_all_ascii(char::is_numeric)?.into(),
        "islower" => is_lower(text).into(),
        "isspace" => is_all(is_space)?.into(),
        "isupper" => is_upper(text).into(),
        "join" if from_args::<(&Value,)>(args)?.0.try_iter()?.any(|item| item.as_str().is_none()) => {
            return Err(invalid("a string's join takes only strings"));
        }
        "join" => library()?,
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "rfind" => position(text.rfind(argument()?)),
        "rsplit" => {
            let (separator, most): (&str, Option<u32>) = from_args(args)?;
            let parts: Vec<_> = text.rsplitn(most.map_or(usize::MAX, |most| most as usize + 1), separator).collect();
            parts.into_iter().rev().collect()
        }
        "split" => {
            let (separator, most): (Option<&str>, Option<i64>) = from_args(args)?;
            split(text, separator, most.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX))?
                .into_iter()
                .collect()
        }
        "splitlines" => lines(text, from_args::<(Option<bool>,)>(args)?.0.unwrap_or(false)).into_iter().collect(),
        "strip" | "lstrip" | "rstrip" => python::strip(text, name, from_args::<(Option<&str>,)>(args)?.0),
        "title" => each_capitalized(text, |char| !char.is_lowercase() && !char.is_uppercase())?.into(),
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

pub(super) fn is_lower(text: &str) -> bool {
    text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)
}

pub(super) fn is_upper(text: &str) -> bool {
    text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)
}

pub(super) fn capitalize(text: &str) -> Result<String, Error> {
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    match first.to_uppercase() {
        capital if capital.chars().count() <= 1 => Ok(capital + &rest.to_lowercase()),
        _ => Err(invalid(format!("{first:?} has no single capital, which is not supported"))),
    }
}

/// Jinja's filter, whose words are not those of Python's method.
pub(super) fn title(text: &str) -> Result<String, Error> {
    each_capitalized(text, |char| is_space(char) || "-({[<".contains(char))
}

fn each_capitalized(text: &str, ends_word: fn(char) -> bool) -> Result<String, Error> {
    text.split_inclusive(ends_word).map(capitalize).collect()
}

fn split<'a>(text: &'a str, separator: Option<&str>, most: usize) -> Result<Vec<&'a str>, Error> {
    match separator {
        Some("") => return Err(invalid("split's separator is empty")),
        Some(separator) => return Ok(text.splitn(most.saturating_add(1), separator).collect()),
        None => {}
    }
    let (mut words, mut rest) = (Vec::new(), text.trim_start_matches(is_space));
    while !rest.is_empty() {
        let (word, after) = rest.split_once(is_space).filter(|_| words.len() < most).unwrap_or((rest, ""));
        words.push(word);
        rest = after.trim_start_matches(is_space);
    }
    Ok(words)
}

fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        let len = text.find(LINE_ENDS).unwrap_or(text.len());
        let end = if text[len..].starts_with("\r\n") { len + 2 } else { text.ceil_char_boundary(len + 1) };
        lines.push(&text[..if keeps_ends { end } else { len }]);
        text = &text[end..];
    }
    lines
}

/// At least as many as `split` or `splitlines` gives for no separator.
pub(super) fn most_pieces(text: &str) -> usize {
    text.matches(is_space).count() + 1
}
