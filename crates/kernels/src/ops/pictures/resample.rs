//! From one size, order and scale of pixels to another.

use candle_core::Tensor;

use super::SOURCE;
use crate::backend::Engine;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

/// The order of a picture's values. Its twin is in the CUDA source.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tiling {
    side: usize,
    patch: usize,
    channels_first: usize,
}

twin!(layout_is_cudas: struct Tiling as Tiling in "pictures.cu" { side, patch, channels_first });

impl Argument for Tiling {}

impl Tiling {
    /// A row of three channels for each pixel.
    pub fn pixels(side: usize) -> Self {
        Self::patches(side, 1, false)
    }

    /// A row for each patch: `[channel, y, x]` if `channels_first`, and otherwise `[y, x, channel]`.
    pub fn patches(side: usize, patch: usize, channels_first: bool) -> Self {
        Self { side, patch, channels_first: channels_first.into() }
    }

    /// The side of the picture.
    pub fn side(&self) -> usize {
        self.side
    }

    #[inline(always)]
    fn offset(&self, image: usize, y: usize, x: usize, channel: usize) -> usize {
        let (patch, grid) = (self.patch, self.side / self.patch);
        let (row, pixel) = ((image * grid + y / patch) * grid + x / patch, y % patch * patch + x % patch);
        let within = if self.channels_first == 1 { channel * patch * patch + pixel } else { 3 * pixel + channel };
        row * 3 * patch * patch + within
    }
}

/// `scale * resize(source) + shift`, with PyTorch's bilinear filter, which does not antialias.
#[derive(Clone, Copy, Debug)]
pub struct Resample {
    /// The order of the source.
    pub from: Tiling,
    /// The order of the result.
    pub to: Tiling,
    /// A factor for each channel.
    pub scale: [f32; 3],
    /// Then added to each channel.
    pub shift: [f32; 3],
    /// Whether the result is clamped to -1 and 1, and rounded to 256 levels between them.
    pub quantise: bool,
}

/// The weight of each source line in each line of the result, as `(result, source, weight)`.
fn bilinear(from: usize, to: usize) -> impl Iterator<Item = (usize, usize, f32)> {
    let pair = move |line: usize| {
        // In integers, so that the fraction is exact.
        let twice = ((2 * line + 1) * from).saturating_sub(to);
        let (floor, fraction) = (twice / (2 * to), (twice % (2 * to)) as f32 / (2 * to) as f32);
        [(line, floor, 1.0 - fraction), (line, (floor + 1).min(from - 1), fraction)]
    };
    (0..to).flat_map(pair).filter(|(.., weight)| *weight != 0.0)
}

impl Backend {
    /// Resamples pictures of u8 or floats.
    pub fn resample(&self, source: &Tensor, resample: Resample, precision: Precision) -> Result<Tensor> {
        self.filter(source, resample, bilinear(resample.from.side, resample.to.side), precision)
    }

    /// The f32 gradient of the source, from that of the result. Rounding is passed over.
    pub fn resample_backward(&self, gradient: &Tensor, resample: Resample) -> Result<Tensor> {
        let Resample { from, to, scale, .. } = resample;
        let transposed = bilinear(from.side, to.side).map(|(result, source, weight)| (source, result, weight));
        let back = Resample { from: to, to: from, scale, shift: [0.0; 3], quantise: false };
        self.filter(gradient, back, transposed, Precision::F32)
    }

    fn filter(
        &self,
        source: &Tensor,
        Resample { from, to, scale, shift, quantise }: Resample,
        weights: impl Iterator<Item = (usize, usize, f32)>,
        precision: Precision,
    ) -> Result<Tensor> {
        let whole = |tiling: Tiling| tiling.side > 0 && tiling.side.is_multiple_of(tiling.patch);
        if !whole(from) || !whole(to) {
            return Err(Error::input(format!("cannot resample {from:?} to {to:?}: the patches do not fit")));
        }
        let images = source.elem_count() / (3 * from.side * from.side);
        let output = self.output((images * (to.side / to.patch).pow(2), 3 * to.patch * to.patch), precision)?;
        let (source, result) = (self.buffer(source, images * 3 * from.side * from.side)?, Buffer::of(&output)?);
        let mut taps = vec![Vec::new(); to.side];
        weights.for_each(|(line, source, weight)| taps[line].push((source, weight)));
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(images * to.side, 3 * to.side, |lines| {
                    for (line, x, channel) in
                        lines.flat_map(|line| (0..3 * to.side).map(move |at| (line, at / 3, at % 3)))
                    {
                        let (image, y, mut sum) = (line / to.side, line % to.side, 0.0);
                        for (row, row_weight) in &taps[y] {
                            for (column, weight) in &taps[x] {
                                sum += row_weight * weight * source.get(from.offset(image, *row, *column, channel));
                            }
                        }
                        let value = sum * scale[channel] + shift[channel];
                        let level = ((value.clamp(-1.0, 1.0) + 1.0) * 127.5).round_ties_even();
                        result.write(
                            to.offset(image, y, x, channel),
                            &[if quantise { level / 127.5 - 1.0 } else { value }],
                        );
                    }
                });
            }
            Engine::Gpu(gpu) => {
                let count = taps.iter().map(Vec::len).max().unwrap_or(0);
                taps.iter_mut().for_each(|line| line.resize(count, (0, 0.0)));
                let table = taps.concat().into_iter().flat_map(|(source, weight)| [source as f32, weight]).collect();
                let table = self.upload(table, 2 * count * to.side, Precision::F32)?;
                gpu.launch(
                    &Launch::new(&SOURCE, "resample").threads_for(result.len / 3),
                    &[
                        &source,
                        &result,
                        &Buffer::of(&table)?,
                        &count,
                        &from,
                        &to,
                        &scale,
                        &shift,
                        &usize::from(quantise),
                    ],
                )?;
            }
        }
        Ok(output)
    }
}
