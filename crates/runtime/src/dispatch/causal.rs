//! Causal attention over a cache: the fused kernel if it passes its probe, and otherwise products around a softmax.

use std::ops::Range;

use candle_core::Tensor;
use sconce_kernels::ops::causal::{ForwardBatch, Heads, Span};
use sconce_kernels::ops::gemm::Gemm;

use super::attention::{ATTENTION_ROUTES, LARGEST_ATTENTION_INPUT, MAX_SCORES};
use super::rung::{Call, Probe, Rung, SpotCheck};
use crate::fault::Symptom;
use crate::pass::Direction::Forward;
use crate::probe::Job;
use crate::site::Site;
use crate::{Precision, Result};

impl Site {
    /// Attends from the `queries` of [`Self::rotate`] to the caches of `layer`, in the type of those caches.
    pub fn causal_attention(
        &self,
        queries: &Tensor,
        batch: &ForwardBatch,
        layer: usize,
        consumer: Precision,
    ) -> Result<Tensor> {
        self.labelled(|_| {
            let context = match self.fused_causal(queries, batch, layer, self.output_for(consumer))? {
                Some(context) => context,
                None => self.eager_causal(queries, batch, layer, self.output_for(consumer))?,
            };
            self.observe(&context).map(|()| context)
        })
    }

    fn fused_causal(
        &self,
        queries: &Tensor,
        batch: &ForwardBatch,
        layer: usize,
        output: Precision,
    ) -> Result<Option<Tensor>> {
        let precision = batch.precision(layer)?;
        if !self.may_fuse_attention(precision)? || !self.backend().fuses_causal_attention(batch.heads()) {
            return Ok(None);
        }
        self.attempt_or_report(FusedCausal { site: self, queries, batch, layer, precision, output }, ATTENTION_ROUTES)
    }

    fn eager_causal(&self, queries: &Tensor, batch: &ForwardBatch, layer: usize, output: Precision) -> Result<Tensor> {
        let (backend, heads @ Heads { keys: key_heads, dim, .. }) = (self.backend(), batch.heads());
        backend.forbid_recording()?;
        let (context, mut first_token) = (self.unfilled(queries.shape(), output)?, 0);
        for span @ Span { start, len, .. } in batch.spans() {
            let cache = self.in_order(batch, span, layer, 0..span.end())?;
            let most = (MAX_SCORES / (heads.queries * (start + len))).max(1);
            for (done, count) in (0..*len).step_by(most).map(|done| (done, most.min(len - done))) {
                let seen = start + done + count;
                // One token's heads are the rows of one product. With more tokens, each head has its own.
                let by_head = |rows: &Tensor| {
                    let rows =
                        rows.narrow(0, first_token + done, count)?.reshape((count, key_heads, heads.group(), dim))?;
                    if count == 1 { Ok(rows) } else { rows.permute((2, 1, 0, 3)) }
                };
                let (outer, _, rows, _) = by_head(queries)?.dims4()?;
                let cached =
                    |part| cache.narrow(0, part, 1)?.narrow(2, 0, seen)?.broadcast_as((outer, key_heads, seen, dim));
                let scores = self.unfilled((outer, key_heads, rows, seen.next_multiple_of(8)), Precision::F32)?;
                let (a, b, c) = (by_head(queries)?, cached(0)?.t()?, scores.narrow(3, 0, seen)?);
                self.gemm(Gemm { alpha: heads.scale(), ..Gemm::new(&a, &b, &c) }, [true, true, false], Forward)?;
                if count > 1 {
                    backend.mask_future(&scores, seen)?;
                }
                let weights = backend.softmax(&scores, seen, batch.precision(layer)?)?.narrow(3, 0, seen)?;
                self.gemm(Gemm::new(&weights, &cached(1)?, &by_head(&context)?), [true, false, true], Forward)?;
            }
            first_token += len;
        }
        Ok(context)
    }

    /// `[2, heads, positions, dim]` of a sequence. It is a copy unless their pages are neighbours.
    fn in_order(&self, batch: &ForwardBatch, span: &Span, layer: usize, positions: Range<usize>) -> Result<Tensor> {
        let cache = batch.cache_of(span, layer);
        let runs = batch.runs(span, positions.clone());
        if let [run] = &runs[..] {
            return Ok(cache.narrow(2, run.start, run.len())?);
        }
        let Heads { keys, dim, .. } = batch.heads();
        let gathered = self.unfilled((2, keys, positions.len(), dim), batch.precision(layer)?)?;
        let mut done = 0;
        for run in runs {
            let source = cache.narrow(2, run.start, run.len())?;
            self.backend().copy_strided(&source, &gathered.narrow(2, done, run.len())?)?;
            done += run.len();
        }
        Ok(gathered)
    }

    /// The tokens in a page of a cache.
    pub fn page_tokens(&self) -> usize {
        self.backend().page_tokens()
    }
}

struct FusedCausal<'a> {
    site: &'a Site,
    queries: &'a Tensor,
    batch: &'a ForwardBatch,
    layer: usize,
    /// The types of the caches and of the result.
    precision: Precision,
    output: Precision,
}

impl Rung for FusedCausal<'_> {
    type Output = Tensor;

    fn call(&self) -> Call {
        let k = self.batch.spans().iter().map(Span::end).fold(self.batch.heads().dim, usize::max);
        Call::of_attention(self.precision, Forward, k, self.batch.attention_flops())
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        let heads = self.batch.heads();
        let keys = heads.keys.min(2);
        let heads = Heads { queries: keys * heads.group(), keys, ..heads };
        Job::CausalAttention { heads, precision: self.precision, symptom }.into()
    }

    fn describe(&self) -> String {
        let heads = self.batch.heads();
        format!("{} causal attention with {} heads of {}", self.precision, heads.queries, heads.dim)
    }

    fn launch(&self) -> Result<Tensor> {
        self.site.backend().causal_attention(self.queries, self.batch, self.layer, self.output)
    }

    fn result<'a>(&'a self, output: &'a Tensor) -> &'a Tensor {
        output
    }

    fn spot_check(&self, output: &Tensor, check: SpotCheck) -> Result<()> {
        let SpotCheck { seed, flag, label } = check;
        let backend = self.site.backend();
        backend.spot_check_causal_attention([self.queries, output], (self.batch, self.layer), seed, flag, label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        let mut largest = self.site.largest(self.queries)?;
        for span in self.batch.spans() {
            let written = self.site.in_order(self.batch, span, self.layer, span.start..span.end())?;
            largest = largest.max(self.site.largest(&written)?);
        }
        Ok((largest > LARGEST_ATTENTION_INPUT).then_some("input"))
    }
}
