//! The filters that stand for operators in a rewritten template.

use std::cmp::Ordering;

use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error};

use super::meter::{self, ITEM};
use super::python::{self, Tuple, invalid};

pub(super) fn add_to(jinja: &mut Environment) {
    jinja.add_filter("_read", |value: Value| meter::read(&value).map(|_| value));
    jinja.add_filter("_stored", |value: Value| meter::require_data(&value).map(|()| value));
    jinja.add_filter("_iterated", |value: Value| {
        python::require_iterable(&value).and_then(|()| meter::glance(&value)).map(|()| value)
    });
    jinja.add_filter("_unfolded", |value: Value| value);
    jinja.add_filter("_tuple", Tuple::of);
    jinja.add_filter("_item", |value: &Value, key: &Value| {
        meter::glance(value)?;
        meter::read(key)?;
        value.get_item(key)
    });
    jinja.add_filter("_concat", |left: &Value, right: &Value| {
        meter::read(left)?;
        meter::read(right)?;
        Ok::<_, Error>(python::text(left)? + &python::text(right)?)
    });
    jinja.add_filter("_method", method);
    jinja.add_filter("_add", add);
    jinja.add_filter("_multiply", multiply);
    jinja.add_filter("_divide", divide);
    jinja.add_filter("_ordered", |value: Value| order(&value, &value).and(meter::read(&value)).map(|_| value));
    jinja.add_filter("_compare", |left: &Value, right: &Value| {
        meter::read(left).and(meter::read(right)).and_then(|_| order(left, right)).map(|order| order as i8)
    });
    jinja.add_filter("_slice", slice);
}

/// `value.items` and its kin. In Python they are a dict's methods, even where it has such a key, as a JSON schema may.
fn method(value: &Value, name: &str) -> Result<Value, Error> {
    let is_dict = value.kind() == ValueKind::Map && meter::require_data(value).is_ok();
    let uncalled = || Err::<(), _>(invalid("a method must be called where it is named"));
    if is_dict { Ok(Value::from_function(uncalled)) } else { value.get_attr(name) }
}

fn add(left: &Value, right: &Value) -> Result<Value, Error> {
    meter::read(left)?;
    meter::read(right)?;
    match (left.as_str(), right.as_str()) {
        // Python escapes text that is added to one that has passed `safe` or `escape`.
        (Some(_), Some(_)) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", python::escape(left)?, python::escape(right)?)))
        }
        (Some(left), Some(right)) => Ok([left, right].concat().into()),
        _ if is_list(left) && is_list(right) => Ok(like(left, left.try_iter()?.chain(right.try_iter()?).collect())),
        _ => arithmetic("+", [left, right], i64::checked_add, |left, right| left + right),
    }
}

fn multiply(left: &Value, right: &Value) -> Result<Value, Error> {
    let repeats = |value: &Value| value.as_str().is_some() || is_list(value);
    let (repeated, times) = if repeats(right) { (right, left) } else { (left, right) };
    let Some(times) = integer(times).filter(|_| repeats(repeated)) else {
        return arithmetic("*", [left, right], i64::checked_mul, |left, right| left * right);
    };
    let times = usize::try_from(times).unwrap_or(0);
    if let Some(text) = repeated.as_str() {
        return meter::charge(times, text.len()).map(|()| text.repeat(times).into());
    }
    meter::charge(times, meter::read(repeated)?)?;
    let items: Vec<_> = repeated.try_iter()?.collect();
    Ok(like(repeated, items.iter().cycle().take(items.len() * times).cloned().collect()))
}

/// `/`, `//` or `%`. Python rounds a quotient down, so a remainder has the divisor's sign.
fn divide(left: &Value, sign: &str, right: &Value) -> Result<Value, Error> {
    let remainder = |left: i64, right: i64| left.checked_rem(right)?.checked_add(right)?.checked_rem(right);
    let float_remainder = |left: f64, right: f64| match left % right {
        rest if rest != 0.0 && (rest < 0.0) != (right < 0.0) => rest + right,
        rest => rest.copysign(right),
    };
    let as_float = |value: &Value| integer(value).map_or_else(|| value.clone(), |integer| (integer as f64).into());
    match sign {
        _ if !right.is_true() => Err(invalid(format!("cannot use {sign} with {right:?} on its right"))),
        "/" => arithmetic(sign, [&as_float(left), right], |_, _| None, |left, right| left / right),
        "%" => arithmetic(sign, [left, right], remainder, float_remainder),
        _ => arithmetic(
            sign,
            [left, right],
            |left, right| left.checked_sub(remainder(left, right)?)?.checked_div(right),
            |left, right| ((left - float_remainder(left, right)) / right).round(),
        ),
    }
}

/// Python orders numbers, strings and lists, each only among themselves.
pub(super) fn order(left: &Value, right: &Value) -> Result<Ordering, Error> {
    let [left, right] = [left, right].map(|value| integer(value).map_or_else(|| value.clone(), Value::from));
    match (left.kind(), right.kind()) {
        (kind @ (ValueKind::Number | ValueKind::String | ValueKind::Seq), other) if kind == other => {
            Ok(left.cmp(&right))
        }
        (left, right) => Err(invalid(format!("cannot order {left} and {right}"))),
    }
}

fn arithmetic(
    sign: &str,
    operands: [&Value; 2],
    exact: impl Fn(i64, i64) -> Option<i64>,
    rounded: impl Fn(f64, f64) -> f64,
) -> Result<Value, Error> {
    let float = |value: &Value| match integer(value) {
        Some(integer) => Some(integer as f64),
        None => f64::try_from(value.clone()).ok().filter(|_| !value.is_integer()),
    };
    match (operands.map(integer), operands.map(float)) {
        ([Some(left), Some(right)], _) => {
            exact(left, right).map(Value::from).ok_or_else(|| invalid("a number overflows"))
        }
        (_, [Some(left), Some(right)]) => Ok(rounded(left, right).into()),
        _ => Err(invalid(format!("cannot use {sign} on {} and {}", operands[0].kind(), operands[1].kind()))),
    }
}

/// `value[start:stop:step]`
fn slice(value: &Value, start: Option<i64>, stop: Option<i64>, step: Option<i64>) -> Result<Value, Error> {
    let len = value.len().filter(|_| value.kind() != ValueKind::Map);
    let len = len.ok_or_else(|| invalid(format!("cannot slice a value of type {}", value.kind())))? as i64;
    let step = Some(step.unwrap_or(1)).filter(|&step| step != 0).ok_or_else(|| invalid("a slice's step is zero"))?;
    let (first, last) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let place = |index: i64| (if index < 0 { index + len } else { index }).clamp(first.min(last), first.max(last));
    let (start, stop) = (start.map_or(first, place), stop.map_or(last, place));
    let (skip, span) = ((start - first).unsigned_abs() as usize, ((stop - start) * step.signum()).max(0) as usize);
    let stride = step.unsigned_abs() as usize;
    if let Some(text) = value.as_str() {
        meter::glance(value)?;
        let ordered: String = if step > 0 { text.to_owned() } else { text.chars().rev().collect() };
        return Ok(ordered.chars().skip(skip).take(span).step_by(stride).collect::<String>().into());
    }
    meter::charge(span, ITEM)?;
    let item = |offset: usize| value.get_item_by_index((start + offset as i64 * step.signum()) as usize);
    Ok(like(value, (0..span).step_by(stride).map(item).collect::<Result<_, _>>()?))
}

/// Python counts a boolean as one.
fn integer(value: &Value) -> Option<i64> {
    if value.kind() == ValueKind::Bool {
        Some(value.is_true().into())
    } else {
        value.as_i64().filter(|_| value.is_integer())
    }
}

fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// A tuple if `model` is one, or else a list.
fn like(model: &Value, items: Vec<Value>) -> Value {
    if Tuple::is(model) { Value::from_object(Tuple(items)) } else { items.into() }
}
