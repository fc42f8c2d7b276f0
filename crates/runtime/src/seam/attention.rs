//! Self-attention: the fused kernels if they pass their probe, and otherwise products around a softmax.

use candle_core::Tensor;
use sconce_kernels::ops::attention::{Attended, AttentionShape};
use sconce_kernels::ops::columns::Sink;
use sconce_kernels::ops::gemm::Gemm;

use super::own_kernel::OwnKernel;
use crate::guard::Direction::{self, Backward, Forward};
use crate::probe::Job;
use crate::{AttentionMode, Error, Precision, Result, Site};

/// Eager attention takes as many sequences at once as keep its scores under this many elements.
pub(super) const MAX_SCORES: usize = 1 << 26;
/// Scores overflow f32 from inputs larger than this.
pub(super) const LARGEST_ATTENTION_INPUT: f32 = 1e17;
pub(super) const ATTENTION_ROUTES: [&str; 2] = ["fused attention", "eager attention"];

/// What attention keeps for its backward pass. Neither route keeps the scores.
pub struct AttentionSaved {
    shape: AttentionShape,
    qkv: Tensor,
    fused: Option<Attended>,
}

impl Site {
    /// Attention over `batch` sequences, from rows of `[3, heads, head_dim]` to rows of `[heads, head_dim]`.
    pub fn attention(
        &self,
        qkv: &Tensor,
        batch: usize,
        heads: usize,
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
            let shape = AttentionShape { batch, tokens: rows / batch, heads, head_dim: width / 3 / heads, precision };
            let qkv = backend.cast(qkv, precision)?;
            let launch = || backend.attention(&qkv, shape).map(|attended| (attended.output.clone(), attended));
            let fused =
                if output == precision { self.fused(shape, &qkv, None, launch, |attended| attended)? } else { None };
            let (mixed, fused) = match fused {
                Some((mixed, attended)) => (mixed, Some(attended)),
                None => (self.eager(&qkv, shape, output)?, None),
            };
            self.observe(&mixed)?;
            Ok((mixed, AttentionSaved { shape, qkv, fused }))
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
            if let Some(attended) = saved.fused.as_ref().filter(|_| output == saved.shape.precision) {
                let launch = || {
                    backend
                        .attention_backward(attended, &gradient)
                        .map(|(result, sums)| (result, (attended.clone(), sums)))
                };
                if let Some((result, (_, sums))) =
                    self.fused(shape, &saved.qkv, Some(&gradient), launch, |made| &made.0)?
                {
                    return bias.map_or(Ok(()), |bias| backend.attention_bias_gradient(&sums, bias)).map(|()| result);
                }
            }
            let result = self.eager_backward(&gradient, &backend.cast(&saved.qkv, shape.precision)?, shape, output)?;
            bias.map_or(Ok(()), |bias| backend.column_sums(&result, bias)).map(|()| result)
        })
    }

    /// What `launch` made, or `None` if the fused route is not to be used. With a `gradient` it is a backward pass.
    fn fused<T>(
        &self,
        shape: AttentionShape,
        qkv: &Tensor,
        gradient: Option<&Tensor>,
        launch: impl Fn() -> Result<(Tensor, T)>,
        attended: fn(&T) -> &Attended,
    ) -> Result<Option<(Tensor, T)>> {
        let (backend, precision) = (self.backend(), shape.precision);
        let direction = if gradient.is_some() { Backward } else { Forward };
        if self.runtime.0.options.attention == AttentionMode::Eager || !backend.fuses_attention(&shape) {
            return Ok(None);
        }
        let longest = if backend.gpu().is_some() { 384 } else { 32 };
        let tokens = if shape.tokens > longest + 64 { longest + shape.tokens % 64 } else { shape.tokens };
        let probed = AttentionShape { batch: 1, tokens, heads: shape.heads.min(2), ..shape };
        self.own_kernel(OwnKernel {
            names: ATTENTION_ROUTES,
            shape: &shape,
            precision,
            direction,
            k: shape.tokens.max(shape.head_dim),
            flops: shape.product_flops() * if direction == Forward { 2 } else { 5 },
            probe: &|symptom| Job::Attention { shape: probed, backward: direction == Backward, symptom, seed: 0 },
            launch: &launch,
            spot_check: &|(result, made), seed, flag, label| {
                backend.spot_check_attention(
                    attended(made),
                    gradient.map(|gradient| [gradient, result]),
                    seed,
                    flag,
                    label,
                )
            },
            out_of_range: &|| {
                let inputs = self.largest(qkv)?.max(gradient.map_or(Ok(0.0), |gradient| self.largest(gradient))?);
                // Only a gradient can outgrow its inputs in f16.
                let outgrown = (precision == Precision::F16 && direction == Backward).then_some("gradient");
                Ok(if inputs > LARGEST_ATTENTION_INPUT { Some("input") } else { outgrown })
            },
        })
    }

    fn eager(&self, qkv: &Tensor, shape: AttentionShape, output: Precision) -> Result<Tensor> {
        let mixed = self.backend().output((shape.batch * shape.tokens, shape.heads * shape.head_dim), output)?;
        for part in Part::all(shape) {
            let probabilities = self.probabilities(&part, qkv, Forward)?;
            let (weights, values, mixed) =
                (part.unpadded(&probabilities)?, part.heads(qkv, 2)?, part.heads(&mixed, 0)?);
            self.gemm(Gemm::new(&weights, &values, &mixed), [true, false, true], Forward)?;
        }
        Ok(mixed)
    }

    fn eager_backward(
        &self,
        gradient: &Tensor,
        qkv: &Tensor,
        shape: AttentionShape,
        output: Precision,
    ) -> Result<Tensor> {
        let result = self.backend().output(qkv.shape(), output)?;
        for part in Part::all(shape) {
            let (probabilities, slopes) = (self.probabilities(&part, qkv, Backward)?, part.heads(gradient, 0)?);
            let product = |a: &Tensor, b: &Tensor, index, alpha| {
                self.gemm(
                    Gemm { alpha, ..Gemm::new(a, b, &part.heads(&result, index)?) },
                    [true, false, true],
                    Backward,
                )
            };
            product(&part.unpadded(&probabilities)?.t()?, &slopes, 2, 1.0)?;
            let weight_slopes = self.scores(&part, &slopes, &part.heads(qkv, 2)?, 1.0, Backward)?;
            let score_slopes =
                part.unpadded(&self.backend().softmax_backward(&weight_slopes, &probabilities, shape.tokens)?)?;
            product(&score_slopes, &part.heads(qkv, 1)?, 0, shape.scale())?;
            product(&score_slopes.t()?, &part.heads(qkv, 0)?, 1, shape.scale())?;
        }
        Ok(result)
    }

    fn probabilities(&self, part: &Part, qkv: &Tensor, direction: Direction) -> Result<Tensor> {
        let scores = self.scores(part, &part.heads(qkv, 0)?, &part.heads(qkv, 1)?, part.shape.scale(), direction)?;
        self.backend().softmax(&scores, part.shape.tokens, part.shape.precision)
    }

    /// `alpha * a bᵀ` in f32, with rows padded so that the products around them stay aligned.
    fn scores(&self, part: &Part, a: &Tensor, b: &Tensor, alpha: f32, direction: Direction) -> Result<Tensor> {
        let AttentionShape { tokens, heads, .. } = part.shape;
        let scores = self.backend().output((part.count, heads, tokens, tokens.next_multiple_of(8)), Precision::F32)?;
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
        let step = (MAX_SCORES / (shape.heads * shape.tokens * shape.tokens)).max(1);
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
