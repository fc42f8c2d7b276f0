//! Recomputes a few rows of a real attention call with scalar code.
//!
//! Each of the four results is a weighted sum of rows. The output weighs values by the probabilities, and the query
//! gradient weighs keys by the score gradients. The other two gradients do the same down a column of the scores.

use candle_core::Tensor;

use super::cpu::Head;
use super::{Attended, AttentionShape};
use crate::backend::Engine;
use crate::cpu::math::dot;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::gemm::FaultFlag;
use crate::rng::draw;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("spot_check.cu");
const GPU_SAMPLES: usize = 24;

impl Backend {
    /// Raises `flag` with `label` if a sampled row is wrong: of the output, or with `gradients` of the backward pass
    /// from the first of them to the second.
    pub fn spot_check_attention(
        &self,
        attended: &Attended,
        gradients: Option<[&Tensor; 2]>,
        seed: u64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let shape @ AttentionShape { batch, tokens, heads, head_dim, precision, .. } = attended.shape;
        let (qkv, output) =
            (self.attention_buffer(&attended.qkv, &shape, 3)?, self.attention_buffer(&attended.output, &shape, 1)?);
        let log_sums = self.buffer(&attended.log_sums, batch * heads * tokens)?;
        let (gradient, result) = match gradients {
            Some([gradient, result]) => {
                (self.attention_buffer(gradient, &shape, 1)?, self.attention_buffer(result, &shape, 3)?)
            }
            None => (Buffer::ABSENT, Buffer::ABSENT),
        };
        let visibility = self.visibility_in(attended)?;
        if batch == 0 {
            return Ok(());
        }
        // A weight and the result are each rounded once. The rest is room for the f32 exponential.
        let (of_terms, floor) = (2.5 * self.fused_roundoff(precision) as f32 + 1e-4, precision.underflow() as f32);
        let (limit, scale) = (if precision == Precision::F16 { 6e4 } else { 1e37f32 }, shape.scale());
        match &self.engine {
            Engine::Gpu(gpu) => gpu.launch(
                &Launch::new(&SOURCE, "spot_check_attention").element("ELEMENT", qkv.element).grid(GPU_SAMPLES, 256),
                &[
                    &qkv,
                    &output,
                    &log_sums,
                    &gradient,
                    &result,
                    &flag.buffer()?,
                    &label,
                    &seed,
                    &tokens,
                    &heads,
                    &head_dim,
                    &scale,
                    &of_terms,
                    &floor,
                    &limit,
                    &visibility.padding,
                    &usize::from(visibility.causal),
                ],
            ),
            Engine::Cpu(_) => {
                let drawn = (draw(seed, 0) % (batch * heads * tokens) as u64) as usize;
                // A row of padding may be all zeros, which a faulty kernel gets right too.
                let is_real = |position: &usize| {
                    let token = position % tokens;
                    !visibility.hides(position / tokens / heads, token, token)
                };
                let position = (drawn..log_sums.len).chain(0..drawn).find(is_real).unwrap_or(drawn);
                let (head, own) = (Head { shape, index: position / tokens }, position % tokens);
                let [queries, keys, values] = [0, 1, 2].map(|part| head.read(qkv, 3, part));
                let backward = gradient.is_present().then(|| (head.read(gradient, 1, 0), head.read(output, 1, 0)));
                let row = |token: usize| token * head_dim..(token + 1) * head_dim;
                let magnitude = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a * b).abs()).sum::<f32>();
                for part in if backward.is_some() { 0..3 } else { 0..1 } {
                    let (mut sums, mut tolerances) = (vec![0.0; head_dim], vec![floor; head_dim]);
                    for other in 0..tokens {
                        let (query, key) = if part == 0 { (own, other) } else { (other, own) };
                        if visibility.hides(head.sequence(), query, key) {
                            continue;
                        }
                        let (q, k, v) = (&queries[row(query)], &keys[row(key)], &values[row(key)]);
                        let probability = (scale * dot(q, k) - log_sums.get(head.index * tokens + query)).exp();
                        let relative = of_terms + 4e-6 * scale * magnitude(q, k);
                        let (weight, noise, terms) = match &backward {
                            None => (probability, 0.0, v),
                            Some((grads, _)) if part == 2 => (probability, 0.0, &grads[row(query)]),
                            Some((grads, context)) => {
                                let (grad, context) = (&grads[row(query)], &context[row(query)]);
                                let noise =
                                    4e-6 * scale * probability * (magnitude(grad, v) + magnitude(grad, context));
                                (
                                    scale * probability * (dot(grad, v) - dot(grad, context)),
                                    noise,
                                    if part == 0 { k } else { q },
                                )
                            }
                        };
                        for ((sum, tolerance), term) in sums.iter_mut().zip(&mut tolerances).zip(terms) {
                            *sum += weight * term;
                            *tolerance += (relative * weight.abs() + noise + floor) * term.abs();
                        }
                    }
                    let (got, start) = if backward.is_some() {
                        (result, head.offset(3, part, own))
                    } else {
                        (output, head.offset(1, 0, own))
                    };
                    for (column, (sum, tolerance)) in sums.iter().zip(tolerances).enumerate() {
                        let right = (got.get(start + column) - sum).abs() <= tolerance;
                        if sum.abs() + tolerance < limit && !right {
                            flag.raise(label);
                        }
                    }
                }
                Ok(())
            }
        }
    }
}
