//! One turn of a conversation.
//!
//! A message stays a JSON object, because each template decides which fields it reads.

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The names under which clients send a turn's reasoning. The first is the one that Qwen3's templates read.
pub(super) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a conversation. It reads from and writes to JSON in transformers' message format.
///
/// Content that is a list of text parts becomes one text, with nothing between the parts.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub struct Message(pub(super) Value);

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

    fn try_from(mut json: Value) -> Result<Self> {
        // OpenAI's newer name for it.
        if json["role"] == "developer" {
            json["role"] = "system".into();
        }
        let role = &json["role"];
        if !matches!(role.as_str(), Some("system" | "user" | "assistant" | "tool")) {
            let problem = format!("a message's \"role\" is {role}, and must be system, user, assistant or tool");
            return Err(Error::input(problem));
        }
        let calls = &json["tool_calls"];
        if !(calls.is_null() || calls.is_array()) {
            return Err(Error::input("a message's \"tool_calls\" must be a list"));
        }
        match &json["content"] {
            Value::String(_) => {}
            Value::Null if calls.is_array() => {}
            // A reply that was cut short while it reasoned comes back so.
            Value::Null if role == "assistant" && json.get("content").is_some() => json["content"] = "".into(),
            Value::Array(parts) => json["content"] = parts.iter().map(text_of).collect::<Result<String>>()?.into(),
            _ => return Err(Error::input("a message's \"content\" must be a string or a list of text parts")),
        }
        if let Some(reasoning) = REASONING.iter().map(|key| &json[key]).find(|value| !value.is_null()).cloned() {
            json[REASONING[0]] = reasoning;
        }
        Ok(Self(json))
    }
}

fn text_of(part: &Value) -> Result<&str> {
    let refuse = |problem: String| {
        Error::input(format!("a part of a message's \"content\" {problem}"))
            .advise(r#"The model reads only text: write {"type": "text", "text": "..."}"#)
    };
    let fields = match part {
        Value::String(text) => return Ok(text),
        Value::Object(fields) => fields,
        _ => return Err(refuse("is not an object".into())),
    };
    if !matches!(part["type"].as_str(), Some("text" | "input_text" | "output_text")) {
        return Err(refuse(format!("has the \"type\" {}", part["type"])));
    }
    for (key, value) in fields {
        if !matches!(key.as_str(), "type" | "text") && !is_blank(value) {
            return Err(refuse(format!("has the key {key:?}")));
        }
    }
    part["text"].as_str().ok_or_else(|| refuse("has no \"text\"".into()))
}

/// Whether a field says nothing. Clients and tables write out every field, whether or not it is set.
pub(super) fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str() == Some("") || value.as_array().is_some_and(Vec::is_empty)
}
