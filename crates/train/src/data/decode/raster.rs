//! An image's values as its file holds them, and the way from those to a model's format.

use image::DynamicImage;
use image::metadata::Orientation;
use sconce_models::vision::{PixelFormat, Resolution};
use sconce_runtime::{Error, Result};

use crate::data::Image;

/// Any number of channels, interleaved.
pub(in crate::data) struct Raster {
    pub size: Resolution,
    pub channels: usize,
    pub values: Vec<f32>,
    /// Whether the values are levels from 0 to 255, which need no window.
    pub is_8_bit: bool,
}

impl Raster {
    /// Of a picture of 8 or 16 bits.
    pub(super) fn of(picture: &DynamicImage) -> Self {
        let size = Resolution { height: picture.height() as usize, width: picture.width() as usize };
        let deep = picture.as_flat_samples_u16().map(|deep| deep.samples.iter().copied().map(f32::from).collect());
        let is_8_bit = deep.is_none();
        let values = deep.unwrap_or_else(|| picture.as_bytes().iter().copied().map(f32::from).collect());
        Self { size, channels: picture.color().channel_count().into(), values, is_8_bit }
    }

    /// From values that lie one channel after another.
    pub fn interleaved(self) -> Self {
        let (pixels, channels) = (self.size.area(), self.channels);
        Self {
            values: (0..pixels * channels).map(|at| self.values[at % channels * pixels + at / channels]).collect(),
            ..self
        }
    }

    pub(super) fn upright(self, orientation: Orientation) -> Self {
        // Whether the axes are swapped, and whether the stored rows and columns are read backward.
        let (swapped, up, left) = match orientation {
            Orientation::NoTransforms => return self,
            Orientation::FlipHorizontal => (false, false, true),
            Orientation::FlipVertical => (false, true, false),
            Orientation::Rotate180 => (false, true, true),
            Orientation::Rotate90FlipH => (true, false, false),
            Orientation::Rotate90 => (true, true, false),
            Orientation::Rotate270 => (true, false, true),
            Orientation::Rotate270FlipH => (true, true, true),
        };
        let Resolution { height, width } = self.size;
        let size = if swapped { Resolution { height: width, width: height } } else { self.size };
        let pixel = |at: usize| {
            let (y, x) = if swapped { (at % size.width, at / size.width) } else { (at / size.width, at % size.width) };
            let (y, x) = (if up { height - 1 - y } else { y }, if left { width - 1 - x } else { x });
            &self.values[(y * width + x) * self.channels..][..self.channels]
        };
        Self { values: (0..size.area()).flat_map(pixel).copied().collect(), size, ..self }
    }

    /// Grey and colour convert to each other as in Pillow, without alpha. Any other count must be the model's.
    pub fn into_image(self, format: PixelFormat) -> Result<Image> {
        if let Some(value) = self.values.iter().find(|value| !value.is_finite()) {
            return Err(Error::input(format!("it holds the value {value}")).advise("Replace what is not finite"));
        }
        let pixels = self.values.chunks_exact(self.channels);
        let mut values: Vec<f32> = match (self.channels, format.channels()) {
            (own, wanted) if own == wanted => self.values,
            (1 | 2, wanted @ (1 | 3)) => pixels.flat_map(|pixel| std::iter::repeat_n(pixel[0], wanted)).collect(),
            (4, 3) => pixels.flat_map(|pixel| &pixel[..3]).copied().collect(),
            (3 | 4, 1) => pixels.map(luma).collect(),
            (own, wanted) => {
                let noun = if own == 1 { "channel" } else { "channels" };
                return Err(Error::input(format!("it has {own} {noun}, and the model takes {wanted}")));
            }
        };
        match format.window() {
            Some(window) => values.iter_mut().for_each(|value| *value = window.to_unit(*value)),
            // Packing truncates.
            None if self.is_8_bit => values.iter_mut().for_each(|value| *value += 0.5),
            None => return Err(Error::input("it has more than 8 bits").advise("Give the model a window")),
        }
        Image::with_format(self.size, format, format.pack(&values))
    }
}

/// ITU-R 601, with Pillow's 16-bit weights.
fn luma(pixel: &[f32]) -> f32 {
    let weighted = pixel.iter().zip([19_595.0, 38_470.0, 7471.0]).map(|(value, weight)| f64::from(*value) * weight);
    (weighted.sum::<f64>() / 65_536.0) as f32
}

#[cfg(test)]
mod tests {
    use image::RgbImage;

    use super::*;
    use crate::data::testing::noise;

    #[test]
    fn every_orientation_turns_as_in_the_image_crate() {
        let stored = DynamicImage::from(RgbImage::from_raw(5, 3, noise(5, 3, 0).pixels().into()).unwrap());
        for orientation in (1..=8).map(|tag| Orientation::from_exif(tag).unwrap()) {
            let mut turned = stored.clone();
            turned.apply_orientation(orientation);
            let (ours, theirs) = (Raster::of(&stored).upright(orientation), Raster::of(&turned));
            assert_eq!((ours.size, ours.values), (theirs.size, theirs.values), "{orientation:?}");
        }
    }
}
