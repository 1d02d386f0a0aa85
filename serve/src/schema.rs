//! A client's JSON schema, and what it would cost to compile.
//!
//! llguidance follows references by recursion, and copies a subschema for each alternative that it is combined with.
//! It bounds neither the depth nor the bytes, and a process survives neither, so both are estimated here first.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::error::{ApiError, ApiResult};
use crate::limits;

/// What a value takes when compiled, apart from its text.
const VALUE_BYTES: f64 = 256.0;

/// A JSON schema, and the field of the request that it came from.
pub(crate) struct Schema {
    pub field: &'static str,
    pub value: Value,
}

/// Upper estimates, in floats since they can pass any integer.
#[derive(Clone, Copy)]
struct Cost {
    bytes: f64,
    /// How many times another schema is copied when it is combined with this one.
    alternatives: f64,
}

impl Cost {
    const LEAF: Self = Self { bytes: VALUE_BYTES, alternatives: 1.0 };

    fn beside(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, alternatives: self.alternatives.max(other.alternatives) }
    }

    fn or(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, alternatives: self.alternatives + other.alternatives }
    }

    fn and(self, other: Self) -> Self {
        let bytes = self.bytes * other.alternatives + other.bytes * self.alternatives;
        Self { bytes, alternatives: self.alternatives * other.alternatives }
    }
}

impl Schema {
    /// Refuses a schema that is past a limit, and otherwise gives the bytes that compiling it may take.
    pub(crate) fn check(&self) -> ApiResult<f64> {
        if self.value.to_string().len() > limits::SCHEMA_BYTES {
            return Err(self.past(limits::SCHEMA_BYTES, "bytes"));
        }
        match (Walk { schema: self, targets: HashMap::new(), parts: 0 }).cost(&self.value)?.bytes {
            bytes if bytes <= limits::EXPANDED_SCHEMA_BYTES as f64 => Ok(bytes),
            _ => {
                Err(self
                    .past(limits::EXPANDED_SCHEMA_BYTES, "bytes once its references and alternatives are written out"))
            }
        }
    }

    fn past(&self, limit: usize, of: &str) -> ApiError {
        ApiError::field(self.field, format_args!("a schema may have at most {limit} {of}"))
    }
}

/// llguidance holds numbers as floats. A bound that is merely far away, as that of a 64-bit type, does no harm.
fn would_be_rounded(keyword: &str, value: &Value) -> bool {
    const INEXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match (keyword, value, value.as_f64().unwrap_or(0.0)) {
        ("const" | "enum", Value::Array(items), _) => items.iter().any(|item| would_be_rounded(keyword, item)),
        ("const" | "enum", Value::Object(fields), _) => fields.values().any(|field| would_be_rounded(keyword, field)),
        ("const" | "enum", _, number) => number.abs() >= INEXACT,
        ("minimum" | "exclusiveMinimum", _, number) => number >= INEXACT,
        ("maximum" | "exclusiveMaximum", _, number) => number <= -INEXACT,
        _ => false,
    }
}

struct Walk<'a> {
    schema: &'a Schema,
    targets: HashMap<&'a str, Cost>,
    /// The subschemas and required names so far. No recursion is deeper.
    parts: usize,
}

impl<'a> Walk<'a> {
    fn cost(&mut self, value: &'a Value) -> ApiResult<Cost> {
        self.parts +=
            usize::from(value.is_object() || value.is_boolean()) + value["required"].as_array().map_or(0, Vec::len);
        if self.parts > limits::SCHEMA_PARTS {
            return Err(self.schema.past(limits::SCHEMA_PARTS, "subschemas and required names"));
        }
        let fields = match value {
            Value::Object(fields) => fields,
            Value::Array(items) => return self.combined(items, Cost::beside),
            Value::String(text) => return Ok(Cost { bytes: VALUE_BYTES + text.len() as f64, ..Cost::LEAF }),
            _ => return Ok(Cost::LEAF),
        };
        let is_root = std::ptr::eq(value, &self.schema.value);
        let (mut own, mut applied) = (Cost::LEAF, Vec::new());
        // Optional properties may be left out in any way, which takes a rule for each pair of them.
        let required =
            HashSet::<_>::from_iter(value["required"].as_array().into_iter().flatten().flat_map(Value::as_str));
        let names = value["properties"].as_object().into_iter().flat_map(|all| all.keys());
        own.bytes += names.filter(|name| !required.contains(name.as_str())).count().pow(2) as f64 / 2.0 * VALUE_BYTES;
        for (key, value) in fields {
            if would_be_rounded(key, value) {
                let problem =
                    format_args!("`{key}` asks for a number of 2^53 or more, which cannot be written exactly");
                return Err(ApiError::field(self.schema.field, problem));
            }
            own.bytes += key.len() as f64;
            match (key.as_str(), value) {
                ("$ref", Value::String(target)) => applied.push(self.referenced(target)?),
                ("allOf", Value::Array(items)) => applied.push(self.combined(items, Cost::and)?),
                ("anyOf" | "oneOf" | "enum", Value::Array(items)) => applied.push(self.combined(items, Cost::or)?),
                // These count where they are referred to.
                ("$defs" | "definitions", _) if is_root => {}
                _ => own = own.beside(self.cost(value)?),
            }
        }
        Ok(applied.into_iter().fold(own, Cost::and))
    }

    fn combined(&mut self, items: &'a [Value], combine: fn(Cost, Cost) -> Cost) -> ApiResult<Cost> {
        let mut all = None;
        for item in items {
            let cost = self.cost(item)?;
            all = Some(all.map_or(cost, |all| combine(all, cost)));
        }
        Ok(all.unwrap_or(Cost::LEAF))
    }

    /// A reference back into a schema that is being read costs nothing more.
    fn referenced(&mut self, target: &'a str) -> ApiResult<Cost> {
        if let Some(&known) = self.targets.get(target) {
            return Ok(known);
        }
        // The library takes no escapes, so with one it would find another place than this does.
        let pointer = target.strip_prefix('#').filter(|pointer| !pointer.contains('~'));
        let Some(found) = pointer.and_then(|pointer| self.schema.value.pointer(pointer)) else {
            return Err(ApiError::field(self.schema.field, format_args!("{target} is no place in the schema")));
        };
        self.targets.insert(target, Cost::LEAF);
        let cost = self.cost(found)?;
        self.targets.insert(target, cost);
        Ok(cost)
    }
}
