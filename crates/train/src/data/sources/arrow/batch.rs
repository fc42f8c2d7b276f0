//! The values of one record batch.

use std::fs::File;

use sconce_runtime::{Error, Result};

use super::flatbuffer::Table;
use super::schema::{Integer, Leaf, Position};
use super::{damaged, little_endian};
use crate::data::sources::storage::{self, Extent};

// The fields of `RecordBatch` in the format's Message.fbs.
const ROWS: usize = 0;
const BUFFERS: usize = 2;
const COMPRESSION: usize = 3;
const VIEW_BUFFERS: usize = 4;

/// `length` bytes from `offset` in `outer`, which must hold them.
fn within(outer: Extent, offset: u64, length: u64) -> Result<Extent> {
    if offset.saturating_add(length) > outer.length {
        return Err(damaged());
    }
    Ok(Extent { start: outer.start + offset, length })
}

pub(super) struct Batch<'a> {
    file: &'a File,
    header: Table<'a>,
    body: Extent,
    rows: u64,
}

impl<'a> Batch<'a> {
    pub fn new(file: &'a File, header: Table<'a>, body: Extent) -> Result<Self> {
        if header.table(COMPRESSION).is_some() {
            return Err(
                Error::input("a compressed Arrow file is not read").advise("Save it uncompressed, or as Parquet")
            );
        }
        Ok(Self { file, header, body, rows: u64::from_le_bytes(header.scalar(ROWS)) })
    }

    /// Where the value of the binary column `leaf` is, for each row. A null one is empty.
    pub fn extents(&self, leaf: &Leaf) -> Result<Vec<Extent>> {
        let offset_bytes = leaf.offset_bytes.ok_or_else(|| {
            Error::input(format!("the column `{}` is a dictionary or a view", leaf.column.name))
                .advise("Cast it to binary, or save the table as Parquet")
        })?;
        if self.rows == 0 {
            return Ok(Vec::new());
        }
        let offsets = self.numbers(leaf.position, self.rows.saturating_add(1), offset_bytes)?;
        let values = self.buffer(leaf.position, 2)?;
        let mut extents = Vec::new();
        for (&start, &end) in offsets.iter().zip(&offsets[1..]) {
            extents.push(within(values, start, end.checked_sub(start).ok_or_else(damaged)?)?);
        }
        for &field in leaf.parents.iter().chain([&leaf.position]) {
            self.null_rows(field)?.into_iter().for_each(|row| extents[row].length = 0);
        }
        Ok(extents)
    }

    /// Each row's value in a column of whole numbers, unless it is null.
    pub fn integers(&self, field: Position, integer: Integer) -> Result<Vec<Option<i64>>> {
        let numbers = self.numbers(field, self.rows, integer.bytes)?;
        let mut integers: Vec<_> = numbers.into_iter().map(|bits| Some(integer.value_of(bits))).collect();
        self.null_rows(field)?.into_iter().for_each(|row| integers[row] = None);
        Ok(integers)
    }

    fn buffer(&self, field: Position, nth: usize) -> Result<Extent> {
        let view_buffers = self.header.vector::<8>(VIEW_BUFFERS).iter().take(field.views);
        let index =
            view_buffers.fold(field.buffers + nth, |sum, count| sum.saturating_add(little_endian(count) as usize));
        let (offset, length) = self.header.vector::<16>(BUFFERS).get(index).ok_or_else(damaged)?.split_at(8);
        within(self.body, little_endian(offset), little_endian(length))
    }

    /// What follows the bitmap of `field`: `count` numbers of so many `bytes`.
    fn numbers(&self, field: Position, count: u64, bytes: usize) -> Result<Vec<u64>> {
        let numbers = within(self.buffer(field, 1)?, 0, count.saturating_mul(bytes as u64))?;
        Ok(storage::read(self.file, numbers)?.chunks_exact(bytes).map(little_endian).collect())
    }

    fn null_rows(&self, field: Position) -> Result<Vec<usize>> {
        let bitmap = self.buffer(field, 0)?;
        // Without nulls the bitmap may be left out.
        if bitmap.length == 0 {
            return Ok(Vec::new());
        }
        let valid = storage::read(self.file, within(bitmap, 0, self.rows.div_ceil(8))?)?;
        Ok((0..self.rows as usize).filter(|row| valid[row / 8] & (1 << (row % 8)) == 0).collect())
    }
}
