//! Normalisation over the tokens of one sequence and a group of channels, fused with the leaky ReLU after it.
//!
//! Sequences never mix, so a result does not depend on the batch or on how it is shared among ranks.

pub(crate) mod reference;

use candle_core::Tensor;

use super::columns::Sink;
use crate::backend::Engine;
use crate::cpu::math::add_to;
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("token_norm.cu");
const THREADS: usize = 256;
/// The slope below zero. The CUDA source has the same.
const LEAK: f32 = 0.2;

/// `leaky_relu(norm(x) * weight + bias)`.
#[derive(Clone, Copy)]
pub struct TokenNorm<'a> {
    /// A row for each token.
    pub x: &'a Tensor,
    /// The tokens in a sequence.
    pub tokens: usize,
    /// How many neighbouring channels share their statistics: 1 to 32.
    pub group: usize,
    /// The f32 gain.
    pub weight: &'a Tensor,
    /// The f32 offset.
    pub bias: &'a Tensor,
    /// Added to the variance.
    pub epsilon: f32,
}

/// A [`TokenNorm`] whose shapes agree.
struct Operands<'a> {
    x: Buffer<'a>,
    weight: Buffer<'a>,
    bias: Buffer<'a>,
    sequences: usize,
    tokens: usize,
    width: usize,
    group: usize,
    epsilon: f32,
}

impl Operands<'_> {
    /// A block takes as many whole groups of one sequence as fit 32 channels. `other` is the second input, if there is one.
    fn launch(&self, kernel: &'static str, other: Buffer, output: Buffer) -> Launch {
        let span = 32 / self.group * self.group;
        Launch::new(&SOURCE, kernel)
            .element("INPUT", self.x.element)
            .element("OTHER", if other.is_present() { other.element } else { self.x.element })
            .element("OUTPUT", output.element)
            .constant("LANES", lanes(8, self.width | span, &[self.x, other, self.weight, self.bias]))
            .grid(self.sequences * self.width.div_ceil(span), THREADS)
    }

    /// The sum of each column.
    #[inline(always)]
    fn sums(&self, values: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0; self.width];
        for block in values.chunks(32 * self.width) {
            let mut partial = vec![0.0; self.width];
            block.chunks(self.width).for_each(|row| add_to(&mut partial, row));
            add_to(&mut sums, &partial);
        }
        sums
    }

    /// For each channel, the mean over its group of what has these column `sums`.
    #[inline(always)]
    fn means(&self, sums: &[f32]) -> Vec<f32> {
        let mean = |group: &[f32]| group.iter().sum::<f32>() / (self.group * self.tokens) as f32;
        sums.chunks(self.group).flat_map(|group| std::iter::repeat_n(mean(group), self.group)).collect()
    }

    /// Replaces each value with `change(value, its index, its channel)`.
    #[inline(always)]
    fn update(&self, values: &mut [f32], change: impl Fn(f32, usize, usize) -> f32) {
        for (row, values) in values.chunks_mut(self.width).enumerate() {
            for (channel, value) in values.iter_mut().enumerate() {
                *value = change(*value, row * self.width + channel, channel);
            }
        }
    }

    /// One sequence, normalised, and the reciprocal deviation of each channel.
    #[inline(always)]
    fn normalised(&self, sequence: usize) -> (Vec<f32>, Vec<f32>) {
        let mut x = vec![0.0; self.tokens * self.width];
        self.x.read(sequence * x.len(), &mut x);
        let means = self.means(&self.sums(&x));
        self.update(&mut x, |x, _, channel| x - means[channel]);
        let variances = self.means(&self.sums(&x.iter().map(|x| x * x).collect::<Vec<_>>()));
        let inverses: Vec<f32> = variances.iter().map(|variance| 1.0 / (variance + self.epsilon).sqrt()).collect();
        self.update(&mut x, |x, _, channel| x * inverses[channel]);
        (x, inverses)
    }
}

impl Backend {
    fn token_norm_operands<'a>(&self, norm: TokenNorm<'a>) -> Result<Operands<'a>> {
        let (TokenNorm { tokens, group, epsilon, .. }, (rows, width)) = (norm, norm.x.dims2()?);
        if tokens == 0 || !rows.is_multiple_of(tokens) || !(1..=32).contains(&group) || !width.is_multiple_of(group) {
            return Err(Error::input(format!(
                "cannot normalise {rows} by {width} values over {tokens} tokens and groups of {group} channels"
            )));
        }
        let (weight, bias) = (self.f32_buffer(norm.weight, width)?, self.f32_buffer(norm.bias, width)?);
        let x = self.optional(Some(norm.x), rows * width)?;
        Ok(Operands { x, weight, bias, sequences: rows / tokens, tokens, width, group, epsilon })
    }

    /// The result of `norm`, plus `skip`.
    pub fn token_norm(&self, norm: TokenNorm, skip: Option<&Tensor>, precision: Precision) -> Result<Tensor> {
        let operands @ Operands { x, weight, bias, tokens, width, group, epsilon, .. } =
            self.token_norm_operands(norm)?;
        let output = self.output(norm.x.shape(), precision)?;
        let (skip, y) = (self.optional(skip, x.len)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let (weight, bias) = (weight.to_vec_or(1.0, width), bias.to_vec_or(0.0, width));
                simd.map(
                    operands.sequences,
                    1,
                    #[inline(always)]
                    |sequences| {
                        let (start, mut skipped) = (sequences.start * tokens * width, vec![0.0; tokens * width]);
                        let (mut values, _) = operands.normalised(sequences.start);
                        if skip.is_present() {
                            skip.read(start, &mut skipped);
                        }
                        operands.update(&mut values, |x, index, channel| {
                            let value = x * weight[channel] + bias[channel];
                            skipped[index] + if value > 0.0 { value } else { LEAK * value }
                        });
                        y.write(start, &values);
                    },
                );
            }
            Engine::Gpu(gpu) => gpu.launch(
                &operands.launch("token_norm", skip, y),
                &[&x, &weight, &bias, &skip, &y, &tokens, &group, &epsilon],
            )?,
        }
        Ok(output)
    }

    /// The gradient of `x`. `sinks` get those of the gain, of the offset, and of a bias in `x`.
    pub fn token_norm_backward(
        &self,
        norm: TokenNorm,
        gradient: &Tensor,
        sinks: [Option<&Sink>; 3],
        precision: Precision,
    ) -> Result<Tensor> {
        let operands @ Operands { x, weight, bias, tokens, width, group, epsilon, .. } =
            self.token_norm_operands(norm)?;
        let output = self.output(norm.x.shape(), precision)?;
        let (gradient, dx) = (self.optional(Some(gradient), x.len)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let (weight, bias) = (weight.to_vec_or(1.0, width), bias.to_vec_or(0.0, width));
                let partials = simd.map(
                    operands.sequences,
                    1,
                    #[inline(always)]
                    |sequences| {
                        let (start, mut dy) = (sequences.start * tokens * width, vec![0.0; tokens * width]);
                        let (x, inverses) = operands.normalised(sequences.start);
                        gradient.read(start, &mut dy);
                        operands.update(&mut dy, |dy, index, channel| {
                            if x[index] * weight[channel] + bias[channel] > 0.0 { dy } else { LEAK * dy }
                        });
                        let products: Vec<f32> = dy.iter().zip(&x).map(|(dy, x)| dy * x).collect();
                        let sums = [operands.sums(&products), operands.sums(&dy)];
                        let [tilts, offsets] = sums.each_ref().map(|sums| {
                            operands.means(&sums.iter().zip(&weight).map(|(sum, gain)| sum * gain).collect::<Vec<_>>())
                        });
                        operands.update(&mut dy, |dy, index, channel| {
                            (dy * weight[channel] - offsets[channel] - x[index] * tilts[channel]) * inverses[channel]
                        });
                        dx.write(start, &dy);
                        [sums.concat(), operands.sums(&dy)].concat()
                    },
                );
                self.finish_on_cpu(&partials, width, &sinks)?;
            }
            Engine::Gpu(gpu) => {
                let partials = self.output((operands.sequences, 3 * width), Precision::F32)?;
                gpu.launch(
                    &operands.launch("token_norm_backward", gradient, dx),
                    &[&x, &weight, &bias, &gradient, &dx, &Buffer::of(&partials)?, &tokens, &group, &epsilon],
                )?;
                self.finish_on_gpu(gpu, &partials, width, &sinks)?;
            }
        }
        Ok(output)
    }
}
