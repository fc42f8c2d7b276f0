//! Layer normalisation, fused with the residual addition before it and the cast after it.
//!
//! Statistics are f32, and the variance is taken around the mean: `E[x²] - mean²` cancels badly at an epsilon of 1e-12.

pub(crate) mod reference;

use candle_core::Tensor;

use super::columns::Sink;
use crate::backend::Engine;
use crate::cpu::math::{add_to, dot, sum_of};
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::{Buffer, Element};
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("layer_norm.cu");
/// Rows that a block takes at once, as in the CUDA source.
const FORWARD_ROWS: usize = 4;
const BACKWARD_ROWS: usize = 2;

/// `norm(stream + branch_scale * branch) * weight + bias`, over the rows of a matrix.
#[derive(Clone, Copy)]
pub struct LayerNorm<'a> {
    /// The f32 residual stream.
    pub stream: &'a Tensor,
    /// A branch's output that has not been added to the stream yet.
    pub branch: Option<&'a Tensor>,
    /// An f32 factor for each column of `branch`.
    pub branch_scale: Option<&'a Tensor>,
    /// The f32 gain.
    pub weight: Option<&'a Tensor>,
    /// The f32 offset.
    pub bias: Option<&'a Tensor>,
    /// Added to the variance.
    pub epsilon: f32,
    /// Whether each row's mean is taken off. Without that it is an RMS norm.
    pub centred: bool,
    /// The type of the result.
    pub output: Precision,
}

/// What a norm keeps for its backward pass.
#[derive(Clone, Debug)]
pub struct NormSaved {
    /// The residual stream with the branch added.
    pub stream: Tensor,
    /// The mean and reciprocal standard deviation of each row.
    statistics: Tensor,
    centred: bool,
}

/// The backward pass of [`LayerNorm`], for a branch that was not scaled.
#[derive(Clone, Copy)]
pub struct LayerNormBackward<'a> {
    /// The gradient of the norm's output.
    pub gradient: &'a Tensor,
    /// The f32 gradient that reaches the stream without passing through this norm.
    pub stream_gradient: Option<&'a Tensor>,
    /// From the forward pass.
    pub saved: &'a NormSaved,
    /// The f32 gain.
    pub weight: &'a Tensor,
    /// The type that the branch wants its gradient in.
    pub branch: Precision,
    /// Gets the gain's gradient.
    pub weight_sink: Option<&'a Sink>,
    /// Gets the offset's gradient.
    pub bias_sink: Option<&'a Sink>,
    /// Gets the column sums of the result: the gradient of the branch's last bias.
    pub branch_bias_sink: Option<&'a Sink>,
}

/// A thread holds `LANES` columns, so a block is as wide as a row.
fn launch(kernel: &'static str, [input, output]: [Element; 2], width: usize, buffers: &[Buffer]) -> Result<Launch> {
    let lanes = lanes(4, width, buffers);
    if width > 1024 * lanes {
        return Err(Error::input(format!(
            "a layer norm of width {width} is too wide for the GPU: the limit is 4096, or 1024 if not a multiple of 4"
        )));
    }
    let launch =
        Launch::new(&SOURCE, kernel).element("INPUT", input).element("OUTPUT", output).constant("LANES", lanes);
    Ok(launch.grid(1, width.div_ceil(lanes).next_multiple_of(32)))
}

impl Backend {
    /// Whether the kernels take rows of `width`.
    pub fn fits_layer_norm(&self, width: usize) -> bool {
        self.gpu().is_none() || width <= if width.is_multiple_of(4) { 4096 } else { 1024 }
    }

    /// Returns the normalised rows, and the new stream with what the backward pass needs.
    pub fn layer_norm(&self, norm: LayerNorm) -> Result<(Tensor, NormSaved)> {
        let (rows, width) = norm.stream.dims2()?;
        let output = self.output((rows, width), norm.output)?;
        let saved = NormSaved {
            stream: if norm.branch.is_some() {
                self.output((rows, width), Precision::F32)?
            } else {
                norm.stream.clone()
            },
            statistics: self.output((rows, 2), Precision::F32)?,
            centred: norm.centred,
        };
        let (stream, branch) = (self.f32_buffer(norm.stream, rows * width)?, self.optional(norm.branch, rows * width)?);
        let [scale, weight, bias] =
            [norm.branch_scale, norm.weight, norm.bias].map(|vector| self.optional_f32(vector, width));
        let (scale, weight, bias) = (scale?, weight?, bias?);
        let (sum, y, statistics) = (Buffer::of(&saved.stream)?, Buffer::of(&output)?, Buffer::of(&saved.statistics)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let (scale, weight, bias) =
                    (scale.to_vec_or(1.0, width), weight.to_vec_or(1.0, width), bias.to_vec_or(0.0, width));
                simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let (mut x, mut added) = (vec![0.0; width], vec![0.0; width]);
                        for row in rows {
                            stream.read(row * width, &mut x);
                            if branch.is_present() {
                                branch.read(row * width, &mut added);
                                for ((x, added), scale) in x.iter_mut().zip(&added).zip(&scale) {
                                    *x += added * scale;
                                }
                                sum.write(row * width, &x);
                            }
                            let mean = if norm.centred { sum_of(&x, |x| x) / width as f32 } else { 0.0 };
                            let inverse =
                                1.0 / (sum_of(&x, |x| (x - mean) * (x - mean)) / width as f32 + norm.epsilon).sqrt();
                            for ((x, weight), bias) in x.iter_mut().zip(&weight).zip(&bias) {
                                *x = (*x - mean) * inverse * weight + bias;
                            }
                            y.write(row * width, &x);
                            statistics.write(row * 2, &[mean, inverse]);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let elements = [if branch.is_present() { branch.element } else { y.element }, y.element];
                let launch = launch("layer_norm", elements, width, &[stream, branch, scale, weight, bias])?
                    .constant("CENTRED", norm.centred.into());
                gpu.launch(
                    &launch.blocks(rows.div_ceil(FORWARD_ROWS)),
                    &[&stream, &branch, &scale, &weight, &bias, &sum, &y, &statistics, &rows, &width, &norm.epsilon],
                )?;
            }
        }
        Ok((output, saved))
    }

    /// Returns the stream's gradient in f32, and the same values in the branch's type.
    pub fn layer_norm_backward(&self, norm: LayerNormBackward) -> Result<(Tensor, Tensor)> {
        let (rows, width) = norm.saved.stream.dims2()?;
        let wide = self.output((rows, width), Precision::F32)?;
        let narrow = (norm.branch != Precision::F32).then(|| self.output((rows, width), norm.branch)).transpose()?;
        let gradient = self.optional(Some(norm.gradient), rows * width)?;
        let bypass = self.optional_f32(norm.stream_gradient, rows * width)?;
        let (stream, statistics) =
            (self.f32_buffer(&norm.saved.stream, rows * width)?, self.buffer(&norm.saved.statistics, rows * 2)?);
        let (weight, dx, copy) =
            (self.f32_buffer(norm.weight, width)?, Buffer::of(&wide)?, self.optional(narrow.as_ref(), rows * width)?);
        let sinks = [norm.weight_sink, norm.bias_sink, norm.branch_bias_sink];
        match &self.engine {
            Engine::Cpu(simd) => {
                let weight = weight.to_vec_or(1.0, width);
                let partials = simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let [mut x, mut dy, mut passed, mut weight_sums, mut bias_sums, mut dx_sums] =
                            [(); 6].map(|()| vec![0.0; width]);
                        for row in rows {
                            let (mean, inverse) = (statistics.get(row * 2), statistics.get(row * 2 + 1));
                            stream.read(row * width, &mut x);
                            gradient.read(row * width, &mut dy);
                            add_to(&mut bias_sums, &dy);
                            for (((x, dy), sum), weight) in x.iter_mut().zip(&mut dy).zip(&mut weight_sums).zip(&weight)
                            {
                                *x = (*x - mean) * inverse;
                                *sum += *dy * *x;
                                *dy *= weight;
                            }
                            let offset = if norm.saved.centred { sum_of(&dy, |dy| dy) / width as f32 } else { 0.0 };
                            let tilt = dot(&dy, &x) / width as f32;
                            if bypass.is_present() {
                                bypass.read(row * width, &mut passed);
                            }
                            for ((dy, x), passed) in dy.iter_mut().zip(&x).zip(&passed) {
                                *dy = (*dy - offset - x * tilt) * inverse + passed;
                            }
                            add_to(&mut dx_sums, &dy);
                            dx.write(row * width, &dy);
                            if copy.is_present() {
                                copy.write(row * width, &dy);
                            }
                        }
                        [weight_sums, bias_sums, dx_sums].concat()
                    },
                );
                self.finish_on_cpu(&partials, width, &sinks)?;
            }
            Engine::Gpu(gpu) => {
                let elements = [gradient.element, if copy.is_present() { copy.element } else { gradient.element }];
                let launch = launch("layer_norm_backward", elements, width, &[gradient, bypass, stream, weight])?
                    .constant("CENTRED", norm.saved.centred.into());
                let blocks = gpu.resident_blocks(&launch)?.min(rows.div_ceil(BACKWARD_ROWS));
                let partials = self.output((blocks, 3 * width), Precision::F32)?;
                gpu.launch(
                    &launch.blocks(blocks),
                    &[
                        &gradient,
                        &bypass,
                        &stream,
                        &statistics,
                        &weight,
                        &dx,
                        &copy,
                        &Buffer::of(&partials)?,
                        &rows,
                        &width,
                    ],
                )?;
                self.finish_on_gpu(gpu, &partials, width, &sinks)?;
            }
        }
        Ok((wide.clone(), narrow.unwrap_or(wide)))
    }
}
