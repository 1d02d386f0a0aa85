//! Counts a template's work, in bytes that it reads or makes. That bounds its memory and its time on any machine.

use std::cell::Cell;

use minijinja::Error;
use minijinja::value::{Value, ValueKind};

use super::python::invalid;

/// What a template may spend on any input, and for each byte of its input.
const OWN_WORK: usize = 128 << 20;
const WORK_PER_BYTE: usize = 64;
/// The cost of a value, such as an item of a list, apart from its text.
pub(super) const ITEM: usize = 64;
const MAX_DEPTH: usize = 100;

thread_local! {
    /// Each rendering has a thread of its own.
    static LEFT: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn start(input_bytes: usize) {
    LEFT.set(OWN_WORK.saturating_add(input_bytes.saturating_mul(WORK_PER_BYTE)));
}

/// Charges for `count` things of `bytes` each.
pub(super) fn charge(count: usize, bytes: usize) -> Result<(), Error> {
    let left = LEFT.get().checked_sub(count.saturating_mul(bytes));
    LEFT.set(left.unwrap_or(0));
    left.map(drop).ok_or_else(|| invalid("it reads or makes more text and items than its limit allows"))
}

/// Charges for all that `value` holds, and returns the charge.
pub(super) fn read(value: &Value) -> Result<usize, Error> {
    let before = LEFT.get();
    read_at(value, 0)?;
    Ok(before - LEFT.get())
}

fn read_at(value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(invalid("a value nests too deeply"));
    }
    require_data(value)?;
    charge(1, ITEM + value.as_str().map_or(0, str::len))?;
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.try_for_each(|item| read_at(&item, depth + 1)),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| {
            read_at(&key, depth + 1)?;
            read_at(&value.get_item(&key)?, depth + 1)
        }),
        _ => Ok(()),
    }
}

/// Charges for finding one's way in `value`: a string is walked by characters, and a dict may list its keys.
pub(super) fn glance(value: &Value) -> Result<(), Error> {
    match value.as_str() {
        Some(text) => charge(1, text.len()),
        None if value.kind() == ValueKind::Map => charge(value.len().unwrap_or(0), ITEM),
        None => Ok(()),
    }
}

/// Namespaces, macros and loops hold values that can change after they were charged for. Kept inside one another, they
/// could make a cycle, or a chain that overflows the stack when it is freed.
pub(super) fn require_data(value: &Value) -> Result<(), Error> {
    match value.as_object().and_then(|object| object.type_name().rsplit("::").next()) {
        Some(kind @ ("Namespace" | "Macro" | "Loop")) => {
            Err(invalid(format!("a {} cannot be stored, compared or printed", kind.to_lowercase())))
        }
        _ => Ok(()),
    }
}

/// Runs the filter, method or function `name` under the meter. `args[0]` is what it is applied to.
pub(super) fn call(name: &str, args: &[Value], run: impl FnOnce() -> Result<Value, Error>) -> Result<Value, Error> {
    let Some((subject, rest)) = args.split_first() else { return run() };
    let rest_bytes = rest.iter().map(read).sum::<Result<usize, _>>()?;
    if matches!(name, "attr" | "default" | "first" | "get" | "length") {
        return glance(subject).and_then(|()| run());
    }
    read(subject)?;
    charge_for_growth(name, subject, rest, rest_bytes)?;
    let made = run()?;
    // A lazy result would do its work later, and again at each use.
    let made = if made.kind() == ValueKind::Iterable { made.try_iter()?.collect() } else { made };
    read(&made).map(|_| made)
}

/// Charges in advance where the work can be many times the size of the arguments.
fn charge_for_growth(name: &str, subject: &Value, rest: &[Value], rest_bytes: usize) -> Result<(), Error> {
    let text = subject.as_str().unwrap_or_default();
    let first = rest.first();
    let count = |needle: Option<&str>| match needle {
        Some(needle) => text.matches(needle).count() + 1,
        None => super::strings::most_pieces(text),
    };
    match name {
        "replace" => charge(count(Some(first.and_then(Value::as_str).unwrap_or_default())), rest_bytes),
        "split" | "rsplit" => charge(count(first.and_then(Value::as_str)), ITEM),
        "splitlines" => charge(count(None), ITEM),
        "indent" => charge(count(Some("\n")), largest_number(rest)),
        "str.join" => charge(first.and_then(Value::len).unwrap_or(0), ITEM + text.len()),
        "strftime_now" => charge(text.len(), ITEM),
        "format" => {
            let numbers = text.split(|char: char| !char.is_ascii_digit()).filter(|digits| !digits.is_empty());
            let widest = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
            charge(text.matches(['%', '{']).count(), rest_bytes.saturating_add(widest))
        }
        "batch" | "slice" => charge(largest_number(rest).saturating_add(subject.len().unwrap_or(0)), ITEM),
        "groupby" | "join" | "list" | "map" | "max" | "min" | "reject" | "rejectattr" | "select" | "selectattr"
        | "sort" | "sum" | "unique" => charge(subject.len().unwrap_or(0), ITEM + rest_bytes),
        _ => Ok(()),
    }
}

/// Among positional and named arguments.
fn largest_number(args: &[Value]) -> usize {
    let number = |value: &Value| usize::try_from(value.clone()).unwrap_or(0);
    let largest = |arg: &Value| match arg.as_object().and_then(|named| named.try_iter_pairs()) {
        Some(pairs) => pairs.map(|(_, value)| number(&value)).max().unwrap_or(0),
        None => number(arg),
    };
    args.iter().map(largest).max().unwrap_or(0)
}
