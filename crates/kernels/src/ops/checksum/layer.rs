//! The check of a language model's linear layer, which costs `k + n` operations a token where the layer costs `k n`.

use std::borrow::Cow;

use candle_core::Tensor;

use super::{DEVIATIONS, SEGMENT, Tolerance, signed_sums};
use crate::backend::Engine;
use crate::cpu::math::dot;
use crate::flag::{CheckKind, FaultFlag};
use crate::gpu::twin::twin;
use crate::gpu::{Gpu, Launch, Source, cuda_source, lanes};
use crate::memory::{Buffer, Element};
use crate::ops::decoder::gate;
use crate::ops::project::Projection;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("check_layers.cu");
const BATCHES: Source = cuda_source!("check_batches.cu");
/// The tokens that one of its blocks takes.
const BATCH_TOKENS: usize = 4;
/// Up to here, checks wait for memory and not for their arithmetic.
const FEW_TOKENS: usize = 8;

/// One segment of a [`Projection`]. Its twin is in `layer.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Check<'a> {
    x: Buffer<'a>,
    gain: Buffer<'a>,
    residual: Buffer<'a>,
    y: Buffer<'a>,
    products: Buffer<'a>,
    /// `[2, k]` for the weights, and for `up`. Those of each further expert come `expert_pitch` later.
    sums: [Buffer<'a>; 2],
    /// Each token's expert, if there are any.
    experts: Buffer<'a>,
    expert_pitch: usize,
    /// How many tokens in a row have the same row of `x`.
    fan_out: usize,
    tokens: usize,
    n: usize,
    k: usize,
    /// The distance between rows of `y`.
    pitch: usize,
    /// The segment's outputs.
    first: usize,
    count: usize,
    label: usize,
    normed_as: Element,
    tolerance: Tolerance,
    eps: f32,
    /// What weights that underflow add to the tolerance, for an input of norm 1.
    weight_underflow: f32,
    /// How far an output may be from what its products give.
    output_error: f32,
    output_floor: f32,
}

twin!(layout_is_cudas: struct Check as Check in "layer.cuh" {
    x, gain, residual, y, products, sums, experts, expert_pitch, fan_out, tokens, n, k, pitch, first, count, label,
    normed_as, tolerance, eps, weight_underflow, output_error, output_floor
});

impl Backend {
    /// Raises `flag` with `label` if any output of the computed `layer` is wrong. Rounding its operands gave a term a
    /// relative error of up to `operand_error`.
    ///
    /// A GPU puts that off, to check many layers at once, so none of the tensors may change until the flag has been read.
    pub fn checksum_layer(&self, layer: Projection, operand_error: f64, flag: &FaultFlag, label: usize) -> Result<()> {
        let matrices = [layer.weights].into_iter().chain(layer.up);
        let sums = matrices.map(|weights| self.weight_sums(weights)).collect::<Result<Vec<_>>>()?;
        self.checksum_against(layer, &sums, None, operand_error, flag, label)
    }

    /// The same with the weights' `sums` given. If they are experts', `visits` has each row's expert and their fan-out.
    pub(crate) fn checksum_against(
        &self,
        layer: Projection,
        sums: &[Tensor],
        visits: Option<(&Tensor, usize)>,
        operand_error: f64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let [n, k] = layer.weights.shape();
        let tokens = layer.y.dims2()?.0;
        let (experts, fan_out) = visits.map_or((None, 1), |(experts, fan_out)| (Some(experts), fan_out));
        let y = self.view(layer.y)?;
        let is_checkable =
            (layer.up.is_none() || layer.products.is_some()) && (layer.norm.is_none() || self.gpu().is_some());
        if y.dims != [1, 1, tokens, n] || y.is_transposed() || !is_checkable {
            return Err(Error::input("a checksum was given operands that do not agree"));
        }
        if tokens * k == 0 {
            return Ok(());
        }
        let output = Precision::of(layer.y)?;
        let summed_as = if layer.products.is_some() { Precision::F32 } else { output };
        // On their way to TF32, quantised weights pass through f16.
        let narrowest = if layer.precision == Precision::Bf16 { layer.precision } else { Precision::F16 };
        let underflow = if operand_error > 0.0 { narrowest.underflow() } else { 0.0 };

        let mut checks = Vec::new();
        for (segment, first) in (0..n).step_by(SEGMENT).enumerate() {
            let count = SEGMENT.min(n - first);
            let of_segment = |half: usize| match sums.get(half) {
                Some(sums) => Buffer::of(sums).map(|sums| sums.part(segment * 2 * k, sums.len - segment * 2 * k)),
                None => Ok(Buffer::ABSENT),
            };
            checks.push(Check {
                x: self.optional(Some(layer.x), tokens / fan_out * k)?,
                gain: self.optional_f32(layer.norm.map(|norm| norm.gain), k)?,
                residual: self.optional_f32(layer.residual, tokens * n)?,
                y: y.buffer,
                products: self.optional_f32(layer.products, sums.len() * tokens * n)?,
                sums: [of_segment(0)?, of_segment(1)?],
                experts: experts.map_or(Ok(Buffer::ABSENT), |experts| self.indices(experts, tokens))?,
                expert_pitch: n.div_ceil(SEGMENT) * 2 * k,
                fan_out,
                tokens,
                n,
                k,
                pitch: y.strides[2],
                first,
                count,
                label,
                normed_as: layer.precision.into(),
                tolerance: Tolerance::new(count, k, operand_error, summed_as),
                eps: layer.norm.map_or(0.0, |norm| norm.eps),
                weight_underflow: (DEVIATIONS * underflow * (count as f64).sqrt()) as f32,
                // With room for the exponential.
                output_error: (2.0 * output.roundoff() + 2e-5) as f32,
                output_floor: output.underflow().max(1e-20) as f32,
            });
        }
        match &self.engine {
            Engine::Cpu(simd) => {
                self.team.run(checks.len() * tokens, &|task| {
                    let is_right = simd.run(
                        #[inline(always)]
                        || checks[task / tokens].holds_for(task % tokens),
                    );
                    if !is_right {
                        flag.raise(label);
                    }
                });
                Ok(())
            }
            Engine::Gpu(_) => {
                let optional = [layer.norm.map(|norm| norm.gain), layer.residual, layer.products, experts];
                let tensors = [layer.x, layer.y].into_iter().chain(optional.into_iter().flatten()).chain(sums);
                let kind = if checks.iter().all(Check::is_plain_batch) { CheckKind::Batch } else { CheckKind::Layer };
                // SAFETY: a `Check` has no padding, and points into these tensors only.
                unsafe { flag.put_off(self, kind, &checks, tokens, tensors.cloned().collect()) }
            }
        }
    }
}

/// Runs `count` checks, each of up to `tokens`.
pub(crate) fn launch_layer_checks(gpu: &Gpu, [table, flag]: [Buffer; 2], count: usize, tokens: usize) -> Result<()> {
    let threads = if tokens > FEW_TOKENS { 128 } else { 512 };
    gpu.launch(&Launch::new(&SOURCE, "check_layers").grid(count * tokens, threads), &[&table, &flag, &tokens])
}

/// The same for checks that are each of a plain batch.
pub(crate) fn launch_batch_checks(gpu: &Gpu, [table, flag]: [Buffer; 2], count: usize, tokens: usize) -> Result<()> {
    let blocks_each = tokens.div_ceil(BATCH_TOKENS);
    gpu.launch(&Launch::new(&BATCHES, "check_batches").grid(count * blocks_each, 128), &[&table, &flag, &blocks_each])
}

impl Check<'_> {
    /// Whether `check_batches.cu` takes it.
    fn is_plain_batch(&self) -> bool {
        let has_extras = [self.gain, self.products, self.sums[1], self.experts].iter().any(Buffer::is_present);
        let is_aligned = lanes(8, self.k | self.n | self.pitch, &[self.x, self.y, self.residual, self.sums[0]]) == 8;
        let adds_in_f32 = !self.residual.is_present() || self.y.element == Element::F32;
        self.tokens > FEW_TOKENS && !has_extras && is_aligned && adds_in_f32
    }

    #[inline(always)]
    fn holds_for(&self, token: usize) -> bool {
        let Self { tokens, n, k, first, count, .. } = *self;
        let inputs = self.x.widened(token / self.fan_out * k, k);
        let own = if self.experts.is_present() { self.experts.index(token) * self.expert_pitch } else { 0 };
        let squares: Vec<f32> = inputs.iter().map(|input| input * input).collect();
        let floor = self.tolerance.floor + self.weight_underflow * dot(&inputs, &inputs).sqrt();
        let tolerance = Tolerance { floor, ..self.tolerance };
        let mut expected = Vec::new();
        for sums in self.sums.iter().filter(|sums| sums.is_present()) {
            expected.push([dot(&inputs, &sums.widened(own, k)), dot(&squares, &sums.widened(own + k, k))]);
        }

        let y = self.y.widened(token * self.pitch + first, count);
        let added = if self.residual.is_present() {
            self.residual.widened(token * n + first, count)
        } else {
            vec![0.0; count].into()
        };
        if !self.products.is_present() {
            let [outputs, residual] = [signed_sums(&y), signed_sums(&added)];
            return !tolerance.is_broken_by(expected[0], [outputs[0] - residual[0], outputs[1] + residual[1]]);
        }
        let mut products = [Cow::default(), Cow::default()];
        for (half, expected) in expected.into_iter().enumerate() {
            products[half] = self.products.widened((half * tokens + token) * n + first, count);
            if tolerance.is_broken_by(expected, signed_sums(&products[half])) {
                return false;
            }
        }
        let [mut values, ups] = products;
        if !ups.is_empty() {
            gate(values.to_mut(), &ups);
        }
        let limit = if self.y.element == Element::F16 { 6e4 } else { 1e37 };
        let mut follows = true;
        for ((y, value), added) in y.iter().zip(values.iter()).zip(added.iter()) {
            let size = value.abs() + added.abs();
            let is_near = (y - value - added).abs() <= self.output_error * size + self.output_floor;
            let is_in_range = size < limit;
            follows &= is_near | !is_in_range;
        }
        follows
    }
}
