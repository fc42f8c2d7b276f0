//! Tells the special tokens that a template writes from those that a conversation only spells.
//!
//! The conversation is rendered a second time with a marker inside each special token that it spells. Where the markers
//! land in the prompt, no special token may be read.

use sconce_runtime::{Error, Result};
use serde_json::Value;

use super::{Chat, ChatTemplate, random_marker};
use crate::tokenizer::SpecialTokens;

impl ChatTemplate {
    /// The prompt for `chat`, and in ascending order the offsets in it that no special token may span.
    pub(crate) fn render_quoted(&self, chat: &Chat, special: &SpecialTokens) -> Result<(String, Vec<usize>)> {
        let now = chrono::Local::now().naive_local();
        let prompt = self.render_at(chat, now)?;
        if chat.special_tokens {
            return Ok((prompt, Vec::new()));
        }
        let marker = random_marker();
        let mut marked = chat.clone();
        for value in marked.values_mut() {
            mark_value(value, special, &marker);
        }
        if marked == *chat {
            return Ok((prompt, Vec::new()));
        }

        let marked_prompt = self.render_at(&marked, now)?;
        let mut unmarked = String::new();
        let mut barriers = Vec::new();
        for piece in marked_prompt.split(&marker) {
            unmarked += piece;
            barriers.push(unmarked.len());
        }
        if unmarked != prompt {
            let problem = "the conversation spells a special token and the chat template rewrites it, so it cannot be \
                           kept as text";
            return Err(Error::input(problem).advise("Remove it, or let it be a token with --special-tokens"));
        }
        Ok((prompt, barriers))
    }
}

fn mark_value(value: &mut Value, special: &SpecialTokens, marker: &str) {
    match value {
        Value::String(text) => *text = mark_text(text, special, marker),
        Value::Array(items) => items.iter_mut().for_each(|item| mark_value(item, special, marker)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                mark_value(&mut field, special, marker);
                fields.insert(mark_text(&key, special, marker), field);
            }
        }
        _ => {}
    }
}

fn mark_text(text: &str, special: &SpecialTokens, marker: &str) -> String {
    let mut marked = String::new();
    let mut copied = 0;
    for start in special.beginnings(text) {
        let inside = text.ceil_char_boundary(start + 1);
        marked += &text[copied..inside];
        marked += marker;
        copied = inside;
    }
    marked + &text[copied..]
}
