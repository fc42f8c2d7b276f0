//! Runs every size of pass that an engine can meet, so that no request waits for a probe, a compiler or a graph.

use std::collections::BTreeSet;

use sconce_models::qwen3::{PagedCache, PagedFeed, Qwen3, Session};
use sconce_runtime::Result;
use sconce_runtime::ops::Pick;

use super::scheduler::MAX_SCORED_ROWS;

/// The CPU probes no more rows than this, whatever a pass has.
const CPU_TOKENS: usize = 64;
/// The one size that Hopper's kernel for batches is compiled for and that is no power of two.
const THREE_TILES: usize = 192;

pub(super) fn warm_up(model: &Qwen3, session: &mut Session, batch: usize, prefill_chunk: usize) -> Result<()> {
    let on_cpu = model.runtime().device().is_cpu();
    let context = model.config().max_position_embeddings;
    let most_tokens = (batch + prefill_chunk).min(if on_cpu { CPU_TOKENS.min(context) } else { usize::MAX });
    let pages: Vec<u32> = (0..most_tokens.div_ceil(model.page_tokens()) as u32).collect();
    let tokens: Vec<u32> = (0..model.config().vocab_size as u32).cycle().take(most_tokens).collect();
    let mut cache = PagedCache::new(model, pages.len());
    // The sequences of a pass are all the same, so they can write to the same pages.
    let mut rehearse = |sequences: usize, len: usize, rows: usize| {
        let picks = vec![Pick::Nothing; rows];
        let feed = |_| PagedFeed { start: 0, tokens: &tokens[..len], pages: &pages, picks: &picks };
        session.advance_paged(&mut cache, &(0..sequences).map(feed).collect::<Vec<_>>(), &mut || ()).map(drop)
    };
    // Products are probed by the power of two that their tokens reach, or on Hopper by their tiles.
    let powers = (0..=most_tokens.next_power_of_two().ilog2()).map(|power| 1 << power);
    let totals: BTreeSet<usize> = powers.chain([THREE_TILES]).map(|total| most_tokens.min(total)).collect();
    for total in totals {
        let sequences = total.div_ceil(context);
        rehearse(sequences, total / sequences, (total.min(batch + MAX_SCORED_ROWS) / sequences).max(1))?;
    }
    if !on_cpu {
        // The largest first, since the others' graphs then fit in its memory.
        let buckets: BTreeSet<usize> = (1..=batch).map(|size| model.bucket(size)).collect();
        for size in buckets.into_iter().rev() {
            // A step is recorded when it comes again.
            for _ in 0..2 {
                rehearse(size.min(batch), 1, 1)?;
            }
        }
    }
    Ok(())
}
