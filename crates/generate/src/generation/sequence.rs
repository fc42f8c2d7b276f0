//! One reply in the making, and what is said about it.

use sconce_models::qwen3::Logits;
use sconce_runtime::Result;
use serde::Serialize;

use crate::sampling::Choice;
use crate::{Sampler, TextStream};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or a stop string appeared.
    Stop,
    /// It reached the limit on its length, or the end of the context.
    Length,
}

/// One token of one reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Which of the prompts it continues.
    pub prompt: usize,
    /// Its id.
    pub id: u32,
    /// Its log-probability before penalties, temperature and filters.
    pub logprob: f32,
    /// The text that it makes final: whole characters, or nothing.
    pub text: String,
    /// Set on a reply's last token.
    pub finish_reason: Option<FinishReason>,
}

/// A whole reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Output {
    /// Its text, without control tokens and without the stop string.
    pub text: String,
    /// The ids of its prompt.
    pub prompt_tokens: Vec<u32>,
    /// Its ids, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// Their log-probabilities.
    pub logprobs: Vec<f32>,
    /// `None` if it was cancelled.
    pub finish_reason: Option<FinishReason>,
}

impl Output {
    pub(crate) fn push(&mut self, token: &Token) {
        self.text += &token.text;
        self.tokens.push(token.id);
        self.logprobs.push(token.logprob);
        self.finish_reason = token.finish_reason;
    }
}

/// All of a reply's state but its cache.
pub(super) struct Sequence {
    pub prompt: usize,
    /// The prompt and the reply so far.
    pub tokens: Vec<u32>,
    /// The length at which it ends.
    pub limit: usize,
    pub sampler: Sampler,
    pub text: Option<TextStream>,
    pub finished: bool,
}

impl Sequence {
    /// Chooses its next token from a row of `logits`.
    pub fn extend(&mut self, logits: &Logits, row: usize, eos_tokens: &[u32]) -> Result<Token> {
        let choice = match self.sampler.sample_shortlist(&logits.shortlists()[row]) {
            Some(choice) => choice,
            None => self.sampler.sample(&logits.row(row)?)?,
        };
        Ok(self.push(choice, eos_tokens))
    }

    pub fn push(&mut self, choice: Choice, eos_tokens: &[u32]) -> Token {
        self.tokens.push(choice.token);
        let (ends_turn, mut text) = (eos_tokens.contains(&choice.token), String::new());
        let mut stopped = ends_turn;
        if let Some(stream) = &mut self.text {
            text = if ends_turn { text } else { stream.push(choice.token) };
            if ends_turn || self.tokens.len() >= self.limit {
                text += &stream.finish();
            }
            stopped |= stream.stopped();
        }
        let too_long = (self.tokens.len() >= self.limit).then_some(FinishReason::Length);
        let finish_reason = stopped.then_some(FinishReason::Stop).or(too_long);
        self.finished = finish_reason.is_some();
        Token { prompt: self.prompt, id: choice.token, logprob: choice.logprob, text, finish_reason }
    }
}
