//! One sequence's keys and values.

use candle_core::{Tensor, TensorId};
use sconce_runtime::ops::Span;
use sconce_runtime::{Error, Result};

use super::Qwen3;

/// Capacities are multiples of this many tokens.
const GRAIN: usize = 256;

/// What a model has computed for the tokens of one sequence. Only that model accepts it.
///
/// When it is full it grows by half, so each token is copied twice on average, however long the sequence gets.
#[derive(Debug, Default)]
pub struct Cache {
    pub(super) tokens: Vec<u32>,
    /// `[2, heads, capacity, dim]` for each layer, in the type that its attention computes in.
    layers: Vec<Tensor>,
    owner: Option<TensorId>,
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

    /// Makes room for `len` more tokens, in the types that `model` computes in now.
    pub(super) fn reserve(&mut self, model: &Qwen3, len: usize) -> Result<Span> {
        if *self.owner.get_or_insert(model.identity()) != model.identity() {
            return Err(Error::input("the cache was filled by another model").advise("Start a new one"));
        }
        let (start, heads, device) = (self.tokens.len(), model.heads(), model.runtime().device());
        for (index, precision) in model.cache_precisions().enumerate() {
            let old = self.layers.get(index).map(|old| model.site().cast(old, precision)).transpose()?;
            let capacity = old.as_ref().map_or(Ok(0), |old| old.dim(2))?;
            let layer = match old {
                Some(old) if start + len <= capacity => old,
                old => {
                    let capacity = (start + len).max(capacity + capacity / 2).next_multiple_of(GRAIN);
                    let grown = Tensor::zeros((2, heads.keys, capacity, heads.dim), precision.dtype(), device)?;
                    if let Some(old) = old {
                        // As one long row for each head.
                        let (old, grown) = (old.flatten_from(2)?, grown.flatten_from(2)?);
                        model.site().copy_strided(&old, &grown.narrow(2, 0, old.dim(2)?)?)?;
                    }
                    grown
                }
            };
            match self.layers.get_mut(index) {
                Some(slot) => *slot = layer,
                None => self.layers.push(layer),
            }
        }
        Ok(Span { start, len, caches: self.layers.clone() })
    }
}
