//! Keys and values: one sequence's own, or pages that many sequences share.

use candle_core::{Tensor, TensorId};
use sconce_runtime::{Error, Result};

use super::Qwen3;

/// Capacities are multiples of this many tokens.
const GRAIN: usize = 256;
/// The first slots of a [`PagedCache`] belong to no page. The rows that fill a pass up to its bucket write there.
pub(super) const PADDING_SLOTS: usize = 64;

/// What a model has computed for the tokens of one sequence. Only that model accepts it.
///
/// When it is full it grows by half, so each token is copied twice on average, however long the sequence gets.
#[derive(Debug, Default)]
pub struct Cache {
    pub(super) tokens: Vec<u32>,
    pub(super) slots: Slots,
}

impl Cache {
    /// The tokens that it holds.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Forgets all but the first `len` tokens, and keeps the memory.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
    }
}

/// Numbered pages of keys and values. Its user decides whose they are, and its memory grows as higher ones are used.
#[doc(hidden)]
#[derive(Debug)]
pub struct PagedCache {
    slots: Slots,
    page_tokens: usize,
    pages: usize,
}

impl PagedCache {
    /// A cache of up to so many `pages`.
    pub fn new(model: &Qwen3, pages: usize) -> Self {
        Self { slots: Slots::default(), page_tokens: model.page_tokens(), pages }
    }

    /// Takes the memory of all its pages now.
    pub fn fill(&mut self, model: &Qwen3) -> Result<()> {
        self.reserve(model, self.pages).map(drop)
    }

    pub(super) fn first_slot(&self, page: usize) -> usize {
        PADDING_SLOTS + page * self.page_tokens
    }

    pub(super) fn reserve(&mut self, model: &Qwen3, pages: usize) -> Result<Vec<Tensor>> {
        self.slots.reserve(model, self.first_slot(pages), self.first_slot(self.pages))
    }
}

/// Room for a token's keys and values in each slot.
#[derive(Debug, Default)]
pub(super) struct Slots {
    /// `[2, heads, slots, dim]` for each layer, in the type that its attention computes in.
    layers: Vec<Tensor>,
    owner: Option<TensorId>,
    /// What every layer has, unless memory ran out while they grew.
    capacity: usize,
}

impl Slots {
    /// The layers, with `needed` slots or up to `most`, in the types that `model` computes in now.
    pub(super) fn reserve(&mut self, model: &Qwen3, needed: usize, most: usize) -> Result<Vec<Tensor>> {
        if *self.owner.get_or_insert(model.identity()) != model.identity() {
            return Err(Error::input("the cache was filled by another model").advise("Start a new one"));
        }
        if needed > self.capacity {
            self.capacity = needed.max(self.capacity + self.capacity / 2).next_multiple_of(GRAIN).min(most);
        }
        let heads = model.heads();
        for (index, precision) in model.cache_precisions().enumerate() {
            let old = self.layers.get(index).map(|old| model.site().cast(old, precision)).transpose()?;
            let layer = match old {
                Some(old) if old.dim(2)? == self.capacity => old,
                old => {
                    let grown = model.site().zeros((2, heads.keys, self.capacity, heads.dim), precision)?;
                    if let Some(old) = old {
                        // As one long row for each head.
                        let old = old.flatten_from(2)?;
                        model.site().copy_strided(&old, &grown.flatten_from(2)?.narrow(2, 0, old.dim(2)?)?)?;
                    }
                    grown
                }
            };
            match self.layers.get_mut(index) {
                Some(slot) => *slot = layer,
                None => self.layers.push(layer),
            }
        }
        Ok(self.layers.clone())
    }
}
