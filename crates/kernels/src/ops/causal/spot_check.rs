//! Recomputes sampled heads of causal attention by other code.

use candle_core::Tensor;

use super::ForwardBatch;
use super::forward_batch::Layer;
use crate::backend::Engine;
use crate::cpu::math::{dot, softmax};
use crate::flag::{CheckKind, FaultFlag};
use crate::gpu::twin::twin;
use crate::gpu::{Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::rng::draw;
use crate::{Backend, Result};

const SOURCE: Source = cuda_source!("check_causal.cu");
/// A GPU samples one head for each this many tokens, up to `MAX_SAMPLES`. The CPU samples one.
const TOKENS_PER_SAMPLE: usize = 16;
const MAX_SAMPLES: usize = 16;

/// Its twin is in `check_causal.cu`.
#[repr(C)]
struct Check<'a> {
    layer: Layer<'a>,
    queries: Buffer<'a>,
    context: Buffer<'a>,
    label: usize,
    seed: u64,
    scale: f32,
    /// Errors as shares of the weighted values' magnitudes, and of those of a score's terms.
    of_terms: f32,
    of_scores: f32,
    floor: f32,
}

twin!(layout_is_cudas: struct Check as Check in "check_causal.cu" {
    layer, queries, context, label, seed, scale, of_terms, of_scores, floor
});

impl Backend {
    /// Raises `flag` with `label` if a sampled part of `context` is not the attention of `queries`. A GPU puts that off.
    pub fn spot_check_causal_attention(
        &self,
        [queries, context]: [&Tensor; 2],
        (batch, layer): (&ForwardBatch, usize),
        seed: u64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let precision = batch.precision(layer)?;
        let check = Check {
            layer: batch.layer(layer)?,
            queries: self.query_buffer(queries, batch, layer)?,
            context: self.optional(Some(context), queries.elem_count())?,
            label,
            seed,
            scale: batch.heads.scale(),
            // A weight and the result are each rounded once. The rest is room for the f32 scores and exponential.
            of_terms: 2.5 * self.fused_roundoff(precision) as f32 + 1e-3,
            of_scores: 2.0 * self.fused_operand_error(precision) as f32,
            floor: precision.underflow() as f32,
        };
        match &self.engine {
            Engine::Gpu(_) => {
                flag.hold_caches(batch.caches.iter().map(|layers| layers[layer].clone()));
                let tensors = vec![queries.clone(), context.clone(), batch.table.clone()];
                // SAFETY: a `Check` has no padding, and points into these tensors. Its table points into the caches.
                unsafe { flag.put_off(self, CheckKind::Attention, &[check], batch.places.len(), tensors) }
            }
            Engine::Cpu(simd) => {
                let is_right = simd.run(
                    #[inline(always)]
                    || check.holds_for_a_sample(batch, layer),
                )?;
                if !is_right {
                    flag.raise(label);
                }
                Ok(())
            }
        }
    }
}

/// Runs `count` checks of up to so many `tokens` each.
pub(crate) fn launch_attention_checks(
    gpu: &Gpu,
    [table, flag]: [Buffer; 2],
    count: usize,
    tokens: usize,
) -> Result<()> {
    let samples = tokens.div_ceil(TOKENS_PER_SAMPLE).min(MAX_SAMPLES);
    gpu.launch(&Launch::new(&SOURCE, "check_causal").grid(count * samples, 1024), &[&table, &flag, &samples])
}

impl Check<'_> {
    #[inline(always)]
    fn holds_for_a_sample(&self, batch: &ForwardBatch, layer: usize) -> Result<bool> {
        let heads = batch.heads;
        let dim = heads.dim;
        let index = (draw(self.seed, 0) % (self.queries.len / dim) as u64) as usize;
        let [span, position] = batch.places[index / heads.queries];
        let head = index % heads.queries / heads.group();
        let span = &batch.spans[span];
        let (cache, slots) = batch.buffers(layer)?[span.cache];
        let query = self.queries.values(index * dim, dim);

        let mut row = vec![0.0; dim];
        let mut weights = Vec::new();
        for key in 0..=position {
            cache.read((head * slots + batch.slot(span, key)) * dim, &mut row);
            weights.push(self.scale * dot(&query, &row));
        }
        softmax(&mut weights);
        let mut sums = vec![0.0; dim];
        let mut magnitudes = vec![0.0; dim];
        for (key, weight) in weights.iter().enumerate() {
            cache.read(((heads.keys + head) * slots + batch.slot(span, key)) * dim, &mut row);
            for ((sum, magnitude), value) in sums.iter_mut().zip(&mut magnitudes).zip(&row) {
                *sum += weight * value;
                *magnitude += weight * value.abs();
            }
        }
        let got = self.context.values(index * dim, dim);
        let is_right = |column: usize| {
            let tolerance = self.of_terms * magnitudes[column] + self.floor;
            !tolerance.is_finite() || (got[column] - sums[column]).abs() <= tolerance
        };
        Ok((0..dim).all(is_right))
    }
}
