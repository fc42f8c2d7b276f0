//! NumPy's `.npy` format: a Python dict that describes the array, then its values.
//!
//! The header is read here because `npyz` 0.9 refuses Python 2's, and hangs or panics on some damaged ones.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// NumPy itself refuses headers far shorter than this.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Which end of a number comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    /// The least significant byte.
    Little,
    /// The most significant byte.
    Big,
}

impl ByteOrder {
    fn word(self, bytes: [u8; 2]) -> u16 {
        if self == Self::Big { u16::from_be_bytes(bytes) } else { u16::from_le_bytes(bytes) }
    }
}

/// A type of value that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// `uint8`.
    U8,
    /// `uint16`.
    U16(ByteOrder),
    /// `int16`.
    I16(ByteOrder),
    /// `float16`.
    F16(ByteOrder),
    /// `float32`.
    F32(ByteOrder),
    /// `float64`.
    F64(ByteOrder),
}

impl Element {
    /// The size of one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16(_) | Self::I16(_) | Self::F16(_) => 2,
            Self::F32(_) => 4,
            Self::F64(_) => 8,
        }
    }

    /// Whether it has fractions.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16(_) | Self::F32(_) | Self::F64(_))
    }

    /// The values in `data`.
    pub fn to_f32(self, data: &[u8]) -> Vec<f32> {
        fn each<const N: usize>(data: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            data.as_chunks().0.iter().copied().map(value).collect()
        }
        match self {
            Self::U8 => each(data, |[byte]| byte.into()),
            Self::U16(order) => each(data, |bytes| order.word(bytes).into()),
            Self::I16(order) => each(data, |bytes| order.word(bytes).cast_signed().into()),
            Self::F16(order) => each(data, |bytes| half::f16::from_bits(order.word(bytes)).into()),
            Self::F32(ByteOrder::Little) => each(data, f32::from_le_bytes),
            Self::F32(ByteOrder::Big) => each(data, f32::from_be_bytes),
            Self::F64(ByteOrder::Little) => each(data, |bytes| f64::from_le_bytes(bytes) as f32),
            Self::F64(ByteOrder::Big) => each(data, |bytes| f64::from_be_bytes(bytes) as f32),
        }
    }
}

/// What a file says of its array.
#[derive(Debug)]
pub struct Header {
    /// NumPy's name for the type, such as `<f4`.
    pub descr: String,
    /// Whether the first index is the one that changes fastest.
    pub fortran_order: bool,
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    /// Where the values start.
    pub data_start: u64,
}

impl Header {
    /// Reads up to the first value.
    pub fn read(reader: &mut impl Read) -> Result<Self> {
        Self::parse(reader).ok_or_else(|| Error::input("it is not a NumPy array, or its header is damaged"))
    }

    fn parse(reader: &mut impl Read) -> Option<Self> {
        let (mut magic, mut length) = ([0; 8], [0; 4]);
        reader.read_exact(&mut magic).ok()?;
        let length_bytes = match magic.strip_prefix(b"\x93NUMPY")? {
            [1, _] => 2,
            [2 | 3, _] => 4,
            _ => return None,
        };
        reader.read_exact(&mut length[..length_bytes]).ok()?;
        let length = Some(u64::from(u32::from_le_bytes(length))).filter(|&length| length <= MAX_HEADER_BYTES)?;
        let mut text = vec![0; length as usize];
        reader.read_exact(&mut text).ok()?;
        let text = String::from_utf8_lossy(&text).replace('"', "'");
        let after = |key: &str| Some(text.split_once(key)?.1.trim_start().strip_prefix(':')?.trim_start());
        let sides = after("'shape'")?.strip_prefix('(')?.split_once(')')?.0.split(',');
        // Python 2 wrote its integers with an L.
        let sides = sides.map(|side| side.trim().trim_end_matches('L')).filter(|side| !side.is_empty());
        let descr = after("'descr'")?.strip_prefix('\'').and_then(|rest| rest.split('\'').next());
        Some(Self {
            descr: descr.unwrap_or("structured").to_owned(),
            fortran_order: after("'fortran_order'")?.starts_with("True"),
            shape: sides.map(|side| side.parse().ok()).collect::<Option<_>>()?,
            data_start: 8 + length_bytes as u64 + length,
        })
    }

    /// The type of the values, if it is one that can be read.
    pub fn element(&self) -> Option<Element> {
        let order = if self.descr.starts_with('>') { ByteOrder::Big } else { ByteOrder::Little };
        match self.descr.trim_start_matches(['<', '>', '|', '=']) {
            "u1" => Some(Element::U8),
            "u2" => Some(Element::U16(order)),
            "i2" => Some(Element::I16(order)),
            "f2" => Some(Element::F16(order)),
            "f4" => Some(Element::F32(order)),
            "f8" => Some(Element::F64(order)),
            _ => None,
        }
    }

    /// The bytes that the values take, checked against the length of the whole file.
    pub fn data_bytes(&self, element: Element, file_bytes: u64) -> Result<u64> {
        let bytes = self.shape.iter().try_fold(element.bytes() as u64, |bytes, &side| bytes.checked_mul(side as u64));
        bytes.filter(|&bytes| bytes <= file_bytes.saturating_sub(self.data_start)).ok_or_else(|| {
            Error::input(format!("it is truncated: {file_bytes} bytes cannot hold an array of shape {:?}", self.shape))
        })
    }
}

/// The first 128 bytes of a file of such an array, which has up to four axes.
pub fn header(descr: &str, shape: &[u64]) -> Vec<u8> {
    const LENGTH: u16 = 118;
    let sides: Vec<String> = shape.iter().map(u64::to_string).collect();
    let dict = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({}), }}", sides.join(", "));
    let text = format!("{dict:<0$}\n", usize::from(LENGTH) - 1);
    [b"\x93NUMPY\x01\x00".as_slice(), &LENGTH.to_le_bytes(), text.as_bytes()].concat()
}

/// The shape and the row-major values of a `.npy` file of `float32` or `float64`, in C or Fortran order.
pub fn read_npy_f32(path: impl AsRef<Path>) -> Result<(Vec<usize>, Vec<f32>)> {
    let path = path.as_ref();
    read_floats(path).map_err(|cause| Error::reading(path, cause))
}

fn read_floats(path: &Path) -> Result<(Vec<usize>, Vec<f32>)> {
    let mut file = File::open(path).map_err(Error::input)?;
    let header = Header::read(&mut file)?;
    let element = header.element().filter(|element| element.is_float()).ok_or_else(|| {
        Error::input(format!("its values are of type {}", header.descr)).advise("Save them as float32 or float64")
    })?;
    let mut data = vec![0; header.data_bytes(element, file.metadata().map_err(Error::input)?.len())? as usize];
    file.read_exact(&mut data).map_err(Error::input)?;
    let mut values = element.to_f32(&data);
    if header.fortran_order {
        values = (0..values.len()).map(|index| values[column_major(index, &header.shape)]).collect();
    }
    Ok((header.shape, values))
}

/// Where Fortran order keeps the value whose row-major position is `index`.
fn column_major(index: usize, shape: &[usize]) -> usize {
    shape.iter().rev().fold((0, index), |(position, rest), side| (position * side + rest % side, rest / side)).0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    /// A file that `tests/reference/images.py` wrote.
    fn fixture(name: &str) -> std::path::PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images").join(name)
    }

    fn input_error<T: std::fmt::Debug>(outcome: Result<T>) -> String {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        error.to_string()
    }

    #[test]
    fn floats_of_either_width_and_order_are_read_row_major() {
        let expected = (vec![2, 3, 4], (0..24).map(|value| value as f32 / 4.0).collect());
        for name in ["f32.npy", "f64_fortran.npy", "f32_big_endian_v2.npy"] {
            assert_eq!(read_npy_f32(fixture("floats").join(name)).unwrap(), expected, "{name}");
        }
    }

    #[test]
    fn other_types_and_every_truncation_are_refused() {
        assert!(input_error(read_npy_f32(fixture("sources/nhwc.npy"))).contains("|u1"));
        let whole = std::fs::read(fixture("floats/f32.npy")).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        for length in 0..whole.len() {
            std::fs::write(&file, &whole[..length]).unwrap();
            assert!(input_error(read_npy_f32(&file)).contains(if length < 128 { "header" } else { "truncated" }));
        }
    }
}
