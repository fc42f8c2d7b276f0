//! The largest of each 2 by 2 cells. An odd last row and column are dropped.

use candle_core::Tensor;

use super::{Window, launch};
use crate::backend::Engine;
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

/// The rows that pooled cell `cell` is taken from.
#[inline(always)]
fn corners(cell: usize, side: usize) -> [usize; 4] {
    let half = side / 2;
    let first = (cell / half / half * side + cell / half % half * 2) * side + cell % half * 2;
    [first, first + 1, first + side, first + side + 1]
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

fn pooled_rows(rows: usize, side: usize) -> Result<usize> {
    Window::square(side, 1).check(rows).map(|()| rows / side / side * (side / 2).pow(2))
}

impl Backend {
    /// Halves the square grids of `x`, in its type.
    pub fn max_pool(&self, x: &Tensor, side: usize) -> Result<Tensor> {
        let (rows, channels) = x.dims2()?;
        let cells = pooled_rows(rows, side)?;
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
                            choose(x, corners(cell, side), &mut best, &mut chosen, &mut values);
                            pooled.write(cell * channels, &best);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                gpu.launch(&launch("max_pool", [pooled, x], channels, &[]), &[&x, &pooled, &side, &channels])?
            }
        }
        Ok(output)
    }

    /// Adds the gradient of `x` in [`Self::max_pool`] to `total`, which has the shape of `x`.
    pub fn max_pool_backward(&self, gradient: &Tensor, x: &Tensor, side: usize, total: &Tensor) -> Result<()> {
        let (rows, channels) = x.dims2()?;
        let cells = pooled_rows(rows, side)?;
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
                            choose(x, corners(cell, side), &mut grads, &mut chosen, &mut values);
                            gradient.read(cell * channels, &mut grads);
                            for (corner, row) in (0..).zip(corners(cell, side)) {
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
                &[&gradient, &x, &total, &side, &channels],
            ),
        }
    }
}
