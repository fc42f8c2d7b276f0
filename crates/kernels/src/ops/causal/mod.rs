//! Causal grouped-query attention over a paged cache, for any mix of prompts and single tokens.
//!
//! The query heads that share a key head are the rows of one tile, so a cache is read once for all of them. A few single
//! tokens cannot fill a GPU, so there the keys are split among blocks and the parts merged.

mod cpu;
mod forward_batch;
pub(crate) mod reference;
mod rotate;
mod spot_check;

use candle_core::Tensor;

pub use forward_batch::{ForwardBatch, Heads, Sequences, Span};
pub use reference::probe_causal_attention;
pub use rotate::Rotation;
pub(crate) use spot_check::launch_attention_checks;

use self::forward_batch::Tiling;
use crate::backend::Engine;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::attention::chunk_and_pitch;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("causal.cu");
const HOPPER: Source = cuda_source!("causal_hopper.cu");
/// The size of `Shared` there.
const HOPPER_SHARED_BYTES: usize = (192 << 10) + 48;
const MAX_SPLITS: usize = 32;
/// A prompt's keys are not split into parts shorter than this.
const PROMPT_SPLIT_KEYS: usize = 256;

impl Heads {
    /// The factor on the scores.
    pub fn scale(&self) -> f32 {
        1.0 / (self.dim as f32).sqrt()
    }
}

impl ForwardBatch {
    /// Floating-point operations in one layer's attention, counting only the keys that each token sees.
    pub fn attention_flops(&self) -> u64 {
        let keys: u64 = self.places.iter().map(|[_, position]| *position as u64 + 1).sum();
        4 * keys * (self.heads.queries * self.heads.dim) as u64
    }

    /// The blocks that share a tile's keys. A decoding step is replayed at any length, so its count goes by the batch alone.
    fn splits(&self, multiprocessors: usize) -> usize {
        let blocks = self.tiles.len() * self.heads.keys;
        let to_fill = 2 * multiprocessors / blocks;
        let splits = if self.tiling == Tiling::Decoding {
            // Sequences differ in length, and smaller parts even that out.
            to_fill.max((8 * multiprocessors / blocks).min(4))
        } else {
            to_fill.min(self.spans.iter().map(Span::end).max().unwrap_or(0).div_ceil(PROMPT_SPLIT_KEYS))
        };
        splits.clamp(1, MAX_SPLITS)
    }
}

impl Backend {
    /// Whether [`Self::causal_attention`] takes such heads. On a GPU it needs Ampere's tensor cores, which take f32 as TF32.
    pub fn fuses_causal_attention(&self, heads: Heads) -> bool {
        let fits = heads.dim.is_multiple_of(8) && heads.dim <= 128;
        self.gpu().is_none_or(|gpu| gpu.info().has_bf16() && fits)
    }

    fn has_long_prompt_kernel(&self, heads: Heads) -> bool {
        heads.dim == 128 && self.gpu().is_some_and(|gpu| gpu.runs_hopper_kernels())
    }

    fn query_buffer<'a>(&self, rows: &'a Tensor, batch: &ForwardBatch, layer: usize) -> Result<Buffer<'a>> {
        let buffer = self.buffer(rows, batch.places.len() * batch.heads.queries * batch.heads.dim)?;
        let (precision, aligned) = (batch.precision(layer)?, self.gpu().is_none() || buffer.allows_lanes(8));
        if !self.fuses_causal_attention(batch.heads) || Precision::of(rows)? != precision || !aligned {
            return Err(Error::input(format!(
                "the fused kernels cannot compute {precision} attention on these tensors"
            )));
        }
        Ok(buffer)
    }

    /// Attends from `queries` to the caches of `layer`, which already hold this batch's keys and values.
    pub fn causal_attention(
        &self,
        queries: &Tensor,
        batch: &ForwardBatch,
        layer: usize,
        output: Precision,
    ) -> Result<Tensor> {
        let (heads, tokens) = (batch.heads, batch.places.len());
        let context = self.output(queries.shape(), output)?;
        let (queries, result) = (self.query_buffer(queries, batch, layer)?, Buffer::of(&context)?);
        let gpu = match &self.engine {
            Engine::Cpu(simd) => {
                return cpu::attend(self, *simd, queries, batch, layer, result).map(|()| context.clone());
            }
            Engine::Gpu(gpu) => gpu,
        };
        let blocks = batch.tiles.len() * heads.keys;
        if batch.tiling == Tiling::LongPrompts && batch.precision(layer)? != Precision::F32 {
            let launch = Launch::new(&HOPPER, "attend_prompts").element("ELEMENT", queries.element);
            let launch = launch.constant("HEAD", heads.dim).grid(blocks, 384).shared_bytes(HOPPER_SHARED_BYTES);
            gpu.launch(&launch, &[&batch.layer(layer)?, &queries, &result, &heads.scale()])?;
            return Ok(context);
        }
        let splits = batch.splits(gpu.info().multiprocessors);
        let parts = (splits > 1).then(|| self.output((tokens * heads.queries * splits, heads.dim + 2), Precision::F32));
        let (parts, table) = (parts.transpose()?, batch.layer(layer)?);
        let parts = parts.as_ref().map_or(Ok(Buffer::ABSENT), Buffer::of)?;
        let warps = batch.tiling.rows() / 16;
        let kernel = |name| {
            let launch = Launch::new(&SOURCE, name).element("ELEMENT", queries.element);
            launch.constant("HEAD", heads.dim).constant("WARPS", warps)
        };
        let (chunk, pitch) = chunk_and_pitch(heads.dim, batch.precision(layer)?);
        let stage_bytes = 2 * chunk * pitch;
        let attend = kernel("attend").grid(blocks * splits, 32 * warps).shared_bytes(2 * stage_bytes);
        gpu.launch(&attend.overlapping(), &[&table, &queries, &result, &parts, &splits, &heads.scale()])?;
        if splits > 1 {
            let merge = kernel("merge_splits").grid(tokens * heads.queries, heads.dim.next_multiple_of(32));
            gpu.launch(&merge.overlapping(), &[&table, &parts, &result, &splits])?;
        }
        Ok(context)
    }
}
