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
    height: usize,
    width: usize,
    patch: usize,
    channels_first: usize,
}

twin!(layout_is_cudas: struct Tiling as Tiling in "pictures.cu" { height, width, patch, channels_first });

impl Argument for Tiling {}

impl Tiling {
    /// A row of three channels for each pixel.
    pub fn pixels(size: [usize; 2]) -> Self {
        Self::patches(size, 1, false)
    }

    /// A row for each patch: `[channel, y, x]` if `channels_first`, and otherwise `[y, x, channel]`.
    pub fn patches([height, width]: [usize; 2], patch: usize, channels_first: bool) -> Self {
        Self { height, width, patch, channels_first: channels_first.into() }
    }

    /// The height and width of the picture.
    pub fn size(&self) -> [usize; 2] {
        [self.height, self.width]
    }

    /// The values in the picture.
    pub fn values(&self) -> usize {
        3 * self.height * self.width
    }

    #[inline(always)]
    fn offset(&self, image: usize, y: usize, x: usize, channel: usize) -> usize {
        let patch = self.patch;
        let row = (image * (self.height / patch) + y / patch) * (self.width / patch) + x / patch;
        let pixel = y % patch * patch + x % patch;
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
        let weights = [0, 1].map(|axis| bilinear(resample.from.size()[axis], resample.to.size()[axis]));
        self.filter(source, resample, weights, precision)
    }

    /// The f32 gradient of the source, from that of the result. Rounding is passed over.
    pub fn resample_backward(&self, gradient: &Tensor, resample: Resample) -> Result<Tensor> {
        let Resample { from, to, scale, .. } = resample;
        let transposed = [0, 1].map(|axis| {
            bilinear(from.size()[axis], to.size()[axis]).map(|(result, source, weight)| (source, result, weight))
        });
        let back = Resample { from: to, to: from, scale, shift: [0.0; 3], quantise: false };
        self.filter(gradient, back, transposed, Precision::F32)
    }

    fn filter(
        &self,
        source: &Tensor,
        Resample { from, to, scale, shift, quantise }: Resample,
        [down, across]: [impl Iterator<Item = (usize, usize, f32)>; 2],
        precision: Precision,
    ) -> Result<Tensor> {
        let whole = |tiling: Tiling| tiling.size().iter().all(|side| *side > 0 && side.is_multiple_of(tiling.patch));
        if !whole(from) || !whole(to) {
            return Err(Error::input(format!("cannot resample {from:?} to {to:?}: the patches do not fit")));
        }
        let (images, row) = (source.elem_count() / from.values(), 3 * to.patch * to.patch);
        let output = self.output((images * to.values() / row, row), precision)?;
        let (source, result) = (self.buffer(source, images * from.values())?, Buffer::of(&output)?);
        // Those of each row, and then those of each column.
        let mut taps = vec![Vec::new(); to.height + to.width];
        down.for_each(|(y, source, weight)| taps[y].push((source, weight)));
        across.for_each(|(x, source, weight)| taps[to.height + x].push((source, weight)));
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(images * to.height, 3 * to.width, |lines| {
                    for (line, x, channel) in
                        lines.flat_map(|line| (0..3 * to.width).map(move |at| (line, at / 3, at % 3)))
                    {
                        let (image, y, mut sum) = (line / to.height, line % to.height, 0.0);
                        for (row, row_weight) in &taps[y] {
                            for (column, weight) in &taps[to.height + x] {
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
                let table = self.upload(table, 2 * count * taps.len(), Precision::F32)?;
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
