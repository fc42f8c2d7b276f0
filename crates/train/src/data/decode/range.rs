//! Which values are black and white in an image of more than 8 bits.
//!
//! Cameras put 12 bits in 16, and floats run to 1 or to 255. What a file states is followed. A guess from one image's
//! brightest value would give each image of a data set another scale, so an image that needs one is refused.

use image::{DynamicImage, GrayImage, RgbImage};
use sconce_runtime::{Error, Result};

/// 16-bit values up to this would be almost black, and are more likely data of 12 bits or fewer.
const TWELVE_BITS: f32 = 4095.0;

/// How far resampling may push floats past 0 and 1.
const OVERSHOOT: f32 = 0.2;

const STATE_IT: &str = "Save it with 8 bits, give the model a window, or state its range in PNG's sBIT, TIFF's SMaxSampleValue or Netpbm's maxval";

/// The values that a file calls black and white.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub black: f32,
    pub white: f32,
}

impl Range {
    pub fn up_to(white: f32) -> Self {
        Self { black: 0.0, white }
    }
}

/// What a sample's type says about its range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SampleType {
    U16,
    Float,
    /// Signed or wider, which no picture fills.
    OtherInteger,
}

/// Grey or RGB values, without alpha.
pub(super) struct Samples {
    pub width: u32,
    pub height: u32,
    pub values: Vec<f32>,
    pub of_type: SampleType,
}

impl Samples {
    /// `None` unless the picture has 16 bits.
    pub fn of(picture: &DynamicImage) -> Option<Self> {
        let (values, stride, colours) = match picture {
            DynamicImage::ImageLuma16(image) => (image.as_raw(), 1, 1),
            DynamicImage::ImageLumaA16(image) => (image.as_raw(), 2, 1),
            DynamicImage::ImageRgb16(image) => (image.as_raw(), 3, 3),
            DynamicImage::ImageRgba16(image) => (image.as_raw(), 4, 3),
            _ => return None,
        };
        let values = values.chunks_exact(stride).flat_map(|pixel| &pixel[..colours]).copied().map(f32::from).collect();
        Some(Self { width: picture.width(), height: picture.height(), values, of_type: SampleType::U16 })
    }

    /// The range that a PNG's count of significant bits gives, if the values were not scaled up to 16 bits as the
    /// standard asks.
    pub fn range_of_bits(&self, bits: u8) -> Option<Range> {
        let white = f32::from(u16::MAX >> (16 - bits));
        let step = f32::from(u16::MAX) / white;
        if self.values.iter().all(|value| (value - (value / step).round() * step).abs() <= 1.0) {
            return Some(Range::up_to(u16::MAX.into()));
        }
        // Zeros in the low bits are what a shift leaves too.
        let shift = f32::from(1u16 << (16 - bits));
        self.values.iter().any(|value| value % shift != 0.0).then_some(Range::up_to(white))
    }

    /// The picture in 8 bits. A `stated` range that the values are outside of is not their range.
    pub fn narrow(&self, stated: Option<Range>) -> Result<DynamicImage> {
        if let Some(value) = self.values.iter().find(|value| !value.is_finite()) {
            return Err(Error::input(format!("it holds the value {value}")).advise("Replace what is not finite"));
        }
        let lowest = self.values.iter().copied().fold(f32::INFINITY, f32::min);
        let highest = self.values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let stated =
            stated.filter(|range| range.black <= lowest && highest <= range.white && range.black < range.white);
        let Range { black, white } = stated.map_or_else(|| self.evident_range(lowest, highest), Ok)?;
        let scale = 255.0 / (f64::from(white) - f64::from(black));
        let level = |&value: &f32| ((f64::from(value) - f64::from(black)) * scale).round() as u8;
        let levels: Vec<u8> = self.values.iter().map(level).collect();
        let picture = match levels.len() == self.width as usize * self.height as usize {
            true => GrayImage::from_raw(self.width, self.height, levels).map(DynamicImage::from),
            false => RgbImage::from_raw(self.width, self.height, levels).map(DynamicImage::from),
        };
        picture.ok_or_else(|| Error::input("it has fewer values than pixels"))
    }

    fn evident_range(&self, lowest: f32, highest: f32) -> Result<Range> {
        let are_multiples = |step: f32| self.values.iter().all(|value| value % step == 0.0);
        match self.of_type {
            // Multiples of 257 are 8-bit levels that were scaled up.
            SampleType::U16 if highest > TWELVE_BITS || are_multiples(257.0) => Ok(Range::up_to(u16::MAX.into())),
            SampleType::U16 => Err(Error::input(format!(
                "its range is ambiguous: its 16-bit values reach only {highest}, so it is almost black or has 12 bits or fewer"
            ))
            .advise(STATE_IT)),
            SampleType::Float if lowest >= -OVERSHOOT && highest <= 1.0 + OVERSHOOT => Ok(Range::up_to(1.0)),
            _ if lowest >= 0.0 && highest <= 255.0 && are_multiples(1.0) => Ok(Range::up_to(255.0)),
            _ => Err(Error::input(format!(
                "its range is ambiguous: its values run from {lowest} to {highest}, and are neither floats from 0 to 1 \
                 nor whole numbers from 0 to 255"
            ))
            .advise(STATE_IT)),
        }
    }
}

/// The most significant bits that a colour of a 16-bit PNG has by its `sBIT` chunk, if those are fewer.
pub(super) fn significant_bits(png: &[u8]) -> Option<u8> {
    let mut rest = png.get(8..)?;
    loop {
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        let data = rest.get(8..8 + length)?;
        match &rest[4..8] {
            b"sBIT" => {
                // Alpha comes last.
                let colours = if data.len() < 3 { 1 } else { 3 };
                return data.iter().take(colours).copied().max().filter(|bits| (1..16).contains(bits));
            }
            b"IDAT" => return None,
            _ => rest = rest.get(12 + length..)?,
        }
    }
}
