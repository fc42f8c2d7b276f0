//! Conversations, and the templates that turn them into a model's prompt.

mod jinja;
mod message;
mod quoting;
mod source;
mod template;
#[cfg(test)]
mod tests;
mod tojson;
mod unread;

use serde_json::{Map, Value};

pub use self::message::Message;
pub use self::template::ChatTemplate;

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
    /// Other variables for the template, such as `documents`.
    pub template_kwargs: Map<String, Value>,
    /// Whether a special token such as `<|im_end|>` is read as that token when a message, a tool or a variable spells
    /// it. Otherwise it is text, and only the template can end a turn.
    pub special_tokens: bool,
}

impl Chat {
    /// A conversation with no tools, ready for the assistant's reply.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self {
            messages: messages.into_iter().collect(),
            tools: Vec::new(),
            enable_thinking: None,
            add_generation_prompt: true,
            template_kwargs: Map::new(),
            special_tokens: false,
        }
    }

    /// Every value that the template is given.
    fn values(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().map(|message| &message.0).chain(&self.tools).chain(self.template_kwargs.values())
    }

    fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let messages = self.messages.iter_mut().map(|message| &mut message.0);
        messages.chain(&mut self.tools).chain(self.template_kwargs.values_mut())
    }
}

/// Text that no user can have written, and that a template leaves alone: digits have no case and need no escape.
/// Only the first is a 9, so that it cannot overlap itself.
fn random_marker() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("9{:022o}", RandomState::new().hash_one(()))
}
