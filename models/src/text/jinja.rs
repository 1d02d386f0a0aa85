//! The dialect of Jinja that `transformers` gives a chat template, where minijinja's differs from it.

use std::fmt::Write;

use chrono::format::StrftimeItems;
use chrono::{DateTime, FixedOffset};
use minijinja::value::{Kwargs, StringInput, Value, from_args};
use minijinja::{Environment, Error, State, filters, tests};

use super::python::{self, invalid};

/// Real templates take a few hundred instructions a message. This stops one that never ends.
const FUEL: u64 = 2_000_000;

pub(super) fn environment(now: DateTime<FixedOffset>) -> Environment<'static> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_fuel(Some(FUEL));
    // With it, an error prints every variable that its line names, at any size.
    jinja.set_debug(false);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&python::text(value)?)?));
    jinja.set_unknown_method_callback(method);

    jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    jinja.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", now.format_with_items(StrftimeItems::new_lenient(format)))?;
        Ok::<_, Error>(text)
    });

    jinja.add_filter("tojson", python::tojson);
    jinja.add_filter("string", python::text);
    jinja.add_filter("trim", |value: &Value, chars: Option<&str>| {
        Ok::<_, Error>(python::strip(&python::text(value)?, "strip", chars))
    });
    jinja.add_filter("indent", indent);
    for name in ["escape", "e"] {
        jinja.add_filter(name, python::escape);
    }
    for name in ["length", "count"] {
        jinja.add_filter(name, |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) });
    }
    jinja.add_filter(
        "items",
        |value: &Value| if value.is_undefined() { Ok(value.clone()) } else { filters::items(value) },
    );

    jinja.add_test("iterable", is_collection);
    jinja.add_test("sequence", is_collection);
    jinja.add_test("number", |value: &Value| tests::is_number(value) || tests::is_boolean(value));
    jinja
}

/// The library drops a newline at the end.
fn indent(
    text: StringInput,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let end = if text.as_str().ends_with('\n') { "\n" } else { "" };
    Ok(format!("{}{end}", filters::indent(text, width, first, blank, named)?))
}

fn is_collection(value: &Value) -> bool {
    !value.is_none() && tests::is_iterable(value)
}

/// Python's methods. The library lacks a few, knows fewer spaces, and its `find` counts bytes where a slice counts
/// characters.
fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let library = || minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args);
    let Some(text) = value.as_str() else { return library() };
    let argument = || from_args(args).map(|(argument,): (&str,)| argument);
    let position = |found: Option<usize>| Value::from(found.map_or(-1, |byte| text[..byte].chars().count() as i64));
    Ok(match name {
        "strip" | "lstrip" | "rstrip" => python::strip(text, name, from_args::<(Option<&str>,)>(args)?.0),
        "find" => position(text.find(argument()?)),
        "rfind" => position(text.rfind(argument()?)),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "rsplit" => {
            let (separator, most): (&str, Option<u32>) = from_args(args)?;
            let parts: Vec<_> = text.rsplitn(most.map_or(usize::MAX, |most| most as usize + 1), separator).collect();
            parts.into_iter().rev().collect()
        }
        _ => return library(),
    })
}

/// Does what Python's Jinja does and minijinja does not: it reads CR and CRLF as a newline, and in `transformers` it
/// has a `generation` block that only marks text for training.
pub(super) fn portable(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(['-', '+', ' ']) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "if true")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("endgeneration", "endif")),
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
