//! A picture in memory.

use std::borrow::Cow;
use std::fmt;
use std::io::Write;
use std::path::Path;

use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use sconce_models::vision::{PixelFormat, Resolution};
use sconce_runtime::{Error, Result};

use super::decode;
use sconce_formats::npy;
use sconce_formats::staged::StagedFile;

/// A picture of at least one pixel, stored row by row with the channels interleaved. It is 8-bit RGB, unless it was
/// read or made in another [`PixelFormat`].
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    width: usize,
    height: usize,
    format: PixelFormat,
    pixels: Vec<u8>,
}

impl Image {
    /// The most pixels an image may have, about 134 million. A file that declares more is refused before decoding.
    pub const MAX_PIXELS: usize = 1 << 27;

    /// The longest side an image may have. It bounds the filter tables of a resize.
    pub const MAX_SIDE: usize = 1 << 20;

    /// Wraps `height` rows of `width` RGB triples.
    pub fn new(width: usize, height: usize, pixels: Vec<u8>) -> Result<Self> {
        Self::with_format(Resolution { height, width }, PixelFormat::RGB, pixels)
    }

    /// Wraps packed pixels of any format.
    pub fn with_format(Resolution { height, width }: Resolution, format: PixelFormat, pixels: Vec<u8>) -> Result<Self> {
        Self::check_size(width, height)?;
        let (needed, given) = (width * height * format.bytes(), pixels.len());
        if given != needed {
            return Err(Error::input(format!("a {width}x{height} {format} image takes {needed} bytes, not {given}")));
        }
        Ok(Self { width, height, format, pixels })
    }

    /// Reads a file as [`Image::decode`] does, whatever its extension.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        decode::file(path, PixelFormat::RGB).map_err(|cause| Error::reading(path, cause))
    }

    /// Decodes a JPEG, PNG, WebP, BMP, TIFF or Netpbm file and turns it upright by its EXIF tag.
    ///
    /// Grey, palette and CMYK become RGB, deeper values are scaled to 8 bits, and alpha is dropped without blending.
    /// A truncated file is an error, and so is one whose range of values is ambiguous.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        decode::bytes(bytes, PixelFormat::RGB)
    }

    /// Pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The height and the width.
    pub fn size(&self) -> Resolution {
        Resolution { height: self.height, width: self.width }
    }

    /// What its pixels hold.
    pub fn format(&self) -> PixelFormat {
        self.format
    }

    /// The packed values, shaped `[height, width, channels]`.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// The picture in 8-bit RGB, to look at: its first three channels, or of fewer the first as grey.
    pub fn to_rgb(&self) -> Cow<'_, Self> {
        if self.format == PixelFormat::RGB {
            return Cow::Borrowed(self);
        }
        let shown = if self.format.channels() < 3 { [0; 3] } else { [0, 1, 2] };
        let (values, scale) = (self.format.unpack(&self.pixels), 255.0 / self.format.white());
        let levels = |pixel: &[f32]| shown.map(|channel| (pixel[channel] * scale).round() as u8);
        let pixels = values.chunks(self.format.channels()).flat_map(levels).collect();
        Cow::Owned(Self { format: PixelFormat::RGB, pixels, ..*self })
    }

    /// Writes a PNG file, and any missing folders above it. The file appears only once it is whole.
    ///
    /// A picture of floats or of more than four channels is an error: see [`Self::save`].
    pub fn save_png(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &self.to_png()?)
    }

    /// The extension of the files that [`Self::save`] writes for `format`: `png` or `npy`.
    pub fn extension(format: PixelFormat) -> &'static str {
        if png_type(format).is_some() { "png" } else { "npy" }
    }

    /// Writes a PNG file if that can hold the picture, and otherwise an array of `[1, height, width, channels]`. Floats
    /// are on the scale of their window.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if png_type(self.format).is_some() {
            return self.save_png(path);
        }
        write(path.as_ref(), &[array_header(1, self.size(), self.format).as_slice(), &self.stored_values()].concat())
    }

    /// The bytes that follow an [`array_header`].
    pub(crate) fn stored_values(&self) -> Cow<'_, [u8]> {
        let Some(window) = self.format.window() else { return Cow::Borrowed(&self.pixels) };
        self.format.unpack(&self.pixels).into_iter().flat_map(|unit| window.to_stored(unit).to_le_bytes()).collect()
    }

    pub(crate) fn to_png(&self) -> Result<Vec<u8>> {
        let colour =
            png_type(self.format).ok_or_else(|| Error::input(format!("PNG holds no {} image", self.format)))?;
        let mut png = Vec::new();
        PngEncoder::new(&mut png)
            .write_image(&self.pixels, self.width as u32, self.height as u32, colour)
            .map_err(|cause| Error::failed(format!("cannot encode a PNG: {cause}")))?;
        Ok(png)
    }

    pub(crate) fn check_size(width: usize, height: usize) -> Result<()> {
        if width == 0 || height == 0 {
            return Err(Error::input(format!("a {width}x{height} image has no pixels")));
        }
        if width.max(height) > Self::MAX_SIDE || width.saturating_mul(height) > Self::MAX_PIXELS {
            return Err(Error::input(format!(
                "a {width}x{height} image is past the limit of {} pixels, and {} on a side",
                Self::MAX_PIXELS,
                Self::MAX_SIDE
            )));
        }
        Ok(())
    }

    pub(crate) fn rows(&self) -> std::slice::ChunksExact<'_, u8> {
        self.pixels.chunks_exact(self.width * self.format.bytes())
    }

    /// For pixels of this format that were computed from these, whose count is right by construction.
    pub(super) fn computed(&self, width: usize, height: usize, pixels: Vec<u8>) -> Self {
        debug_assert_eq!(pixels.len(), width * height * self.format.bytes());
        Self { width, height, format: self.format, pixels }
    }

    pub(super) fn crop(&self, area: Area) -> Self {
        let bytes = self.format.bytes();
        let mut pixels = Vec::with_capacity(area.width * area.height * bytes);
        for row in self.rows().skip(area.top).take(area.height) {
            pixels.extend_from_slice(&row[area.left * bytes..][..area.width * bytes]);
        }
        self.computed(area.width, area.height, pixels)
    }

    /// Swaps left and right.
    pub(crate) fn mirror(&mut self) {
        let bytes = self.format.bytes();
        for row in self.pixels.chunks_exact_mut(self.width * bytes) {
            if self.format == PixelFormat::RGB {
                row.as_chunks_mut::<3>().0.reverse();
            } else {
                row.reverse();
                row.chunks_exact_mut(bytes).for_each(<[u8]>::reverse);
            }
        }
    }
}

fn png_type(format: PixelFormat) -> Option<ExtendedColorType> {
    let types = [ExtendedColorType::L8, ExtendedColorType::La8, ExtendedColorType::Rgb8, ExtendedColorType::Rgba8];
    types.get(format.channels() - 1).copied().filter(|_| format.window().is_none())
}

/// What an `.npy` file of so many `images` begins with. Its length is always the same.
pub(crate) fn array_header(images: u64, size: Resolution, format: PixelFormat) -> Vec<u8> {
    let descr = if format.window().is_some() { "<f4" } else { "|u1" };
    npy::header(descr, &[images, size.height as u64, size.width as u64, format.channels() as u64])
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = StagedFile::create(path)?;
    file.write(|file| file.write_all(bytes))?;
    file.publish()
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({}x{})", self.width, self.height)
    }
}

/// A rectangle of pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Area {
    pub left: usize,
    pub top: usize,
    pub width: usize,
    pub height: usize,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{input_error, noise};

    #[test]
    fn sizes_are_checked() {
        assert!(input_error(Image::new(2, 2, vec![0; 11])).contains("takes 12 bytes, not 11"));
        assert!(input_error(Image::new(0, 2, vec![])).contains("no pixels"));
        assert!(input_error(Image::new(usize::MAX, usize::MAX, vec![])).contains("past the limit"));
    }

    #[test]
    fn a_saved_png_reads_back() {
        let folder = tempfile::tempdir().unwrap();
        let (path, image) = (folder.path().join("new/花.png"), noise(7, 5, 0));
        image.save_png(&path).unwrap();
        assert_eq!(Image::open(&path).unwrap(), image);
    }
}
