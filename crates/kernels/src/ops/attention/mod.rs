//! Fused self-attention, forward and backward. The scores never reach memory.
//!
//! Queries, keys and values are read where the projection left them, in rows of `[3, heads, head_dim]`. Every sum of the
//! backward pass has a fixed order, so gradients are the same on every run. For that most kernels compute the scores twice,
//! once for the queries and once for the keys and values.

mod cpu;
mod launch;
pub(crate) mod reference;
mod spot_check;

use std::fmt;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

pub use reference::probe_attention;

use self::launch::Call;
use crate::backend::Engine;
use crate::memory::Buffer;
use crate::ops::columns::Sink;
use crate::ops::softmax::{Mask, Visibility};
use crate::{Backend, Error, Precision, Result};

/// Rows that a warp owns.
const TILE: usize = 16;

/// The rows that pass through shared memory at once, and the bytes of each: `CHUNK` and `PITCH` in `tiles.cuh`.
pub(crate) fn chunk_and_pitch(head_dim: usize, precision: Precision) -> (usize, usize) {
    let value_bytes = precision.dtype().size_in_bytes();
    (128 / value_bytes, ((head_dim / 8) | 1) * 8 * value_bytes)
}

/// The sizes and type of one attention call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionShape {
    /// Sequences.
    pub batch: usize,
    /// Tokens in each.
    pub tokens: usize,
    /// Heads.
    pub heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The type of the inputs and outputs.
    pub precision: Precision,
    /// Whether a token sees none after it.
    pub causal: bool,
    /// Whether a mask says which tokens are padding.
    pub padded: bool,
}

impl AttentionShape {
    /// The factor on the scores.
    pub fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }

    /// Floating-point operations in one of the products over all scores.
    pub fn product_flops(&self) -> u64 {
        2 * (self.rows() * self.width()) as u64 * self.tokens as u64
    }

    fn rows(&self) -> usize {
        self.batch * self.tokens
    }

    fn width(&self) -> usize {
        self.heads * self.head_dim
    }
}

impl fmt::Display for AttentionShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} attention over {} tokens with {} heads of {}",
            self.precision, self.tokens, self.heads, self.head_dim
        )
    }
}

/// A fused forward pass: its input, and what it made.
#[derive(Clone, Debug)]
pub struct Attended {
    /// The sizes.
    pub shape: AttentionShape,
    /// `[batch * tokens, 3 * heads * head_dim]`.
    pub qkv: Tensor,
    /// `[batch * tokens, heads * head_dim]`.
    pub output: Tensor,
    /// The log of each softmax's denominator, `[batch, heads, tokens]`.
    log_sums: Tensor,
    mask: Mask,
}

/// Partial column sums of the gradient of `qkv`, which reach a parameter only through [`Backend::attention_bias_gradient`].
#[derive(Clone, Debug)]
pub struct BiasSums(Tensor);

impl Backend {
    /// Whether the fused kernels take `shape`. On a GPU they need Ampere's tensor cores, which take f32 as TF32.
    pub fn fuses_attention(&self, shape: &AttentionShape) -> bool {
        let fits = shape.head_dim.is_multiple_of(8) && shape.head_dim <= 128;
        shape.tokens > 0 && shape.width() > 0 && self.gpu().is_none_or(|gpu| gpu.info().has_bf16() && fits)
    }

    fn attention_buffer<'a>(&self, tensor: &'a Tensor, shape: &AttentionShape, parts: usize) -> Result<Buffer<'a>> {
        let buffer = self.buffer(tensor, parts * shape.rows() * shape.width())?;
        if !self.fuses_attention(shape)
            || Precision::of(tensor)? != shape.precision
            || (self.gpu().is_some() && !buffer.allows_lanes(8))
        {
            return Err(Error::input(format!("the fused kernels cannot compute {shape} on these tensors")));
        }
        Ok(buffer)
    }

    fn visibility_in<'a>(&self, attended: &'a Attended) -> Result<Visibility<'a>> {
        let Attended { shape, mask, .. } = attended;
        if (shape.causal, shape.padded) != (mask.causal, mask.padding.is_some()) {
            return Err(Error::input(format!("the mask is not that of {shape}")));
        }
        self.visibility(mask, shape.batch, shape.tokens)
    }

    /// `softmax(q kᵀ / sqrt(head_dim)) v` for every head.
    pub fn attention(&self, qkv: &Tensor, shape: AttentionShape, mask: &Mask) -> Result<Attended> {
        let attended = Attended {
            shape,
            qkv: qkv.clone(),
            output: self.output((shape.rows(), shape.width()), shape.precision)?,
            log_sums: self.output((shape.batch, shape.heads, shape.tokens), Precision::F32)?,
            mask: mask.clone(),
        };
        let visibility = self.visibility_in(&attended)?;
        let (qkv, output, log_sums) =
            (self.attention_buffer(qkv, &shape, 3)?, Buffer::of(&attended.output)?, Buffer::of(&attended.log_sums)?);
        match &self.engine {
            Engine::Cpu(simd) => cpu::forward(*simd, shape, visibility, qkv, output, log_sums),
            Engine::Gpu(gpu) => {
                Call { backend: self, gpu, shape, qkv, output, log_sums, padding: visibility.padding }.forward()?;
            }
        }
        Ok(attended)
    }

    /// The gradient of `qkv` from the `gradient` of the output, and the sums for its bias.
    pub fn attention_backward(&self, attended: &Attended, gradient: &Tensor) -> Result<(Tensor, BiasSums)> {
        let shape @ AttentionShape { batch, tokens, heads, .. } = attended.shape;
        let result = self.output((shape.rows(), 3 * shape.width()), shape.precision)?;
        let (qkv, gradient) =
            (self.attention_buffer(&attended.qkv, &shape, 3)?, self.attention_buffer(gradient, &shape, 1)?);
        let (output, log_sums) = (
            self.attention_buffer(&attended.output, &shape, 1)?,
            self.buffer(&attended.log_sums, batch * heads * tokens)?,
        );
        let target = Buffer::of(&result)?;
        let visibility = self.visibility_in(attended)?;
        let sums = match &self.engine {
            Engine::Cpu(simd) => {
                cpu::backward(*simd, shape, visibility, [qkv, output, log_sums, gradient], target);
                result.clone()
            }
            Engine::Gpu(gpu) => {
                let call = Call { backend: self, gpu, shape, qkv, output, log_sums, padding: visibility.padding };
                call.backward(gradient, target)?
            }
        };
        Ok((result, BiasSums(sums)))
    }

    /// Finishes `sums` into `sink`. It is a step of its own so that a rejected backward pass leaves the sink alone.
    pub fn attention_bias_gradient(&self, BiasSums(sums): &BiasSums, sink: &Sink) -> Result<()> {
        match &self.engine {
            Engine::Cpu(_) => self.column_sums(sums, sink),
            Engine::Gpu(gpu) => self.finish_on_gpu(gpu, sums, sums.dims2()?.1, &[Some(sink)]),
        }
    }
}
