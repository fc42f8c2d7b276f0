//! The largest of each 2 by 2 cells. An odd last row and column are dropped.

use candle_core::Tensor;

use super::{Window, launch};
use crate::backend::Engine;
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

/// The rows that pooled cell `cell` is taken from.
#[inline(always)]
fn corners(cell: usize, [height, width]: [usize; 2]) -> [usize; 4] {
    let (line, column) = (cell / (width / 2), cell % (width / 2));
    let first = (line / (height / 2) * height + line % (height / 2) * 2) * width + column * 2;
    [first, first + 1, first + width, first + width + 1]
}

/// Fills `best` with each channel's largest value and `chosen` with its corner: the first on a tie, and any NaN.
#[inline(always)]
fn choose(x: Buffer, corners: [usize; 4], best: &mut [f32], chosen: &mut [u32], values: &mut [f32]) {
    best.fill(f32::NEG_INFINITY);
    chosen.fill(0);
    for (corner, row) in (0..).zip(corners) {
        x.read(row * values.len(), values);
        for ((best, chosen), value) in best.iter_mut().zip(&mut *chosen).zip(&*values) {
            (*best, *chosen) = if *value > *best || value.is_nan() { (*value, corner) } else { (*best, *chosen) };
        }
    }
}

fn pooled_rows(rows: usize, grid @ [height, width]: [usize; 2]) -> Result<usize> {
    Window::square(grid, 1).check(rows).map(|()| rows / height / width * (height / 2) * (width / 2))
}

impl Backend {
    /// Halves the grids of `x`, of this height and width, in its type.
    pub fn max_pool(&self, x: &Tensor, grid: [usize; 2]) -> Result<Tensor> {
        let (rows, channels) = x.dims2()?;
        let cells = pooled_rows(rows, grid)?;
        let output = self.output((cells, channels), Precision::of(x)?)?;
        let (x, pooled) = (self.buffer(x, rows * channels)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    cells,
                    4 * channels,
                    #[inline(always)]
                    |cells| {
                        let ([mut best, mut values], mut chosen) =
                            ([(); 2].map(|()| vec![0.0; channels]), vec![0; channels]);
                        for cell in cells {
                            choose(x, corners(cell, grid), &mut best, &mut chosen, &mut values);
                            pooled.write(cell * channels, &best);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => gpu.launch(
                &launch("max_pool", [pooled, x], channels, &[]),
                &[&x, &pooled, &grid[0], &grid[1], &channels],
            )?,
        }
        Ok(output)
    }

    /// Adds the gradient of `x` in [`Self::max_pool`] to `total`, which has the shape of `x`.
    pub fn max_pool_backward(&self, gradient: &Tensor, x: &Tensor, grid: [usize; 2], total: &Tensor) -> Result<()> {
        let (rows, channels) = x.dims2()?;
        let cells = pooled_rows(rows, grid)?;
        let gradient = self.optional(Some(gradient), cells * channels)?;
        let (x, total) = (self.optional(Some(x), rows * channels)?, self.optional(Some(total), rows * channels)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    cells,
                    4 * channels,
                    #[inline(always)]
                    |cells| {
                        let ([mut grads, mut values], mut chosen) =
                            ([(); 2].map(|()| vec![0.0; channels]), vec![0; channels]);
                        for cell in cells {
                            choose(x, corners(cell, grid), &mut grads, &mut chosen, &mut values);
                            gradient.read(cell * channels, &mut grads);
                            for (corner, row) in (0..).zip(corners(cell, grid)) {
                                total.read(row * channels, &mut values);
                                for ((value, grad), chosen) in values.iter_mut().zip(&grads).zip(&chosen) {
                                    *value += if *chosen == corner { *grad } else { 0.0 };
                                }
                                total.write(row * channels, &values);
                            }
                        }
                    },
                );
                Ok(())
            }
            Engine::Gpu(gpu) => gpu.launch(
                &launch("max_pool_backward", [gradient, x], channels, &[total]),
                &[&gradient, &x, &total, &grid[0], &grid[1], &channels],
            ),
        }
    }
}
