//! Guarded forward passes.
//!
//! A pass writes only past the end of each sequence, which advances once the guard has accepted it. So the guard can
//! redo a pass as often as it needs to.

use std::collections::HashMap;

use candle_core::Tensor;
use sconce_runtime::ops::{ForwardBatch, Pick, Replay, Sequences, Span, Workspace};
use sconce_runtime::{Error, ErrorKind, Guard, Result};

use super::cache::PADDING_SLOTS;
use super::{Cache, Logits, PagedCache, Qwen3};

/// The next tokens of one sequence.
pub struct Feed<'a> {
    /// What came before them.
    pub cache: &'a mut Cache,
    /// At least one token.
    pub tokens: &'a [u32],
}

/// The next tokens of one sequence in a [`PagedCache`].
#[doc(hidden)]
pub struct PagedFeed<'a> {
    /// The position of the first.
    pub start: usize,
    /// At least one token.
    pub tokens: &'a [u32],
    /// The sequence's pages, which have room for them.
    pub pages: &'a [u32],
    /// One for each of its last tokens that gets a row of logits.
    pub picks: &'a [Pick],
}

/// Runs one model's passes. On a GPU it replays those that repeat as a CUDA graph.
pub struct Session<'a> {
    model: &'a Qwen3,
    decoding: Decoding,
}

/// The passes in which each sequence had one token, by their size. A session leaves them to the model's next one.
#[derive(Default)]
pub(super) struct Decoding {
    steps: HashMap<usize, DecodingStep>,
    workspace: Workspace,
}

#[derive(Default)]
struct DecodingStep {
    replay: Replay<[Tensor; 2]>,
    batch: Option<ForwardBatch>,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        std::mem::swap(&mut *self.model.idle_decoding(), &mut self.decoding);
    }
}

/// One pass, but for its caches, which the guard may need in another type for each attempt.
#[derive(Default)]
struct Pass {
    tokens: Vec<u32>,
    spans: Vec<Span>,
    /// The tokens that get a row of logits, and what is wanted of the first so many rows.
    rows: Vec<u32>,
    picks: Vec<Pick>,
}

impl Pass {
    fn add(&mut self, span: Span, tokens: &[u32], picks: &[Pick]) {
        self.tokens.extend(tokens);
        self.spans.push(span);
        let end = self.tokens.len() as u32;
        self.rows.extend(end - picks.len() as u32..end);
        self.picks.extend(picks);
    }

    /// Fills its tokens and its rows up to their buckets, with sequences of one token that nobody reads.
    fn pad(&mut self, model: &Qwen3) {
        for slot in (0..PADDING_SLOTS as u32).take(model.bucket(self.tokens.len()) - self.tokens.len()) {
            self.add(Span { start: 0, len: 1, cache: 0, pages: [slot].into() }, &[self.tokens[0]], &[]);
        }
        self.rows.resize(model.bucket(self.rows.len()), 0);
    }
}

impl Qwen3 {
    /// Prepares to run passes.
    pub fn session(&self) -> Session<'_> {
        Session { model: self, decoding: std::mem::take(&mut self.idle_decoding()) }
    }

    /// The tokens in a page of a [`PagedCache`].
    #[doc(hidden)]
    pub fn page_tokens(&self) -> usize {
        self.site().page_tokens()
    }

    /// The size that a paged pass of so many `tokens` is filled up to, so that a GPU meets few shapes and graphs.
    #[doc(hidden)]
    pub fn bucket(&self, tokens: usize) -> usize {
        match tokens {
            _ if self.runtime().device().is_cpu() => tokens,
            ..=16 => tokens.next_power_of_two(),
            17..=32 => tokens.next_multiple_of(8),
            33..=256 => tokens.next_multiple_of(16),
            _ => tokens.next_multiple_of(32),
        }
    }
}

impl Session<'_> {
    /// Adds each feed's tokens to its cache, and returns one row of logits for each feed: its last token's.
    ///
    /// With `spot_check`, every output of every linear layer is checked, and a sample of each attention. Without it, only
    /// non-finite results are caught, until a later pass with it vouches for the kernels.
    pub fn advance(&mut self, feeds: &mut [Feed], spot_check: bool) -> Result<Logits<'_>> {
        self.extend_caches(feeds, 1, self.model.runtime().guard().spot_check(spot_check))
    }

    /// Like [`Self::advance`] with its checks, but returns a row for every token.
    pub fn score(&mut self, feed: Feed) -> Result<Logits<'_>> {
        let rows = feed.tokens.len();
        self.extend_caches(&mut [feed], rows, self.model.runtime().guard())
    }

    /// A checked pass over sequences in `cache`. `meanwhile` is called at least once, if possible while a GPU works.
    #[doc(hidden)]
    pub fn advance_paged(
        &mut self,
        cache: &mut PagedCache,
        feeds: &[PagedFeed],
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Logits<'_>> {
        let model = self.model;
        let mut pass = Pass::default();
        let mut highest = 0;
        for PagedFeed { start, tokens, pages, picks } in feeds {
            model.config().check_tokens(*start, tokens)?;
            let used = pages.iter().take((start + tokens.len()).div_ceil(model.page_tokens()));
            highest = used.clone().copied().fold(highest, u32::max);
            let pages = used.map(|page| cache.first_slot(*page as usize) as u32).collect();
            pass.add(Span { start: *start, len: tokens.len(), cache: 0, pages }, tokens, picks);
        }
        if !feeds.is_empty() {
            pass.pad(model);
        }
        let caches = || Ok(vec![cache.reserve(model, highest as usize + 1)?]);
        self.forward(&pass, model.runtime().guard(), caches, meanwhile)
    }

    /// The last `rows` tokens of each feed get logits.
    fn extend_caches(&mut self, feeds: &mut [Feed], rows: usize, guard: Guard) -> Result<Logits<'_>> {
        let model = self.model;
        let mut pass = Pass::default();
        for (index, Feed { cache, tokens }) in feeds.iter().enumerate() {
            let start = cache.tokens.len();
            model.config().check_tokens(start, tokens)?;
            let pages = (0..(start + tokens.len()) as u32).step_by(model.page_tokens()).collect();
            pass.add(Span { start, len: tokens.len(), cache: index, pages }, tokens, &vec![Pick::Nothing; rows]);
        }
        let reserve = |(feed, span): (&mut Feed, &Span)| feed.cache.slots.reserve(model, span.end(), usize::MAX);
        let caches = || feeds.iter_mut().zip(&pass.spans).map(reserve).collect();
        let logits = self.forward(&pass, guard, caches, &mut || ())?;
        feeds.iter_mut().for_each(|feed| feed.cache.tokens.extend(feed.tokens));
        Ok(logits)
    }

    fn forward(
        &mut self,
        pass: &Pass,
        guard: Guard,
        mut caches: impl FnMut() -> Result<Vec<Vec<Tensor>>>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Logits<'_>> {
        let model = self.model;
        let runtime = model.runtime();
        let site = model.site();
        if pass.spans.is_empty() {
            return Err(Error::input("a pass needs at least one sequence"));
        }
        let is_decoding = pass.tokens.len() == pass.spans.len();
        let has_all_rows = is_decoding || pass.picks.len() == pass.tokens.len();
        let chosen = (!has_all_rows).then(|| Tensor::new(&pass.rows[..], runtime.device())).transpose()?;
        // Only a replayed step is launched at once.
        if !is_decoding || runtime.device().is_cpu() {
            meanwhile();
        }

        guard.checksums(true).forgives_once().run(|| {
            let context = model.config().max_position_embeddings;
            let sequences =
                Sequences { tokens: pass.tokens.clone(), spans: pass.spans.clone(), caches: caches()?, context };
            let work = |batch: &ForwardBatch| {
                let logits = model.forward(batch, chosen.as_ref())?;
                Ok([site.shortlist(&logits)?, logits])
            };
            let [shortlists, values] = if is_decoding {
                self.decoding.run(model, sequences, work)?
            } else {
                work(&site.forward_batch(model.heads(), sequences, None)?)?
            };
            let records = site.pick(&values, &shortlists, &pass.picks)?;
            meanwhile();
            let picked = site.read_picks(&records)?;
            if !picked.iter().all(|picked| picked.log_sum.is_finite()) {
                return Err(Error::new(ErrorKind::NonFinite, "a logit is not finite"));
            }
            Logits::new(site, &values, &shortlists, picked)
        })
    }
}

impl Decoding {
    fn run(
        &mut self,
        model: &Qwen3,
        sequences: Sequences,
        work: impl Fn(&ForwardBatch) -> Result<[Tensor; 2]>,
    ) -> Result<[Tensor; 2]> {
        let step = self.steps.entry(sequences.spans.len()).or_default();
        let mut batch = model.site().forward_batch(model.heads(), sequences, step.batch.take())?;
        let result = step.replay.run(model.runtime(), &self.workspace, batch.identity(), || work(&batch))?;
        batch.release_caches();
        step.batch = Some(batch);
        Ok(result)
    }
}
