//! Parquet files with a column of encoded images, as Hugging Face's `datasets` writes them.
//!
//! Parquet compresses hundreds of images as one page, so reading a row in place would cost a page each time. A row
//! group is instead unpacked to the scratch file when it is first needed, and any order of access stays linear.
//!
//! A group's room there holds a byte that is set once the rest is whole, each row's length, and the images.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use parquet::file::reader::FileReader;
use parquet::file::serialized_reader::{SerializedFileReader, SerializedPageReader};
use parquet::record::{Field, Row as Record};
use parquet::schema::types::{ColumnDescPtr, Type as Schema};
use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, ErrorKind, Result};

use super::columns::{self, Column};
use super::scratch::Scratch;
use super::storage::{Extent, Place};
use super::{Contents, Source};
use crate::data::{Image, decode};

/// Bounds the room that a damaged size can reserve.
const MAX_ROOM: i64 = 1 << 36;

/// Where a row's image is.
#[derive(Clone, Copy)]
enum Row {
    Null,
    Shared(Extent),
    /// In this process's overflow file.
    Overflowed(Extent),
}

struct RowGroup {
    first_row: usize,
    rows: usize,
    chunk: ColumnChunkMetaData,
    /// Where the chunk is in the Parquet file.
    stored: Extent,
    /// Where its room in the scratch file starts.
    room: u64,
    /// How much of the room is for images.
    capacity: u64,
    unpacked: OnceLock<Result<Vec<Row>>>,
}

struct Table {
    path: PathBuf,
    groups: Vec<RowGroup>,
    scratch: Arc<Scratch>,
    /// Held while unpacking, so that the workers do not each hold a page of this file at once.
    unpacking: Mutex<()>,
}

pub(super) fn open(path: &Path, scratch: &Arc<Scratch>, remarks: &mut Vec<String>) -> Result<Contents> {
    let file = File::open(path).map_err(Error::input)?;
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&file).map_err(Error::input)?;
    let columns: Vec<Column> = metadata.file_metadata().schema_descr().columns().iter().map(describe).collect();
    let column = match columns::choose(&columns.iter().collect::<Vec<_>>(), remarks)? {
        Ok(column) => column,
        Err(reason) => return Ok(Contents::Other(reason)),
    };
    let mut groups = Vec::new();
    let mut first_row = 0;
    for group in metadata.row_groups() {
        let rows = u32::try_from(group.num_rows()).map_err(|_| Error::input("its row count is damaged"))? as usize;
        let chunk = group.column(column).clone();
        let (start, length) = chunk.byte_range();
        let unpacked_size = chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size());
        let capacity = unpacked_size.clamp(0, MAX_ROOM) as u64;
        let room = scratch.reserve(1 + 8 * rows as u64 + capacity);
        let stored = Extent { start, length };
        groups.push(RowGroup { first_row, rows, chunk, stored, room, capacity, unpacked: OnceLock::new() });
        first_row += rows;
    }
    let table = Table { path: path.to_owned(), groups, scratch: Arc::clone(scratch), unpacking: Mutex::default() };
    Ok(Contents::Images(Box::new(table)))
}

fn describe(column: &ColumnDescPtr) -> Column {
    let is_binary = column.physical_type() == Type::BYTE_ARRAY && column.converted_type() == ConvertedType::NONE;
    Column { name: column.path().string(), is_binary, is_in_list: column.max_rep_level() > 0 }
}

impl RowGroup {
    fn lengths(&self) -> Extent {
        Extent { start: self.room + 1, length: 8 * self.rows as u64 }
    }

    fn first_image(&self) -> u64 {
        self.lengths().start + self.lengths().length
    }
}

impl Table {
    fn group_of(&self, index: usize) -> &RowGroup {
        &self.groups[self.groups.partition_point(|group| group.first_row <= index) - 1]
    }

    /// The rows of a group that another process has unpacked.
    fn adopt(&self, group: &RowGroup) -> Result<Option<Vec<Row>>> {
        let mut is_whole = [0];
        if self.scratch.file()?.read_exact_at(&mut is_whole, group.room).is_err() || is_whole == [0] {
            return Ok(None);
        }
        let mut rows = Vec::new();
        let mut start = group.first_image();
        for &length in self.scratch.read(group.lengths())?.as_chunks::<8>().0 {
            let length = u64::from_le_bytes(length);
            rows.push(if length == 0 { Row::Null } else { Row::Shared(Extent { start, length }) });
            start += length;
        }
        Ok(Some(rows))
    }

    /// Lets other processes adopt a group, unless some of it is where they cannot see it.
    fn publish(&self, group: &RowGroup, rows: &[Row]) -> Result<()> {
        let mut lengths = Vec::new();
        for row in rows {
            match row {
                Row::Null => lengths.extend(0u64.to_le_bytes()),
                Row::Shared(extent) => lengths.extend(extent.length.to_le_bytes()),
                Row::Overflowed(_) => return Ok(()),
            }
        }
        self.scratch.write(group.lengths().start, &lengths)?;
        self.scratch.write(group.room, &[1])
    }

    fn unpack(&self, group: &RowGroup) -> Result<Vec<Row>> {
        let _turn = self.unpacking.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(rows) = self.adopt(group)? {
            return Ok(rows);
        }
        let file = Arc::new(File::open(&self.path).map_err(Error::input)?);
        let pages = SerializedPageReader::new(file, &group.chunk, group.rows, None).map_err(Error::input)?;
        let mut column = ColumnReaderImpl::<ByteArrayType>::new(group.chunk.column_descr_ptr(), Box::new(pages));
        let mut rows = Vec::new();
        let mut used = 0;
        while rows.len() < group.rows {
            let mut levels = Vec::new();
            let mut values = Vec::new();
            let (read, ..) = column.read_records(1, Some(&mut levels), None, &mut values).map_err(Error::input)?;
            if read == 0 {
                return Err(Error::input("it has fewer rows than it declares"));
            }
            let bytes = values.first().map_or(&[][..], |value| value.data());
            let length = bytes.len() as u64;
            if length == 0 {
                rows.push(Row::Null);
            } else if used + length <= group.capacity {
                let start = group.first_image() + used;
                self.scratch.write(start, bytes)?;
                rows.push(Row::Shared(Extent { start, length }));
                used += length;
            } else {
                // An older writer states only the encoded size, in which a repeated image counts once.
                let overflow = self.scratch.overflow();
                let start = overflow.reserve(length);
                overflow.write(start, bytes)?;
                rows.push(Row::Overflowed(Extent { start, length }));
            }
        }
        self.publish(group, &rows)?;
        Ok(rows)
    }

    /// A row's even share of its group's bytes in the Parquet file.
    fn share(&self, index: usize) -> Extent {
        let group = self.group_of(index);
        let length = group.stored.length.div_ceil(group.rows as u64);
        let offset = (length * (index - group.first_row) as u64).min(group.stored.length - length);
        Extent { start: group.stored.start + offset, length }
    }
}

impl Source for Table {
    fn len(&self) -> usize {
        self.groups.last().map_or(0, |group| group.first_row + group.rows)
    }

    fn name(&self, index: usize) -> String {
        format!("[{index}]")
    }

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        let group = self.group_of(index);
        let rows = group.unpacked.get_or_init(|| decode::contained(|| self.unpack(group)));
        let rows = rows.as_ref().map_err(|error| match error.kind() {
            ErrorKind::Input => error.clone().within("its row group is unreadable"),
            _ => error.clone(),
        })?;
        let bytes = match rows[index - group.first_row] {
            Row::Null => return Err(Error::input("the row has no image bytes")),
            Row::Shared(extent) => self.scratch.read(extent)?,
            Row::Overflowed(extent) => self.scratch.overflow().read(extent)?,
        };
        decode::bytes(&bytes, format)
    }

    fn labels(&self) -> Result<Option<Vec<i64>>> {
        let reader = SerializedFileReader::new(File::open(&self.path).map_err(Error::input)?).map_err(Error::input)?;
        let schema = reader.metadata().file_metadata().schema();
        let Some(column) = schema.get_fields().iter().find(|field| columns::LABEL_NAMES.contains(&field.name())) else {
            return Ok(None);
        };
        let only = Schema::group_type_builder(schema.name()).with_fields(vec![column.clone()]).build();
        let rows = reader.get_row_iter(Some(only.map_err(Error::input)?)).map_err(Error::input)?;
        let number = |row: Record| match row.get_column_iter().next()?.1 {
            Field::Long(label) => Some(*label),
            Field::Int(label) => Some((*label).into()),
            Field::Short(label) => Some((*label).into()),
            Field::Byte(label) => Some((*label).into()),
            Field::UByte(label) => Some((*label).into()),
            _ => None,
        };
        let labels: Option<Vec<i64>> = rows.map(|row| row.map(number).map_err(Error::input)).collect::<Result<_>>()?;
        Ok(labels.filter(|labels| labels.len() == self.len()))
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.share(index).length
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        Place::File(self.path.clone()).excerpt(self.share(index))
    }
}
