//! Where tool calls begin and end.

use std::sync::Arc;

use serde_json::Value;

use super::Parts;
use super::call_syntax::parse_call;
use super::tag::Tag;

pub(crate) const CALL_START: &str = "<tool_call>";
pub(crate) const CALL_END: &str = "</tool_call>";

/// The whitespace before a call, and after the last one, goes with it.
#[derive(Clone, Debug)]
pub(super) struct CallFinder {
    tools: Arc<[Value]>,
    start: Tag,
    space: String,
    follows_a_call: bool,
    open: Option<OpenCall>,
}

#[derive(Clone, Debug)]
struct OpenCall {
    body: String,
    end: Tag,
    syntax: Syntax,
}

/// As much of it as tells a closing tag from one that a JSON string quotes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Syntax {
    Unknown,
    Xml,
    Json,
    JsonString,
    JsonEscape,
}

impl Syntax {
    fn after(self, letter: char) -> Self {
        match (self, letter) {
            (Self::Unknown, '{') | (Self::JsonString, '"') => Self::Json,
            (Self::Unknown, _) if !letter.is_whitespace() => Self::Xml,
            (Self::Json, '"') | (Self::JsonEscape, _) => Self::JsonString,
            (Self::JsonString, '\\') => Self::JsonEscape,
            // No string has a line end, so a quote was left open. Later calls need not suffer for it.
            (Self::JsonString, '\n') => Self::Json,
            _ => self,
        }
    }
}

impl CallFinder {
    pub fn new(tools: &[Value]) -> Self {
        Self {
            tools: tools.into(),
            start: Tag::new(CALL_START),
            space: String::new(),
            follows_a_call: false,
            open: None,
        }
    }

    pub fn push(&mut self, letter: char, parts: &mut Parts) {
        let Some(call) = &mut self.open else {
            let mut passed = String::new();
            if self.start.push(letter, &mut passed) {
                self.open = Some(OpenCall { body: String::new(), end: Tag::new(CALL_END), syntax: Syntax::Unknown });
            }
            return self.pass(&passed, parts);
        };
        call.syntax = call.syntax.after(letter);
        if matches!(call.syntax, Syntax::JsonString | Syntax::JsonEscape) {
            call.end.flush(&mut call.body);
            call.body.push(letter);
        } else if call.end.push(letter, &mut call.body) {
            self.close(CALL_END, parts);
        }
    }

    fn pass(&mut self, text: &str, parts: &mut Parts) {
        for letter in text.chars() {
            self.space.push(letter);
            if !letter.is_whitespace() {
                parts.answer += &std::mem::take(&mut self.space);
                self.follows_a_call = false;
            }
        }
    }

    fn close(&mut self, closing_tag: &str, parts: &mut Parts) {
        let Some(mut call) = self.open.take() else { return };
        call.end.flush(&mut call.body);
        match parse_call(&call.body, &self.tools) {
            Some(parsed) => {
                parts.tool_calls.push(parsed);
                self.space.clear();
                self.follows_a_call = true;
            }
            None => self.pass(&[CALL_START, &call.body, closing_tag].concat(), parts),
        }
    }

    /// A last call counts without its closing tag, if it is whole otherwise.
    pub fn finish(&mut self, parts: &mut Parts) {
        self.close("", parts);
        let mut passed = String::new();
        self.start.flush(&mut passed);
        self.pass(&passed, parts);
        if !self.follows_a_call {
            parts.answer += &std::mem::take(&mut self.space);
        }
    }
}
