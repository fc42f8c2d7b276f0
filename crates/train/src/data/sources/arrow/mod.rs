//! Arrow streams and files with a column of encoded images, as `save_to_disk` of Hugging Face's `datasets` writes them.
//!
//! Arrow stores each value as it is, so only the headers and offsets are parsed and the images are read in place.

mod flatbuffer;
mod schema;

use std::fs::File;
use std::path::Path;

use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, Result};

use self::flatbuffer::Table;
use self::schema::{Leaf, Position};
use super::storage::{self, Extent, Place};
use super::{Contents, Source, columns};
use crate::data::{Image, decode};

/// A file is this, a stream, and an index that is not needed.
const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
const MAX_HEADER_BYTES: u64 = 1 << 26;

// The fields of `Message` and `RecordBatch` in the format's Message.fbs, and its tags for headers.
const MESSAGE_TAG: usize = 1;
const MESSAGE_HEADER: usize = 2;
const MESSAGE_BODY_LENGTH: usize = 3;
const BATCH_ROWS: usize = 0;
const BATCH_BUFFERS: usize = 2;
const BATCH_COMPRESSION: usize = 3;
const BATCH_VIEW_BUFFERS: usize = 4;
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

/// `length` bytes from `offset` in `outer`, which must hold them.
fn within(outer: Extent, offset: u64, length: u64) -> Result<Extent> {
    if offset.saturating_add(length) > outer.length {
        return Err(damaged());
    }
    Ok(Extent { start: outer.start + offset, length })
}

struct Rows {
    place: Place,
    /// A null row is empty.
    extents: Vec<Extent>,
}

pub(super) fn open(path: &Path, remarks: &mut Vec<String>) -> Result<Contents> {
    let mut stream = Stream::open(path)?;
    let first = stream.next_message()?.ok_or_else(damaged)?;
    let leaves = schema::leaves(first.header(SCHEMA).ok_or_else(damaged)?)?;
    let leaf = match columns::choose(&leaves.iter().map(|leaf| &leaf.column).collect::<Vec<_>>(), remarks)? {
        Ok(index) => &leaves[index],
        Err(reason) => return Ok(Contents::Other(reason)),
    };
    let mut extents = Vec::new();
    loop {
        if stream.position == stream.length {
            remarks.push("a table without its end marker may have been cut short".into());
            break;
        }
        let Some(message) = stream.next_message()? else { break };
        if let Some(batch) = message.header(RECORD_BATCH) {
            extents.extend(rows_of(&stream.file, batch, message.body, leaf)?);
        }
    }
    Ok(Contents::Images(Box::new(Rows { place: Place::File(path.to_owned()), extents })))
}

/// Where the value of `leaf` is, for each row of a record batch.
fn rows_of(file: &File, batch: Table, body: Extent, leaf: &Leaf) -> Result<Vec<Extent>> {
    if batch.table(BATCH_COMPRESSION).is_some() {
        return Err(Error::input("a compressed Arrow file is not read").advise("Save it uncompressed, or as Parquet"));
    }
    let offset_bytes = leaf.offset_bytes.ok_or_else(|| {
        Error::input(format!("the column `{}` is a dictionary or a view", leaf.column.name))
            .advise("Cast it to binary, or save the table as Parquet")
    })?;
    let rows = u64::from_le_bytes(batch.scalar(BATCH_ROWS));
    if rows == 0 {
        return Ok(Vec::new());
    }
    let buffer = |field: Position, nth: usize| {
        let view_buffers = batch.vector::<8>(BATCH_VIEW_BUFFERS).iter().take(field.views);
        let index =
            view_buffers.fold(field.buffers + nth, |sum, count| sum.saturating_add(little_endian(count) as usize));
        let (offset, length) = batch.vector::<16>(BATCH_BUFFERS).get(index).ok_or_else(damaged)?.split_at(8);
        within(body, little_endian(offset), little_endian(length))
    };

    let offsets = within(buffer(leaf.position, 1)?, 0, rows.saturating_add(1).saturating_mul(offset_bytes as u64))?;
    let offsets: Vec<u64> = storage::read(file, offsets)?.chunks_exact(offset_bytes).map(little_endian).collect();
    let values = buffer(leaf.position, 2)?;
    let mut extents = Vec::new();
    for (&start, &end) in offsets.iter().zip(&offsets[1..]) {
        extents.push(within(values, start, end.checked_sub(start).ok_or_else(damaged)?)?);
    }
    for &field in leaf.parents.iter().chain([&leaf.position]) {
        // Without nulls the bitmap may be left out.
        let bitmap = buffer(field, 0)?;
        if bitmap.length > 0 {
            let valid = storage::read(file, within(bitmap, 0, rows.div_ceil(8))?)?;
            for (row, extent) in extents.iter_mut().enumerate() {
                if valid[row / 8] & (1 << (row % 8)) == 0 {
                    extent.length = 0;
                }
            }
        }
    }
    Ok(extents)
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

    fn stored_size(&self, index: usize) -> u64 {
        self.extents[index].length
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        self.place.excerpt(self.extents[index])
    }
}
