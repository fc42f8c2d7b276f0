//! Grey and RGB TIFF files of more than 8 bits a sample: integers, floats, and the packed 10 to 14 bits of cameras.

use image::DynamicImage;
use sconce_models::vision::Resolution;
use sconce_runtime::{Error, Result};
use tiff::decoder::DecodingResult;
use tiff::decoder::ifd::Value;
use tiff::tags::Tag;
use tiff::{ColorType, TiffResult};

use super::range::{Range, SampleType, Samples};
use super::tiff::{Reader, small_tag};
use super::{Raster, damaged};

const BLACK_IS_ZERO: u8 = 1;
const RGB: u8 = 2;

/// The picture in 8 bits, or `None` if it is of any other kind.
pub(super) fn decode(encoded: &[u8], reader: &mut Reader, width: u32, height: u32) -> Result<Option<DynamicImage>> {
    let (bits, stride, colours) = match reader.colortype() {
        Ok(ColorType::Gray(bits @ 9..)) => (bits, 1, 1),
        Ok(ColorType::Multiband { bit_depth: bits @ 9.., num_samples: 2 }) => (bits, 2, 1),
        Ok(ColorType::RGB(bits @ 9..)) => (bits, 3, 3),
        Ok(ColorType::RGBA(bits @ 9..)) => (bits, 4, 3),
        _ => return Ok(None),
    };
    let mut stated =
        if bits < 16 { Some(Range::up_to(f32::from(u16::MAX >> (16 - bits)))) } else { stated_range(reader) };
    let size = Resolution { height: height as usize, width: width as usize };
    let (Raster { mut values, .. }, of_type) = read_raster(encoded, reader, size, bits, stride)?;
    if colours < stride {
        values = values.chunks_exact(stride).flat_map(|pixel| &pixel[..colours]).copied().collect();
    }
    // Some writers put an image's own extremes in the tags, which does not change the scale of floats within 0 to 1.
    stated.take_if(|range| of_type == SampleType::Float && range.black == 0.0 && range.white <= 1.0);
    Samples { width, height, values, of_type }.narrow(stated).map(Some)
}

/// Every sample of a picture of 8 `bits` or more.
pub(super) fn read_raster(
    encoded: &[u8],
    reader: &mut Reader,
    size: Resolution,
    bits: u8,
    channels: usize,
) -> Result<(Raster, SampleType)> {
    let is_planar = small_tag(reader, Tag::PlanarConfiguration) == Some(2);
    let is_8_bit = bits == 8 && numbers(reader, Tag::SampleFormat).iter().all(|format| *format == 1.0);
    let count = size.area() * channels;
    let (mut values, of_type) = if (9..16).contains(&bits) {
        let row_samples = if is_planar { size.width } else { size.width * channels };
        (unpack(encoded, reader, bits, row_samples, count)?, SampleType::U16)
    } else {
        read(reader).map_err(damaged)?
    };
    if values.len() < count {
        return Err(damaged("it has fewer values than pixels"));
    }
    values.truncate(count);
    let raster = Raster { size, channels, values, is_8_bit };
    Ok((if is_planar { raster.interleaved() } else { raster }, of_type))
}

fn read(reader: &mut Reader) -> TiffResult<(Vec<f32>, SampleType)> {
    fn each<T: Copy>(values: &[T], to_f32: impl Fn(T) -> f32) -> Vec<f32> {
        values.iter().copied().map(to_f32).collect()
    }
    let mut buffer = DecodingResult::U8(Vec::new());
    reader.read_image_to_buffer(&mut buffer)?;
    Ok(match &buffer {
        DecodingResult::U16(values) => (each(values, f32::from), SampleType::U16),
        DecodingResult::F16(values) => (each(values, f32::from), SampleType::Float),
        DecodingResult::F32(values) => (values.clone(), SampleType::Float),
        DecodingResult::F64(values) => (each(values, |value| value as f32), SampleType::Float),
        DecodingResult::U8(values) => (each(values, f32::from), SampleType::OtherInteger),
        DecodingResult::I8(values) => (each(values, f32::from), SampleType::OtherInteger),
        DecodingResult::I16(values) => (each(values, f32::from), SampleType::OtherInteger),
        DecodingResult::U32(values) => (each(values, |value| value as f32), SampleType::OtherInteger),
        DecodingResult::I32(values) => (each(values, |value| value as f32), SampleType::OtherInteger),
        DecodingResult::U64(values) => (each(values, |value| value as f32), SampleType::OtherInteger),
        DecodingResult::I64(values) => (each(values, |value| value as f32), SampleType::OtherInteger),
    })
}

/// Up to `count` samples that are packed without regard to bytes, which the tiff crate does not read.
fn unpack(encoded: &[u8], reader: &mut Reader, bits: u8, row_samples: usize, count: usize) -> Result<Vec<f32>> {
    let is_plain = [Tag::Compression, Tag::SampleFormat, Tag::FillOrder]
        .into_iter()
        .all(|tag| numbers(reader, tag).iter().all(|&value| value == 1.0));
    let is_upright = matches!(small_tag(reader, Tag::PhotometricInterpretation), Some(BLACK_IS_ZERO | RGB));
    let strips = reader.get_tag_u64_vec(Tag::StripOffsets).ok().zip(reader.get_tag_u64_vec(Tag::StripByteCounts).ok());
    let Some((starts, lengths)) = strips.filter(|_| is_plain && is_upright) else {
        return Err(Error::input(format!(
            "a {bits}-bit TIFF is read only from uncompressed strips of unsigned values"
        ))
        .advise("Save it uncompressed, or with 8 bits"));
    };
    let bits = usize::from(bits);
    let mut values = Vec::new();
    for (start, length) in starts.into_iter().zip(lengths) {
        let strip = encoded.get(start as usize..).and_then(|rest| rest.get(..length as usize));
        for row in strip.ok_or_else(|| damaged("it is truncated"))?.chunks_exact((row_samples * bits).div_ceil(8)) {
            if values.len() == count {
                return Ok(values);
            }
            for first in (0..row_samples * bits).step_by(bits) {
                let bit = |position: usize| u16::from((row[position / 8] >> (7 - position % 8)) & 1);
                values.push((first..first + bits).fold(0u16, |value, position| (value << 1) | bit(position)).into());
            }
        }
    }
    Ok(values)
}

/// Black stays at zero unless the file goes below it.
fn stated_range(reader: &mut Reader) -> Option<Range> {
    let mut highest = |tag| numbers(reader, tag).into_iter().reduce(f32::max);
    let white = highest(Tag::SMaxSampleValue).or_else(|| highest(Tag::MaxSampleValue))?;
    let black = numbers(reader, Tag::SMinSampleValue).into_iter().fold(0.0, f32::min);
    // The limits of the type itself, which libtiff's writers put there by default, say nothing.
    let is_default = white == f32::from(u16::MAX) || white >= i32::MAX as f32;
    (!is_default).then_some(Range { black, white })
}

/// A tag's values, of whatever numeric type.
fn numbers(reader: &mut Reader, tag: Tag) -> Vec<f32> {
    let number = |value: Value| match value {
        Value::Float(value) => Some(value),
        Value::Double(value) => Some(value as f32),
        other => other.clone().into_u64().map(|value| value as f32).or(other.into_i64().map(|value| value as f32)).ok(),
    };
    match reader.find_tag(tag) {
        Ok(Some(Value::List(values))) => values.into_iter().filter_map(number).collect(),
        Ok(Some(value)) => number(value).into_iter().collect(),
        _ => Vec::new(),
    }
}
