//! The tokens of one forward pass, and where their sequences' keys and values are.
//!
//! All of it is one table on the device. A recorded pass reads positions, pages and cache addresses from there, so it can
//! be replayed as sequences advance, come and go, and as their caches grow.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor, TensorId};
use serde::{Deserialize, Serialize};

use crate::backend::Engine;
use crate::gpu::Argument;
use crate::gpu::twin::twin;
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

/// `PAGE` in `forward_batch.cuh`, and what attention loads at once.
const GPU_PAGE_TOKENS: usize = 64;
/// Computing what is left of a cached prompt takes the CPU far longer.
const CPU_PAGE_TOKENS: usize = 16;
/// A span is long if it has tiles for every multiprocessor, and enough work in them to hide their start.
const LONG_PROMPT_TOKENS: usize = 384;
const LONG_PROMPT_SCORES: usize = 1 << 21;
/// So are shorter prompts that have this many tokens together.
const LONG_PASS_TOKENS: usize = 2048;
/// The size of `Place` in `forward_batch.cuh`, and of a tile and of a cache in the table.
const PLACE_WORDS: usize = 4;
const TILE_WORDS: usize = 3;
const CACHE_WORDS: usize = 3;

/// The heads of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(C)]
pub struct Heads {
    /// Query heads.
    pub queries: usize,
    /// Key heads, and as many value heads.
    pub keys: usize,
    /// The width of each.
    pub dim: usize,
}

impl Heads {
    /// The query heads that share a key head.
    pub fn group(&self) -> usize {
        self.queries / self.keys
    }
}

/// The new tokens of one sequence.
#[derive(Clone)]
pub struct Span {
    /// The position of the first.
    pub start: usize,
    /// How many there are.
    pub len: usize,
    /// Which of the batch's caches has the sequence.
    pub cache: usize,
    /// The first slot there of each of its pages, up to the last new token's.
    pub pages: Arc<[u32]>,
}

impl Span {
    /// The sequence's length with the new tokens.
    pub fn end(&self) -> usize {
        self.start + self.len
    }
}

/// What [`Backend::forward_batch`] describes.
pub struct Sequences {
    /// The new tokens of all spans.
    pub tokens: Vec<u32>,
    /// The sequences, in the order of their tokens.
    pub spans: Vec<Span>,
    /// Each has, for each layer, keys and values as `[2, heads, slots, dim]`.
    pub caches: Vec<Vec<Tensor>>,
    /// The most tokens that a sequence may come to have. A table that may be used again leaves room for their pages.
    pub context: usize,
}

/// Flat tokens with their positions.
pub struct ForwardBatch {
    pub(super) heads: Heads,
    pub(super) spans: Vec<Span>,
    pub(super) caches: Vec<Vec<Tensor>>,
    page_tokens: usize,
    pub(super) tiling: Tiling,
    /// Each token's span and position.
    pub(super) places: Vec<[usize; 2]>,
    /// A span's first token and length, and a tile's first row in it. Prompts come before single tokens, and the longest work first.
    pub(super) tiles: Vec<[usize; 3]>,
    /// The tokens, the places, the tiles, each layer's caches as two halves of an address and their slots, and the pages.
    pub(super) table: Tensor,
}

/// One layer's view of the table. Its twin is in `forward_batch.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Layer<'a> {
    table: Buffer<'a>,
    offsets: [usize; 3],
    heads: Heads,
    tokens: usize,
}

twin!(layout_is_cudas: struct Layer as Layer in "forward_batch.cuh" { table, offsets as places, heads as query_heads, tokens });

impl Argument for Layer<'_> {}

impl Layer<'_> {
    pub(super) fn skipping_tiles(mut self, count: usize) -> Self {
        self.offsets[1] += TILE_WORDS * count;
        self
    }
}

/// How attention is shared out. A tile's rows are query heads that share one key head, counted over tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tiling {
    /// Each sequence has one token. Small tiles let more blocks wait for memory at once.
    Decoding,
    Prompts,
    /// For Hopper's own kernel.
    LongPrompts,
}

impl Tiling {
    pub(super) fn rows(self) -> usize {
        match self {
            Self::Decoding => 64,
            Self::Prompts => 96,
            Self::LongPrompts => 128,
        }
    }
}

impl ForwardBatch {
    /// The shape of attention.
    pub fn heads(&self) -> Heads {
        self.heads
    }

    /// The sequences, in the order of their tokens.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The u32 ids of all tokens.
    pub fn tokens(&self) -> Result<Tensor> {
        Ok(self.table.narrow(0, 0, self.places.len())?)
    }

    /// The same for batches that have the same launches and the same table, so that one can be replayed for another.
    pub fn identity(&self) -> TensorId {
        self.table.id()
    }

    /// Lets go of the caches. What is left can only hand its table on.
    pub fn release_caches(&mut self) {
        self.caches.iter_mut().for_each(Vec::clear);
    }

    /// The type of the caches of `layer`.
    pub fn precision(&self, layer: usize) -> Result<Precision> {
        let cache = self.caches[0].get(layer);
        Precision::of(cache.ok_or_else(|| Error::input(format!("there is no cache for layer {layer}")))?)
    }

    /// The slots of `span`'s `positions`, as the fewest runs.
    pub fn runs(&self, span: &Span, positions: Range<usize>) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut position = positions.start;
        while position < positions.end {
            let first = self.slot(span, position);
            let len = (self.page_tokens - position % self.page_tokens).min(positions.end - position);
            match runs.last_mut() {
                Some(run) if run.end == first => run.end += len,
                _ => runs.push(first..first + len),
            }
            position += len;
        }
        runs
    }

    /// The keys and values that hold `span` in `layer`.
    pub fn cache_of(&self, span: &Span, layer: usize) -> &Tensor {
        &self.caches[span.cache][layer]
    }

    pub(super) fn slot(&self, span: &Span, position: usize) -> usize {
        span.pages[position / self.page_tokens] as usize + position % self.page_tokens
    }

    pub(super) fn layer(&self, layer: usize) -> Result<Layer<'_>> {
        let tokens = self.places.len();
        let tiles = tokens + PLACE_WORDS * tokens;
        let caches = tiles + TILE_WORDS * self.tiles.len() + CACHE_WORDS * layer * self.caches.len();
        Ok(Layer { table: Buffer::of(&self.table)?, offsets: [tokens, tiles, caches], heads: self.heads, tokens })
    }

    /// The memory and the slots of each cache of `layer`.
    pub(super) fn buffers(&self, layer: usize) -> Result<Vec<(Buffer<'_>, usize)>> {
        self.caches.iter().map(|layers| Ok((Buffer::of(&layers[layer])?, layers[layer].dims()[2]))).collect()
    }

    fn launches(&self) -> (Heads, [usize; 4]) {
        (self.heads, [self.places.len(), self.spans.len(), self.tiles.len(), self.caches.len()])
    }
}

fn misfit() -> Error {
    Error::input("the tokens of a batch do not fit their caches")
}

impl Backend {
    /// The tokens in a page of a cache.
    pub fn page_tokens(&self) -> usize {
        if self.gpu().is_some() { GPU_PAGE_TOKENS } else { CPU_PAGE_TOKENS }
    }

    /// Describes a pass. It takes over the table of an `earlier` batch that it can stand in for.
    pub fn forward_batch(
        &self,
        heads: Heads,
        sequences: Sequences,
        earlier: Option<ForwardBatch>,
    ) -> Result<ForwardBatch> {
        let is_long = |span: &Span| span.len >= LONG_PROMPT_TOKENS && span.len * span.end() >= LONG_PROMPT_SCORES;
        let prompt_tokens: usize =
            sequences.spans.iter().map(|span| span.len).filter(|len| *len >= GPU_PAGE_TOKENS).sum();
        let has_long_prompts = prompt_tokens >= LONG_PASS_TOKENS || sequences.spans.iter().any(is_long);
        let tiling = if sequences.tokens.len() == sequences.spans.len() {
            Tiling::Decoding
        } else if self.has_long_prompt_kernel(heads) && has_long_prompts {
            Tiling::LongPrompts
        } else {
            Tiling::Prompts
        };
        self.tiled_batch(heads, sequences, tiling, earlier)
    }

    pub(super) fn tiled_batch(
        &self,
        heads: Heads,
        sequences: Sequences,
        tiling: Tiling,
        earlier: Option<ForwardBatch>,
    ) -> Result<ForwardBatch> {
        if heads.keys == 0 || heads.queries == 0 || !heads.queries.is_multiple_of(heads.keys) || heads.dim < 2 {
            return Err(Error::input(format!("{heads:?} is not grouped-query attention")));
        }
        let cache_words = self.describe_caches(heads, &sequences.caches)?;
        self.check_spans(&sequences)?;
        let Sequences { tokens, spans, caches, context } = sequences;
        let mut places = Vec::new();
        let mut tiles = Vec::new();
        for (index, span) in spans.iter().enumerate() {
            let rows = (0..span.len * heads.group()).step_by(tiling.rows());
            tiles.extend(rows.map(|row| [places.len(), span.len, row]));
            places.extend((span.start..span.end()).map(|position| [index, position]));
        }
        tiles.sort_by_cached_key(|[first_token, len, row]| {
            (*len == 1, Reverse(places[*first_token][1] + row / heads.group()))
        });

        let mut words = tokens;
        let first_pages = (1 + PLACE_WORDS) * places.len() + TILE_WORDS * tiles.len() + cache_words.len();
        words.reserve(first_pages + spans.iter().map(|span| span.pages.len()).sum::<usize>());
        let mut pages = first_pages;
        for span in &spans {
            for position in span.start..span.end() {
                words.extend([span.cache, pages, position, span.end()].map(|word| word as u32));
            }
            pages += span.pages.len();
        }
        words.extend(tiles.as_flattened().iter().map(|&word| word as u32));
        words.extend(cache_words);
        for span in &spans {
            words.extend_from_slice(&span.pages);
        }

        let page_tokens = self.page_tokens();
        let launches = (heads, [places.len(), spans.len(), tiles.len(), caches.len()]);
        let table = match &self.engine {
            Engine::Gpu(gpu) if tiling == Tiling::Decoding => {
                let fits = |earlier: &ForwardBatch| {
                    earlier.launches() == launches && earlier.table.elem_count() >= words.len()
                };
                let room = words.len().max(first_pages + spans.len() * context.div_ceil(page_tokens));
                let table = match earlier.filter(fits) {
                    Some(earlier) => earlier.table,
                    None => Tensor::zeros(room, DType::U32, self.device())?,
                };
                let bytes: Vec<_> = words.iter().map(|word| word.to_ne_bytes()).collect();
                gpu.copy_from_host(bytes.as_flattened(), Buffer::of(&table)?)?;
                table
            }
            _ => Tensor::new(words, self.device())?,
        };
        Ok(ForwardBatch { heads, spans, caches, page_tokens, tiling, places, tiles, table })
    }

    fn describe_caches(&self, heads: Heads, caches: &[Vec<Tensor>]) -> Result<Vec<u32>> {
        let mut words = Vec::new();
        for (layer, alike) in caches.first().ok_or_else(misfit)?.iter().enumerate() {
            for layers in caches {
                let cache = layers.get(layer).ok_or_else(misfit)?;
                let slots = cache.dim(2)?;
                let buffer = self.optional(Some(cache), 2 * heads.keys * slots * heads.dim)?;
                let is_aligned = self.gpu().is_none() || buffer.allows_lanes(8);
                if cache.dtype() != alike.dtype() || slots != layers[0].dim(2)? || !is_aligned {
                    return Err(misfit());
                }
                words.extend([buffer.address as u32, (buffer.address as u64 >> 32) as u32, slots as u32]);
            }
        }
        Ok(words)
    }

    /// Kernels trust the table, so every slot that it names must exist.
    fn check_spans(&self, Sequences { tokens, spans, caches, .. }: &Sequences) -> Result<()> {
        let page_tokens = self.page_tokens();
        for span in spans {
            let slots = caches.get(span.cache).and_then(|layers| layers.first()).ok_or_else(misfit)?.dim(2)?;
            let used = |page: usize| (span.end() - page * page_tokens).min(page_tokens);
            let fits = |(page, first): (usize, &u32)| *first as usize + used(page) <= slots;
            let has_pages = span.len > 0 && span.pages.len() == span.end().div_ceil(page_tokens);
            if !has_pages || !span.pages.iter().enumerate().all(fits) {
                return Err(misfit());
            }
        }
        if spans.is_empty() || spans.iter().map(|span| span.len).sum::<usize>() != tokens.len() {
            return Err(misfit());
        }
        Ok(())
    }
}
