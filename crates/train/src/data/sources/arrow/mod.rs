//! Arrow streams and files with a column of encoded images, as `save_to_disk` of Hugging Face's `datasets` writes them.
//!
//! Arrow stores each value as it is, so only the headers and offsets are parsed and the images are read in place.

mod batch;
mod flatbuffer;
mod schema;

use std::fs::File;
use std::path::Path;

use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, Result};

use self::batch::Batch;
use self::flatbuffer::Table;
use super::storage::{self, Extent, Place};
use super::{Contents, Source, columns};
use crate::data::{Image, decode};

/// A file is this, a stream, and an index that is not needed.
const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
const MAX_HEADER_BYTES: u64 = 1 << 26;

// The fields of `Message` in the format's Message.fbs, and its tags for headers.
const MESSAGE_TAG: usize = 1;
const MESSAGE_HEADER: usize = 2;
const MESSAGE_BODY_LENGTH: usize = 3;
const SCHEMA: u8 = 1;
const RECORD_BATCH: u8 = 3;

fn damaged() -> Error {
    Error::input("it is damaged, or is not an Arrow file")
}

struct Stream {
    file: File,
    length: u64,
    position: u64,
}

struct Message {
    metadata: Vec<u8>,
    body: Extent,
}

impl Message {
    /// Its header, if that is of the kind `tag`.
    fn header(&self, tag: u8) -> Option<Table<'_>> {
        Table::root(&self.metadata).filter(|root| root.scalar::<1>(MESSAGE_TAG) == [tag])?.table(MESSAGE_HEADER)
    }
}

impl Stream {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::input)?;
        let length = file.metadata().map_err(Error::input)?.len();
        let mut stream = Self { file, length, position: 0 };
        if stream.read(FILE_MAGIC.len() as u64)? != FILE_MAGIC {
            stream.position = 0;
        }
        Ok(stream)
    }

    fn skip(&mut self, length: u64) -> Result<Extent> {
        if length > self.length - self.position {
            return Err(Error::input("it is truncated, or is not an Arrow file"));
        }
        let start = self.position;
        self.position += length;
        Ok(Extent { start, length })
    }

    fn read(&mut self, length: u64) -> Result<Vec<u8>> {
        let extent = self.skip(length)?;
        storage::read(&self.file, extent)
    }

    /// `None` at the end marker.
    fn next_message(&mut self) -> Result<Option<Message>> {
        let mut length = little_endian(&self.read(4)?);
        // Since Arrow 0.15 a marker comes before the length.
        if length == u64::from(u32::MAX) {
            length = little_endian(&self.read(4)?);
        }
        match length {
            0 => return Ok(None),
            1..=MAX_HEADER_BYTES => {}
            _ => return Err(damaged()),
        }
        let metadata = self.read(length)?;
        let root = Table::root(&metadata).ok_or_else(damaged)?;
        let body = self.skip(u64::from_le_bytes(root.scalar(MESSAGE_BODY_LENGTH)))?;
        Ok(Some(Message { metadata, body }))
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| (number << 8) | u64::from(byte))
}

struct Rows {
    place: Place,
    /// A null row is empty.
    extents: Vec<Extent>,
    labels: Option<Vec<i64>>,
}

pub(super) fn open(path: &Path, remarks: &mut Vec<String>) -> Result<Contents> {
    let mut stream = Stream::open(path)?;
    let first = stream.next_message()?.ok_or_else(damaged)?;
    let leaves = schema::leaves(first.header(SCHEMA).ok_or_else(damaged)?)?;
    let leaf = match columns::choose(&leaves.iter().map(|leaf| &leaf.column).collect::<Vec<_>>(), remarks)? {
        Ok(index) => &leaves[index],
        Err(reason) => return Ok(Contents::Other(reason)),
    };
    let label = leaves.iter().find(|leaf| columns::LABEL_NAMES.contains(&leaf.column.name.as_str()));
    let label = label.and_then(|leaf| Some((leaf.position, leaf.integer?)));
    let (mut extents, mut labels) = (Vec::new(), Vec::new());
    loop {
        if stream.position == stream.length {
            remarks.push("a table without its end marker may have been cut short".into());
            break;
        }
        let Some(message) = stream.next_message()? else { break };
        if let Some(header) = message.header(RECORD_BATCH) {
            let batch = Batch::new(&stream.file, header, message.body)?;
            extents.extend(batch.extents(leaf)?);
            if let Some((position, integer)) = label {
                labels.extend(batch.integers(position, integer)?);
            }
        }
    }
    let labels = label.and_then(|_| labels.into_iter().collect());
    Ok(Contents::Images(Box::new(Rows { place: Place::File(path.to_owned()), extents, labels })))
}

impl Source for Rows {
    fn len(&self) -> usize {
        self.extents.len()
    }

    fn name(&self, index: usize) -> String {
        format!("[{index}]")
    }

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        if self.extents[index].length == 0 {
            return Err(Error::input("the row has no image bytes"));
        }
        decode::bytes(&self.place.read(self.extents[index])?, format)
    }

    fn labels(&self) -> Result<Option<Vec<i64>>> {
        Ok(self.labels.clone())
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.extents[index].length
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        self.place.excerpt(self.extents[index])
    }
}
