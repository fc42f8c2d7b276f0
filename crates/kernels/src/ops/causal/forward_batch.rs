//! The tokens of one forward pass, and where their sequences' caches are.
//!
//! All of it is one table on the device. A recorded pass reads positions and cache addresses from there, so it can be
//! replayed as the sequences advance and their caches grow.

use candle_core::{Tensor, TensorId};
use serde::{Deserialize, Serialize};

use crate::backend::Engine;
use crate::gpu::Argument;
use crate::gpu::twin::twin;
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

/// Query heads that attend together, counted over tokens. They all share one key head.
pub(super) const TILE_ROWS: usize = 96;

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
    /// For each layer, keys and values as `[2, heads, capacity, dim]`.
    pub caches: Vec<Tensor>,
}

/// Flat tokens with their positions.
pub struct ForwardBatch {
    pub(super) heads: Heads,
    pub(super) spans: Vec<Span>,
    /// Each token's span and position.
    pub(super) places: Vec<[usize; 2]>,
    /// A span's first token and length, and a tile's first row in it. The longest work comes first.
    pub(super) tiles: Vec<[usize; 3]>,
    /// The tokens, the places, the tiles, and each layer's caches as two halves of an address and a capacity.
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

    /// Whether each sequence has one token.
    pub(super) fn is_decoding(&self) -> bool {
        self.places.len() == self.spans.len()
    }

    /// The same for batches that have the same launches and the same table, so that one can be replayed for another.
    pub fn identity(&self) -> TensorId {
        self.table.id()
    }

    /// Lets go of the caches. What is left can only hand its table on.
    pub fn release_caches(&mut self) {
        self.spans.iter_mut().for_each(|span| span.caches.clear());
    }

    /// The type of the caches of `layer`.
    pub fn precision(&self, layer: usize) -> Result<Precision> {
        let cache = self.spans[0].caches.get(layer);
        Precision::of(cache.ok_or_else(|| Error::input(format!("there is no cache for layer {layer}")))?)
    }

    pub(super) fn layer(&self, layer: usize) -> Result<Layer<'_>> {
        let tokens = self.places.len();
        let offsets = [tokens, 3 * tokens, 3 * (tokens + self.tiles.len() + layer * self.spans.len())];
        Ok(Layer { table: Buffer::of(&self.table)?, offsets, heads: self.heads, tokens })
    }

    /// A cache's memory and capacity.
    pub(super) fn cache(&self, span: usize, layer: usize) -> Result<(Buffer<'_>, usize)> {
        let cache = &self.spans[span].caches[layer];
        Ok((Buffer::of(cache)?, cache.dims()[2]))
    }
}

impl Backend {
    /// Describes a pass over `tokens`. It takes over the table of an `earlier` batch that it can stand in for.
    pub fn forward_batch(
        &self,
        heads: Heads,
        tokens: &[u32],
        spans: Vec<Span>,
        earlier: Option<ForwardBatch>,
    ) -> Result<ForwardBatch> {
        let misfit = || Error::input("the tokens of a batch do not fit their caches");
        let model = spans.first().map(|span| &span.caches).ok_or_else(misfit)?;
        if heads.keys == 0 || heads.queries == 0 || !heads.queries.is_multiple_of(heads.keys) || heads.dim < 2 {
            return Err(Error::input(format!("{heads:?} is not grouped-query attention")));
        }
        let (mut places, mut tiles) = (Vec::new(), Vec::new());
        for (index, span) in spans.iter().enumerate() {
            if span.len == 0 || span.caches.len() != model.len() {
                return Err(misfit());
            }
            tiles.extend(
                (0..span.len * heads.group()).step_by(TILE_ROWS).rev().map(|row| [places.len(), span.len, row]),
            );
            places.extend((span.start..span.start + span.len).map(|position| [index, position]));
        }
        if places.len() != tokens.len() {
            return Err(misfit());
        }
        let mut words = tokens.to_vec();
        words.extend(places.as_flattened().iter().chain(tiles.as_flattened()).map(|&number| number as u32));
        for (layer, alike) in model.iter().enumerate() {
            for Span { start, len, caches } in &spans {
                let (cache, capacity) = (&caches[layer], caches[layer].dim(2)?);
                let buffer = self.optional(Some(cache), 2 * heads.keys * capacity * heads.dim)?;
                if start + len > capacity
                    || cache.dtype() != alike.dtype()
                    || self.gpu().is_some() && !buffer.allows_lanes(8)
                {
                    return Err(misfit());
                }
                words.extend([buffer.address as u32, (buffer.address as u64 >> 32) as u32, capacity as u32]);
            }
        }
        let fits = |earlier: &ForwardBatch| {
            (earlier.heads, earlier.spans.len(), &earlier.tiles, earlier.table.elem_count())
                == (heads, spans.len(), &tiles, words.len())
        };
        let table = match (&self.engine, earlier.filter(fits)) {
            (Engine::Gpu(gpu), Some(ForwardBatch { table, .. })) => {
                let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
                gpu.copy_from_host(&bytes, self.buffer(&table, words.len())?)?;
                table
            }
            _ => Tensor::new(words, self.device())?,
        };
        Ok(ForwardBatch { heads, spans, places, tiles, table })
    }
}
