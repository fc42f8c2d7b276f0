use candle_core::{DType, Tensor};

use super::{SOURCE, per_channel};
use crate::backend::Engine;
use crate::gpu::Launch;
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

/// Resizes images, normalises them, and cuts them into one row for each patch.
#[derive(Clone, Copy, Debug)]
pub struct Patchify<'a> {
    /// The height and width to resize to, with PyTorch's bicubic filter. Multiples of `patch`.
    pub size: [usize; 2],
    /// The side of a patch.
    pub patch: usize,
    /// Taken off each channel, on a scale of 0 to 1.
    pub mean: &'a [f32],
    /// Then divides each channel.
    pub std: &'a [f32],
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
    /// Turns `images` of `[batch, height, width, channels]` into `[batch * patches, patch * patch * channels]`. They are
    /// u8, or f32 from 0 to 1.
    pub fn patchify(&self, images: &Tensor, settings: Patchify) -> Result<Tensor> {
        let Patchify { size: [tall, wide], patch, mean, std, channels_first, output } = settings;
        let (batch, height, width, channels) = images.dims4()?;
        let white: f32 = if images.dtype() == DType::U8 { 255.0 } else { 1.0 };
        let is_readable = matches!(images.dtype(), DType::U8 | DType::F32) && height > 0 && width > 0;
        if !is_readable || [mean.len(), std.len()] != [channels; 2] {
            let found = format!("{} {:?}", images.dtype().as_str(), images.dims());
            return Err(Error::input(format!("expected u8 or f32 images of {} channels, not {found}", mean.len())));
        }
        if [tall, wide].iter().any(|side| *side == 0 || !side.is_multiple_of(patch)) {
            return Err(Error::input(format!("{tall}x{wide} pixels cannot be cut into patches of {patch}")));
        }
        let (mean, std) = (per_channel(mean)?, per_channel(std)?);
        let (down, across, area) = (tall / patch, wide / patch, patch * patch);
        let rows = batch * down * across;
        let output = self.output((rows, channels * area), output)?;
        let (pixels, patches) = (self.buffer(images, images.elem_count())?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let column_taps: Vec<_> = (0..wide).map(|x| bicubic_taps(x, width, wide)).collect();
                simd.map(
                    batch * down,
                    1,
                    #[inline(always)]
                    |strips| {
                        let (image, strip) = (strips.start / down, strips.start % down);
                        let (mut line, mut source) = (vec![0.0; channels * width], vec![0.0; channels * width]);
                        let mut values = vec![0.0; across * channels * area];
                        for y in 0..patch {
                            line.fill(0.0);
                            for (row, weight) in bicubic_taps(strip * patch + y, height, tall) {
                                pixels.read((image * height + row) * channels * width, &mut source);
                                line.iter_mut().zip(&source).for_each(|(sum, pixel)| *sum += weight * pixel);
                            }
                            for (x, taps) in column_taps.iter().enumerate() {
                                let (start, pixel) = (x / patch * channels * area, y * patch + x % patch);
                                for channel in 0..channels {
                                    let term =
                                        |(column, weight): &(usize, f32)| weight * line[channels * column + channel];
                                    let value: f32 = taps.iter().map(term).sum();
                                    let place = if channels_first {
                                        channel * area + pixel
                                    } else {
                                        channels * pixel + channel
                                    };
                                    values[start + place] = (value / white - mean[channel]) / std[channel];
                                }
                            }
                        }
                        patches.write(strips.start * values.len(), &values);
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let launch = Launch::new(&SOURCE, "patchify").constant("CHANNELS", channels);
                let channels_first = usize::from(channels_first);
                gpu.launch(
                    &launch.grid(rows, area.next_multiple_of(32).min(256)),
                    &[&pixels, &patches, &height, &width, &tall, &wide, &patch, &channels_first, &white, &mean, &std],
                )?;
            }
        }
        Ok(output)
    }
}
