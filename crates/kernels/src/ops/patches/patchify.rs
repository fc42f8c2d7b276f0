use candle_core::{DType, Tensor};

use super::SOURCE;
use crate::backend::Engine;
use crate::gpu::Launch;
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

/// Resizes square RGB images, normalises them, and cuts them into one row for each patch.
#[derive(Clone, Copy, Debug)]
pub struct Patchify {
    /// The side to resize to, with PyTorch's bicubic filter. A multiple of `patch`.
    pub size: usize,
    /// The side of a patch.
    pub patch: usize,
    /// Taken off each channel, on a scale of 0 to 1.
    pub mean: [f32; 3],
    /// Then divides each channel.
    pub std: [f32; 3],
    /// Whether a row is `[channel, y, x]`, as a convolution's weights are, rather than `[y, x, channel]`.
    pub channels_first: bool,
    /// The type of the result.
    pub output: Precision,
}

/// The four source positions and weights of `index`, when PyTorch resizes `from` to `to` (a = -0.75, no antialiasing).
pub fn bicubic_taps(index: usize, from: usize, to: usize) -> [(usize, f32); 4] {
    // In integers, so that the fraction is exact.
    let twice = ((2 * index + 1) * from + to) as i64;
    let (floor, fraction) = (twice / (2 * to as i64) - 1, (twice % (2 * to as i64)) as f32 / (2 * to) as f32);
    // Factored, because the expanded cubics cancel.
    let near = |x: f32| (1.0 - x) * (1.0 + x - 1.25 * x * x);
    let far = |x: f32| -0.75 * x * (1.0 - x) * (1.0 - x);
    let weights = [far(fraction), near(fraction), near(1.0 - fraction), far(1.0 - fraction)];
    std::array::from_fn(|tap| ((floor + tap as i64 - 1).clamp(0, from as i64 - 1) as usize, weights[tap]))
}

impl Backend {
    /// Turns u8 `images` of `[batch, side, side, 3]` into `[batch * patches, patch * patch * 3]`.
    pub fn patchify(&self, images: &Tensor, settings: Patchify) -> Result<Tensor> {
        let Patchify { size, patch, mean, std, channels_first, output } = settings;
        let (batch, side) = match *images.dims() {
            [batch, height, width, 3] if height == width && height > 0 && images.dtype() == DType::U8 => {
                (batch, height)
            }
            _ => {
                let found = format!("{} {:?}", images.dtype().as_str(), images.dims());
                return Err(Error::input(format!("expected square u8 images as [batch, side, side, 3], not {found}")));
            }
        };
        if size == 0 || !size.is_multiple_of(patch) {
            return Err(Error::input(format!("an image of {size} pixels cannot be cut into patches of {patch}")));
        }
        let (grid, area) = (size / patch, patch * patch);
        let rows = batch * grid * grid;
        let output = self.output((rows, 3 * area), output)?;
        let (pixels, patches) = (self.buffer(images, batch * side * side * 3)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let taps: Vec<_> = (0..size).map(|index| bicubic_taps(index, side, size)).collect();
                simd.map(
                    batch * grid,
                    1,
                    #[inline(always)]
                    |strips| {
                        let (image, strip) = (strips.start / grid, strips.start % grid);
                        let (mut line, mut source, mut values) =
                            (vec![0.0; 3 * side], vec![0.0; 3 * side], vec![0.0; grid * 3 * area]);
                        for y in 0..patch {
                            line.fill(0.0);
                            for (row, weight) in taps[strip * patch + y] {
                                pixels.read((image * side + row) * 3 * side, &mut source);
                                line.iter_mut().zip(&source).for_each(|(sum, pixel)| *sum += weight * pixel);
                            }
                            for (x, taps) in taps.iter().enumerate() {
                                let (start, pixel) = (x / patch * 3 * area, y * patch + x % patch);
                                for channel in 0..3 {
                                    let value: f32 =
                                        taps.iter().map(|(column, weight)| weight * line[3 * column + channel]).sum();
                                    let place =
                                        if channels_first { channel * area + pixel } else { 3 * pixel + channel };
                                    values[start + place] = (value / 255.0 - mean[channel]) / std[channel];
                                }
                            }
                        }
                        patches.write(strips.start * values.len(), &values);
                    },
                );
            }
            Engine::Gpu(gpu) => gpu.launch(
                &Launch::new(&SOURCE, "patchify").grid(rows, area.next_multiple_of(32).min(256)),
                &[&pixels, &patches, &side, &size, &patch, &usize::from(channels_first), &mean, &std],
            )?,
        }
        Ok(output)
    }
}
