//! A closed batch of prompts, on an engine of its own that runs as its tokens are asked for.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sconce_models::qwen3::Qwen3;
use sconce_runtime::{Error, Result};

use crate::engine::{Memory, Sequence};
use crate::settings::check_prompt;
use crate::{Engine, EngineOptions, LanguageModel, Output, Overrides, Prepared, Settings, Token, Tokenizer};

/// The tokens of all replies, as they are made. Those of one reply come in order. It ends after an error.
pub struct Generation<'a> {
    engine: Engine<'a>,
    /// The replies that the engine gets at the first step.
    unsent: BTreeMap<usize, Sequence>,
    ready: Arc<Ready>,
    has_failed: bool,
    outputs: Vec<Output>,
}

#[derive(Default)]
struct Ready(Mutex<VecDeque<Result<Token>>>);

impl Ready {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Result<Token>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A prompt, its settings, and the random stream that it draws from.
pub(crate) struct Job {
    prompt: Vec<u32>,
    settings: Settings,
    stream: usize,
}

impl Job {
    /// Number `index` of a batch.
    pub(crate) fn new(index: usize, prompt: Vec<u32>, overrides: &Overrides, settings: &Settings) -> Self {
        Self { prompt, settings: overrides.apply(settings), stream: if overrides.seed.is_some() { 0 } else { index } }
    }
}

impl LanguageModel {
    /// Begins to continue `prompts`. All are checked now, and the work is done as the iterator is advanced.
    pub fn generate(&self, prompts: Vec<Vec<u32>>, settings: &Settings) -> Result<Generation<'_>> {
        self.generate_each(prompts.into_iter().map(|prompt| (prompt, Overrides::default())).collect(), settings)
    }

    /// As [`Self::generate`], with each prompt's own changes to `settings`.
    pub fn generate_each(&self, prompts: Vec<(Vec<u32>, Overrides)>, settings: &Settings) -> Result<Generation<'_>> {
        let job = |(index, (prompt, overrides))| Job::new(index, prompt, &overrides, settings);
        let jobs = prompts.into_iter().enumerate().map(job).collect();
        Generation::new(self.network(), Some(self.files().tokenizer()), jobs, settings, None)
    }

    /// As [`Self::generate`], with the first reply to each request. Only the batch's size comes from `settings`.
    pub fn generate_prepared(&self, requests: &[Prepared], settings: &Settings) -> Result<Generation<'_>> {
        let job = |(index, request): (usize, &Prepared)| Job {
            prompt: request.prompt.clone(),
            settings: request.settings.clone(),
            stream: request.stream(index),
        };
        let jobs = requests.iter().enumerate().map(job).collect();
        Generation::new(self.network(), Some(self.files().tokenizer()), jobs, settings, None)
    }
}

impl<'a> Generation<'a> {
    /// With the `memory` of an earlier one, it reuses what that had computed.
    pub(crate) fn new(
        model: &'a Qwen3,
        tokenizer: Option<&Tokenizer>,
        jobs: Vec<Job>,
        settings: &Settings,
        memory: Option<Memory>,
    ) -> Result<Self> {
        settings.validate()?;
        jobs.iter().try_for_each(|job| check_prompt(model.config(), &job.prompt))?;
        let longest = jobs.iter().map(|job| job.prompt.len()).max().unwrap_or(0);
        let memory = match memory.filter(|memory| memory.tokens() > longest) {
            Some(memory) => memory,
            None => Memory::frugal(model, longest + 1)?,
        };
        let mut unsent = BTreeMap::new();
        let mut outputs = Vec::new();
        for (index, Job { prompt, settings, stream }) in jobs.into_iter().enumerate() {
            outputs.push(Output::new(prompt.clone()));
            let mut sequence = Sequence::new(model.config(), tokenizer, memory.tokens(), prompt, &settings, stream)?;
            sequence.index = index;
            unsent.insert(index, sequence);
        }
        let options =
            EngineOptions { batch: settings.batch, prefill_chunk: settings.prefill_chunk, cache_tokens: None };
        let engine = Engine::closed(model, &options, memory);
        Ok(Self { engine, unsent, ready: Arc::default(), has_failed: false, outputs })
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
        let finished = || Error::failed(format!("the reply to prompt {prompt} cannot take another token"));
        let token = self.unsent.get_mut(&prompt).ok_or_else(finished)?.restore(id, logprob)?;
        self.outputs[prompt].push(&token);
        if token.finish_reason.is_some() {
            self.unsent.remove(&prompt);
        }
        Ok(())
    }

    pub(crate) fn into_memory(self) -> Memory {
        self.engine.into_memory()
    }

    fn next_token(&mut self) -> Result<Option<Token>> {
        for (index, sequence) in std::mem::take(&mut self.unsent) {
            let ready = self.ready.clone();
            self.engine.add(index as u64, sequence, Box::new(move |token| ready.lock().push_back(token)));
        }
        while self.ready.lock().is_empty() && self.engine.has_work() {
            self.engine.step()?;
            self.engine.deliver();
        }
        self.ready.lock().pop_front().transpose()
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        let token = self.next_token().transpose()?;
        match &token {
            Ok(token) => self.outputs[token.prompt].push(token),
            Err(_) => self.has_failed = true,
        }
        Some(token)
    }
}
