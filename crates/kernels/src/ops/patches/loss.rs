use candle_core::Tensor;

use super::{SOURCE, per_channel};
use crate::backend::Engine;
use crate::cpu::math::sum_of;
use crate::gpu::Launch;
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

/// How far a predicted value is from its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    /// The absolute difference.
    Absolute,
    /// The squared difference.
    Squared,
}

/// The mean distance in each row of two f32 matrices of `[y, x, channel]` patches.
#[derive(Clone, Copy)]
pub struct PatchLoss<'a> {
    /// The model's output.
    pub prediction: &'a Tensor,
    /// What it should be.
    pub target: &'a Tensor,
    /// Whether to standardise each target row first, with its unbiased variance plus 1e-6.
    pub standardise: bool,
    /// The distance.
    pub distance: Distance,
    /// A factor on each channel's differences.
    pub channel_scales: &'a [f32],
    /// An f32 factor on each row's loss.
    pub row_weights: Option<&'a Tensor>,
    /// Asks for the gradient of the sum of the losses, times this factor and in this type.
    pub gradient: Option<(f32, Precision)>,
}

impl Backend {
    /// Returns each row's weighted loss in f32, and the prediction's gradient if it was asked for.
    pub fn patch_loss(&self, loss: PatchLoss) -> Result<(Tensor, Option<Tensor>)> {
        let (rows, width) = loss.prediction.dims2()?;
        let losses = self.output(rows, Precision::F32)?;
        let gradient = loss.gradient.map(|(_, precision)| self.output((rows, width), precision)).transpose()?;
        let scale = loss.gradient.map_or(0.0, |(scale, _)| scale);
        let (prediction, target) =
            (self.f32_buffer(loss.prediction, rows * width)?, self.f32_buffer(loss.target, rows * width)?);
        let weights = self.optional_f32(loss.row_weights, rows)?;
        let (results, grads) = (Buffer::of(&losses)?, self.optional(gradient.as_ref(), rows * width)?);
        let squared = loss.distance == Distance::Squared;
        let scales = per_channel(loss.channel_scales)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                let channel_scales: Vec<f32> = loss.channel_scales.iter().copied().cycle().take(width).collect();
                simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let (mut values, mut wanted) = (vec![0.0; width], vec![0.0; width]);
                        for row in rows {
                            prediction.read(row * width, &mut values);
                            target.read(row * width, &mut wanted);
                            let (mut mean, mut inverse) = (0.0, 1.0);
                            if loss.standardise {
                                mean = sum_of(&wanted, |x| x) / width as f32;
                                let variance = sum_of(&wanted, |x| (x - mean) * (x - mean)) / (width.max(2) - 1) as f32;
                                inverse = 1.0 / (variance + 1e-6).sqrt();
                            }
                            for ((value, wanted), channel) in values.iter_mut().zip(&wanted).zip(&channel_scales) {
                                *value = (*value - (wanted - mean) * inverse) * channel;
                            }
                            let weight = if weights.is_present() { weights.get(row) } else { 1.0 } / width as f32;
                            results.write(row, &[weight * sum_of(&values, |x| if squared { x * x } else { x.abs() })]);
                            if grads.is_present() {
                                for (value, channel) in values.iter_mut().zip(&channel_scales) {
                                    let sign = f32::from(i8::from(*value > 0.0) - i8::from(*value < 0.0));
                                    *value = scale * weight * channel * if squared { 2.0 * *value } else { sign };
                                }
                                grads.write(row * width, &values);
                            }
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let (standardise, squared) = (usize::from(loss.standardise), usize::from(squared));
                gpu.launch(
                    &Launch::new(&SOURCE, "patch_loss").constant("CHANNELS", loss.channel_scales.len()).warps_for(rows),
                    &[
                        &prediction,
                        &target,
                        &weights,
                        &results,
                        &grads,
                        &width,
                        &standardise,
                        &squared,
                        &scales,
                        &scale,
                    ],
                )?;
            }
        }
        Ok((losses, gradient))
    }
}
