//! Images streamed into the `.npz` layout that FID tools read.
//!
//! The array's header holds the count and comes first, so it is written last, into room kept for it. The zip crate
//! cannot go back into a member, hence the few ZIP64 records written here.

use std::io::{Seek, Write};
use std::path::Path;

use crc32fast::Hasher;
use sconce_models::vision::{PixelFormat, Resolution};
use sconce_runtime::{Error, Result};

use crate::data::{Image, array_header};
use sconce_formats::staged::StagedFile;

const MEMBER: &[u8] = b"arr_0.npy";
/// Version 4.5 of the format, which added 64-bit sizes.
const ZIP64: [u8; 2] = [45, 0];
/// A 32-bit field whose value is in a ZIP64 record.
const IN_ZIP64: [u8; 4] = [0xff; 4];

/// An `.npz` file with one array, `arr_0`, shaped `[images, height, width, channels]`.
///
/// It appears at its path when finished, and may be of any size.
#[derive(Debug)]
pub(crate) struct NpzWriter {
    file: StagedFile,
    size: Resolution,
    format: PixelFormat,
    images: u64,
    pixels_crc: Hasher,
}

impl NpzWriter {
    /// Starts a file of images of this size and format.
    pub fn create(path: impl AsRef<Path>, size: Resolution, format: PixelFormat) -> Result<Self> {
        Image::check_size(size.width, size.height)?;
        let mut file = StagedFile::create(path.as_ref())?;
        file.write(|file| file.write_all(&[local_header(0, 0), array_header(0, size, format)].concat()))?;
        Ok(Self { file, size, format, images: 0, pixels_crc: Hasher::new() })
    }

    /// Appends an image.
    pub fn push(&mut self, image: &Image) -> Result<()> {
        let Resolution { height, width } = self.size;
        if (image.size(), image.format()) != (self.size, self.format) {
            return Err(Error::input(format!("cannot add {image:?} to an array of {width}x{height} images")));
        }
        let values = image.stored_values();
        self.file.write(|file| file.write_all(&values))?;
        self.pixels_crc.update(&values);
        self.images += 1;
        Ok(())
    }

    /// Records the count and puts the file in place.
    pub fn finish(mut self) -> Result<()> {
        let array_header = array_header(self.images, self.size, self.format);
        let mut crc = Hasher::new();
        crc.update(&array_header);
        crc.combine(&self.pixels_crc);
        let crc = crc.finalize();
        let bytes = array_header.len() as u64 + self.images * (self.size.area() * self.format.bytes()) as u64;
        let local_header = local_header(crc, bytes);
        self.file.write(|file| {
            file.write_all(&directory(crc, bytes, local_header.len() as u64 + bytes))?;
            file.rewind()?;
            file.write_all(&[local_header, array_header].concat())
        })?;
        self.file.publish()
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
        let mut writer = NpzWriter::create(&path, [6, 9].into(), PixelFormat::RGB).unwrap();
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
