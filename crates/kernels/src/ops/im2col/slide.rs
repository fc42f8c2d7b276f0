//! Any window over channels-last grids, forward only: unfolded for a convolution, or pooled.

use candle_core::Tensor;

use super::{Axis, SOURCE};
use crate::backend::Engine;
use crate::cpu::math::{add_to, relu};
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

/// What becomes of the cells in a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i64)]
pub enum Reduction {
    /// They lie side by side as `[tap, channel]`, with zeros for the padding.
    Unfold,
    /// Each channel's largest value, or any NaN.
    Max,
    /// Each channel's mean. The padding does not count.
    Mean,
}

twin!(numbers_are_cudas: enum Reduction in "im2col.cu" { Unfold as UNFOLD, Max as MAX, Mean as MEAN });

impl Argument for Reduction {}

/// A window's way over grids that have a row for each cell and a column for each channel.
#[derive(Clone, Copy, Debug)]
pub struct Slide {
    /// Down a grid, and then across it.
    pub axes: [Axis; 2],
    /// What is made of each window.
    pub reduction: Reduction,
    /// Whether the cells first go through ReLU.
    pub rectify: bool,
}

impl Backend {
    /// An f32 row for each window of `x`.
    pub fn slide(&self, x: &Tensor, Slide { axes: [down, across], reduction, rectify }: Slide) -> Result<Tensor> {
        let ((rows, channels), cells) = (x.dims2()?, down.input * across.input);
        if !rows.is_multiple_of(cells) {
            return Err(Error::input(format!("{rows} cells are not grids of {}x{}", down.input, across.input)));
        }
        let (windows, taps) = (rows / cells * down.output * across.output, down.kernel * across.kernel);
        let width = if reduction == Reduction::Unfold { taps * channels } else { channels };
        let output = self.output((windows, width), Precision::F32)?;
        let (x, result) = (self.f32_buffer(x, rows * channels)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    windows,
                    taps * channels,
                    #[inline(always)]
                    |windows| {
                        let (mut row, mut values) = (vec![0.0; width], vec![0.0; channels]);
                        for window in windows {
                            let line = window / across.output;
                            let mut count = 0.0;
                            row.fill(if reduction == Reduction::Max { f32::NEG_INFINITY } else { 0.0 });
                            for tap in 0..taps {
                                let y = down.position(line % down.output, tap / across.kernel);
                                let column = across.position(window % across.output, tap % across.kernel);
                                let (Some(y), Some(column)) = (y, column) else { continue };
                                x.read(
                                    (line / down.output * cells + y * across.input + column) * channels,
                                    &mut values,
                                );
                                if rectify {
                                    values.iter_mut().for_each(|value| *value = relu(*value));
                                }
                                match reduction {
                                    Reduction::Unfold => row[tap * channels..][..channels].copy_from_slice(&values),
                                    Reduction::Max => keep_largest(&mut row, &values),
                                    Reduction::Mean => add_to(&mut row, &values),
                                }
                                count += 1.0;
                            }
                            if reduction == Reduction::Mean {
                                row.iter_mut().for_each(|sum| *sum /= count);
                            }
                            result.write(window * width, &row);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => gpu.launch(
                &Launch::new(&SOURCE, "slide").threads_for(windows * channels),
                &[&x, &result, &windows, &channels, &down, &across, &reduction, &usize::from(rectify)],
            )?,
        }
        Ok(output)
    }
}

#[inline(always)]
fn keep_largest(largest: &mut [f32], values: &[f32]) {
    for (largest, value) in largest.iter_mut().zip(values) {
        *largest = if *value > *largest || value.is_nan() { *value } else { *largest };
    }
}
