//! Decides which tokens the next pass reads.
//!
//! Requests are served in the order of their numbers. Each that is decoding gets its token, and prompts share what is left
//! of the pass. When pages run out, the youngest request gives its own up and waits to be computed again.

use std::collections::{BTreeMap, HashSet};

use sconce_runtime::{Error, ErrorKind};

use super::pages::{Contents, Pages};
use super::{Sequence, Stats};

/// Rows of logits that one pass makes for prompts: 150 MB for Qwen3.
pub(super) const MAX_SCORED_ROWS: usize = 256;

pub(super) struct Scheduler {
    batch: usize,
    prefill_chunk: usize,
    pub waiting: BTreeMap<u64, Sequence>,
    pub running: BTreeMap<u64, Sequence>,
    pub totals: Stats,
}

/// One pass.
#[derive(Default)]
pub(super) struct Plan {
    /// How many tokens each running request reads.
    pub reads: BTreeMap<u64, usize>,
    /// Requests that have left, and why.
    pub failed: Vec<(u64, Error)>,
    prefilled: usize,
    scored: usize,
    /// The first page that each prompt is about to fill.
    coming: HashSet<Contents>,
}

impl Scheduler {
    pub fn new(batch: usize, prefill_chunk: usize) -> Self {
        Self { batch, prefill_chunk, waiting: BTreeMap::new(), running: BTreeMap::new(), totals: Stats::default() }
    }

    pub fn has_work(&self) -> bool {
        !self.waiting.is_empty() || !self.running.is_empty()
    }

    pub fn schedule(&mut self, pages: &mut Pages) -> Plan {
        let mut plan = Plan::default();
        for (id, sequence) in self.running.extract_if(.., |_, sequence| sequence.is_cancelled()) {
            pages.release(sequence.table);
            plan.failed.push((id, cancelled()));
        }
        let had_room = self.make_room(pages);
        if let Some((id, suspect)) = self.running.iter().find(|(_, sequence)| sequence.is_suspect) {
            plan.add(*id, suspect, pages, self.prefill_chunk);
            return plan;
        }
        let budget = self.prompt_budget();
        for (id, sequence) in &self.running {
            plan.add(*id, sequence, pages, budget);
        }
        if had_room {
            self.admit(&mut plan, pages, budget);
        }
        plan
    }

    /// The prompt tokens of the next pass. Full passes then all have one size, so none waits for a library to load a kernel.
    fn prompt_budget(&self) -> usize {
        let decoding = self.running.values().filter(|sequence| sequence.is_decoding()).count();
        self.prefill_chunk - decoding.min(self.prefill_chunk / 2)
    }

    /// Gives each running request a slot for its newest token. Returns whether that pre-empted none.
    fn make_room(&mut self, pages: &mut Pages) -> bool {
        let mut had_room = true;
        let mut next = 0;
        while let Some(id) = self.grow_from(next, pages) {
            self.preempt_youngest(pages);
            had_room = false;
            next = id;
        }
        had_room
    }

    /// Gives the requests from `first` on their slots, and returns the first that finds none.
    fn grow_from(&mut self, first: u64, pages: &mut Pages) -> Option<u64> {
        for (id, sequence) in self.running.range_mut(first..) {
            if !pages.grow(&mut sequence.table, sequence.tokens.len(), 0) {
                return Some(*id);
            }
        }
        None
    }

    /// Its full pages stay in the cache until they are needed, so it may not have much to compute again.
    pub fn preempt_youngest(&mut self, pages: &mut Pages) {
        if let Some((id, mut sequence)) = self.running.pop_last() {
            pages.release(std::mem::take(&mut sequence.table));
            self.waiting.insert(id, sequence);
            self.totals.preemptions += 1;
        }
    }

    fn admit(&mut self, plan: &mut Plan, pages: &mut Pages, budget: usize) {
        while self.running.len() < self.batch
            && plan.prefilled < budget
            && let Some((id, mut sequence)) = self.waiting.pop_first()
        {
            if let Some(error) = why_not_to_run(&sequence, pages) {
                plan.failed.push((id, error));
                continue;
            }
            let mut table = pages.share_prefix(sequence.reusable());
            let cached = table.pages.len() * pages.page_tokens();
            // Requests with the same prompt wait a pass for the first, and then share its pages.
            let is_coming =
                pages.next_contents(&table, sequence.reusable()).is_some_and(|next| plan.coming.contains(&next));
            // A spare page for each running request keeps the newcomer from being pre-empted at once.
            if is_coming || !pages.grow(&mut table, sequence.tokens.len(), self.running.len()) {
                pages.release(table);
                self.waiting.insert(id, sequence);
                return;
            }
            sequence.start(table, cached);
            plan.add(id, &sequence, pages, budget);
            self.running.insert(id, sequence);
        }
    }

    /// Removes a request, wherever it is.
    pub fn remove(&mut self, id: u64, pages: &mut Pages) {
        if let Some(sequence) = self.running.remove(&id).or_else(|| self.waiting.remove(&id)) {
            pages.release(sequence.table);
        }
    }
}

impl Plan {
    fn add(&mut self, id: u64, sequence: &Sequence, pages: &Pages, budget: usize) {
        let mut count = sequence.unread();
        if !sequence.is_decoding() {
            count = count.min(budget - self.prefilled);
            if sequence.is_scoring() {
                count = count.min(MAX_SCORED_ROWS - self.scored);
                self.scored += count;
            }
            self.prefilled += count;
            self.coming.extend(pages.next_contents(&sequence.table, &sequence.tokens));
        }
        if count > 0 {
            self.reads.insert(id, count);
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "generation was cancelled")
}

fn why_not_to_run(sequence: &Sequence, pages: &Pages) -> Option<Error> {
    let (len, room) = (sequence.tokens.len(), pages.limit() * pages.page_tokens());
    if sequence.is_cancelled() {
        Some(cancelled())
    } else if len > room {
        let problem = format!("memory ran short, and the {room} tokens that the cache holds now are fewer than {len}");
        Some(Error::new(ErrorKind::OutOfMemory, problem))
    } else {
        None
    }
}
