//! A request's conversation, in the form that chat templates expect.

use opsel_models::{Conversation, Ending};
use serde_json::{Map, Value, json};

use super::Fields;
use super::tools::Tools;
use crate::error::ApiResult;
use crate::model::Model;

/// Some templates make a special token of a role's name, so a client cannot choose another.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(super) fn conversation(fields: &mut Fields, model: &Model, tools: &Tools) -> ApiResult<Conversation> {
    let template = model.template()?.source();
    let given: Vec<Value> = fields.require("messages")?;
    if given.is_empty() {
        return Err(fields.error("messages", "is empty; it needs at least one message"));
    }
    let read = |(index, value)| message(&format!("messages[{index}]"), value, template);
    let conversation = Conversation::new(given.into_iter().enumerate().map(read).collect::<ApiResult<_>>()?);

    let mut arguments: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    // Where the template does not read it, it is left over, and so refused.
    if template.contains("reasoning_effort") {
        arguments
            .extend(fields.take::<String>("reasoning_effort")?.map(|it| ("reasoning_effort".to_owned(), it.into())));
    }
    let ending = match (fields.take("add_generation_prompt")?, fields.flag("continue_final_message")?) {
        (Some(true), true) => {
            return Err(fields.error("continue_final_message", "cannot go with add_generation_prompt"));
        }
        (_, true) => Ending::Open,
        (Some(false), false) => Ending::Closed,
        (_, false) => Ending::Answer,
    };
    let conversation = conversation.with_arguments(arguments).with_ending(ending);
    Ok(if tools.listed.is_empty() { conversation } else { conversation.with_tools(tools.listed.clone()) })
}

/// Fields other than these go to the template as they are.
fn message(path: &str, value: Value, template: &str) -> ApiResult<Value> {
    let mut fields = Fields::of(path, value)?;
    let role: String = fields.require("role")?;
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.error("role", format_args!("must be one of {}", ROLES.join(", "))));
    }
    let role = if role == "developer" && !template.contains("developer") { "system" } else { &role };
    let content = match fields.value("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let text = |(index, part)| text_of(Fields::of(&format!("{path}.content[{index}]"), part)?);
            parts.into_iter().enumerate().map(text).collect::<ApiResult<Vec<_>>>()?.join("\n")
        }
        None if role == "assistant" => String::new(),
        _ => return Err(fields.error("content", "must be a text or a list of parts")),
    };
    let mut message = json!({"role": role, "content": content});
    if let Some(calls) = fields.take::<Vec<Value>>("tool_calls")?.filter(|calls| !calls.is_empty()) {
        if !template.contains("tool_calls") {
            return Err(
                fields.error("tool_calls", "would be lost, since this model's chat template does not read them")
            );
        }
        let read = |(index, call)| tool_call(Fields::of(&format!("{path}.tool_calls[{index}]"), call)?);
        message["tool_calls"] = calls.into_iter().enumerate().map(read).collect::<ApiResult<_>>()?;
    }
    if let Some(name) = ["audio", "function_call"].into_iter().find(|name| fields.value(name).is_some()) {
        return Err(fields.error(name, "is not supported"));
    }
    if !template.contains("prefix") && fields.flag("prefix")? {
        return Err(fields.error("prefix", "is not supported; use `continue_final_message`"));
    }
    for (name, value) in fields.into_rest().into_iter().filter(|(_, value)| !value.is_null()) {
        message[name] = value;
    }
    Ok(message)
}

fn text_of(mut part: Fields) -> ApiResult<String> {
    match part.require::<String>("type")?.as_str() {
        kind @ ("text" | "refusal") => part.require(kind),
        kind => Err(part.error("type", format_args!("`{kind}` is not supported; the model reads only text"))),
    }
}

/// Clients send the arguments as JSON in a string, and templates take them parsed.
fn tool_call(mut call: Fields) -> ApiResult<Value> {
    let mut function = call.object("function")?.ok_or_else(|| call.error("function", "is required"))?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if text.trim().is_empty() => json!({}),
        Some(Value::String(text)) => serde_json::from_str(&text).map_err(|error| function.error("arguments", error))?,
        other => other.unwrap_or(json!({})),
    };
    let mut call = call.into_rest();
    call.insert("function".to_owned(), json!({"name": function.require::<String>("name")?, "arguments": arguments}));
    Ok(call.into())
}
