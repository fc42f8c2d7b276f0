//! Holds a reply to its grammar and to its budget for reasoning.

mod grammar;
#[cfg(test)]
mod tests;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use sconce_runtime::ops::Pick;
use sconce_runtime::{Error, Result};

pub use self::grammar::Grammar;
pub(crate) use self::grammar::{Calls, Compiler, Shape};
use crate::reply::{Phase, THINK_END, ThinkTokens};
use crate::{Settings, Tokenizer};

/// The tokens that may come next.
pub(crate) struct Mask(SimpleVob);

impl Mask {
    pub fn allows(&self, token: u32) -> bool {
        (token as usize) < self.0.len() && self.0.is_allowed(token)
    }
}

pub(crate) struct Guide {
    tokenizer: Tokenizer,
    eos_tokens: Vec<u32>,
    phase: Phase,
    think: Option<ThinkTokens>,
    /// The tokens that reasoning may still take.
    budget: usize,
    /// The last bytes of the reasoning.
    tail: Vec<u8>,
    matcher: Option<Matcher>,
    mask: Option<Result<Mask>>,
}

impl Guide {
    /// `None` if the `settings` leave the reply free.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], settings: &Settings) -> Option<Self> {
        let Settings { grammar, thinking_budget, .. } = settings;
        if grammar.is_none() && thinking_budget.is_none() {
            return None;
        }
        let may_reason = grammar.as_ref().is_none_or(Grammar::follows_reasoning);
        Some(Self {
            tokenizer: tokenizer.clone(),
            eos_tokens: settings.eos_tokens.clone(),
            phase: if may_reason { Phase::after(prompt, tokenizer) } else { Phase::Answer },
            think: ThinkTokens::of(tokenizer),
            budget: thinking_budget.unwrap_or(usize::MAX),
            tail: Vec::new(),
            matcher: grammar.as_ref().map(Grammar::matcher),
            mask: None,
        })
    }

    fn is_constraining(&self) -> bool {
        self.matcher.is_some() && self.phase != Phase::Reasoning
    }

    /// What to ask of the device, unless the sampler is free to.
    pub fn pick(&self) -> Option<Pick> {
        match self.think {
            Some(think) if self.phase == Phase::Reasoning && self.budget == 0 => Some(Pick::Token(think.end)),
            _ => self.is_constraining().then_some(Pick::Nothing),
        }
    }

    /// Works out the next mask, which can take a millisecond, so that [`Self::mask`] need not.
    pub fn prepare(&mut self) {
        if self.mask.is_none() && self.is_constraining() {
            self.mask = self.matcher.as_mut().map(|matcher| {
                let mut allowed = matcher.compute_mask().map_err(cannot_follow)?;
                // The grammar's own end token comes after the vocabulary, and stands for all that end the reply.
                let own_end = self.tokenizer.vocab_size();
                let may_end = allowed.get(own_end);
                allowed.set(own_end, false);
                for &token in self.eos_tokens.iter().filter(|token| (**token as usize) < own_end) {
                    allowed.set(token as usize, may_end);
                }
                if let Some(think) = self.think.filter(|_| self.phase == Phase::Undecided) {
                    allowed.allow_token(think.start);
                }
                Ok(Mask(allowed))
            });
        }
    }

    pub fn mask(&mut self) -> Result<Option<&Mask>> {
        self.prepare();
        self.mask.as_ref().map(|mask| mask.as_ref().map_err(Error::clone)).transpose()
    }

    /// The token that ends reasoning, if the `drawn` one would end it in a way that lets the answer escape its grammar.
    pub fn replacement(&self, drawn: u32) -> Option<u32> {
        let think = self.think.filter(|think| drawn != think.end)?;
        if self.phase != Phase::Reasoning || self.matcher.is_none() {
            return None;
        }
        (self.eos_tokens.contains(&drawn) || spells_the_end(&self.tail_with(drawn))).then_some(think.end)
    }

    fn tail_with(&self, token: u32) -> Vec<u8> {
        let mut tail = self.tail[self.tail.len().saturating_sub(THINK_END.len() - 1)..].to_vec();
        self.tokenizer.append_bytes(token, &mut tail);
        tail
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.mask = None;
        if self.phase == Phase::Reasoning {
            self.budget = self.budget.saturating_sub(1);
            self.tail = self.tail_with(token);
            if spells_the_end(&self.tail) {
                self.phase = Phase::Answer;
            }
        } else if self.phase == Phase::Undecided && self.think.is_some_and(|think| think.start == token) {
            self.phase = Phase::Reasoning;
        } else if let Some(matcher) = &mut self.matcher {
            self.phase = Phase::Answer;
            matcher.consume_token(token).map_err(cannot_follow)?;
        } else if !self.tokenizer.decode(&[token]).trim().is_empty() {
            self.phase = Phase::Answer;
        }
        Ok(())
    }

    /// Whether its grammar allows nothing more.
    pub fn is_complete(&self) -> bool {
        self.matcher.as_ref().is_some_and(Matcher::is_stopped)
    }
}

fn spells_the_end(bytes: &[u8]) -> bool {
    bytes.windows(THINK_END.len()).any(|window| window == THINK_END.as_bytes())
}

fn cannot_follow(cause: impl std::fmt::Display) -> Error {
    Error::input(format!("the reply cannot be held to its schema: {cause}")).advise("Simplify the schema")
}
