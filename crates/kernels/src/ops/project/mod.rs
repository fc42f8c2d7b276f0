//! A language model's linear layers, straight from the stored weights.
//!
//! With few tokens the time goes to reading the weights, so nothing else may cost a pass or a launch: the norm before
//! a layer, and the gate or the residual after it, are part of the product. Hopper's kernel for 16-bit weights leaves
//! the norm a launch of its own, and fetches weights during it.

mod batched;
mod columns;
pub(crate) mod cpu;
#[cfg(target_arch = "x86_64")]
mod integers;
pub(crate) mod reference;
mod tensor_cores;
mod tiled;

use std::fmt;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

pub use reference::probe_projection;
pub(crate) use tiled::tallest_tile;

use crate::backend::Engine;
use crate::flag::FaultFlag;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::decoder::RmsNorm;
use crate::ops::matrix::{Format, Matrix, Raw};
use crate::precision::TF32_ERROR;
use crate::{Backend, Error, Precision, Result};

const PLAIN: Source = cuda_source!("plain.cu");
/// Tokens in one tile of the tensor-core kernel, and the most that the plain kernel takes.
const TOKEN_TILE: usize = 8;
/// Columns that a warp multiplies at once.
const UNIT: usize = 64;

/// `y = x weightsᵀ`, with what comes before and after.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    /// `[tokens, k]`, in `precision`, or in f32 with a norm.
    pub x: &'a Tensor,
    /// Applied to `x` first. [`Backend::projects`] says when it may be given.
    pub norm: Option<RmsNorm<'a>>,
    /// `[n, k]`.
    pub weights: &'a Matrix,
    /// Weights of the same shape and format. With them the result is `silu(x weightsᵀ) * x upᵀ`.
    pub up: Option<&'a Matrix>,
    /// An f32 `[tokens, n]` to add to the result.
    pub residual: Option<&'a Tensor>,
    /// `[tokens, n]`, which may be some columns of a wider matrix.
    pub y: &'a Tensor,
    /// Gets the f32 `[1 or 2, tokens, n]` from before the gate, the residual and the rounding, for a checksum.
    pub products: Option<&'a Tensor>,
    /// The type that the operands are rounded to, at most.
    pub precision: Precision,
    /// Whether a GPU may take f32 as TF32.
    pub tf32: bool,
}

/// Everything about a [`Projection`] that decides which code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProjectionShape {
    /// Rows of the input.
    pub tokens: usize,
    /// Rows of the weights.
    pub n: usize,
    /// The inner dimension.
    pub k: usize,
    pub(crate) format: Format,
    pub(crate) precision: Precision,
    pub(crate) tf32: bool,
    pub(crate) output: Precision,
    pub(crate) norm: bool,
    pub(crate) gated: bool,
    pub(crate) residual: bool,
}

impl Projection<'_> {
    /// Its sizes, types and options.
    pub fn shape(&self) -> Result<ProjectionShape> {
        let [n, k] = self.weights.shape();
        Ok(ProjectionShape {
            tokens: self.y.dims2()?.0,
            n,
            k,
            format: self.weights.format(),
            precision: self.precision,
            // Weights that are stored in f32 have no kernel for it.
            tf32: self.tf32 && self.precision == Precision::F32 && self.weights.format() != Precision::F32.into(),
            output: Precision::of(self.y)?,
            norm: self.norm.is_some(),
            gated: self.up.is_some(),
            residual: self.residual.is_some(),
        })
    }
}

impl ProjectionShape {
    /// Floating-point operations.
    pub fn flops(&self) -> u64 {
        [2 * self.matrices(), self.tokens, self.n, self.k].iter().map(|factor| *factor as u64).product()
    }

    /// The matrices of weights: two with a gate.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.gated)
    }

    /// The same with so many tokens and rows.
    pub(crate) fn resized(self, tokens: usize, n: usize) -> Self {
        Self { tokens, n, ..self }
    }

    pub(crate) fn suits_tensor_cores(&self, gpu: &Gpu) -> bool {
        gpu.info().has_bf16() && (self.precision != Precision::F32 || self.tf32) && self.k.is_multiple_of(UNIT)
    }

    /// Whether a GPU multiplies the weights as they are stored.
    fn has_native_weights(&self) -> bool {
        self.format == self.precision.into() || (self.tf32 && self.format.precision().is_some())
    }

    /// The relative error that rounding the weights, and TF32, add to a term.
    pub(crate) fn operand_error(&self, on_gpu: bool) -> f64 {
        let exact_weights = !on_gpu || self.has_native_weights() || self.format == Format::Int8;
        let [input, weights] = if self.tf32 { [TF32_ERROR; 2] } else { [0.0, self.precision.roundoff()] };
        if exact_weights { input } else { input + weights }
    }
}

impl fmt::Display for ProjectionShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}x{}x{} with {} weights", self.precision, self.tokens, self.n, self.k, self.format)
    }
}

/// A [`Projection`] whose shapes and types agree. Its twin is in `operands.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Operands<'a> {
    x: Buffer<'a>,
    gain: Buffer<'a>,
    residual: Buffer<'a>,
    y: Buffer<'a>,
    products: Buffer<'a>,
    /// The same matrix twice, unless there is a gate.
    weights: [Raw<'a>; 2],
    tokens: usize,
    /// The distance between rows of `y`.
    pitch: usize,
    gated: usize,
    eps: f64,
}

twin!(layout_is_cudas: struct Operands as Operands in "operands.cuh" {
    x, gain, residual, y, products, weights, tokens, pitch, gated, eps
});

impl Argument for Operands<'_> {}

impl Operands<'_> {
    /// How many outputs in a row have the same input, of `k` values.
    fn fan_out(&self, k: usize) -> usize {
        self.tokens * k / self.x.len
    }
}

impl Backend {
    /// Whether [`Self::project`] takes `shape`. With more tokens, a GPU's matrix library is faster.
    pub fn projects(&self, shape: &ProjectionShape) -> bool {
        if let Some(gpu) = self.gpu().filter(|gpu| shape.suits_batches(gpu)) {
            return shape.fits_a_batch(gpu);
        }
        let tensor_cores = self.gpu().is_some_and(|gpu| shape.suits_tensor_cores(gpu));
        let in_tiles = self.gpu().is_some_and(|gpu| shape.suits_tiles(gpu));
        if shape.norm {
            // The input is rounded before it is scaled, which needs the range of bf16.
            return tensor_cores && !in_tiles && shape.precision != Precision::F16 && shape.stages_input();
        }
        if in_tiles {
            return shape.tokens <= tiled::MAX_TOKENS;
        }
        let beats_library = tensor_cores && shape.format != shape.precision.into();
        self.gpu().is_none() || shape.tokens <= TOKEN_TILE * if beats_library { 4 } else { 1 }
    }

    /// Whether the checksum of `shape` is taken from its [`Projection::products`], and not from its result.
    pub fn keeps_products(&self, shape: &ProjectionShape) -> bool {
        let is_plain = !shape.gated && !shape.residual && shape.output == Precision::F32;
        !is_plain && !self.is_large_batch(shape)
    }

    fn is_large_batch(&self, shape: &ProjectionShape) -> bool {
        self.gpu().is_some_and(|gpu| shape.suits_batches(gpu)) && shape.tokens > batched::MAX_KEPT_TOKENS
    }

    /// A shape that runs the same code as `shape`, and stands for all that have more tokens or rows.
    pub fn projection_to_probe(&self, shape: ProjectionShape) -> ProjectionShape {
        let [tokens, rows] = match self.gpu() {
            Some(gpu) if shape.suits_batches(gpu) => return shape.batch_to_probe(gpu),
            Some(gpu) if shape.suits_tiles(gpu) => [128, tiled::rows_past_a_wave(gpu)],
            Some(_) => [32, 8192],
            None => [64, 64],
        };
        shape.resized(shape.tokens.next_power_of_two().min(tokens), shape.n.min(rows + shape.n % 16))
    }

    /// `fan_out` rows of `y` in a row have the same row of `x`.
    pub(crate) fn projection_operands<'a>(&self, projection: Projection<'a>, fan_out: usize) -> Result<Operands<'a>> {
        let Projection { x, norm, weights, up, residual, y, .. } = projection;
        let (ProjectionShape { tokens, n, k, .. }, y) = (projection.shape()?, self.view(y)?);
        let (up, x) = (up.unwrap_or(weights), self.optional(Some(x), tokens / fan_out * k)?);
        let gain = self.optional_f32(norm.map(|norm| norm.gain), k)?;
        let aligned = self.gpu().is_none() || !k.is_multiple_of(8) || x.allows_lanes(8) && gain.allows_lanes(4);
        if (up.shape(), up.format(), y.dims) != ([n, k], weights.format(), [1, 1, tokens, n])
            || y.is_transposed()
            || !aligned
        {
            return Err(Error::input(format!("the operands of {} do not agree", projection.shape()?)));
        }
        Ok(Operands {
            x,
            gain,
            residual: self.optional_f32(residual, tokens * n)?,
            y: y.buffer,
            products: self
                .optional_f32(projection.products, (1 + usize::from(projection.up.is_some())) * tokens * n)?,
            weights: [self.raw(weights)?, self.raw(up)?],
            tokens,
            pitch: y.strides[2],
            gated: projection.up.is_some().into(),
            eps: norm.map_or(0.0, |norm| norm.eps.into()),
        })
    }

    /// Raises `flag` with `label` if any output of `projection` is wrong. With a gate, it must have kept its `products`.
    pub fn checksum_projection(&self, projection: Projection, flag: &FaultFlag, label: usize) -> Result<()> {
        self.checksum_layer(projection, projection.shape()?.operand_error(self.gpu().is_some()), flag, label)
    }

    /// Computes `projection`, unchecked.
    pub fn project(&self, projection: Projection) -> Result<()> {
        let (shape, operands) = (projection.shape()?, self.projection_operands(projection, 1)?);
        let input = if shape.norm { Precision::F32 } else { shape.precision };
        if !self.projects(&shape) || Precision::of(projection.x)? != input {
            return Err(Error::input(format!("the direct kernels cannot compute {shape} on these tensors")));
        }
        match &self.engine {
            _ if shape.flops() == 0 => Ok(()),
            Engine::Cpu(simd) => {
                cpu::project(&self.team, *simd, &operands);
                Ok(())
            }
            Engine::Gpu(gpu) if shape.suits_tiles(gpu) => self.launch_tiles(gpu, shape, &operands, None),
            Engine::Gpu(gpu) if shape.suits_batches(gpu) => shape.launch_batch(gpu, &operands),
            Engine::Gpu(gpu) if shape.suits_tensor_cores(gpu) => shape.launch_slabs(gpu, &operands, Buffer::ABSENT),
            Engine::Gpu(gpu) => gpu.launch(&Launch::new(&PLAIN, "project_plainly").warps_for(shape.n), &[&operands]),
        }
    }
}
