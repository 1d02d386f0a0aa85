//! The tools of a request, and the calls to them that a model writes.

use std::collections::{HashMap, HashSet};

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::Fields;
use crate::error::ApiResult;
use crate::model::Model;
use crate::schema::Schema;

pub(super) struct Tools {
    /// As the client gave them.
    pub listed: Vec<Value>,
    pub choice: ToolChoice,
    pub parallel: bool,
}

#[derive(PartialEq)]
pub(super) enum ToolChoice {
    None,
    Auto,
    /// The answer is one call, to one of the tools at these places in the list.
    Forced(Vec<usize>),
}

#[derive(Debug, PartialEq)]
pub(super) struct Call {
    pub name: String,
    /// A JSON object, with its values as the model wrote them. To parse and print them would round long numbers.
    pub arguments: String,
}

impl Call {
    fn parse(text: &str) -> Option<Self> {
        serde_json::from_str::<Map<_, _>>(text).ok()?;
        let (mut parts, mut fields) = (members(text), HashMap::<String, &str>::new());
        while let Some((key, value)) = parts.next().zip(parts.next()) {
            fields.insert(serde_json::from_str(key).ok()?, value);
        }
        let name = serde_json::from_str(fields.remove("name")?).ok()?;
        let arguments = match ["arguments", "parameters"].map(|key| fields.remove(key).unwrap_or("null")) {
            ["null", "null"] if fields.is_empty() => "{}".to_owned(),
            // Some models put the object inside a string.
            [json, "null"] | ["null", json] => serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()),
            _ => return None,
        };
        Self::new(name, &arguments)
    }

    /// None unless a client can send these arguments back in the next turn.
    fn new(name: String, arguments: &str) -> Option<Self> {
        serde_json::from_str::<Map<_, _>>(arguments).ok().map(|_| Self { name, arguments: compact(arguments) })
    }
}

/// The items of a valid JSON list as they are written, or the keys and values of an object in turn.
///
/// serde_json's `RawValue` would do this, but its feature gives one key a special meaning in every `Value` that is parsed.
fn members(json: &str) -> impl Iterator<Item = &str> {
    let mut rest = json;
    std::iter::from_fn(move || {
        let past_punctuation = rest.trim_start().get(1..)?.trim_start();
        let mut values = serde_json::Deserializer::from_str(past_punctuation).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let member;
        (member, rest) = past_punctuation.split_at(values.byte_offset());
        Some(member)
    })
}

/// Valid JSON without the blanks between its parts.
fn compact(json: &str) -> String {
    let (mut is_in_string, mut is_escaped) = (false, false);
    let is_kept = |&char: &char| {
        is_in_string ^= char == '"' && !is_escaped;
        is_escaped = char == '\\' && !is_escaped;
        is_in_string || !char.is_whitespace()
    };
    json.chars().filter(is_kept).collect()
}

impl Tools {
    pub(super) fn take(fields: &mut Fields, model: &Model) -> ApiResult<Self> {
        let listed: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        if let Some(index) =
            listed.iter().position(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string())
        {
            return Err(
                fields.error(&format!("tools[{index}]"), "must have the type `function`, and a function with a name")
            );
        }
        let choice = match fields.value("tool_choice").unwrap_or("auto".into()) {
            choice if choice == "none" || choice == "auto" && listed.is_empty() => ToolChoice::None,
            choice if choice == "auto" => ToolChoice::Auto,
            choice => {
                let is_meant =
                    |tool: &Value| choice == "required" || tool["function"]["name"] == choice["function"]["name"];
                let meant = Vec::from_iter((0..listed.len()).filter(|&index| is_meant(&listed[index])));
                if meant.is_empty() {
                    return Err(
                        fields.error("tool_choice", "must be none, auto, required, or a function that is in `tools`")
                    );
                }
                ToolChoice::Forced(meant)
            }
        };
        if choice != ToolChoice::None && !model.template()?.source().contains("tools") {
            return Err(fields.error("tools", "this model's chat template takes no tools"));
        }
        if let Some(index) =
            listed.iter().position(|tool| choice == ToolChoice::Auto && tool["function"]["strict"] == true)
        {
            let problem = "is supported only when `tool_choice` is required or names a function";
            return Err(fields.error(&format!("tools[{index}].function.strict"), problem));
        }
        Ok(Self { listed, choice, parallel: fields.take("parallel_tool_calls")?.unwrap_or(true) })
    }

    /// What a forced call must match.
    pub(super) fn schema(&self) -> Option<Schema> {
        let ToolChoice::Forced(meant) = &self.choice else { return None };
        let call = |(place, &index): (usize, &usize)| {
            let function = &self.listed[index]["function"];
            let none = || json!({"additionalProperties": false});
            let mut arguments =
                Some(&function["parameters"]).filter(|it| it.is_object()).map_or_else(none, Value::clone);
            arguments["type"] = "object".into();
            rebase(&mut arguments, &format!("#/anyOf/{place}/properties/arguments"));
            json!({
                "type": "object", "properties": {"name": {"const": function["name"]}, "arguments": arguments},
                "required": ["name", "arguments"], "additionalProperties": false,
            })
        };
        Some(Schema { field: "tools", value: json!({"anyOf": Vec::from_iter(meant.iter().enumerate().map(call))}) })
    }

    /// The calls between `<tool_call>` and its end: a JSON object, a list of them, or Qwen3.5's tags.
    pub(super) fn parse(&self, text: &str) -> Option<Vec<Call>> {
        match serde_json::from_str::<Vec<IgnoredAny>>(text) {
            Ok(_) => members(text).map(Call::parse).collect(),
            Err(_) => Some(vec![Call::parse(text).or_else(|| self.parse_tags(text))?]),
        }
    }

    /// `<function=NAME><parameter=KEY>VALUE</parameter></function>`, where only the tool's schema tells a text from JSON.
    fn parse_tags(&self, text: &str) -> Option<Call> {
        let (name, mut rest) = text.trim().strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
        let function = self.listed.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name);
        let (mut keys, mut arguments) = (HashSet::new(), Vec::new());
        while !rest.trim().is_empty() {
            let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
            let (value, after) = after.split_once("</parameter>")?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            let value = value.strip_suffix('\n').unwrap_or(value);
            let allows = |kind, value: Value| {
                let parameters = function.map(|function| &function["parameters"]);
                parameters.is_some_and(|all| allows(all, &all["properties"][key], (kind, &value), 3))
            };
            let json = match value {
                "null" | "None" if allows("null", Value::Null) => "null".to_owned(),
                _ if allows("string", value.into()) => json!(value).to_string(),
                "True" | "False" => value.to_lowercase(),
                _ if value.parse::<Value>().is_ok() => value.to_owned(),
                _ => json!(value).to_string(),
            };
            if !keys.insert(key) {
                return None;
            }
            arguments.push(format!("{}:{json}", json!(key)));
            rest = after;
        }
        Call::new(name.to_owned(), &format!("{{{}}}", arguments.join(",")))
    }
}

/// Whether `schema` names the type `kind` or lists its `value`, itself or within `depth` references and combinations.
fn allows(root: &Value, schema: &Value, (kind, value): (&str, &Value), depth: usize) -> bool {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    let target = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
    let mut inner = target.into_iter().chain(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed).take(8));
    listed("type").chain([&schema["type"]]).any(|named| named == kind)
        || listed("enum").chain(schema.get("const")).any(|named| named == value)
        || depth > 0 && inner.any(|inner| allows(root, inner, (kind, value), depth - 1))
}

/// Points the references of a schema at `root`, where it now lies inside another.
fn rebase(schema: &mut Value, root: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && (target == "#" || target.starts_with("#/"))
    {
        target.replace_range(..1, root);
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| rebase(item, root)),
        Value::Object(fields) => fields.values_mut().for_each(|field| rebase(field, root)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_keep_the_types_of_their_schema_and_are_never_dropped() {
        let optional = json!({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]});
        let properties = json!({
            "a": {"type": ["string", "null"]}, "b": optional, "c": optional, "d": {"type": "integer"},
            "e": {"allOf": [{"enum": ["True"]}]},
        });
        let parameters = json!({"properties": properties, "$defs": {"Zip": {"type": "string"}}});
        let listed = vec![json!({"function": {"name": "f", "parameters": parameters}})];
        let tools = Tools { listed, choice: ToolChoice::Auto, parallel: true };
        let arguments = |text: &str| tools.parse(text).map(|mut calls| calls.remove(0).arguments);

        let tags = [("a", "1"), ("b", "2"), ("c", "null"), ("d", "3")]
            .map(|(key, value)| format!("<parameter={key}>{value}</parameter>"));
        let found = arguments(&format!("<function=f>{}</function>", tags.concat()));
        assert_eq!(found, Some(json!({"a": "1", "b": "2", "c": null, "d": 3}).to_string()));
        let found = arguments(r#"{"name": "f", "parameters": {"a": "\" \\", "d": [1, 2]}}"#);
        assert_eq!(found, Some(json!({"a": "\" \\", "d": [1, 2]}).to_string()));
        let long = format!(r#"{{"d":{}}}"#, u128::MAX);
        assert_eq!(arguments(&format!(r#"{{"name": "f", "arguments": {long}}}"#)), Some(long.clone()));
        assert_eq!(arguments(&format!("<function=f><parameter=d>{}</parameter></function>", u128::MAX)), Some(long));
        let found = arguments("<function=f><parameter=e>True</parameter><parameter=f>1e999</parameter></function>");
        assert_eq!(found, Some(json!({"e": "True", "f": "1e999"}).to_string()));
        for no_call in [
            r#"{"name": "f", "d": 1}"#,
            r#"{"name": "f", "arguments": {}, "parameters": {"d": 1}}"#,
            r#"{"name": "f", "arguments": {"d": 1e999}}"#,
            "<function=f><parameter=d>1</parameter><parameter=d>2</parameter></function>",
        ] {
            assert_eq!(arguments(no_call), None, "{no_call}");
        }
    }
}
