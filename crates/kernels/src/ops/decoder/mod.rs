//! The small steps between a language model's products.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::cpu::math::{dot, exp};
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result, Simd};

const SOURCE: Source = cuda_source!("decoder.cu");

/// Divides a row by its root mean square and multiplies it by a gain, in f32.
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    /// One f32 for each column.
    pub gain: &'a Tensor,
    /// Added to the mean square.
    pub eps: f32,
}

#[inline(always)]
pub(crate) fn normalise(values: &mut [f32], gains: &[f32], eps: f32) {
    let scale = 1.0 / (dot(values, values) / values.len() as f32 + eps).sqrt();
    values.iter_mut().zip(gains).for_each(|(value, gain)| *value = *value * scale * gain);
}

/// Replaces as many of `gates` as there are `ups` with `silu(gate) * up`.
#[inline(always)]
pub(crate) fn gate(gates: &mut [f32], ups: &[f32]) {
    gates.iter_mut().zip(ups).for_each(|(gate, up)| *gate = *gate / (1.0 + exp(-*gate)) * up);
}

fn kernel(name: &'static str, [input, output]: [Buffer; 2], lanes: usize) -> Launch {
    Launch::new(&SOURCE, name)
        .element("INPUT", input.element)
        .element("OUTPUT", output.element)
        .constant("LANES", lanes)
}

impl Backend {
    /// Calls `task` for each row, with two rows of scratch space. It must be an `#[inline(always)]` closure.
    fn each_row(&self, simd: Simd, [rows, width]: [usize; 2], task: impl Fn(usize, &mut [f32], &mut [f32]) + Sync) {
        let grain = TASK_ELEMENTS.div_ceil(width.max(1));
        self.team.run(rows.div_ceil(grain), &|index| {
            let (mut first, mut second) = (vec![0.0; width], vec![0.0; width]);
            for row in index * grain..rows.min((index + 1) * grain) {
                simd.run(
                    #[inline(always)]
                    || task(row, &mut first, &mut second),
                );
            }
        });
    }

    /// The rows of the f32 `x`, normalised.
    pub fn rms_norm(&self, x: &Tensor, norm: RmsNorm, precision: Precision) -> Result<Tensor> {
        let ((rows, width), output) = (x.dims2()?, self.output(x.shape(), precision)?);
        let (x, gain, y) =
            (self.f32_buffer(x, rows * width)?, self.f32_buffer(norm.gain, width)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => self.each_row(
                *simd,
                [rows, width],
                #[inline(always)]
                |row, values, gains| {
                    x.read(row * width, values);
                    gain.read(0, gains);
                    normalise(values, gains, norm.eps);
                    y.write(row * width, values);
                },
            ),
            Engine::Gpu(gpu) => {
                let launch = kernel("rms_norm", [x, y], lanes(4, width, &[x, gain]));
                gpu.launch(&launch.blocks(rows).overlapping(), &[&x, &gain, &y, &norm.eps])?;
            }
        }
        Ok(output)
    }

    /// `silu(gate) * up`, from rows that hold the gates and then the ups.
    pub fn swiglu(&self, both: &Tensor, precision: Precision) -> Result<Tensor> {
        let (rows, width) = both.dims2().map(|(rows, width)| (rows, width / 2))?;
        let output = self.output((rows, width), precision)?;
        let (both, y) = (self.optional(Some(both), 2 * rows * width)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => self.each_row(
                *simd,
                [rows, width],
                #[inline(always)]
                |row, gates, ups| {
                    both.read(2 * row * width, gates);
                    both.read((2 * row + 1) * width, ups);
                    gate(gates, ups);
                    y.write(row * width, gates);
                },
            ),
            Engine::Gpu(gpu) => {
                let lanes = lanes(8, width, &[both]);
                let launch = kernel("swiglu", [both, y], lanes).threads_for(rows * width / lanes);
                gpu.launch(&launch.overlapping(), &[&both, &y, &width])?;
            }
        }
        Ok(output)
    }

    /// `target[rows[i]] += shares[i] * source[i]`, all in f32. The u32 `rows` differ, and one past the end is skipped.
    pub fn add_rows(&self, target: &Tensor, source: &Tensor, rows: &Tensor, shares: &Tensor) -> Result<()> {
        let ((count, width), (height, target_width)) = (source.dims2()?, target.dims2()?);
        if width != target_width {
            return Err(Error::input(format!("cannot add rows of {width} values to rows of {target_width}")));
        }
        let (target, source) = (self.f32_buffer(target, height * width)?, self.f32_buffer(source, count * width)?);
        let (rows, shares) = (self.indices(rows, count)?, self.f32_buffer(shares, count)?);
        match &self.engine {
            Engine::Cpu(simd) => self.each_row(
                *simd,
                [count, width],
                #[inline(always)]
                |index, sums, values| {
                    let (row, share) = (rows.index(index), shares.get(index));
                    if row < height {
                        target.read(row * width, sums);
                        source.read(index * width, values);
                        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += share * *value);
                        target.write(row * width, sums);
                    }
                },
            ),
            Engine::Gpu(gpu) => {
                let lanes = lanes(4, width, &[target, source]);
                let launch = kernel("add_rows", [source, target], lanes);
                gpu.launch(&launch.threads_for(count * width / lanes), &[&target, &source, &rows, &shares, &width])?;
            }
        }
        Ok(())
    }
}
