//! Conversations, and the templates that turn them into a model's prompt.
//!
//! A message stays a JSON object, because each template decides which fields it reads. Only the shapes that templates
//! would silently drop from the prompt are refused.

mod template;
#[cfg(test)]
mod tests;
mod tojson;

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::template::ChatTemplate;

/// One turn of a conversation. It reads from and writes to JSON in transformers' message format.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub struct Message(Value);

impl Message {
    fn new(role: &str, content: String) -> Self {
        Self(json!({"role": role, "content": content}))
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// An earlier reply.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// The result of a tool call.
    pub fn tool(content: impl Into<String>) -> Self {
        Self::new("tool", content.into())
    }

    /// Adds a call that the assistant made in this turn.
    #[must_use]
    pub fn with_tool_call(mut self, name: &str, arguments: Value) -> Self {
        let call = json!({"type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.0["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
        self
    }

    /// `system`, `user`, `assistant` or `tool`.
    pub fn role(&self) -> &str {
        self.0["role"].as_str().unwrap_or_default()
    }

    /// The text, which is empty in a turn that only calls tools.
    pub fn content(&self) -> &str {
        self.0["content"].as_str().unwrap_or_default()
    }
}

impl TryFrom<Value> for Message {
    type Error = Error;

    fn try_from(json: Value) -> Result<Self> {
        let (role, content, calls) = (&json["role"], &json["content"], &json["tool_calls"]);
        let problem = if !matches!(role.as_str(), Some("system" | "user" | "assistant" | "tool")) {
            format!("a message's \"role\" is {role}, and must be system, user, assistant or tool")
        } else if !(calls.is_null() || calls.is_array()) {
            "a message's \"tool_calls\" must be a list".into()
        } else if !(content.is_string() || content.is_null() && calls.is_array()) {
            "a message's \"content\" must be a string".into()
        } else {
            return Ok(Self(json));
        };
        Err(Error::input(problem))
    }
}

/// A conversation for the model to continue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// The JSON schemas of the tools that the model may call.
    pub tools: Vec<Value>,
    /// Whether a hybrid model reasons before it answers. `None` leaves that to the template.
    pub enable_thinking: Option<bool>,
    /// Whether the text ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
}

impl Chat {
    /// A conversation with no tools, ready for the assistant's reply.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        let messages = messages.into_iter().collect();
        Self { messages, tools: Vec::new(), enable_thinking: None, add_generation_prompt: true }
    }
}
