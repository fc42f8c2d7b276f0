//! The common kinds of TIFF that the image crate refuses or misreads: deep samples, palette, grey with alpha, and
//! YCbCr, which is how most JPEG-compressed ones are stored.

use std::fs::File;
use std::io::{BufReader, Cursor};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};
use sconce_models::vision::Resolution;
use sconce_runtime::Result;
use tiff::decoder::{Decoder, Limits};
use tiff::tags::Tag;
use tiff::{ColorType, TiffResult};

use super::{MAX_BYTES, Raster, contained, damaged, deep_tiff};
use crate::data::Image;

const GREY: u8 = 1;
const PALETTE: u8 = 3;

pub(super) type Reader<'a> = Decoder<Cursor<&'a [u8]>>;

fn open(encoded: &[u8]) -> TiffResult<Reader<'_>> {
    let mut limits = Limits::default();
    limits.intermediate_buffer_size = encoded.len();
    limits.decoding_buffer_size = 2 * MAX_BYTES as usize;
    Ok(Decoder::new(Cursor::new(encoded))?.with_limits(limits))
}

/// Whether the file is a TIFF with pictures after its first.
pub(in crate::data) fn has_more_pages(path: &Path) -> bool {
    let look = || {
        let file = BufReader::new(File::open(path).map_err(damaged)?);
        Ok(Decoder::new(file).map_err(damaged)?.more_images())
    };
    contained(look).unwrap_or(false)
}

/// The picture and its orientation, or `None` if it is of any other kind.
pub(super) fn decode_unusual(encoded: &[u8]) -> Result<Option<(DynamicImage, Orientation)>> {
    let mut reader = open(encoded).map_err(damaged)?;
    let (width, height) = reader.dimensions().map_err(damaged)?;
    Image::check_size(width as usize, height as usize)?;
    let orientation = orientation(&mut reader);
    if let Some(picture) = deep_tiff::decode(encoded, &mut reader, width, height)? {
        return Ok(Some((picture, orientation)));
    }
    let pixels = rgb(encoded, &mut reader, width as usize, height as usize).map_err(damaged)?;
    let picture = pixels.and_then(|pixels| RgbImage::from_raw(width, height, pixels));
    Ok(picture.map(|picture| (picture.into(), orientation)))
}

/// The upright values of a grey, RGB or multiband picture, or `None` if it is of any other kind.
pub(super) fn decode_bands(encoded: &[u8]) -> Result<Option<Raster>> {
    let mut reader = open(encoded).map_err(damaged)?;
    let (width, height) = reader.dimensions().map_err(damaged)?;
    Image::check_size(width as usize, height as usize)?;
    let (bits, channels) = match reader.colortype() {
        Ok(ColorType::Gray(bits @ 8..)) => (bits, 1),
        Ok(ColorType::RGB(bits @ 8..)) => (bits, 3),
        Ok(ColorType::RGBA(bits @ 8..)) => (bits, 4),
        Ok(ColorType::Multiband { bit_depth: bits @ 8.., num_samples }) => (bits, num_samples.into()),
        _ => return Ok(None),
    };
    let orientation = orientation(&mut reader);
    let size = Resolution { height: height as usize, width: width as usize };
    let (raster, _) = deep_tiff::read_raster(encoded, &mut reader, size, bits, channels)?;
    Ok(Some(raster.upright(orientation)))
}

fn orientation(reader: &mut Reader) -> Orientation {
    small_tag(reader, Tag::Orientation).and_then(Orientation::from_exif).unwrap_or(Orientation::NoTransforms)
}

pub(super) fn small_tag(reader: &mut Reader, tag: Tag) -> Option<u8> {
    reader.find_tag_unsigned(tag).ok().flatten()
}

fn samples(reader: &mut Reader, bytes: usize) -> TiffResult<Vec<u8>> {
    let mut samples = vec![0; bytes];
    reader.read_image_bytes(&mut samples)?;
    Ok(samples)
}

fn rgb(encoded: &[u8], reader: &mut Reader, width: usize, height: usize) -> TiffResult<Option<Vec<u8>>> {
    if small_tag(reader, Tag::PhotometricInterpretation) == Some(PALETTE) {
        let Some(as_grey) = relabel_as_grey(encoded) else { return Ok(None) };
        return look_up_palette(&mut open(&as_grey)?, width, height);
    }
    let interleaved = small_tag(reader, Tag::PlanarConfiguration).is_none_or(|planes| planes == 1);
    Ok(match reader.colortype()? {
        ColorType::Multiband { bit_depth: 8, num_samples: 2 } if interleaved => {
            Some(samples(reader, width * height * 2)?.into_iter().step_by(2).flat_map(|grey| [grey; 3]).collect())
        }
        ColorType::YCbCr(8) if interleaved => {
            Some(samples(reader, width * height * 3)?.as_chunks().0.iter().copied().flat_map(from_ycbcr).collect())
        }
        _ => None,
    })
}

/// A copy that declares its palette indices to be grey levels, which the tiff crate is willing to read.
fn relabel_as_grey(encoded: &[u8]) -> Option<Vec<u8>> {
    let is_little_endian = encoded.starts_with(b"II");
    let number = |bytes: &[u8]| {
        let push = |number: usize, byte: &u8| (number << 8) | usize::from(*byte);
        if is_little_endian { bytes.iter().rev().fold(0, push) } else { bytes.iter().fold(0, push) }
    };
    // BigTIFF has wider offsets and counts.
    let (word, count_bytes) = if number(encoded.get(2..4)?) == 43 { (8, 8) } else { (4, 2) };
    let directory = number(encoded.get(word..2 * word)?);
    let mut copy = encoded.to_vec();
    // An entry is a tag, a type, a count and a value, which here is one short.
    let mut entries = copy.get_mut(directory..)?.get_mut(count_bytes..)?.chunks_exact_mut(4 + 2 * word);
    let entry = entries.find(|entry| number(&entry[..2]) == usize::from(Tag::PhotometricInterpretation.to_u16()))?;
    entry[4 + word + usize::from(!is_little_endian)] = GREY;
    Some(copy)
}

fn look_up_palette(reader: &mut Reader, width: usize, height: usize) -> TiffResult<Option<Vec<u8>>> {
    let ColorType::Gray(bits @ (1 | 2 | 4 | 8)) = reader.colortype()? else { return Ok(None) };
    // All the reds, then the greens, then the blues, as 16-bit values.
    let (palette, bits) = (reader.get_tag_u16_vec(Tag::ColorMap)?, usize::from(bits));
    let colours = 1 << bits;
    if palette.len() != 3 * colours {
        return Ok(None);
    }
    let row_bytes = (width * bits).div_ceil(8);
    let mut pixels = Vec::with_capacity(width * height * 3);
    for row in samples(reader, row_bytes * height)?.chunks_exact(row_bytes) {
        for bit in (0..width * bits).step_by(bits) {
            let index = usize::from(row[bit / 8] >> (8 - bits - bit % 8)) % colours;
            pixels.extend([0, 1, 2].map(|channel| (palette[channel * colours + index] >> 8) as u8));
        }
    }
    Ok(Some(pixels))
}

/// Full-range BT.601, as in JPEG.
fn from_ycbcr(pixel: [u8; 3]) -> [u8; 3] {
    let [luma, blue, red] = pixel.map(f32::from);
    let (blue, red) = (blue - 128.0, red - 128.0);
    [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue].map(|chroma| (luma + chroma).round() as u8)
}
