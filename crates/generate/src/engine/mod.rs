//! The decoding loop. Requests join and leave between passes, and a token goes out once the guard has vouched for its pass.

mod client;
mod memory;
mod outbox;
mod pages;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;
mod warm_up;
mod wording;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};

use sconce_models::qwen3::{PagedFeed, Qwen3, Session};
use sconce_runtime::{Error, ErrorKind, Result};

use self::client::Command;
pub use self::client::{Client, Handle, Reply, Stats};
pub(crate) use self::memory::Memory;
use self::outbox::{OnToken, Outbox, Recipient};
use self::scheduler::Scheduler;
pub(crate) use self::sequence::Sequence;
use crate::LanguageModel;

/// How much an [`Engine`] does at once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most requests in progress at once. The others wait.
    pub batch: usize,
    /// The most prompt tokens in one pass. Without it, that is 4,096 on a GPU and 256 on the CPU.
    pub prefill_chunk: Option<usize>,
    /// The tokens that the cache holds. Without it, they take 80% of a GPU's free memory, or a quarter of the host's.
    pub cache_tokens: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { batch: 32, prefill_chunk: None, cache_tokens: None }
    }
}

impl EngineOptions {
    /// The most for `batch` and for `prefill_chunk`. Passes of such sizes are far past the fastest.
    const MOST: usize = 1 << 14;

    /// Refuses a setting that is out of range, by name.
    pub fn validate(&self) -> Result<()> {
        for (name, count) in [("batch", self.batch), ("prefill_chunk", self.prefill_chunk.unwrap_or(1))] {
            if !(1..=Self::MOST).contains(&count) {
                return Err(Error::input(format!("{name} is {count}, and must be from 1 to {}", Self::MOST)));
            }
        }
        if self.cache_tokens.is_some_and(|tokens| tokens < 2) {
            return Err(Error::input("cache_tokens must be at least 2"));
        }
        Ok(())
    }

    fn prefill_chunk(&self, model: &Qwen3) -> usize {
        self.prefill_chunk.unwrap_or(if model.runtime().device().is_cpu() { 256 } else { 4096 })
    }
}

/// Batches the requests that its [`Client`]s give it, as they come. Made by [`LanguageModel::engine`].
///
/// ```
/// use sconce_generate::{EngineOptions, ModelFiles};
/// # let files = ModelFiles::open("../../tests/fixtures/qwen3/tied", &sconce_models::source::Hub::from_env())?;
/// # let model = files.load(&sconce_runtime::Runtime::options().open()?, None)?;
/// # let mut settings = files.settings();
/// # settings.max_tokens = 8;
///
/// let (engine, client) = model.engine(&EngineOptions::default())?;
/// std::thread::scope(|scope| {
///     scope.spawn(|| engine.run());
///     let client = client; // The engine runs until this and its replies are dropped.
///     let sky = client.submit(files.encode("Why is the sky blue?")?, &settings)?;
///     let sea = client.submit(files.encode("And the sea?")?, &settings)?;
///     drop(sky); // Aborts it.
///     println!("{}", sea.finish()?.text);
///     Ok::<(), sconce_runtime::Error>(())
/// })?;
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
pub struct Engine<'a> {
    model: &'a Qwen3,
    session: Session<'a>,
    options: EngineOptions,
    memory: Memory,
    scheduler: Scheduler,
    outbox: Outbox,
    /// Only [`Self::run`] reads it. The lock lets a `Generation` be shared.
    commands: Mutex<Receiver<Command>>,
    stats: Arc<Mutex<Stats>>,
    late_faults: u64,
}

impl std::fmt::Debug for Engine<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("options", &self.options).finish_non_exhaustive()
    }
}

impl LanguageModel {
    /// An engine, which some thread must [`run`](Engine::run), and the client that gives it work.
    pub fn engine(&self, options: &EngineOptions) -> Result<(Engine<'_>, Client)> {
        options.validate()?;
        let (sender, commands) = mpsc::channel();
        let memory = Memory::new(self.network(), options)?;
        let engine = Engine { commands: commands.into(), ..Engine::closed(self.network(), options, memory) };
        engine.publish_stats();
        let client = Client::new(sender, self.files().clone(), engine.stats.clone());
        Ok((engine, client))
    }
}

impl<'a> Engine<'a> {
    /// One without clients, which its owner steps.
    pub(crate) fn closed(model: &'a Qwen3, options: &EngineOptions, memory: Memory) -> Self {
        Self {
            model,
            session: model.session(),
            options: options.clone(),
            memory,
            scheduler: Scheduler::new(options.batch, options.prefill_chunk(model)),
            outbox: Outbox::default(),
            commands: mpsc::channel().1.into(),
            stats: Arc::default(),
            late_faults: model.runtime().late_faults(),
        }
    }

    /// Does now what requests would otherwise wait for: probes, compiling kernels, and on a GPU recording graphs and
    /// taking the cache's memory.
    pub fn warm_up(&mut self) -> Result<()> {
        let EngineOptions { batch, .. } = self.options;
        let prefill_chunk = self.options.prefill_chunk(self.model);
        warm_up::warm_up(self.model, &mut self.session, batch, prefill_chunk).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => error.advise("Use a smaller batch or prefill chunk"),
            _ => error,
        })?;
        // The graphs have taken their memory, and a fallback may have widened the cache.
        self.memory = Memory::new(self.model, &self.options)?;
        if !self.model.runtime().device().is_cpu() {
            self.memory.cache.fill(self.model)?;
        }
        self.publish_stats();
        self.model.runtime().synchronize()
    }

    /// Serves requests until every client and every handle has been dropped.
    ///
    /// A failure that is one request's own ends only that request. Any other, such as a lost device, ends all of them
    /// with the error that is returned here.
    pub fn run(mut self) -> Result<()> {
        loop {
            if !self.has_work() {
                self.deliver();
                let Ok(command) = self.commands().recv() else { return Ok(()) };
                self.obey(command);
            }
            self.obey_all();
            if let Err(error) = self.step() {
                self.obey_all();
                self.outbox.fail_all(&error);
                return Err(error);
            }
            self.publish_stats();
        }
    }

    fn commands(&mut self) -> &Receiver<Command> {
        self.commands.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn obey_all(&mut self) {
        while let Ok(command) = self.commands().try_recv() {
            self.obey(command);
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Add(id, mut sequence, recipient) => {
                self.outbox.open(id, recipient, sequence.wording.take_if(|wording| !wording.can_stop()));
                self.scheduler.waiting.insert(id, *sequence);
            }
            Command::Abort(id) => {
                self.outbox.close(id);
                self.scheduler.remove(id, &mut self.memory.pages);
            }
        }
    }

    pub(crate) fn add(&mut self, id: u64, sequence: Sequence, on_token: OnToken) {
        self.obey(Command::Add(id, Box::new(sequence), Recipient::new(on_token)));
    }

    pub(crate) fn has_work(&self) -> bool {
        self.scheduler.has_work()
    }

    pub(crate) fn deliver(&mut self) {
        self.outbox.deliver();
    }

    /// Gives up the unfinished requests, and keeps what has been computed.
    pub(crate) fn into_memory(mut self) -> Memory {
        self.preempt_all();
        self.memory
    }

    /// One pass. Its tokens wait in the outbox for the next one.
    pub(crate) fn step(&mut self) -> Result<()> {
        let plan = self.scheduler.schedule(&mut self.memory.pages);
        for (id, error) in plan.failed {
            self.outbox.post(id, Err(error));
        }
        if plan.reads.is_empty() {
            return Ok(());
        }
        let outcome = self.forward(&plan.reads).or_else(|error| self.recover(error, &plan.reads));
        // Attention is only sampled, so a kernel that has now been caught may have spoiled earlier pages.
        let late_faults = self.model.runtime().late_faults();
        if std::mem::replace(&mut self.late_faults, late_faults) != late_faults {
            self.memory.pages.forget_contents();
        }
        outcome
    }

    fn forward(&mut self, reads: &BTreeMap<u64, usize>) -> Result<()> {
        let Self { session, memory, scheduler, outbox, .. } = self;
        let mut picks = Vec::with_capacity(reads.len());
        let mut all_rows = Vec::with_capacity(reads.len());
        for (id, count) in reads {
            let first = picks.len();
            picks.extend(scheduler.running[id].picks(*count));
            all_rows.push(first..picks.len());
        }
        let mut feeds = Vec::with_capacity(reads.len());
        let mut guides = Vec::new();
        let readers = scheduler.running.iter_mut().filter_map(|(id, sequence)| Some((sequence, reads.get(id)?)));
        for ((sequence, count), rows) in readers.zip(&all_rows) {
            let start = sequence.computed;
            feeds.push(PagedFeed {
                start,
                tokens: &sequence.tokens[start..][..*count],
                pages: &sequence.table.pages,
                picks: &picks[rows.clone()],
            });
            guides.extend(&mut sequence.guide);
        }
        let logits = session.advance_paged(&mut memory.cache, &feeds, &mut || {
            outbox.deliver();
            guides.iter_mut().for_each(|guide| guide.prepare());
        })?;

        for ((&id, count), rows) in reads.iter().zip(all_rows) {
            let Some(sequence) = scheduler.running.get_mut(&id) else { continue };
            sequence.computed += count;
            sequence.is_suspect = false;
            memory.pages.publish(&mut sequence.table, &sequence.tokens[..sequence.computed]);
            let token = match sequence.advance(&logits, rows) {
                Ok(None) => continue,
                Ok(Some(token)) => Ok(token),
                Err(error) if error.kind() == ErrorKind::DeviceFault => return Err(error),
                Err(error) => Err(error),
            };
            if let Ok(token) = &token {
                scheduler.totals.generated_tokens += 1;
                if let Some(prefill) = &token.prefill {
                    scheduler.totals.prompt_tokens += sequence.prompt_len as u64;
                    scheduler.totals.cached_prompt_tokens += prefill.cached_tokens as u64;
                }
            }
            if !token.as_ref().is_ok_and(|token| token.finish_reason.is_none()) {
                scheduler.remove(id, &mut memory.pages);
            }
            outbox.post(id, token);
        }
        Ok(())
    }

    /// Deals with the `error` of a pass over `reads`, or returns it if no request can go on.
    fn recover(&mut self, error: Error, reads: &BTreeMap<u64, usize>) -> Result<()> {
        match error.kind() {
            ErrorKind::OutOfMemory => {
                self.preempt_all();
                self.memory.shrink(self.model)?;
                let tokens = self.memory.tokens();
                self.model.runtime().notify(format!("memory ran short, so the cache now holds {tokens} tokens"));
            }
            ErrorKind::NonFinite | ErrorKind::LaunchLimit if reads.len() > 1 => {
                // Each goes through a pass alone, which finds the one at fault.
                for (id, sequence) in &mut self.scheduler.running {
                    sequence.is_suspect = reads.contains_key(id);
                }
            }
            ErrorKind::NonFinite | ErrorKind::LaunchLimit => {
                for &id in reads.keys() {
                    self.scheduler.remove(id, &mut self.memory.pages);
                    self.outbox.post(id, Err(error.clone()));
                }
            }
            _ => return Err(error),
        }
        Ok(())
    }

    fn preempt_all(&mut self) {
        while !self.scheduler.running.is_empty() {
            self.scheduler.preempt_youngest(&mut self.memory.pages);
        }
    }

    fn publish_stats(&self) {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner) = Stats {
            running: self.scheduler.running.len(),
            waiting: self.scheduler.waiting.len(),
            cache_tokens: self.memory.tokens(),
            used_cache_tokens: self.memory.pages.in_use() * self.memory.pages.page_tokens(),
            ..self.scheduler.totals
        };
    }
}
