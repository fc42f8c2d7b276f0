//! Which of a GPU's kernels take the tiles of a pass's attention, and how they are launched.

use std::ops::Range;

use super::ForwardBatch;
use super::forward_batch::Tiling;
use crate::gpu::{Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::attention::chunk_and_pitch;
use crate::{Backend, Precision, Result};

const PORTABLE: Source = cuda_source!("causal.cu");
const DECODE: Source = cuda_source!("decode.cu");
const HOPPER: Source = cuda_source!("causal_hopper.cu");
/// The size of `Shared` there.
const HOPPER_SHARED_BYTES: usize = (192 << 10) + 48;
const MAX_SPLITS: usize = 32;
/// A prompt's keys are not split into parts shorter than this.
const PROMPT_SPLIT_KEYS: usize = 256;
/// A kernel that overlaps the products has little L1 cache, and so few loads in flight. That pays up to this batch.
const MAX_OVERLAPPING_TOKENS: usize = 8;

/// One layer's attention.
pub(super) struct Call<'a> {
    pub(super) backend: &'a Backend,
    pub(super) gpu: &'a Gpu,
    pub(super) batch: &'a ForwardBatch,
    pub(super) layer: usize,
    pub(super) queries: Buffer<'a>,
    pub(super) result: Buffer<'a>,
}

/// How many blocks share a tile's keys, and where they leave their parts if that is more than one.
#[derive(Clone, Copy)]
struct Splits<'a> {
    count: usize,
    parts: Buffer<'a>,
}

const UNSPLIT: Splits = Splits { count: 1, parts: Buffer::ABSENT };

impl Call<'_> {
    pub(super) fn launch(&self) -> Result<()> {
        let Self { batch, .. } = *self;
        let heads = batch.heads;
        let precision = batch.precision(self.layer)?;
        let all = batch.tiles.len();
        let has_decoding_kernel = heads.dim.is_multiple_of(64) && heads.group() <= 8 && precision != Precision::F32;
        if batch.tiling == Tiling::LongPrompts && precision != Precision::F32 {
            let prompts = if has_decoding_kernel { batch.tiles.partition_point(|[_, len, _]| *len > 1) } else { all };
            self.long_prompts(prompts)?;
            return self.single_tokens(prompts..all, UNSPLIT);
        }

        let count = self.split_count();
        let rows = batch.places.len() * heads.queries;
        let parts =
            (count > 1).then(|| self.backend.output((rows * count, heads.dim + 2), Precision::F32)).transpose()?;
        let splits = Splits { count, parts: parts.as_ref().map_or(Ok(Buffer::ABSENT), Buffer::of)? };
        if batch.tiling == Tiling::Decoding && has_decoding_kernel {
            self.single_tokens(0..all, splits)?;
        } else {
            let (chunk, pitch) = chunk_and_pitch(heads.dim, precision);
            let stage_bytes = 2 * chunk * pitch;
            let launch = self.portable("attend").grid(all * heads.keys * count, 32 * self.warps());
            self.attend(&launch.shared_bytes(2 * stage_bytes).overlapping(), 0, splits)?;
        }
        if count > 1 {
            let merge = self.portable("merge_splits").grid(rows, heads.dim.next_multiple_of(32));
            self.gpu.launch(&merge.overlapping(), &[&batch.layer(self.layer)?, &splits.parts, &self.result, &count])?;
        }
        Ok(())
    }

    /// A decoding step is replayed at any length, so its count goes by the batch alone.
    fn split_count(&self) -> usize {
        let multiprocessors = self.gpu.info().multiprocessors;
        let blocks = self.batch.tiles.len() * self.batch.heads.keys;
        let count = if self.batch.tiling == Tiling::Decoding {
            // Sequences differ in length, and smaller parts even that out.
            (3 * multiprocessors / blocks).max((6 * multiprocessors / blocks).min(4))
        } else {
            let longest = self.batch.spans.iter().map(|span| span.end()).max().unwrap_or(0);
            (2 * multiprocessors / blocks).min(longest.div_ceil(PROMPT_SPLIT_KEYS))
        };
        count.clamp(1, MAX_SPLITS)
    }

    fn kernel(&self, source: &'static Source, name: &'static str) -> Launch {
        Launch::new(source, name).element("ELEMENT", self.queries.element).constant("HEAD", self.batch.heads.dim)
    }

    fn portable(&self, name: &'static str) -> Launch {
        self.kernel(&PORTABLE, name).constant("WARPS", self.warps())
    }

    fn warps(&self) -> usize {
        self.batch.tiling.rows() / 16
    }

    /// The first so many `tiles`.
    fn long_prompts(&self, tiles: usize) -> Result<()> {
        let Self { gpu, batch, layer, queries, result, .. } = *self;
        let launch = self.kernel(&HOPPER, "attend_prompts").grid(tiles * batch.heads.keys, 384);
        gpu.launch(
            &launch.shared_bytes(HOPPER_SHARED_BYTES),
            &[&batch.layer(layer)?, &queries, &result, &batch.heads.scale()],
        )
    }

    fn single_tokens(&self, tiles: Range<usize>, splits: Splits) -> Result<()> {
        let blocks = tiles.len() * self.batch.heads.keys * splits.count;
        let launch = self.kernel(&DECODE, "attend_decoding").grid(blocks, 128).overlapping();
        let is_small = self.batch.places.len() <= MAX_OVERLAPPING_TOKENS;
        self.attend(&if is_small { launch } else { launch.with_cache() }, tiles.start, splits)
    }

    fn attend(&self, launch: &Launch, first_tile: usize, splits: Splits) -> Result<()> {
        let Self { gpu, batch, layer, queries, result, .. } = *self;
        let table = batch.layer(layer)?.skipping_tiles(first_tile);
        gpu.launch(launch, &[&table, &queries, &result, &splits.parts, &splits.count, &batch.heads.scale()])
    }
}
