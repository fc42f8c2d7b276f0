//! Causal grouped-query attention over a paged cache, for any mix of prompts and single tokens.
//!
//! The query heads that share a key head are the rows of one tile, so a cache is read once for all of them. A few single
//! tokens cannot fill a GPU, so there the keys are split among blocks and the parts merged.

mod cpu;
mod forward_batch;
mod launch;
pub(crate) mod reference;
mod rotate;
mod spot_check;

use candle_core::Tensor;

pub use forward_batch::{ForwardBatch, Heads, Sequences, Span};
pub use reference::probe_causal_attention;
pub use rotate::Rotation;
pub(crate) use spot_check::launch_attention_checks;

use self::launch::Call;
use crate::backend::Engine;
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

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
        let context = self.output(queries.shape(), output)?;
        let (queries, result) = (self.query_buffer(queries, batch, layer)?, Buffer::of(&context)?);
        match &self.engine {
            Engine::Cpu(simd) => cpu::attend(self, *simd, queries, batch, layer, result)?,
            Engine::Gpu(gpu) => Call { backend: self, gpu, batch, layer, queries, result }.launch()?,
        }
        Ok(context)
    }
}
