//! Which of a record batch's buffers belong to each column of an Arrow schema.

use sconce_runtime::{Error, Result};

use super::flatbuffer::Table;
use crate::data::sources::columns::Column;

const MAX_DEPTH: usize = 32;
const MAX_FIELDS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1 << 10;

// The fields of `Schema`, `Field` and `Int` in the format's Schema.fbs.
const SCHEMA_ENDIANNESS: usize = 0;
const SCHEMA_FIELDS: usize = 1;
const FIELD_NAME: usize = 0;
const FIELD_TYPE_TAG: usize = 2;
const FIELD_TYPE: usize = 3;
const FIELD_DICTIONARY: usize = 4;
const FIELD_CHILDREN: usize = 5;
const INT_BITS: usize = 0;
const INT_IS_SIGNED: usize = 1;

// Its tags for types.
const NULL: u8 = 1;
const INT: u8 = 2;
const BINARY: u8 = 4;
const UTF8: u8 = 5;
const STRUCT: u8 = 13;
const UNION: u8 = 14;
const FIXED_SIZE_LIST: u8 = 16;
const LARGE_BINARY: u8 = 19;
const LARGE_UTF8: u8 = 20;
const RUN_END_ENCODED: u8 = 22;
const BINARY_VIEW: u8 = 23;
const UTF8_VIEW: u8 = 24;
const LIST_VIEW: u8 = 25;
const LARGE_LIST_VIEW: u8 = 26;

/// Where a field's buffers start.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// The buffers before it that every batch has.
    pub buffers: usize,
    /// The view columns before it, each of which has as many more as the batch says.
    pub views: usize,
}

/// A type of whole numbers.
#[derive(Clone, Copy)]
pub(super) struct Integer {
    pub bytes: usize,
    is_signed: bool,
}

impl Integer {
    fn of(int: Table) -> Option<Self> {
        let bits = u32::from_le_bytes(int.scalar(INT_BITS)) as usize;
        [8, 16, 32, 64]
            .contains(&bits)
            .then(|| Self { bytes: bits / 8, is_signed: int.scalar::<1>(INT_IS_SIGNED) != [0] })
    }

    pub fn value_of(self, bits: u64) -> i64 {
        let unused = if self.is_signed { 64 - 8 * self.bytes } else { 0 };
        (bits << unused) as i64 >> unused
    }
}

pub(super) struct Leaf {
    pub column: Column,
    /// Its own buffers: the bitmap of valid rows, the offsets and the values.
    pub position: Position,
    /// The structs around it, each with a bitmap of its own.
    pub parents: Vec<Position>,
    /// The size of an offset. `None` for a dictionary or a view, whose values are elsewhere.
    pub offset_bytes: Option<usize>,
    /// Its type, if it holds whole numbers.
    pub integer: Option<Integer>,
}

#[derive(Default)]
struct Walk {
    leaves: Vec<Leaf>,
    next: Position,
    parents: Vec<Position>,
    fields: usize,
}

pub(super) fn leaves(schema: Table) -> Result<Vec<Leaf>> {
    if schema.scalar::<2>(SCHEMA_ENDIANNESS) != [0, 0] {
        return Err(Error::input("big-endian Arrow data is not read").advise("Save it as Parquet"));
    }
    let mut walk = Walk::default();
    for field in schema.tables(SCHEMA_FIELDS) {
        walk.visit(field, "", false)?;
    }
    Ok(walk.leaves)
}

impl Walk {
    fn visit(&mut self, field: Table, prefix: &str, is_in_list: bool) -> Result<()> {
        let name = format!("{prefix}{}", field.text(FIELD_NAME));
        self.fields += 1;
        if self.fields > MAX_FIELDS || self.parents.len() > MAX_DEPTH || name.len() > MAX_NAME_BYTES {
            return Err(Error::input(format!(
                "its schema is past the limit of {MAX_FIELDS} fields, {MAX_DEPTH} deep, with names of {MAX_NAME_BYTES} bytes"
            )));
        }
        let [tag] = field.scalar::<1>(FIELD_TYPE_TAG);
        let is_dictionary = field.table(FIELD_DICTIONARY).is_some();
        let position = self.next;
        self.next.buffers += match tag {
            _ if is_dictionary => 2,
            NULL | RUN_END_ENCODED => 0,
            STRUCT | FIXED_SIZE_LIST => 1,
            // A dense union has offsets, and a sparse one has none.
            UNION => 1 + usize::from(field.table(FIELD_TYPE).is_some_and(|union| union.scalar::<2>(0) != [0, 0])),
            BINARY | UTF8 | LARGE_BINARY | LARGE_UTF8 | LIST_VIEW | LARGE_LIST_VIEW => 3,
            ..=LARGE_LIST_VIEW => 2,
            _ => return Err(Error::input(format!("the column `{name}` is of an unknown type"))),
        };
        if matches!(tag, BINARY_VIEW | UTF8_VIEW) && !is_dictionary {
            self.next.views += 1;
        }
        if is_dictionary || field.tables(FIELD_CHILDREN).next().is_none() {
            let column = Column { name, is_binary: matches!(tag, BINARY | LARGE_BINARY | BINARY_VIEW), is_in_list };
            let offset_bytes = match tag {
                BINARY if !is_dictionary => Some(4),
                LARGE_BINARY if !is_dictionary => Some(8),
                _ => None,
            };
            let integer = field.table(FIELD_TYPE).filter(|_| tag == INT && !is_dictionary).and_then(Integer::of);
            self.leaves.push(Leaf { column, position, parents: self.parents.clone(), offset_bytes, integer });
            return Ok(());
        }
        self.parents.push(position);
        for child in field.tables(FIELD_CHILDREN) {
            self.visit(child, &format!("{name}."), is_in_list || tag != STRUCT)?;
        }
        self.parents.pop();
        Ok(())
    }
}
