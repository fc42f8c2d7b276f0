//! Parquet files with a column of encoded images, as Hugging Face's `datasets` writes them.
//!
//! Parquet compresses hundreds of images as one page, so reading a row in place would cost a page each time. A row
//! group is instead unpacked to the scratch file when it is first needed, and any order of access stays linear.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::SchemaDescriptor;
use sconce_runtime::{Error, ErrorKind, Result};

use super::storage::{Extent, Scratch};
use super::{Contents, Source};
use crate::data::{Image, decode};

/// Names that pick the image column when there are several binary ones.
const USUAL_NAMES: [&str; 5] = ["image", "img", "jpg", "png", "webp"];

struct RowGroup {
    first_row: usize,
    rows: usize,
    chunk: ColumnChunkMetaData,
    /// Where each row's image is in the scratch file, unless it is null.
    unpacked: OnceLock<Result<Vec<Option<Extent>>>>,
}

struct Table {
    path: PathBuf,
    groups: Vec<RowGroup>,
    scratch: Arc<Scratch>,
    /// Held while unpacking, so that the workers do not each hold a page of this file at once.
    unpacking: Mutex<()>,
}

pub(super) fn open(path: &Path, scratch: &Arc<Scratch>) -> Result<Contents> {
    let file = File::open(path).map_err(Error::input)?;
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&file).map_err(Error::input)?;
    let Some(column) = image_column(metadata.file_metadata().schema_descr())? else {
        return Ok(Contents::Other("no column holds encoded images".into()));
    };
    let (mut groups, mut first_row) = (Vec::new(), 0);
    for group in metadata.row_groups() {
        let rows = u32::try_from(group.num_rows()).map_err(|_| Error::input("its row count is damaged"))? as usize;
        groups.push(RowGroup { first_row, rows, chunk: group.column(column).clone(), unpacked: OnceLock::new() });
        first_row += rows;
    }
    let table = Table { path: path.to_owned(), groups, scratch: Arc::clone(scratch), unpacking: Mutex::default() };
    Ok(Contents::Images(Box::new(table)))
}

/// The binary column, alone or inside a struct such as `image: {bytes, path}`.
fn image_column(schema: &SchemaDescriptor) -> Result<Option<usize>> {
    let name = |index: usize| schema.columns()[index].path().string();
    let is_binary = |&index: &usize| {
        let column = schema.column(index);
        (column.physical_type(), column.converted_type(), column.max_rep_level())
            == (Type::BYTE_ARRAY, ConvertedType::NONE, 0)
    };
    let binary: Vec<usize> = (0..schema.num_columns()).filter(is_binary).collect();
    if binary.len() <= 1 {
        return Ok(binary.first().copied());
    }
    let named = |usual: &&str| binary.iter().copied().find(|&index| name(index).trim_end_matches(".bytes") == *usual);
    USUAL_NAMES.iter().find_map(named).map(Some).ok_or_else(|| {
        let names: Vec<String> = binary.iter().copied().map(name).collect();
        Error::input(format!("several columns could be the images: {}", names.join(", ")))
            .advise("Name the right one `image`")
    })
}

impl Table {
    fn unpack(&self, group: &RowGroup) -> Result<Vec<Option<Extent>>> {
        let _turn = self.unpacking.lock().unwrap_or_else(PoisonError::into_inner);
        let file = Arc::new(File::open(&self.path).map_err(Error::input)?);
        let pages = SerializedPageReader::new(file, &group.chunk, group.rows, None).map_err(Error::input)?;
        let mut column = ColumnReaderImpl::<ByteArrayType>::new(group.chunk.column_descr_ptr(), Box::new(pages));
        let mut extents = Vec::new();
        while extents.len() < group.rows {
            let (mut levels, mut values) = (Vec::new(), Vec::new());
            let (rows, ..) = column.read_records(1, Some(&mut levels), None, &mut values).map_err(Error::input)?;
            if rows == 0 {
                return Err(Error::input("it has fewer rows than it declares"));
            }
            let store = |bytes: &[u8]| {
                let length = bytes.len() as u64;
                let start = self.scratch.reserve(length);
                self.scratch.write(start, bytes).map(|()| Extent { start, length })
            };
            extents.push(values.first().map(|value| store(value.data())).transpose()?);
        }
        Ok(extents)
    }
}

impl Source for Table {
    fn len(&self) -> usize {
        self.groups.last().map_or(0, |group| group.first_row + group.rows)
    }

    fn name(&self, index: usize) -> String {
        format!("[{index}]")
    }

    fn load(&self, index: usize) -> Result<Image> {
        let group = &self.groups[self.groups.partition_point(|group| group.first_row <= index) - 1];
        let extents = group.unpacked.get_or_init(|| decode::contained(|| self.unpack(group)));
        let extents = extents.as_ref().map_err(|error| match error.kind() {
            ErrorKind::Input => error.clone().within("its row group is unreadable"),
            _ => error.clone(),
        })?;
        let extent = extents[index - group.first_row].ok_or_else(|| Error::input("the row has no image bytes"))?;
        decode::bytes(&self.scratch.read(extent)?)
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.groups[self.groups.partition_point(|group| group.first_row <= index) - 1].chunk.compressed_size() as u64
    }
}
