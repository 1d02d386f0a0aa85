//! What a chat template is given.

use opsel_ops::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// Marks where a message that is to be continued ends.
const END: &str = "OPSEL_END_OF_THE_LAST_MESSAGE";

/// One turn of a conversation.
#[derive(Clone, Debug, Serialize)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// A turn by `role`, which is usually `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// Messages with any fields, and the other things that `apply_chat_template` takes in `transformers`. By default the
/// prompt ends where the assistant answers.
#[derive(Clone, Debug)]
pub struct Conversation {
    messages: Vec<Value>,
    tools: Option<Vec<Value>>,
    arguments: Map<String, Value>,
    ending: Ending,
}

/// Where the prompt of a [`Conversation`] ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Where the assistant's answer starts.
    Answer,
    /// After the last message's turn.
    Closed,
    /// After the last message's text, which the model then continues.
    Open,
}

impl Conversation {
    /// Each message is a JSON object, such as `{"role": "user", "content": "Hello"}`.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, tools: None, arguments: Map::new(), ending: Ending::Answer }
    }

    pub(super) fn of(messages: &[Message]) -> Self {
        Self::new(messages.iter().map(|message| json!(message)).collect())
    }

    /// Gives the template `tools`, each a JSON object.
    pub fn with_tools(self, tools: Vec<Value>) -> Self {
        Self { tools: Some(tools), ..self }
    }

    /// Gives the template variables of its own, such as `enable_thinking`.
    pub fn with_arguments(self, arguments: Map<String, Value>) -> Self {
        Self { arguments, ..self }
    }

    /// Ends the prompt elsewhere.
    pub fn with_ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    /// How many messages and tools it has.
    pub(super) fn len(&self) -> usize {
        self.messages.len() + self.tools.as_ref().map_or(0, Vec::len)
    }

    /// Every value that came from outside.
    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.messages.iter_mut().chain(self.tools.iter_mut().flatten()).chain(self.arguments.values_mut())
    }

    pub(super) fn variables(&self) -> Result<Map<String, Value>> {
        let mut messages = self.messages.clone();
        messages.iter_mut().filter_map(Value::as_object_mut).for_each(name_reasoning);
        if self.ending == Ending::Open {
            let Some(Value::String(text)) = messages.last_mut().and_then(|last| last.get_mut("content")) else {
                return Err(Error::input("the last message has no text to continue"));
            };
            *text += END;
        }
        let own = [
            ("messages", Value::Array(messages)),
            ("tools", json!(self.tools)),
            ("add_generation_prompt", json!(self.ending == Ending::Answer)),
        ];
        let mut variables = self.arguments.clone();
        variables.entry("documents").or_insert(Value::Null);
        for (name, value) in own {
            if variables.insert(name.to_owned(), value).is_some() {
                return Err(Error::input(format!("`{name}` cannot be one of the template's own arguments")));
            }
        }
        Ok(variables)
    }

    /// The prompt in what a template wrote from [`Self::variables`].
    pub(super) fn cut(&self, mut text: String) -> Option<String> {
        if self.ending == Ending::Open {
            text.truncate(text.rfind(END)?);
        }
        Some(text)
    }
}

/// Clients have three names for a message's reasoning. As in `transformers`, it gets the two that templates read.
fn name_reasoning(message: &mut Map<String, Value>) {
    let given = |name| message.get(name).filter(|value| !value.is_null());
    if let Some(reasoning) = ["reasoning_content", "thinking", "reasoning"].into_iter().find_map(given).cloned() {
        message.entry("thinking").or_insert(reasoning.clone());
        message.insert("reasoning_content".to_owned(), reasoning);
    }
}
