//! An engine as other threads see it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use sconce_runtime::Result;

use super::Sequence;
use super::outbox::Recipient;
use crate::{ModelFiles, Output, Settings, Token};

pub(super) enum Command {
    Add(u64, Box<Sequence>, Recipient),
    Abort(u64),
}

/// What an engine is doing, and has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that have pages.
    pub running: usize,
    /// Requests that wait for pages or for a place in the batch.
    pub waiting: usize,
    /// The most tokens that the cache holds. No prompt and its reply can be longer.
    pub cache_tokens: usize,
    /// The room in it that running requests have.
    pub used_cache_tokens: usize,
    /// The tokens of the prompts that have been read.
    pub prompt_tokens: u64,
    /// Those of them that were in the cache.
    pub cached_prompt_tokens: u64,
    /// The tokens of all replies.
    pub generated_tokens: u64,
    /// How often a request gave its pages up to others.
    pub preemptions: u64,
}

/// Gives requests to an [`Engine`](super::Engine), from any thread. Clones share the engine.
#[derive(Clone)]
pub struct Client {
    commands: Sender<Command>,
    files: Arc<ModelFiles>,
    next_id: Arc<AtomicU64>,
    stats: Arc<Mutex<Stats>>,
}

/// A request in progress. Dropping it aborts the request, and frees its memory before the next pass.
#[derive(Debug)]
#[must_use = "dropping it aborts the request"]
pub struct Handle {
    id: u64,
    commands: Sender<Command>,
}

/// A request's tokens, which it waits for. It ends after the last one, or after an error. Dropping it aborts the request.
#[derive(Debug)]
#[must_use = "dropping it aborts the request"]
pub struct Reply {
    tokens: Receiver<Result<Token>>,
    output: Output,
    _handle: Handle,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("stats", &self.stats()).finish_non_exhaustive()
    }
}

impl Client {
    pub(super) fn new(commands: Sender<Command>, files: ModelFiles, stats: Arc<Mutex<Stats>>) -> Self {
        Self { commands, files: Arc::new(files), next_id: Arc::default(), stats }
    }

    /// The model's tokenizer, template and defaults.
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// The engine's state after its last pass.
    pub fn stats(&self) -> Stats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Begins a reply to `prompt`. A bad prompt or setting is refused here, and never reaches the engine.
    pub fn submit(&self, prompt: Vec<u32>, settings: &Settings) -> Result<Reply> {
        let (sender, tokens) = mpsc::channel();
        let handle = self.submit_with(0, prompt.clone(), settings, move |token| drop(sender.send(token)))?;
        Ok(Reply { tokens, output: Output::new(prompt), _handle: handle })
    }

    /// As [`Self::submit`], but the engine's thread calls `on_token`, which must not wait. Its last call has the last
    /// token or an error. `index` is each token's `prompt`, and picks one of the seed's random streams.
    pub fn submit_with(
        &self,
        index: usize,
        prompt: Vec<u32>,
        settings: &Settings,
        on_token: impl FnMut(Result<Token>) + Send + 'static,
    ) -> Result<Handle> {
        let tokenizer = Some(self.files.tokenizer());
        let sequence =
            Sequence::new(self.files.config(), tokenizer, self.stats().cache_tokens, prompt, settings, index)?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        // If the engine has gone, the recipient is dropped and says so.
        self.commands.send(Command::Add(id, Box::new(sequence), Recipient::new(Box::new(on_token)))).ok();
        Ok(Handle { id, commands: self.commands.clone() })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.commands.send(Command::Abort(self.id)).ok();
    }
}

impl Reply {
    /// The reply as far as its tokens have been handed out.
    pub fn output(&self) -> &Output {
        &self.output
    }

    /// Waits for the rest.
    pub fn finish(mut self) -> Result<Output> {
        self.try_for_each(|token| token.map(drop))?;
        Ok(self.output)
    }
}

impl Iterator for Reply {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.tokens.recv().ok()?.inspect(|token| self.output.push(token)))
    }
}
