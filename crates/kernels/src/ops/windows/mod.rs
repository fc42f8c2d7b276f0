//! The parts of a convolution that only move data, so that its arithmetic is a plain matrix product at the dispatch.
//!
//! A batch of grids is a matrix with a row for each cell and a column for each channel. ReLU is applied by whatever
//! reads a convolution's output, which saves a pass over it.

mod pool;
pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::math::{add_to, relu};
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("windows.cu");

/// The cells around each cell of a grid. Its twin is in the CUDA source.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Window {
    grid: [usize; 2],
    size: [usize; 2],
    wraps: usize,
}

twin!(layout_is_cudas: struct Window as Window in "windows.cu" { grid as height, size as tall, wraps });

impl Argument for Window {}

impl Window {
    /// `size` by `size` pixels of an image of this height and width that has zeros around it.
    pub fn square(grid: [usize; 2], size: usize) -> Self {
        Self { grid, size: [size; 2], wraps: 0 }
    }

    /// `size` tokens of a sequence whose ends meet.
    pub fn ring(tokens: usize, size: usize) -> Self {
        Self { grid: [1, tokens], size: [1, size], wraps: 1 }
    }

    fn taps(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// The row that `tap` of the window around `row` lies on.
    #[inline(always)]
    fn neighbour(&self, row: usize, tap: usize) -> Option<usize> {
        let ([height, width], [tall, wide]) = (self.grid, self.size);
        let along = |at: usize, step: usize, size: usize, len: usize| match self.wraps {
            0 => (at + step).checked_sub(size / 2).filter(|at| *at < len),
            _ => Some((at + step + len - size / 2) % len),
        };
        let (y, x) = (row / width % height, row % width);
        Some(row - y * width - x + along(y, tap / wide, tall, height)? * width + along(x, tap % wide, wide, width)?)
    }

    fn check(&self, rows: usize) -> Result<()> {
        let fits =
            |axis: usize| self.size[axis] % 2 == 1 && (self.wraps == 0 || self.size[axis] / 2 <= self.grid[axis]);
        let cells = self.grid[0] * self.grid[1];
        match fits(0) && fits(1) && (1..1 << 31).contains(&cells) && rows.is_multiple_of(cells) {
            true => Ok(()),
            false => Err(Error::input(format!(
                "windows of {:?} do not fit {rows} cells in grids of {:?}",
                self.size, self.grid
            ))),
        }
    }
}

/// The backward pass of [`Backend::unfold`].
#[derive(Clone, Copy)]
pub struct Fold<'a> {
    /// The gradient of the unfolded matrix.
    pub gradient: &'a Tensor,
    /// The window that it was unfolded with.
    pub window: Window,
    /// The input, if it went through ReLU.
    pub rectified: Option<&'a Tensor>,
    /// A gradient that reaches the input some other way.
    pub added: Option<&'a Tensor>,
    /// The type of the result.
    pub output: Precision,
}

/// A thread takes `LANES` channels of one cell of `cells`.
fn launch(kernel: &'static str, [cells, other]: [Buffer; 2], channels: usize, rest: &[Buffer]) -> Launch {
    let lanes = lanes(8, channels, &[&[cells, other], rest].concat());
    let launch = Launch::new(&SOURCE, kernel).element("CELLS", cells.element).element("OTHER", other.element);
    launch.constant("LANES", lanes).threads_for(cells.len / lanes)
}

impl Backend {
    /// A row of `[tap, channel]` for each row of `x`, after ReLU if `rectify`.
    pub fn unfold(&self, x: &Tensor, window: Window, rectify: bool, precision: Precision) -> Result<Tensor> {
        let ((rows, channels), taps) = (x.dims2()?, window.taps());
        window.check(rows)?;
        let output = self.output((rows, taps * channels), precision)?;
        let (x, unfolded) = (self.optional(Some(x), rows * channels)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    rows,
                    taps * channels,
                    #[inline(always)]
                    |rows| {
                        let mut values = vec![0.0; taps * channels];
                        for row in rows {
                            for (tap, values) in values.chunks_mut(channels.max(1)).enumerate() {
                                match window.neighbour(row, tap) {
                                    Some(from) => x.read(from * channels, values),
                                    None => values.fill(0.0),
                                }
                            }
                            if rectify {
                                values.iter_mut().for_each(|value| *value = relu(*value));
                            }
                            unfolded.write(row * values.len(), &values);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => gpu.launch(
                &launch("unfold", [x, unfolded], channels, &[]),
                &[&x, &unfolded, &window, &channels, &usize::from(rectify)],
            )?,
        }
        Ok(output)
    }

    /// The gradient of `x` in [`Self::unfold`]. Each cell collects its own terms, so no sum depends on timing.
    pub fn fold(&self, fold: Fold) -> Result<Tensor> {
        let (Fold { window, .. }, (rows, width)) = (fold, fold.gradient.dims2()?);
        window.check(rows)?;
        let (taps, channels) = (window.taps(), width / window.taps());
        let output = self.output((rows, channels), fold.output)?;
        let (gradient, result) = (self.optional(Some(fold.gradient), rows * taps * channels)?, Buffer::of(&output)?);
        let (rectified, added) = (self.optional(fold.rectified, result.len)?, self.optional(fold.added, result.len)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let (mut sums, mut values) = (vec![0.0; channels], vec![0.0; channels]);
                        for row in rows {
                            sums.fill(0.0);
                            for tap in 0..taps {
                                // The cell that sees this one at `tap` lies at the opposite tap.
                                if let Some(from) = window.neighbour(row, taps - 1 - tap) {
                                    gradient.read(from * width + tap * channels, &mut values);
                                    add_to(&mut sums, &values);
                                }
                            }
                            if rectified.is_present() {
                                rectified.read(row * channels, &mut values);
                                for (sum, input) in sums.iter_mut().zip(&values) {
                                    *sum = if *input > 0.0 { *sum } else { 0.0 };
                                }
                            }
                            if added.is_present() {
                                added.read(row * channels, &mut values);
                                add_to(&mut sums, &values);
                            }
                            result.write(row * channels, &sums);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => gpu.launch(
                &launch("fold", [result, gradient], channels, &[rectified, added]),
                &[&gradient, &rectified, &added, &result, &window, &channels],
            )?,
        }
        Ok(output)
    }
}
