//! Parts a reply's text into reasoning, the answer and tool calls, as it comes.
//!
//! It is read a character at a time, so where a piece ends cannot matter. What turns out to be no tag or no call is
//! handed on as the text that it is.

mod call_syntax;
mod calls;
mod reasoning;
mod tag;
#[cfg(test)]
mod tests;

use serde::Serialize;
use serde_json::Value;

use self::calls::CallFinder;
pub(crate) use self::calls::{CALL_END, CALL_START};
use self::reasoning::ReasoningSplitter;
pub(crate) use self::reasoning::{Phase, THINK_END, ThinkTokens};
use crate::{FinishReason, Tokenizer};

/// A function that the model asks to have called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// A reply, or what one piece of its text adds to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Parts {
    /// What stands between `<think>` and `</think>`.
    pub reasoning: String,
    /// What follows, without the calls.
    pub answer: String,
    /// Each comes whole.
    pub tool_calls: Vec<ToolCall>,
}

impl Parts {
    /// Adds what a later piece gave.
    pub fn extend(&mut self, later: Self) {
        self.reasoning += &later.reasoning;
        self.answer += &later.answer;
        self.tool_calls.extend(later.tool_calls);
    }
}

/// Reads one reply.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    splitter: ReasoningSplitter,
    /// For the answer and for the reasoning. Without tools, what looks like a call is text.
    finders: Option<[CallFinder; 2]>,
    calls_in_reasoning: Vec<ToolCall>,
    has_answered: bool,
}

impl ReplyParser {
    /// For the reply to `prompt`, which may have opened the reasoning or closed it. `tools` are as in a [`Chat`](crate::Chat).
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], tools: &[Value]) -> Self {
        Self::starting(Phase::after(prompt, tokenizer), tools)
    }

    /// One that takes all text as the answer.
    pub(crate) fn verbatim() -> Self {
        Self::starting(Phase::Answer, &[])
    }

    fn starting(phase: Phase, tools: &[Value]) -> Self {
        let finder = (!tools.is_empty()).then(|| CallFinder::new(tools));
        Self {
            splitter: ReasoningSplitter::new(phase),
            finders: finder.map(|finder| [finder.clone(), finder]),
            calls_in_reasoning: Vec::new(),
            has_answered: false,
        }
    }

    /// What `text` makes final. With the reply's last piece, give why it ended.
    pub fn push(&mut self, text: &str, ending: Option<FinishReason>) -> Parts {
        let mut parts = Parts::default();
        text.chars().for_each(|letter| self.splitter.push(letter, &mut parts));
        if ending.is_some() {
            self.splitter.finish(&mut parts);
        }
        let Some([in_answer, in_reasoning]) = &mut self.finders else { return parts };
        let mut mused = Parts::default();
        parts.reasoning.chars().for_each(|letter| in_reasoning.push(letter, &mut mused));
        std::mem::take(&mut parts.answer).chars().for_each(|letter| in_answer.push(letter, &mut parts));
        if ending.is_some() {
            in_reasoning.finish(&mut mused);
            in_answer.finish(&mut parts);
        }
        self.calls_in_reasoning.extend(mused.tool_calls);
        self.has_answered |= !parts.tool_calls.is_empty() || !parts.answer.trim().is_empty();
        // A model that calls while it reasons and then stops is waiting for the result. One that goes on was only planning.
        if ending == Some(FinishReason::Stop) && !self.has_answered {
            parts.tool_calls = std::mem::take(&mut self.calls_in_reasoning);
        }
        parts
    }
}
