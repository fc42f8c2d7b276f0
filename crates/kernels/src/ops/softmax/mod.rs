//! Softmax for eager attention. Scores are f32, because f16 scores overflow late in training.
//!
//! Rows may be padded to keep the products around them aligned. Only the first `keys` columns are read or written.

mod mask;
pub(crate) mod reference;

use candle_core::{D, Tensor};

pub use self::mask::Mask;
pub(crate) use self::mask::Visibility;
use crate::backend::Engine;
use crate::cpu::math::dot;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("softmax.cu");

fn rows_and_stride(scores: &Tensor, keys: usize) -> Result<(usize, usize)> {
    match scores.dim(D::Minus1)? {
        stride if stride >= keys && keys > 0 => Ok((scores.elem_count() / stride, stride)),
        stride => Err(Error::input(format!("cannot take a softmax over {keys} of {stride} columns"))),
    }
}

impl Backend {
    /// The probabilities of the f32 `scores`, in `precision`.
    pub fn softmax(&self, scores: &Tensor, keys: usize, precision: Precision) -> Result<Tensor> {
        self.masked_softmax(scores, keys, &Mask::default(), precision)
    }

    /// Like [`Self::softmax`], for scores of `[sequences, .., queries, keys]`.
    pub fn masked_softmax(&self, scores: &Tensor, keys: usize, mask: &Mask, precision: Precision) -> Result<Tensor> {
        let (rows, stride) = rows_and_stride(scores, keys)?;
        let output = self.output(scores.shape(), precision)?;
        let (sequences, queries) = match *scores.dims() {
            [sequences, .., queries, _] => (sequences, queries),
            _ => (1, rows),
        };
        let rows_per_sequence = rows / sequences.max(1);
        let visibility = self.visibility(mask, sequences, keys)?;
        let (scores, probabilities) = (self.f32_buffer(scores, rows * stride)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    rows,
                    keys,
                    #[inline(always)]
                    |rows| {
                        let mut values = vec![0.0; keys];
                        for row in rows {
                            scores.read(row * stride, &mut values);
                            visibility.softmax(row / rows_per_sequence, row % queries, &mut values);
                            probabilities.write(row * stride, &values);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                gpu.launch(
                    &Launch::new(&SOURCE, "softmax").warps_for(rows),
                    &[
                        &scores,
                        &probabilities,
                        &rows,
                        &keys,
                        &stride,
                        &visibility.padding,
                        &usize::from(visibility.causal),
                        &queries,
                        &rows_per_sequence,
                    ],
                )?;
            }
        }
        Ok(output)
    }

    /// The gradient of the scores, in the probabilities' type, from the f32 `gradient` of the probabilities.
    pub fn softmax_backward(&self, gradient: &Tensor, probabilities: &Tensor, keys: usize) -> Result<Tensor> {
        let (rows, stride) = rows_and_stride(probabilities, keys)?;
        let output = self.output(probabilities.shape(), Precision::of(probabilities)?)?;
        let (gradient, probabilities) =
            (self.f32_buffer(gradient, rows * stride)?, self.buffer(probabilities, rows * stride)?);
        let result = Buffer::of(&output)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    rows,
                    keys,
                    #[inline(always)]
                    |rows| {
                        let (mut values, mut weights) = (vec![0.0; keys], vec![0.0; keys]);
                        for row in rows {
                            gradient.read(row * stride, &mut values);
                            probabilities.read(row * stride, &mut weights);
                            let mean = dot(&values, &weights);
                            values
                                .iter_mut()
                                .zip(&weights)
                                .for_each(|(value, weight)| *value = (*value - mean) * weight);
                            result.write(row * stride, &values);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let launch = Launch::new(&SOURCE, "softmax_backward").warps_for(rows);
                gpu.launch(&launch, &[&gradient, &probabilities, &result, &rows, &keys, &stride])?;
            }
        }
        Ok(output)
    }
}
