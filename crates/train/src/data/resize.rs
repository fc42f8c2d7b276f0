//! Resizing that equals Pillow's bit for bit, because that is what published models were trained and scored with.
//!
//! Two passes with 22-bit fixed-point weights and an 8-bit picture between them. Each output pixel depends only on
//! its own position, so a resize followed by a crop computes just the cropped part.
//!
//! Floats go through the same passes with exact weights, as in Pillow's mode `F`.
//!
//! The passes run in Pillow 12's order, width first. Pillow 13 takes the height first for most portrait photos.

use std::borrow::Cow;
use std::f64::consts::PI;
use std::ops::Range;

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::image::{Area, Image};

const PRECISION: u32 = 22;
const ONE: i32 = 1 << PRECISION;

/// Pillow shrinks the height first when a picture is more than this many times as tall as it is wide.
const TALL: usize = 100;

/// One of Pillow's resampling filters. All but `Nearest` are widened when shrinking, which antialiases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Filter {
    /// The pixel under the centre.
    Nearest,
    /// The mean of the covered pixels.
    Box,
    /// A triangle.
    Bilinear,
    /// Keys' cubic with a = -0.5. PyTorch's bicubic is a different filter.
    Bicubic,
    /// A three-lobed windowed sinc.
    Lanczos,
}

impl Filter {
    /// The filter that Pillow numbers `code`, as in the `resample` field of a `preprocessor_config.json`.
    pub(crate) fn from_pillow(code: u32) -> Result<Self> {
        match code {
            0 => Ok(Self::Nearest),
            1 => Ok(Self::Lanczos),
            2 => Ok(Self::Bilinear),
            3 => Ok(Self::Bicubic),
            4 => Ok(Self::Box),
            _ => Err(Error::input(format!("resampling filter {code} is not supported"))
                .advise("Use 0 (nearest), 1 (Lanczos), 2 (bilinear), 3 (bicubic) or 4 (box)")),
        }
    }

    fn radius(self) -> f64 {
        match self {
            Self::Nearest | Self::Box => 0.5,
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, offset: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        let x = offset.abs();
        match self {
            Self::Nearest | Self::Box if offset > -0.5 && offset <= 0.5 => 1.0,
            Self::Bilinear if x < 1.0 => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos if (-3.0..3.0).contains(&offset) => sinc(x) * sinc(x / 3.0),
            _ => 0.0,
        }
    }
}

/// The weights of the consecutive input pixels that make one output pixel.
struct Taps {
    first: usize,
    /// In fixed point, for bytes.
    weights: Vec<i32>,
    exact: Vec<f64>,
}

/// The taps of the outputs `wanted`, on an axis that goes from `from` pixels to `to`.
fn taps(filter: Filter, from: usize, to: usize, wanted: Range<usize>) -> Vec<Taps> {
    let scale = from as f64 / to as f64;
    let copy = |first: usize| Taps { first: first.min(from - 1), weights: vec![ONE], exact: vec![1.0] };
    if from == to {
        return wanted.map(copy).collect();
    }
    if filter == Filter::Nearest {
        // Pillow adds the step up, and the rounding of that sum decides ties.
        let centres = std::iter::successors(Some(scale * 0.5), |centre| Some(centre + scale));
        return centres.take(wanted.end).skip(wanted.start).map(|centre| copy(centre as usize)).collect();
    }
    let stretch = scale.max(1.0);
    let (radius, shrink) = (filter.radius() * stretch, 1.0 / stretch);
    let of_output = |output: usize| {
        let centre = (output as f64 + 0.5) * scale;
        let inputs = (centre - radius + 0.5) as usize..((centre + radius + 0.5) as usize).min(from);
        let exact: Vec<f64> = inputs.clone().map(|at| filter.weight((at as f64 - centre + 0.5) * shrink)).collect();
        let total: f64 = exact.iter().sum();
        let exact: Vec<f64> = exact.into_iter().map(|weight| weight / total).collect();
        let fixed = |weight: &f64| (weight * f64::from(ONE) + 0.5f64.copysign(*weight)) as i32;
        Taps { first: inputs.start, weights: exact.iter().map(fixed).collect(), exact }
    };
    wanted.map(of_output).collect()
}

/// The inputs that `taps` read, after making their positions relative to the first of them.
fn rebase(taps: &mut [Taps]) -> Range<usize> {
    let start = taps.iter().map(|taps| taps.first).min().unwrap_or(0);
    let end = taps.iter().map(|taps| taps.first + taps.weights.len()).max().unwrap_or(0);
    taps.iter_mut().for_each(|taps| taps.first -= start);
    start..end
}

#[inline(always)]
fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

fn horizontal(image: &Image, columns: &[Taps]) -> Image {
    let channels = image.format().channels();
    if channels == 3 {
        return horizontal_rgb(image, columns);
    }
    let mut pixels = Vec::with_capacity(columns.len() * image.height() * channels);
    for row in image.rows() {
        for taps in columns {
            for channel in 0..channels {
                let values = row[taps.first * channels + channel..].iter().step_by(channels);
                let terms = values.zip(&taps.weights).map(|(value, weight)| i32::from(*value) * weight);
                pixels.push(to_byte(ONE / 2 + terms.sum::<i32>()));
            }
        }
    }
    image.computed(columns.len(), image.height(), pixels)
}

/// Three sums at once, since this is where loading photos spends its time.
fn horizontal_rgb(image: &Image, columns: &[Taps]) -> Image {
    let mut pixels = vec![0; columns.len() * image.height() * 3];
    for (input, output) in image.rows().zip(pixels.chunks_exact_mut(columns.len() * 3)) {
        let input = input.as_chunks::<3>().0;
        for (taps, output) in columns.iter().zip(output.as_chunks_mut::<3>().0) {
            let [mut red, mut green, mut blue] = [ONE / 2; 3];
            for (pixel, &weight) in input[taps.first..].iter().zip(&taps.weights) {
                red += i32::from(pixel[0]) * weight;
                green += i32::from(pixel[1]) * weight;
                blue += i32::from(pixel[2]) * weight;
            }
            *output = [to_byte(red), to_byte(green), to_byte(blue)];
        }
    }
    image.computed(columns.len(), image.height(), pixels)
}

fn vertical(image: &Image, rows: &[Taps]) -> Image {
    let mut sums = vec![0; image.width() * image.format().channels()];
    let mut pixels = Vec::with_capacity(sums.len() * rows.len());
    for taps in rows {
        sums.fill(ONE / 2);
        for (input, &weight) in image.rows().skip(taps.first).zip(&taps.weights) {
            sums.iter_mut().zip(input).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        pixels.extend(sums.iter().copied().map(to_byte));
    }
    image.computed(image.width(), rows.len(), pixels)
}

/// Resizes the middle axis of `values`, which are `[lines, len, inner]`.
fn resize_floats(values: &[f32], len: usize, inner: usize, taps: &[Taps]) -> Vec<f32> {
    let mut result = Vec::with_capacity(values.len() / len * taps.len());
    let mut sums = vec![0.0; inner];
    for line in values.chunks_exact(len * inner) {
        for taps in taps {
            sums.fill(0.0);
            for (values, weight) in line[taps.first * inner..].chunks_exact(inner).zip(&taps.exact) {
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(*value) * weight);
            }
            result.extend(sums.iter().map(|sum| *sum as f32));
        }
    }
    result
}

impl Image {
    /// The picture at another size, exactly as Pillow 12 computes it. A size that no [`Image`] may have is an error.
    pub fn resize(&self, width: usize, height: usize, filter: Filter) -> Result<Self> {
        Self::check_size(width, height)?;
        if (width, height) == (self.width(), self.height()) {
            return Ok(self.clone());
        }
        Ok(self.resize_and_crop(width, height, filter, Area { left: 0, top: 0, width, height }))
    }

    /// The part `keep` of the resized picture, the rest of which is never made.
    pub(super) fn resize_and_crop(&self, width: usize, height: usize, filter: Filter, keep: Area) -> Self {
        let mut columns = taps(filter, self.width(), width, keep.left..keep.left + keep.width);
        let mut rows = taps(filter, self.height(), height, keep.top..keep.top + keep.height);
        let (across, down) = (rebase(&mut columns), rebase(&mut rows));
        let read = Area { left: across.start, top: down.start, width: across.len(), height: down.len() };
        let whole = (read.width, read.height) == (self.width(), self.height());
        let source = if whole { Cow::Borrowed(self) } else { Cow::Owned(self.crop(read)) };
        let (format, channels) = (self.format(), self.format().channels());
        if format.window().is_some() {
            let narrowed = resize_floats(&format.unpack(source.pixels()), read.width, channels, &columns);
            let values = resize_floats(&narrowed, read.height, keep.width * channels, &rows);
            self.computed(keep.width, keep.height, format.pack(&values))
        } else if self.height() > self.width() * TALL && height < self.height() {
            horizontal(&vertical(&source, &rows), &columns)
        } else {
            vertical(&horizontal(&source, &columns), &rows)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{digest, input_error, noise, reference};

    #[test]
    fn every_filter_equals_pillow() {
        let cases: Vec<([usize; 4], u32, u32)> = reference("resize");
        assert!(cases.len() > 100);
        for ([from_width, from_height, width, height], code, expected) in cases {
            let filter = Filter::from_pillow(code).unwrap();
            let resized = noise(from_width, from_height, 0).resize(width, height, filter).unwrap();
            assert_eq!(digest(&resized), expected, "{from_width}x{from_height} to {width}x{height}, {filter:?}");
        }
    }

    #[test]
    fn an_empty_or_huge_size_is_refused() {
        assert!(input_error(noise(4, 4, 0).resize(0, 4, Filter::Box)).contains("no pixels"));
        assert!(input_error(noise(4, 4, 0).resize(usize::MAX, 4, Filter::Box)).contains("past the limit"));
    }

    #[test]
    fn an_unknown_filter_is_refused() {
        assert!(input_error(Filter::from_pillow(5)).contains("filter 5"));
    }
}
