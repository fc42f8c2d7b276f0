//! Self-attention: the fused kernels if they pass their probe, and otherwise products around a softmax.

use candle_core::Tensor;
use sconce_kernels::ops::attention::{Attended, AttentionShape};
use sconce_kernels::ops::columns::Sink;
use sconce_kernels::ops::gemm::Gemm;
use sconce_kernels::ops::softmax::Mask;

use super::MAX_MATRICES;
use super::fused_attention::{FusedBackward, FusedForward};
use crate::options::AttentionMode;
use crate::pass::Direction::{self, Backward, Forward};
use crate::site::Site;
use crate::{Error, Precision, Result};

/// Eager attention takes as many sequences at once as keep its scores under this many elements.
pub(super) const MAX_SCORES: usize = 1 << 26;
/// Scores overflow f32 from inputs larger than this.
pub(super) const LARGEST_ATTENTION_INPUT: f32 = 1e17;
pub(super) const ATTENTION_ROUTES: [&str; 2] = ["fused attention", "eager attention"];

/// What attention keeps for its backward pass. Neither route keeps the scores.
pub struct AttentionSaved {
    shape: AttentionShape,
    qkv: Tensor,
    mask: Mask,
    fused: Option<Attended>,
}

impl Site {
    /// Attention over `batch` sequences, from rows of `[3, heads, head_dim]` to rows of `[heads, head_dim]`.
    pub fn attention(
        &self,
        qkv: &Tensor,
        batch: usize,
        heads: usize,
        mask: &Mask,
        consumer: Precision,
    ) -> Result<(Tensor, AttentionSaved)> {
        self.labelled(|backend| {
            let ((rows, width), precision, output) = (qkv.dims2()?, self.precision(), self.output_for(consumer));
            if batch == 0 || heads == 0 || rows == 0 || !rows.is_multiple_of(batch) || !width.is_multiple_of(3 * heads)
            {
                return Err(Error::input(format!(
                    "cannot split {rows} by {width} values into {batch} sequences and {heads} heads"
                )));
            }
            let shape = AttentionShape {
                batch,
                tokens: rows / batch,
                heads,
                head_dim: width / 3 / heads,
                precision,
                causal: mask.causal,
                padded: mask.padding.is_some(),
            };
            let qkv = backend.cast(qkv, precision)?;
            let mut fused = None;
            if output == precision && self.fuses_attention(&shape)? {
                fused =
                    self.attempt_or_report(FusedForward { site: self, shape, qkv: &qkv, mask }, ATTENTION_ROUTES)?;
            }
            let context = match &fused {
                Some(attended) => attended.output.clone(),
                None => self.eager(&qkv, mask, shape, output)?,
            };
            self.observe(&context)?;
            Ok((context, AttentionSaved { shape, qkv, mask: mask.clone(), fused }))
        })
    }

    /// The gradient of `qkv`, for a producer that computes in `producer`. Its column sums go to that producer's `bias`.
    pub fn attention_backward(
        &self,
        gradient: &Tensor,
        saved: &AttentionSaved,
        producer: Precision,
        bias: Option<&Sink>,
    ) -> Result<Tensor> {
        self.labelled(|backend| {
            let (shape, output) =
                (AttentionShape { precision: self.precision(), ..saved.shape }, self.output_for(producer));
            let gradient = backend.cast(gradient, shape.precision)?;
            if let Some(attended) = &saved.fused
                && [output, shape.precision] == [saved.shape.precision; 2]
                && self.fuses_attention(&shape)?
            {
                let forward = FusedForward { site: self, shape, qkv: &saved.qkv, mask: &saved.mask };
                let rung = FusedBackward { forward, attended, gradient: &gradient };
                if let Some((result, sums)) = self.attempt_or_report(rung, ATTENTION_ROUTES)? {
                    if let Some(bias) = bias {
                        backend.attention_bias_gradient(&sums, bias)?;
                    }
                    return Ok(result);
                }
            }
            let result = self.eager_backward(
                &gradient,
                &backend.cast(&saved.qkv, shape.precision)?,
                &saved.mask,
                shape,
                output,
            )?;
            bias.map_or(Ok(()), |bias| backend.column_sums(&result, bias)).map(|()| result)
        })
    }

    fn fuses_attention(&self, shape: &AttentionShape) -> Result<bool> {
        Ok(self.may_fuse_attention(shape.precision)? && self.backend().fuses_attention(shape))
    }

    /// A GPU's fused kernels take f32 as TF32.
    pub(super) fn may_fuse_attention(&self, precision: Precision) -> Result<bool> {
        let is_exact = precision != Precision::F32 || self.backend().gpu().is_none();
        Ok(self.runtime.0.options.attention != AttentionMode::Eager && (is_exact || self.allows_tf32()?))
    }

    fn eager(&self, qkv: &Tensor, mask: &Mask, shape: AttentionShape, output: Precision) -> Result<Tensor> {
        let context = self.unfilled((shape.batch * shape.tokens, shape.heads * shape.head_dim), output)?;
        for part in Part::all(shape) {
            let probabilities = self.probabilities(&part, qkv, mask, Forward)?;
            let (weights, values, context) =
                (part.unpadded(&probabilities)?, part.heads(qkv, 2)?, part.heads(&context, 0)?);
            self.gemm(Gemm::new(&weights, &values, &context), [true, false, true], Forward)?;
        }
        Ok(context)
    }

    fn eager_backward(
        &self,
        gradient: &Tensor,
        qkv: &Tensor,
        mask: &Mask,
        shape: AttentionShape,
        output: Precision,
    ) -> Result<Tensor> {
        let result = self.unfilled(qkv.shape(), output)?;
        for part in Part::all(shape) {
            let (probabilities, output_gradients) =
                (self.probabilities(&part, qkv, mask, Backward)?, part.heads(gradient, 0)?);
            let product = |a: &Tensor, b: &Tensor, index, alpha| {
                self.gemm(
                    Gemm { alpha, ..Gemm::new(a, b, &part.heads(&result, index)?) },
                    [true, false, true],
                    Backward,
                )
            };
            product(&part.unpadded(&probabilities)?.t()?, &output_gradients, 2, 1.0)?;
            let probability_gradients = self.scores(&part, &output_gradients, &part.heads(qkv, 2)?, 1.0, Backward)?;
            let score_gradients = part.unpadded(&self.backend().softmax_backward(
                &probability_gradients,
                &probabilities,
                shape.tokens,
            )?)?;
            product(&score_gradients, &part.heads(qkv, 1)?, 0, shape.scale())?;
            product(&score_gradients.t()?, &part.heads(qkv, 0)?, 1, shape.scale())?;
        }
        Ok(result)
    }

    fn probabilities(&self, part: &Part, qkv: &Tensor, mask: &Mask, direction: Direction) -> Result<Tensor> {
        let scores = self.scores(part, &part.heads(qkv, 0)?, &part.heads(qkv, 1)?, part.shape.scale(), direction)?;
        let padding = mask.padding.as_ref().map(|padding| padding.narrow(0, part.first, part.count)).transpose()?;
        self.backend().masked_softmax(&scores, part.shape.tokens, &Mask { padding, ..*mask }, part.shape.precision)
    }

    /// `alpha * a bᵀ` in f32, with rows padded so that the products around them stay aligned.
    fn scores(&self, part: &Part, a: &Tensor, b: &Tensor, alpha: f32, direction: Direction) -> Result<Tensor> {
        let AttentionShape { tokens, heads, .. } = part.shape;
        let scores = self.unfilled((part.count, heads, tokens, tokens.next_multiple_of(8)), Precision::F32)?;
        self.gemm(Gemm { alpha, ..Gemm::new(a, &b.t()?, &part.unpadded(&scores)?) }, [true, true, false], direction)?;
        Ok(scores)
    }
}

/// Some of a batch's sequences.
struct Part {
    shape: AttentionShape,
    first: usize,
    count: usize,
}

impl Part {
    fn all(shape: AttentionShape) -> impl Iterator<Item = Self> {
        let step =
            (MAX_SCORES / (shape.heads * shape.tokens * shape.tokens)).clamp(1, (MAX_MATRICES / shape.heads).max(1));
        (0..shape.batch).step_by(step).map(move |first| Self { shape, first, count: step.min(shape.batch - first) })
    }

    /// A `[sequences, heads, tokens, head_dim]` view of group `index` in rows of whole groups of heads.
    fn heads(&self, rows: &Tensor, index: usize) -> Result<Tensor> {
        let AttentionShape { batch, tokens, heads, head_dim, .. } = self.shape;
        let all = rows.reshape((batch, tokens, (), head_dim))?;
        Ok(all.narrow(0, self.first, self.count)?.narrow(2, index * heads, heads)?.transpose(1, 2)?)
    }

    fn unpadded(&self, scores: &Tensor) -> Result<Tensor> {
        Ok(scores.narrow(3, 0, self.shape.tokens)?)
    }
}
