//! Refuses the parts of a conversation that its template would leave out of the prompt.

use std::collections::{BTreeSet, HashSet};

use sconce_runtime::{Error, Result};

use super::message::{REASONING, is_blank};
use super::{Chat, ChatTemplate, random_marker};

impl ChatTemplate {
    pub(crate) fn refuse_unread(&self, chat: &Chat) -> Result<()> {
        if !chat.tools.is_empty() && !self.reads("tools") {
            let error = Error::input("the model's chat template takes no tools");
            return Err(error.advise("Describe them in a system prompt"));
        }
        if let Some(name) = chat.template_kwargs.keys().find(|name| !self.reads(name)) {
            return Err(Error::input(format!("the model's chat template has no variable {name:?}")).advise("Remove it"));
        }
        self.refuse_unread_messages(chat)?;
        self.refuse_unread_fields(chat)
    }

    /// Tags each system prompt and tool result, and looks for the tags in the prompt.
    fn refuse_unread_messages(&self, chat: &Chat) -> Result<()> {
        let is_optional = |&index: &usize| {
            let message = &chat.messages[index];
            matches!(message.role(), "system" | "tool") && !message.content().is_empty()
        };
        let optional: Vec<usize> = (0..chat.messages.len()).filter(is_optional).collect();
        if optional.is_empty() {
            return Ok(());
        }
        let marker = random_marker();
        let mut tagged = chat.clone();
        for &index in &optional {
            tagged.messages[index].0["content"] = format!("{marker}{index}.").into();
        }
        // A template that cannot do with the tags has read them.
        let Ok(prompt) = self.render(&tagged) else { return Ok(()) };
        let found: HashSet<usize> =
            prompt.split(&marker).skip(1).filter_map(|rest| rest.split('.').next()?.parse().ok()).collect();
        let Some(index) = optional.into_iter().find(|index| !found.contains(index)) else { return Ok(()) };
        let role = chat.messages[index].role();
        let problem = format!("the model's chat template leaves out message {}, whose role is {role}", index + 1);
        Err(Error::input(problem).advise("Put its text in a user's message"))
    }

    /// Takes each optional field away, and looks for a change in the prompt.
    fn refuse_unread_fields(&self, chat: &Chat) -> Result<()> {
        let mut optional = BTreeSet::new();
        for message in &chat.messages {
            for (key, value) in message.0.as_object().into_iter().flatten() {
                if !is_blank(value) && !may_go_unread(message.role(), key) {
                    optional.insert((message.role(), key));
                }
            }
        }
        if optional.is_empty() {
            return Ok(());
        }
        let now = chrono::Local::now().naive_local();
        let prompt = self.render_at(chat, now)?;
        for (role, key) in optional {
            let mut without = chat.clone();
            let messages = without.messages.iter_mut().filter(|message| message.role() == role);
            for fields in messages.filter_map(|message| message.0.as_object_mut()) {
                fields.shift_remove(key);
            }
            if self.render_at(&without, now).is_ok_and(|other| other == prompt) {
                let problem = format!("the model's chat template does not read {key:?} in a message of role {role}");
                return Err(Error::input(problem).advise("Remove it, or put it in the message's \"content\""));
            }
        }
        Ok(())
    }
}

/// Templates drop earlier reasoning on purpose, and most match a result to its call by order.
fn may_go_unread(role: &str, key: &str) -> bool {
    match key {
        "role" | "content" | "id" => true,
        "tool_call_id" | "name" => role == "tool",
        _ => role == "assistant" && REASONING.contains(&key),
    }
}
