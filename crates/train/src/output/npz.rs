//! Images streamed into the `.npz` layout that FID tools read.
//!
//! The array's header holds the count and comes first, so it is written last, into room kept for it. The zip crate
//! cannot go back into a member, hence the few ZIP64 records written here.

use std::io::{Seek, Write};
use std::path::Path;

use crc32fast::Hasher;
use sconce_runtime::{Error, Result};

use crate::data::Image;
use sconce_formats::staged::StagedFile;

const MEMBER: &[u8] = b"arr_0.npy";
/// Room for any count and size, and a multiple of 64 as NumPy likes.
const ARRAY_HEADER_BYTES: usize = 128;
/// Version 4.5 of the format, which added 64-bit sizes.
const ZIP64: [u8; 2] = [45, 0];
/// A 32-bit field whose value is in a ZIP64 record.
const IN_ZIP64: [u8; 4] = [0xff; 4];

/// An `.npz` file with one `uint8` array, `arr_0`, shaped `[images, height, width, 3]`.
///
/// It appears at its path when finished, and may be of any size.
#[derive(Debug)]
pub(crate) struct NpzWriter {
    file: StagedFile,
    height: usize,
    width: usize,
    images: u64,
    pixels_crc: Hasher,
}

impl NpzWriter {
    /// Starts a file of images of this size.
    pub fn create(path: impl AsRef<Path>, height: usize, width: usize) -> Result<Self> {
        Image::check_size(width, height)?;
        let mut file = StagedFile::create(path.as_ref())?;
        file.write(|file| file.write_all(&vec![0; local_header(0, 0).len() + ARRAY_HEADER_BYTES]))?;
        Ok(Self { file, height, width, images: 0, pixels_crc: Hasher::new() })
    }

    /// Appends an image.
    pub fn push(&mut self, image: &Image) -> Result<()> {
        let (width, height) = (self.width, self.height);
        if (image.width(), image.height()) != (width, height) {
            return Err(Error::input(format!("cannot add {image:?} to an array of {width}x{height} images")));
        }
        self.file.write(|file| file.write_all(image.pixels()))?;
        self.pixels_crc.update(image.pixels());
        self.images += 1;
        Ok(())
    }

    /// Records the count and puts the file in place.
    pub fn finish(mut self) -> Result<()> {
        let array_header = self.array_header();
        let mut crc = Hasher::new();
        crc.update(&array_header);
        crc.combine(&self.pixels_crc);
        let crc = crc.finalize();
        let bytes = ARRAY_HEADER_BYTES as u64 + self.images * (self.height * self.width * 3) as u64;
        let local_header = local_header(crc, bytes);
        self.file.write(|file| {
            file.write_all(&directory(crc, bytes, local_header.len() as u64 + bytes))?;
            file.rewind()?;
            file.write_all(&[local_header, array_header].concat())
        })?;
        self.file.publish()
    }

    fn array_header(&self) -> Vec<u8> {
        let Self { images, height, width, .. } = self;
        let dict = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({images}, {height}, {width}, 3), }}");
        let length = ARRAY_HEADER_BYTES - 10;
        let text = format!("{dict:<0$}\n", length - 1);
        [b"\x93NUMPY\x01\x00".as_slice(), &(length as u16).to_le_bytes(), text.as_bytes()].concat()
    }
}

/// The fields that both of a member's headers have, and the name and ZIP64 sizes that end them.
fn member_fields(crc: u32, bytes: u64) -> (Vec<u8>, Vec<u8>) {
    let sizes = [[1, 0, 16, 0].as_slice(), &bytes.to_le_bytes(), &bytes.to_le_bytes()].concat();
    let (no_flags, stored, first_of_1980) = ([0; 2], [0; 2], [0, 0, 0x21, 0]);
    let lengths = [MEMBER.len() as u8, 0, sizes.len() as u8, 0];
    let fields =
        [ZIP64.as_slice(), &no_flags, &stored, &first_of_1980, &crc.to_le_bytes(), &IN_ZIP64, &IN_ZIP64, &lengths];
    (fields.concat(), [MEMBER, &sizes].concat())
}

fn local_header(crc: u32, bytes: u64) -> Vec<u8> {
    let (fields, ending) = member_fields(crc, bytes);
    [b"PK\x03\x04".as_slice(), &fields, &ending].concat()
}

/// The central directory, to be written at `start`, and the three records that lead a reader to it.
fn directory(crc: u32, bytes: u64, start: u64) -> Vec<u8> {
    let (fields, ending) = member_fields(crc, bytes);
    // The zeros: no comment, disk 0, no attributes, and a local header at offset 0.
    let entry = [b"PK\x01\x02".as_slice(), &ZIP64, &fields, &[0; 14], &ending].concat();
    let length = entry.len() as u64;
    let [rest, one, length, end, start] = [44, 1, length, start + length, start].map(u64::to_le_bytes);
    let zip64_end = [b"PK\x06\x06".as_slice(), &rest, &ZIP64, &ZIP64, &[0; 8], &one, &one, &length, &start].concat();
    let locator = [b"PK\x06\x07".as_slice(), &[0; 4], &end, &one[..4]].concat();
    let end = [b"PK\x05\x06".as_slice(), &[0; 4], &one[..2], &one[..2], &length[..4], &IN_ZIP64, &[0; 2]].concat();
    [entry, zip64_end, locator, end].concat()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;

    use super::*;
    use crate::data::testing::{fixture, input_error, noise};

    #[test]
    fn the_member_is_byte_for_byte_what_numpy_saves() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("samples.npz");
        let mut writer = NpzWriter::create(&path, 6, 9).unwrap();
        (0..5).for_each(|seed| writer.push(&noise(9, 6, seed)).unwrap());
        assert!(input_error(writer.push(&noise(6, 9, 0))).contains("9x6"));
        assert!(!path.exists());
        writer.finish().unwrap();

        let mut archive = zip::ZipArchive::new(File::open(&path).unwrap()).unwrap();
        let mut member = Vec::new();
        // Reading to the end checks the CRC.
        archive.by_name("arr_0.npy").unwrap().read_to_end(&mut member).unwrap();
        assert_eq!(member, std::fs::read(fixture("sources/nhwc.npy")).unwrap());
    }

    #[test]
    fn sizes_past_four_gibibytes_are_recorded() {
        let (bytes, mut file) = (5 << 30, tempfile::tempfile().unwrap());
        file.write_all(&local_header(7, bytes)).unwrap();
        // The values are a hole in a sparse file.
        let start = file.seek(std::io::SeekFrom::Current(bytes as i64)).unwrap();
        file.write_all(&directory(7, bytes, start)).unwrap();
        let mut archive = zip::ZipArchive::new(file).unwrap();
        let member = archive.by_index(0).unwrap();
        assert_eq!((member.size(), member.crc32()), (bytes, 7));
    }
}
