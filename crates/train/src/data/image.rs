//! The one pixel format that the rest of the crate sees.

use std::fmt;
use std::io::Write;
use std::path::Path;

use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use sconce_runtime::{Error, Result};

use super::decode;
use sconce_formats::staged::StagedFile;

/// An 8-bit RGB picture of at least one pixel, stored row by row with the channels interleaved.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    width: usize,
    height: usize,
    pixels: Vec<u8>,
}

impl Image {
    /// The most pixels an image may have, about 134 million. A file that declares more is refused before decoding.
    pub const MAX_PIXELS: usize = 1 << 27;

    /// The longest side an image may have. It bounds the filter tables of a resize.
    pub const MAX_SIDE: usize = 1 << 20;

    /// Wraps `height` rows of `width` RGB triples.
    pub fn new(width: usize, height: usize, pixels: Vec<u8>) -> Result<Self> {
        Self::check_size(width, height)?;
        let (needed, given) = (width * height * 3, pixels.len());
        if given != needed {
            return Err(Error::input(format!("a {width}x{height} RGB image takes {needed} bytes, not {given}")));
        }
        Ok(Self { width, height, pixels })
    }

    /// Reads a file as [`Image::decode`] does, whatever its extension.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        decode::file(path).map_err(|cause| Error::reading(path, cause))
    }

    /// Decodes a JPEG, PNG, WebP, BMP, TIFF or Netpbm file and turns it upright by its EXIF tag.
    ///
    /// Grey, palette and CMYK become RGB, deeper values are scaled to 8 bits, and alpha is dropped without blending.
    /// A truncated file is an error, and so is one whose range of values is ambiguous.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        decode::bytes(bytes)
    }

    /// Pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The values, shaped `[height, width, 3]`.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// Writes a PNG file, and any missing folders above it. The file appears only once it is whole.
    pub fn save_png(&self, path: impl AsRef<Path>) -> Result<()> {
        let png = self.to_png()?;
        let mut file = StagedFile::create(path.as_ref())?;
        file.write(|file| file.write_all(&png))?;
        file.publish()
    }

    pub(crate) fn to_png(&self) -> Result<Vec<u8>> {
        let mut png = Vec::new();
        PngEncoder::new(&mut png)
            .write_image(&self.pixels, self.width as u32, self.height as u32, ExtendedColorType::Rgb8)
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
        self.pixels.chunks_exact(self.width * 3)
    }

    /// For pixels that this module computed, whose count is right by construction.
    pub(super) fn computed(width: usize, height: usize, pixels: Vec<u8>) -> Self {
        debug_assert_eq!(pixels.len(), width * height * 3);
        Self { width, height, pixels }
    }

    pub(super) fn crop(&self, area: Area) -> Self {
        let mut pixels = Vec::with_capacity(area.width * area.height * 3);
        for row in self.rows().skip(area.top).take(area.height) {
            pixels.extend_from_slice(&row[area.left * 3..][..area.width * 3]);
        }
        Self::computed(area.width, area.height, pixels)
    }

    pub(super) fn mirror(&mut self) {
        for row in self.pixels.chunks_exact_mut(self.width * 3) {
            row.as_chunks_mut::<3>().0.reverse();
        }
    }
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
