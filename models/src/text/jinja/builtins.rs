//! The filters, tests, functions and methods that `transformers` gives a chat template, each under the meter.

use std::cmp::Ordering;
use std::fmt::Write;

use chrono::format::StrftimeItems;
use chrono::{DateTime, FixedOffset};
use minijinja::value::{Kwargs, Rest, StringInput, Value, ValueKind};
use minijinja::{Environment, Error, State, filters, functions, tests};

use super::operators::order;
use super::python::{self, Lazy, Tuple, invalid};
use super::{meter, strings};

/// Filters that take their subject as text.
const ON_TEXT: [&str; 8] = ["capitalize", "format", "indent", "lower", "replace", "safe", "title", "upper"];
/// Filters for which the library would take `none` as empty.
const ON_ITEMS: [&str; 12] =
    ["batch", "first", "groupby", "join", "last", "list", "max", "min", "reverse", "slice", "sort", "unique"];
/// Filters that Python runs lazily.
const LAZY: [&str; 9] = ["batch", "items", "map", "reject", "rejectattr", "select", "selectattr", "slice", "unique"];

macro_rules! named {
    ($($name:literal => $function:expr),* $(,)?) => { [$(($name, Value::from_function($function))),*] };
}

pub(super) fn add_to(jinja: &mut Environment) {
    add_filters(jinja);
    add_tests(jinja);
    jinja.set_unknown_method_callback(|state, value, name, args| {
        let all = Vec::from_iter([value].into_iter().chain(args).cloned());
        meter::call(if name == "join" { "str.join" } else { name }, &all, || method(state, value, name, args))
    });
    let functions = named! {
        "dict" => functions::dict,
        "raise_exception" => |message: &Value| Err::<(), _>(invalid(python::text(message)?)),
        "range" => functions::range,
        "strftime_now" => |format: &str| strftime(chrono::Local::now().into(), format),
    };
    for (name, function) in functions {
        let metered = move |state: &State, args: Rest<Value>| meter::call(name, &args, || function.call(state, &args));
        jinja.add_function(name, metered);
    }
    let namespace = Value::from_function(functions::namespace);
    jinja.add_function("namespace", move |state: &State, args: Rest<Value>| {
        args.iter().try_for_each(|arg| meter::read(arg).map(drop)).and_then(|()| namespace.call(state, &args))
    });
}

fn add_filters(jinja: &mut Environment) {
    let filters = named! {
        "abs" => filters::abs,
        "attr" => filters::attr,
        "batch" => filters::batch,
        "capitalize" => strings::capitalize,
        "default" => filters::default,
        "dictsort" => |value: &Value, named: Kwargs| tuples(&filters::dictsort(value, named)?),
        "escape" => python::escape,
        "first" => filters::first,
        "float" => filters::float,
        "format" => |state: &State, text: &Value, args: Rest<Value>| filters::format(state, text, Rest(printable(&args)?)),
        "groupby" => filters::groupby,
        "indent" => indent,
        "int" => filters::int,
        "items" => |value: &Value| if value.is_undefined() { tuples(value) } else { tuples(&filters::items(value)?) },
        "join" => join,
        "last" => filters::last,
        "length" => |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) },
        "list" => filters::list,
        "lower" => filters::lower,
        "map" => filters::map,
        "max" => |items: &Value| extreme(items, Ordering::Greater),
        "min" => |items: &Value| extreme(items, Ordering::Less),
        "reject" => filters::reject,
        "rejectattr" => filters::rejectattr,
        "replace" => replace,
        "reverse" => reverse,
        "round" => python::round,
        "safe" => filters::safe,
        "select" => filters::select,
        "selectattr" => filters::selectattr,
        "slice" => filters::slice,
        "sort" => filters::sort,
        "string" => python::text,
        "sum" => filters::sum,
        "title" => strings::title,
        "tojson" => python::tojson,
        "trim" => |value: &Value, chars: Option<&str>| python::text(value).map(|text| python::strip(&text, "strip", chars)),
        "unique" => filters::unique,
        "upper" => filters::upper,
    };
    for (name, filter) in filters {
        let metered = move |state: &State, Rest(mut args): Rest<Value>| {
            match args.first_mut() {
                Some(subject) if ON_ITEMS.contains(&name) => python::require_iterable(subject)?,
                Some(subject) if ON_TEXT.contains(&name) && subject.as_str().is_none() => {
                    *subject = meter::read(subject).and_then(|_| python::text(subject))?.into();
                }
                _ => {}
            }
            let made = meter::call(name, &args, || filter.call(state, &args))?;
            let is_lazy = LAZY.contains(&name) || (name == "reverse" && made.as_str().is_none());
            Ok::<_, Error>(if is_lazy { Value::from_object(Lazy(made.try_iter()?.collect())) } else { made })
        };
        let aliases = [("default", "d"), ("escape", "e"), ("length", "count")];
        if let Some((_, alias)) = aliases.into_iter().find(|&(of, _)| of == name) {
            jinja.add_filter(alias, metered.clone());
        }
        jinja.add_filter(name, metered);
    }
}

/// What a test reads is charged where it is applied: by the rewritten template, or by `select` and its kin.
fn add_tests(jinja: &mut Environment) {
    macro_rules! add {
        ($($($name:literal)|+ => $test:expr),* $(,)?) => { $($(jinja.add_test($name, $test);)+)* };
    }
    add! {
        "boolean" => tests::is_boolean,
        "defined" => tests::is_defined,
        "divisibleby" => tests::is_divisibleby,
        "eq" | "equalto" | "==" => tests::is_eq,
        "escaped" => tests::is_safe,
        "even" => tests::is_even,
        "false" => tests::is_false,
        "filter" => tests::is_filter,
        "float" => tests::is_float,
        "ge" | ">=" => tests::is_ge,
        "gt" | "greaterthan" | ">" => tests::is_gt,
        "in" => tests::is_in,
        "integer" => tests::is_integer,
        "iterable" | "sequence" => |value: &Value| !value.is_none() && (value.as_str().is_some() || tests::is_iterable(value)),
        "le" | "<=" => tests::is_le,
        "lower" => strings::is_lower,
        "lt" | "lessthan" | "<" => tests::is_lt,
        "mapping" => tests::is_mapping,
        "ne" | "!=" => tests::is_ne,
        "none" => tests::is_none,
        "number" => |value: &Value| tests::is_number(value) || tests::is_boolean(value),
        "odd" => tests::is_odd,
        "sameas" => tests::is_sameas,
        "string" => tests::is_string,
        "test" => tests::is_test,
        "true" => tests::is_true,
        "undefined" => tests::is_undefined,
        "upper" => strings::is_upper,
    }
}

pub(super) fn strftime(now: DateTime<FixedOffset>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    // Python's `now` knows no time zone.
    let format = &Vec::from_iter(format.split("%%").map(|part| part.replace("%Z", "").replace("%z", ""))).join("%%");
    write!(text, "{}", now.format_with_items(StrftimeItems::new_lenient(format)))?;
    Ok(text)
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

fn join(items: &Value, separator: Option<&str>) -> Result<String, Error> {
    let texts: Result<Vec<_>, _> = items.try_iter()?.map(|item| python::text(&item)).collect();
    Ok(texts?.join(separator.unwrap_or_default()))
}

fn replace(text: &str, old: &Value, new: &Value, count: Option<usize>) -> Result<String, Error> {
    Ok(text.replacen(&python::text(old)?, &python::text(new)?, count.unwrap_or(usize::MAX)))
}

fn tuples(pairs: &Value) -> Result<Value, Error> {
    pairs.try_iter()?.map(|pair| Tuple::of(&pair)).collect()
}

/// The arguments of `format`, with lists and dicts as Python prints them.
fn printable(args: &[Value]) -> Result<Vec<Value>, Error> {
    let printable = |arg: &Value| match arg.kind() {
        ValueKind::Map if arg.is_kwargs() => {
            let named = |name: Value| Ok((name.to_string(), printable(&[arg.get_item(&name)?])?.remove(0)));
            arg.try_iter()?.map(named).collect::<Result<Kwargs, Error>>().map(Value::from)
        }
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => python::text(arg).map(Value::from),
        _ => Ok(arg.clone()),
    };
    args.iter().map(printable).collect()
}

fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let library = |args: &[Value]| minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args);
    match (value.as_str(), name) {
        (None, "items") => tuples(&library(args)?),
        (None, _) => library(args),
        (Some(_), "format") => library(&printable(args)?),
        (Some(text), _) => strings::method(text, name, args, || library(args)),
    }
}

/// `min`, or `max`. Of equal items the first counts, and case does not.
fn extreme(items: &Value, wanted: Ordering) -> Result<Value, Error> {
    let key = |item: &Value| item.as_str().map_or_else(|| item.clone(), |text| text.to_lowercase().into());
    let better = |best: Value, item: Value| Ok(if order(&key(&item), &key(&best))? == wanted { item } else { best });
    let mut items = items.try_iter()?;
    items.next().map_or(Ok(Value::UNDEFINED), |first| items.try_fold(first, better))
}

/// The library leaves a dict's keys as they are.
fn reverse(value: &Value) -> Result<Value, Error> {
    filters::reverse(&if value.kind() == ValueKind::Map { value.try_iter()?.collect() } else { value.clone() })
}
