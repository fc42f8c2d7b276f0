//! Self-attention: the fused kernels if they pass their probe, and otherwise products around a softmax.

use candle_core::Tensor;
use sconce_kernels::ops::attention::{Attended, AttentionShape};
use sconce_kernels::ops::gemm::{FaultFlag, Gemm};

use super::Attempt;
use crate::fault::Symptom;
use crate::guard::Direction::{self, Backward, Forward};
use crate::guard::Watch;
use crate::probe::Job;
use crate::site::Ban;
use crate::{AttentionMode, Error, ErrorKind, Fallback, Precision, Result, Site};

/// Eager attention takes as many sequences at once as keep its scores under this many elements.
const MAX_SCORES: usize = 1 << 26;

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
            let fused = if output == precision { self.fused(shape, Forward, &qkv, None, launch)? } else { None };
            let (mixed, fused) = match fused {
                Some((mixed, attended)) => (mixed, Some(attended)),
                None => (self.eager(&qkv, shape, output)?, None),
            };
            self.observe(&mixed)?;
            Ok((mixed, AttentionSaved { shape, qkv, fused }))
        })
    }

    /// The gradient of `qkv`, for a producer that computes in `producer`.
    pub fn attention_backward(&self, gradient: &Tensor, saved: &AttentionSaved, producer: Precision) -> Result<Tensor> {
        self.labelled(|backend| {
            let (shape, output) =
                (AttentionShape { precision: self.precision(), ..saved.shape }, self.output_for(producer));
            let gradient = backend.cast(gradient, shape.precision)?;
            if let Some(attended) = saved.fused.as_ref().filter(|_| output == saved.shape.precision) {
                let launch =
                    || backend.attention_backward(attended, &gradient).map(|result| (result, attended.clone()));
                if let Some((result, _)) = self.fused(shape, Backward, &saved.qkv, Some(&gradient), launch)? {
                    return Ok(result);
                }
            }
            self.eager_backward(&gradient, &backend.cast(&saved.qkv, shape.precision)?, shape, output)
        })
    }

    /// The result of `launch`, or `None` if the fused route is not to be used.
    fn fused(
        &self,
        shape: AttentionShape,
        direction: Direction,
        qkv: &Tensor,
        gradient: Option<&Tensor>,
        launch: impl FnOnce() -> Result<(Tensor, Attended)>,
    ) -> Result<Option<(Tensor, Attended)>> {
        if self.runtime.0.options.attention == AttentionMode::Eager || !self.backend().fuses_attention(&shape) {
            return Ok(None);
        }
        if self.why_not_fused(shape, direction)?.is_none()
            && let Attempt::Done(result) = self.attempt_fused(shape, direction, qkv, gradient, launch)?
        {
            self.count_flops(shape.product_flops() * if direction == Forward { 2 } else { 5 });
            return Ok(Some(result));
        }
        let reason = self.why_not_fused(shape, direction)?.unwrap_or_default();
        self.runtime.record(Fallback::new(self.path(), "fused attention", "eager attention", reason)).map(|()| None)
    }

    fn why_not_fused(&self, shape: AttentionShape, direction: Direction) -> Result<Option<String>> {
        if let Some(reason) = self.state.why_banned(None, shape.precision) {
            return Ok(Some(reason));
        }
        let (state, longest) = (&self.runtime.0, if self.backend().gpu().is_some() { 384 } else { 32 });
        let tokens = if shape.tokens > longest + 64 { longest + shape.tokens % 64 } else { shape.tokens };
        let job = Job::Attention {
            shape: AttentionShape { batch: 1, tokens, heads: shape.heads.min(2), ..shape },
            backward: direction == Backward,
            symptom: self.symptom(None, shape.precision, shape.tokens.max(shape.head_dim), false),
            seed: 0,
        };
        Ok(state
            .ladder
            .verdict(&state.prober, job.clone(), || job)?
            .err()
            .map(|cause| format!("the probe of {shape} found {cause}")))
    }

    fn attempt_fused(
        &self,
        shape: AttentionShape,
        direction: Direction,
        qkv: &Tensor,
        gradient: Option<&Tensor>,
        launch: impl FnOnce() -> Result<(Tensor, Attended)>,
    ) -> Result<Attempt<(Tensor, Attended)>> {
        let (backend, passes, precision) = (self.backend(), &self.runtime.0.passes, shape.precision);
        let symptom = self.symptom(None, precision, shape.tokens.max(shape.head_dim), true);
        let ban = |reason: String| {
            self.state.ban(Ban { route: None, precision, reason });
            passes.ask_for_redo();
            Ok(Attempt::RouteFailed)
        };
        let (result, attended) =
            match launch().and_then(|made| Symptom::strike(symptom, backend, &made.0).map(|()| made)) {
                Err(error) if error.kind() == ErrorKind::Failed => return ban(format!("it failed with {error}")),
                made => made?,
            };
        let check = |flag: &FaultFlag, label| {
            backend.spot_check_attention(
                &attended,
                gradient.map(|gradient| [gradient, &result]),
                passes.next_seed(),
                flag,
                label,
            )
        };
        match passes.watch() {
            Watch::Off => {}
            Watch::Deferred(flag) => check(&flag, passes.label(self, None, precision))?,
            Watch::Careful if !self.largest(&result)?.is_finite() => {
                let inputs = self.largest(qkv)?.max(gradient.map_or(Ok(0.0), |gradient| self.largest(gradient))?);
                // Scores overflow f32 from inputs this large, and only a gradient can outgrow its inputs in f16.
                if inputs > 1e17 {
                    return Err(self.out_of_range("input", direction));
                } else if precision == Precision::F16 && direction == Backward {
                    return Err(self.out_of_range("gradient", direction));
                }
                return ban("it gave non-finite values where the true result is finite, so the kernel is faulty".into());
            }
            Watch::Careful => {
                let flag = FaultFlag::new(backend)?;
                check(&flag, 0)?;
                if flag.read(backend)?.is_some() {
                    passes.note_silent_fault();
                    passes.ask_for_redo();
                    self.ban_for_wrong_values(None, precision);
                    return Ok(Attempt::RouteFailed);
                }
            }
        }
        Ok(Attempt::Done((result, attended)))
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
