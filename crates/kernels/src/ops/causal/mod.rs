//! Causal grouped-query attention over a cache, for any mix of prompts and single tokens.
//!
//! The query heads that share a key head are the rows of one tile, so a cache is read once for all of them. A few single
//! tokens cannot fill a GPU, so there the keys are split among blocks and the parts merged.

mod cpu;
mod forward_batch;
pub(crate) mod reference;
mod rotate;
mod spot_check;

use candle_core::Tensor;

pub use forward_batch::{ForwardBatch, Heads, Span};
pub use reference::probe_causal_attention;
pub use rotate::Rotation;
pub(crate) use spot_check::launch_attention_checks;

use crate::backend::Engine;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::attention::chunk_and_pitch;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("causal.cu");
const MAX_SPLITS: usize = 32;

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
}

impl Backend {
    /// Whether [`Self::causal_attention`] takes such heads. On a GPU it needs Ampere's tensor cores, which take f32 as TF32.
    pub fn fuses_causal_attention(&self, heads: Heads) -> bool {
        let fits = heads.dim.is_multiple_of(8) && heads.dim <= 128;
        self.gpu().is_none_or(|gpu| gpu.info().has_bf16() && fits)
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
        let splits =
            if batch.is_decoding() { (2 * gpu.info().multiprocessors / blocks).clamp(1, MAX_SPLITS) } else { 1 };
        let parts = (splits > 1).then(|| self.output((tokens * heads.queries * splits, heads.dim + 2), Precision::F32));
        let (parts, table) = (parts.transpose()?, batch.layer(layer)?);
        let parts = parts.as_ref().map_or(Ok(Buffer::ABSENT), Buffer::of)?;
        let kernel = |name| Launch::new(&SOURCE, name).element("ELEMENT", queries.element).constant("HEAD", heads.dim);
        let (chunk, pitch) = chunk_and_pitch(heads.dim, batch.precision(layer)?);
        let stage_bytes = 2 * chunk * pitch;
        let attend = kernel("attend").grid(blocks * splits, 2 * forward_batch::TILE_ROWS).shared_bytes(2 * stage_bytes);
        gpu.launch(&attend.overlapping(), &[&table, &queries, &result, &parts, &splits, &heads.scale()])?;
        if splits > 1 {
            let merge = kernel("merge_splits").grid(tokens * heads.queries, heads.dim.next_multiple_of(32));
            gpu.launch(&merge.overlapping(), &[&table, &parts, &result, &splits])?;
        }
        Ok(context)
    }
}
