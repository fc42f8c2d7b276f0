//! The decoding loop: batches prompts of any lengths, and hands out each token once the guard has vouched for its pass.

mod sequence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sconce_models::qwen3::{Cache, Feed, Qwen3, Qwen3Config, Session};
use sconce_runtime::{Error, ErrorKind, Result, Rng};

use self::sequence::Sequence;
pub use self::sequence::{FinishReason, Output, Token};
use crate::sampling::Choice;
use crate::tokenizer::TokenIds;
use crate::{Overrides, Sampler, Sampling, TextStream, Tokenizer};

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
    /// The most prompts in progress at once.
    pub batch: usize,
    /// The most prompt tokens in one pass. Without it, that is 4,096 on a GPU and 256 on the CPU.
    pub prefill_chunk: Option<usize>,
    /// Setting this from any thread ends the work with [`ErrorKind::Cancelled`] after the current pass.
    pub cancel: Arc<AtomicBool>,
}

impl Default for Settings {
    fn default() -> Self {
        let (sampling, eos_tokens, stop_strings, cancel) = Default::default();
        Self {
            sampling,
            max_tokens: 2048,
            max_length: None,
            eos_tokens,
            stop_strings,
            seed: 0,
            batch: 32,
            prefill_chunk: None,
            cancel,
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
            None => self.sampling.validate(),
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

/// The tokens of all replies, as they are made. Those of one reply come in order. It ends after an error.
pub struct Generation<'a> {
    model: &'a Qwen3,
    session: Session<'a>,
    settings: Settings,
    waiting: VecDeque<Sequence>,
    active: Vec<(Sequence, Cache)>,
    ready: VecDeque<Token>,
    /// The cache of a finished reply. The next prompt keeps as much of it as they have in common.
    pub(crate) spare: Cache,
    outputs: Vec<Output>,
}

impl<'a> Generation<'a> {
    pub(crate) fn new(
        model: &'a Qwen3,
        tokenizer: Option<&Tokenizer>,
        prompts: Vec<(Vec<u32>, Overrides)>,
        settings: &Settings,
    ) -> Result<Self> {
        settings.validate()?;
        let config = model.config();
        let (prompts, overrides): (Vec<_>, Vec<_>) = prompts.into_iter().unzip();
        let ids = tokenizer
            .map_or(TokenIds { end: config.vocab_size, gaps: Vec::new() }, |tokenizer| tokenizer.ids().clone());
        let sequence = |(prompt, tokens): (usize, &Vec<u32>)| {
            check_prompt(config, tokens)?;
            let settings = overrides[prompt].apply(settings);
            settings.validate()?;
            let stream = if overrides[prompt].seed.is_some() { 0 } else { prompt as u64 };
            Ok(Sequence {
                prompt,
                limit: settings.limit(tokens.len())?.min(config.max_position_embeddings),
                sampler: Sampler::new(&settings.sampling, ids.clone(), tokens, Rng::new(settings.seed).fork(stream))?,
                text: tokenizer.map(|tokenizer| TextStream::new(tokenizer, &settings.stop_strings)).transpose()?,
                tokens: tokens.clone(),
                finished: false,
            })
        };
        let waiting = prompts.iter().enumerate().map(sequence).collect::<Result<_>>()?;
        let at_once = prompts.chunks(settings.batch).map(|batch| batch.iter().map(Vec::len).sum()).max().unwrap_or(0);
        model.require_cache_memory(at_once).map_err(|error| error.advise("Use shorter prompts or a smaller batch"))?;
        Ok(Self {
            model,
            session: model.session(),
            settings: settings.clone(),
            waiting,
            active: Vec::new(),
            ready: VecDeque::new(),
            spare: Cache::default(),
            outputs: prompts.into_iter().map(|prompt_tokens| Output { prompt_tokens, ..Output::default() }).collect(),
        })
    }

    /// Each prompt's reply, as far as its tokens have been handed out.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// Runs to the end, and returns the replies in the order of their prompts.
    pub fn finish(mut self) -> Result<Vec<Output>> {
        self.try_for_each(|token| token.map(drop))?;
        Ok(self.outputs)
    }

    /// Adds a token that an earlier process handed out to the reply to `prompt`, without computing. Call it before any step.
    #[doc(hidden)]
    pub fn restore(&mut self, prompt: usize, id: u32, logprob: f32) -> Result<()> {
        let place = self.waiting.binary_search_by_key(&prompt, |sequence| sequence.prompt);
        let place =
            place.map_err(|_| Error::failed(format!("the reply to prompt {prompt} cannot take another token")))?;
        let sequence = &mut self.waiting[place];
        sequence.sampler.restore(id);
        self.outputs[prompt].push(&sequence.push(Choice { token: id, logprob }, &self.settings.eos_tokens));
        if sequence.finished {
            self.waiting.remove(place);
        }
        Ok(())
    }

    fn admit(&mut self) {
        while self.active.len() < self.settings.batch
            && let Some(sequence) = self.waiting.pop_front()
        {
            let mut cache = std::mem::take(&mut self.spare);
            let common = cache.tokens().iter().zip(&sequence.tokens).take_while(|(a, b)| a == b).count();
            // The last token is fed again, for its logits.
            cache.truncate(common.min(sequence.tokens.len() - 1));
            self.active.push((sequence, cache));
        }
    }

    /// One pass: a token for each sequence that has caught up, and a chunk of the prompts that have not.
    fn step(&mut self) -> Result<()> {
        if self.settings.cancel.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "generation was cancelled"));
        }
        self.admit();
        let usual_chunk = if self.model.runtime().device().is_cpu() { 256 } else { 4096 };
        let mut budget = self.settings.prefill_chunk.unwrap_or(usual_chunk);
        let (mut feeds, mut fed) = (Vec::new(), Vec::new());
        for (index, (sequence, cache)) in self.active.iter_mut().enumerate() {
            let mut tokens = &sequence.tokens[cache.tokens().len()..];
            let is_in_prompt = sequence.tokens.len() == self.outputs[sequence.prompt].prompt_tokens.len();
            // A restored reply has more to catch up on than its prompt.
            if is_in_prompt || tokens.len() > 1 {
                tokens = &tokens[..tokens.len().min(budget)];
                budget -= tokens.len();
            }
            if !tokens.is_empty() {
                feeds.push(Feed { cache, tokens });
                fed.push(index);
            }
        }

        let logits = self.session.advance(&mut feeds, true)?;
        for (row, index) in fed.into_iter().enumerate() {
            let (sequence, cache) = &mut self.active[index];
            if cache.tokens().len() == sequence.tokens.len() {
                self.ready.push_back(sequence.extend(&logits, row, &self.settings.eos_tokens)?);
            }
        }
        if let Some((_, cache)) = self.active.extract_if(.., |(sequence, _)| sequence.finished).last() {
            self.spare = cache;
        }
        Ok(())
    }

    /// Gives up all unfinished replies, and keeps a cache.
    fn abandon(&mut self) {
        self.ready.clear();
        self.waiting.clear();
        if let Some((_, cache)) = self.active.drain(..).next() {
            self.spare = cache;
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && !(self.active.is_empty() && self.waiting.is_empty()) {
            if let Err(error) = self.step() {
                self.abandon();
                return Some(Err(error));
            }
        }
        let token = self.ready.pop_front()?;
        self.outputs[token.prompt].push(&token);
        Some(Ok(token))
    }
}
