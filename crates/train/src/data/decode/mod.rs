//! From the bytes of an image file to upright pixels. Errors give the cause; callers add the place.

mod deep_tiff;
mod range;
mod raster;
#[cfg(test)]
mod tests;
mod tiff;

use std::fmt::Display;
use std::fs::File;
use std::io::{Cursor, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use image::codecs::pnm::PnmDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, Result};

use self::range::{Range, Samples};
pub(super) use self::raster::Raster;
pub(super) use self::tiff::has_more_pages;
use super::Image;

/// Room for the largest allowed image as uncompressed 16-bit RGBA, with its metadata.
const MAX_BYTES: u64 = Image::MAX_PIXELS as u64 * 9;

/// How many leading bytes tell a file's format. DICOM's signature comes last.
pub(super) const SIGNATURE_BYTES: u64 = 132;

/// The supported format that a file starting with `head` is in.
pub(super) fn format_of(head: &[u8]) -> Option<ImageFormat> {
    if head.starts_with(b"II+\0\x08\0") || head.starts_with(b"MM\0+\0\x08") {
        // BigTIFF.
        return Some(ImageFormat::Tiff);
    }
    match image::guess_format(head).ok()? {
        // Text can start with "BM" too, so look for one of the known header sizes as well.
        ImageFormat::Bmp => matches!(head.get(14..18)?, [12..=124, 0, 0, 0]).then_some(ImageFormat::Bmp),
        ImageFormat::Pnm => starts_as_netpbm(head).then_some(ImageFormat::Pnm),
        format @ (ImageFormat::Jpeg | ImageFormat::Png | ImageFormat::WebP | ImageFormat::Tiff) => Some(format),
        _ => None,
    }
}

/// Text can start with "P1" too, so a comment or the size has to follow.
fn starts_as_netpbm(head: &[u8]) -> bool {
    let mut words = head.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let is_header = |word: &[u8]| word.starts_with(b"#") || word == b"WIDTH" || word.iter().all(u8::is_ascii_digit);
    words.next().is_some_and(|magic| magic.len() == 2) && words.next().is_some_and(is_header)
}

/// The name of the format that a file starting with `head` is in, if that is a known one which is not read.
pub(super) fn unread_format(head: &[u8]) -> Option<&'static str> {
    const SIGNATURES: [(usize, &[u8], &str); 14] = [
        (0, b"GIF8", "GIF"),
        (4, b"ftyphei", "HEIC"),
        (4, b"ftypmif1", "HEIF"),
        (4, b"ftypavi", "AVIF"),
        (0, b"\xff\x0a", "JPEG XL"),
        (4, b"JXL \r\n", "JPEG XL"),
        (4, b"jP  \r\n", "JPEG 2000"),
        (0, b"\xff\x4f\xff\x51", "JPEG 2000"),
        (128, b"DICM", "DICOM"),
        (0, b"v/1\x01", "OpenEXR"),
        (0, b"#?RADIANCE", "Radiance HDR"),
        (0, b"8BPS", "Photoshop"),
        (0, b"qoif", "QOI"),
        (0, b"SIMPLE  =", "FITS"),
    ];
    let is_at = |offset: usize, signature| head.get(offset..).is_some_and(|rest| rest.starts_with(signature));
    SIGNATURES.into_iter().find(|&(offset, signature, _)| is_at(offset, signature)).map(|(.., name)| name)
}

/// A zeroed buffer for a stored image, unless no allowed image can be that long.
pub(super) fn buffer(length: u64) -> Result<Vec<u8>> {
    if length > MAX_BYTES {
        return Err(Error::input(format!("{length} bytes are past the limit of {MAX_BYTES} for one image")));
    }
    Ok(vec![0; length as usize])
}

/// Keeps a panic in a third-party parser, which damaged files do provoke, from ending a long run.
pub(super) fn contained<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(parse)).unwrap_or_else(|_| Err(Error::input("the data is damaged")))
}

pub(super) fn file(path: &Path, wanted: PixelFormat) -> Result<Image> {
    let metadata = path.metadata().map_err(Error::input)?;
    if !metadata.is_file() {
        return Err(Error::input("it is not a file"));
    }
    let mut encoded = buffer(metadata.len())?;
    File::open(path).and_then(|mut file| file.read_exact(&mut encoded)).map_err(Error::input)?;
    bytes(&encoded, wanted)
}

pub(super) fn bytes(encoded: &[u8], wanted: PixelFormat) -> Result<Image> {
    if encoded.is_empty() {
        return Err(Error::input("the file is empty"));
    }
    let format = format_of(encoded).ok_or_else(|| match unread_format(encoded) {
        Some(name) => Error::input(format!("{name} files are not read")).advise("Convert it to PNG"),
        None => Error::input("not a JPEG, PNG, WebP, BMP, TIFF or Netpbm image"),
    })?;
    if format == ImageFormat::Jpeg && !jpeg_is_whole(encoded) {
        return Err(Error::input("the JPEG is truncated: its end marker is missing"));
    }
    contained(|| {
        if wanted == PixelFormat::RGB {
            let rgb = decode_8_bit(encoded, format)?.into_rgb8();
            return Image::new(rgb.width() as usize, rgb.height() as usize, rgb.into_raw());
        }
        let is_grey_of_8_bits = wanted.channels() == 1 && wanted.window().is_none();
        let raster = if is_grey_of_8_bits {
            Raster::of(&decode_8_bit(encoded, format)?)
        } else {
            decode_as_stored(encoded, format)?
        };
        raster.into_image(wanted)
    })
}

/// Upright, with deeper values scaled by the range that the file states or shows.
fn decode_8_bit(encoded: &[u8], format: ImageFormat) -> Result<DynamicImage> {
    let unusual = if format == ImageFormat::Tiff { tiff::decode_unusual(encoded)? } else { None };
    let (mut picture, orientation) = unusual.map_or_else(|| decode_narrowed(encoded, format), Ok)?;
    picture.apply_orientation(orientation);
    Ok(picture)
}

/// Upright, with every channel and the values that the file holds.
fn decode_as_stored(encoded: &[u8], format: ImageFormat) -> Result<Raster> {
    if format == ImageFormat::Tiff {
        return match tiff::decode_bands(encoded)? {
            Some(raster) => Ok(raster),
            None => Ok(Raster::of(&decode_8_bit(encoded, format)?)),
        };
    }
    let (mut picture, orientation) = decode_usual(encoded, format)?;
    picture.apply_orientation(orientation);
    let mut raster = Raster::of(&picture);
    if format == ImageFormat::Pnm && !raster.is_8_bit {
        // The decoder has scaled the values up to 16 bits.
        let scale = f64::from(netpbm_maximum(encoded)?) / f64::from(u16::MAX);
        raster.values.iter_mut().for_each(|value| *value = (f64::from(*value) * scale).round() as f32);
    }
    Ok(raster)
}

fn netpbm_maximum(encoded: &[u8]) -> Result<u32> {
    Ok(PnmDecoder::new(encoded).map_err(damaged)?.header().maximal_sample())
}

fn decode_usual(encoded: &[u8], format: ImageFormat) -> Result<(DynamicImage, Orientation)> {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(2 * MAX_BYTES);
    let mut reader = ImageReader::with_format(Cursor::new(encoded), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    Image::check_size(width as usize, height as usize)?;
    // Viewers show a picture whose EXIF block is unreadable as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation))
}

fn decode_narrowed(encoded: &[u8], format: ImageFormat) -> Result<(DynamicImage, Orientation)> {
    let (picture, orientation) = decode_usual(encoded, format)?;
    let Some(samples) = Samples::of(&picture) else { return Ok((picture, orientation)) };
    let full = Range::up_to(u16::MAX.into());
    let stated = match format {
        ImageFormat::Png => range::significant_bits(encoded).and_then(|bits| samples.range_of_bits(bits)),
        // The decoder has scaled a smaller maximum up. The largest is what writers put there without looking.
        ImageFormat::Pnm => (netpbm_maximum(encoded)? < u32::from(u16::MAX)).then_some(full),
        _ => Some(full),
    };
    Ok((samples.narrow(stated)?, orientation))
}

fn damaged(cause: impl Display) -> Error {
    Error::input(format!("the image cannot be decoded: {cause}").trim_end())
}

/// Whether the end-of-image marker is there: the decoder fills a missing tail with grey and reports success.
///
/// Segments are stepped over, because an EXIF thumbnail has an end marker of its own. Cameras append data after the
/// real one, so the last two bytes tell nothing.
fn jpeg_is_whole(mut rest: &[u8]) -> bool {
    while let Some(start) = rest.iter().position(|&byte| byte == 0xff) {
        rest = &rest[start + 1..];
        match *rest {
            [0xd9, ..] => return true,
            // A stuffed byte, padding, or a marker without a payload.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            [_, high, low, ..] => rest = rest.get(1 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or(&[]),
            _ => break,
        }
    }
    false
}
