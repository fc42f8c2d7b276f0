//! The cache that an engine's sequences share, and how large it may be.

use sconce_models::qwen3::{PagedCache, Qwen3};
use sconce_runtime::stream::Limits;
use sconce_runtime::{Error, ErrorKind, Result};

use super::EngineOptions;
use super::pages::Pages;

/// Of the free memory. The rest is for the passes themselves.
const MOST_SHARE: f64 = 0.8;
/// A cache that keeps prefixes fills up in time, and the host's memory is not ours alone.
const HOST_SHARE: f64 = 0.25;

/// Keys and values, and the account of their pages.
pub(crate) struct Memory {
    pub(super) cache: PagedCache,
    pub(super) pages: Pages,
}

impl Memory {
    /// One that keeps prefixes for as long as it has room.
    pub(super) fn new(model: &Qwen3, options: &EngineOptions) -> Result<Self> {
        let tokens = match options.cache_tokens {
            Some(tokens) => {
                model.require_cache_memory(tokens).map_err(|error| error.advise("Ask for a smaller cache"))?;
                tokens
            }
            None => {
                let share = if model.runtime().device().is_cpu() { HOST_SHARE } else { MOST_SHARE };
                let usable = options.batch.saturating_mul(model.config().max_position_embeddings);
                tokens_that_fit(model, share)?.min(usable)
            }
        };
        Ok(Self::of(model, tokens, false))
    }

    /// One that takes only what the work in progress needs, and has room for at least so many `tokens`.
    pub(crate) fn frugal(model: &Qwen3, tokens: usize) -> Result<Self> {
        model.require_cache_memory(tokens).map_err(|error| error.advise("Use shorter prompts"))?;
        Ok(Self::of(model, tokens_that_fit(model, MOST_SHARE)?.max(tokens), true))
    }

    fn of(model: &Qwen3, tokens: usize, is_frugal: bool) -> Self {
        let limit = tokens.div_ceil(model.page_tokens()).max(1);
        Self { cache: PagedCache::new(model, limit), pages: Pages::new(model.page_tokens(), limit, is_frugal) }
    }

    /// The most that it holds.
    pub(crate) fn tokens(&self) -> usize {
        self.pages.limit() * self.pages.page_tokens()
    }

    /// Drops all that it holds, and comes back smaller. No page may be in use.
    pub(super) fn shrink(&mut self, model: &Qwen3) -> Result<()> {
        let smaller = self.pages.limit() * 3 / 4;
        if smaller == 0 {
            return Err(Error::new(ErrorKind::OutOfMemory, "there is no memory for a pass, even with the least cache"));
        }
        self.cache = PagedCache::new(model, 0);
        model.runtime().synchronize()?;
        // A fallback to f32 may have doubled what a token takes.
        let limit = smaller.min(tokens_that_fit(model, MOST_SHARE)? / model.page_tokens()).max(1);
        self.cache = PagedCache::new(model, limit);
        self.pages = self.pages.resized(limit);
        Ok(())
    }
}

fn tokens_that_fit(model: &Qwen3, share: f64) -> Result<usize> {
    let free = Limits::of(model.runtime().device())?.free_bytes();
    let config = model.config();
    // A layer's cache stays within candle's 32-bit indices, with room for its padding.
    let indexable = i32::MAX as usize / (2 * config.num_key_value_heads * config.head_dim) / 8 * 7;
    Ok(((share * free as f64) as usize / model.cache_bytes_per_token()).min(indexable))
}
