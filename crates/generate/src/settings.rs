//! How a reply is made.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sconce_models::qwen3::Qwen3Config;
use sconce_runtime::{Error, Result};

use crate::{Grammar, Sampling};

/// The most alternatives that a token comes with, as in OpenAI's API.
const MAX_TOP_LOGPROBS: usize = 20;

/// How to generate. [`ModelFiles::settings`](crate::ModelFiles::settings) gives a model's own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens in a reply. It also ends with the context.
    pub max_tokens: usize,
    /// The most tokens in a prompt and its reply together, which some models state.
    pub max_length: Option<usize>,
    /// Ids that end a reply.
    pub eos_tokens: Vec<u32>,
    /// Strings that end a reply. One that is a special token ends it at that token.
    pub stop_strings: Vec<String>,
    /// Seeds the sampling. Each prompt draws from its own stream, so batching does not change its draws.
    pub seed: u64,
    /// How many of the likeliest tokens come with each one, up to 20.
    pub top_logprobs: usize,
    /// Whether the reply's first token comes with the log-probabilities of the prompt's. No cached prefix is used then.
    pub prompt_logprobs: bool,
    /// What the answer must be.
    pub grammar: Option<Grammar>,
    /// The most tokens of reasoning, after which `</think>` is written for the model.
    pub thinking_budget: Option<usize>,
    /// The most prompts of a [`Generation`](crate::Generation) in progress at once. An engine has its own
    /// [options](crate::EngineOptions) for this and the next.
    pub batch: usize,
    /// The most prompt tokens in one pass. Without it, that is 4,096 on a GPU and 256 on the CPU.
    pub prefill_chunk: Option<usize>,
    /// Setting this from any thread ends the work with [`Cancelled`](sconce_runtime::ErrorKind::Cancelled) after the current pass.
    pub cancel: Arc<AtomicBool>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            max_tokens: 2048,
            max_length: None,
            eos_tokens: Vec::new(),
            stop_strings: Vec::new(),
            seed: 0,
            top_logprobs: 0,
            prompt_logprobs: false,
            grammar: None,
            thinking_budget: None,
            batch: 32,
            prefill_chunk: None,
            cancel: Arc::default(),
        }
    }
}

impl Settings {
    /// Refuses a setting that is out of range, by name.
    pub fn validate(&self) -> Result<()> {
        let counts = [
            ("max_tokens", self.max_tokens),
            ("batch", self.batch),
            ("prefill_chunk", self.prefill_chunk.unwrap_or(1)),
        ];
        match counts.into_iter().find(|(_, count)| *count == 0) {
            Some((name, _)) => Err(Error::input(format!("{name} is 0, and must be at least 1"))),
            None if self.stop_strings.iter().any(String::is_empty) => Err(Error::input("a stop string is empty")),
            None if self.top_logprobs > MAX_TOP_LOGPROBS => Err(Error::input(format!(
                "top_logprobs is {}, and must be at most {MAX_TOP_LOGPROBS}",
                self.top_logprobs
            ))),
            None => self.sampling.validate(),
        }
    }

    pub(crate) fn validate_for(&self, config: &Qwen3Config) -> Result<()> {
        match self.sampling.logit_bias.last_key_value() {
            Some((token, _)) if *token as usize >= config.vocab_size => {
                let vocabulary = config.vocab_size;
                Err(Error::input(format!(
                    "logit_bias has token {token}, outside the model's vocabulary of {vocabulary}"
                )))
            }
            _ => self.validate(),
        }
    }

    /// The length at which a prompt of `prompt_length` tokens and its reply end, if the context allows.
    pub(crate) fn limit(&self, prompt_length: usize) -> Result<usize> {
        let max_length = self.max_length.unwrap_or(usize::MAX);
        if prompt_length >= max_length {
            let problem = format!("the prompt has {prompt_length} tokens, and the model's max_length is {max_length}");
            return Err(Error::input(problem).advise("Shorten it, or lift that limit with --max-tokens"));
        }
        Ok(prompt_length.saturating_add(self.max_tokens).min(max_length))
    }
}

pub(crate) fn check_prompt(config: &Qwen3Config, prompt: &[u32]) -> Result<()> {
    config.check_tokens(0, prompt)?;
    match prompt.len() < config.max_position_embeddings {
        true => Ok(()),
        false => Err(Error::input(format!("the prompt fills the model's context of {} tokens", prompt.len()))
            .advise("Shorten it")),
    }
}
