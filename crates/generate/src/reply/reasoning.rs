//! Where a reply's reasoning begins and ends.

use super::Parts;
use super::tag::Tag;
use crate::Tokenizer;

const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";

/// The tags' ids, in a model that has them.
#[derive(Clone, Copy)]
pub(crate) struct ThinkTokens {
    pub start: u32,
    pub end: u32,
}

impl ThinkTokens {
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        // A tag that is marked as special would never show in the text.
        let id = |tag| tokenizer.token_id(tag).filter(|id| tokenizer.decode(&[*id]) == tag);
        Some(Self { start: id(THINK_START)?, end: id(THINK_END)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The model has yet to show whether it will reason.
    Undecided,
    Reasoning,
    Answer,
}

impl Phase {
    /// A thinking model's template opens the reasoning, and a hybrid's closes it when thinking is off.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let Some(think) = ThinkTokens::of(tokenizer) else { return Self::Answer };
        let is_space = |id: &&u32| tokenizer.token_bytes(**id).trim_ascii().is_empty();
        match prompt.iter().rev().find(|id| !is_space(id)) {
            Some(last) if *last == think.start => Self::Reasoning,
            Some(last) if *last == think.end => Self::Answer,
            _ => Self::Undecided,
        }
    }
}

/// The line ends around the reasoning belong to its tags, and go with them.
#[derive(Clone, Debug)]
pub(super) struct ReasoningSplitter {
    phase: Phase,
    start: Tag,
    end: Tag,
    /// Whitespace that may yet turn out to stand before a tag.
    held: String,
    follows_a_tag: bool,
}

impl ReasoningSplitter {
    pub fn new(phase: Phase) -> Self {
        let follows_a_tag = phase == Phase::Reasoning;
        Self { phase, start: Tag::new(THINK_START), end: Tag::new(THINK_END), held: String::new(), follows_a_tag }
    }

    pub fn push(&mut self, letter: char, parts: &mut Parts) {
        if self.follows_a_tag && letter == '\n' {
            return;
        }
        self.follows_a_tag = false;
        let mut passed = String::new();
        match self.phase {
            Phase::Answer => parts.answer.push(letter),
            Phase::Undecided if letter.is_whitespace() && !self.start.is_under_way() => self.held.push(letter),
            Phase::Undecided if self.start.push(letter, &mut passed) => self.enter(Phase::Reasoning),
            Phase::Undecided if passed.is_empty() => {}
            Phase::Undecided => {
                self.held += &passed;
                self.finish(parts);
            }
            Phase::Reasoning if self.end.push(letter, &mut passed) => self.enter(Phase::Answer),
            Phase::Reasoning => {
                for letter in passed.chars() {
                    self.held.push(letter);
                    if letter != '\n' {
                        parts.reasoning += &std::mem::take(&mut self.held);
                    }
                }
            }
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.held.clear();
        self.follows_a_tag = true;
    }

    /// Hands on what is held. Any text after that is the answer's.
    pub fn finish(&mut self, parts: &mut Parts) {
        let target = if self.phase == Phase::Reasoning { &mut parts.reasoning } else { &mut parts.answer };
        *target += &std::mem::take(&mut self.held);
        self.start.flush(target);
        self.end.flush(target);
        self.phase = Phase::Answer;
    }
}
