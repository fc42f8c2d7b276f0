//! What is said about a reply and its tokens.

use serde::Serialize;

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, a stop string appeared, or its grammar was complete.
    Stop,
    /// It reached the limit on its length, or the end of the context or the cache.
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
    /// The [likeliest](crate::Settings::top_logprobs) ids in its place and their log-probabilities, from the highest down.
    pub top_logprobs: Vec<(u32, f32)>,
    /// The text that it makes final: whole characters, or nothing.
    pub text: String,
    /// Set on a reply's first token.
    pub prefill: Option<Prefill>,
    /// Set on a reply's last token.
    pub finish_reason: Option<FinishReason>,
}

/// What came of reading a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Prefill {
    /// How many of its tokens were in the cache.
    pub cached_tokens: usize,
    /// Each of its tokens after the first, [if that was asked for](crate::Settings::prompt_logprobs).
    pub logprobs: Vec<Scored>,
}

/// A token of a prompt, as the model would have rated it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scored {
    /// Its id.
    pub id: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// As [`Token::top_logprobs`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_logprobs: Vec<(u32, f32)>,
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
    /// Each one's [`Token::top_logprobs`], if those were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_logprobs: Vec<Vec<(u32, f32)>>,
    /// See [`Prefill::logprobs`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<Scored>,
    /// `None` if it was cancelled.
    pub finish_reason: Option<FinishReason>,
}

impl Output {
    /// A reply to `prompt_tokens` that has not begun.
    pub fn new(prompt_tokens: Vec<u32>) -> Self {
        Self { prompt_tokens, ..Self::default() }
    }

    /// Adds its next token.
    pub fn push(&mut self, token: &Token) {
        self.text += &token.text;
        self.tokens.push(token.id);
        self.logprobs.push(token.logprob);
        if !token.top_logprobs.is_empty() {
            self.top_logprobs.push(token.top_logprobs.clone());
        }
        if let Some(prefill) = &token.prefill {
            self.prompt_logprobs.clone_from(&prefill.logprobs);
        }
        self.finish_reason = token.finish_reason;
    }
}
