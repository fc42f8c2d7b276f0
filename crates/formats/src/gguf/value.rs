//! Metadata values, which borrow from the file, and the cursor that reads them.

use crate::{Error, Result};

const MAX_ARRAY_DEPTH: usize = 8;

/// One metadata value. Numbers are widened, because writers disagree on widths.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Value<'a> {
    /// An integer of any width and sign.
    Integer(i128),
    /// An f32 or an f64.
    Float(f64),
    /// A flag.
    Bool(bool),
    /// Text.
    String(&'a str),
    /// A list of values of one type.
    Array(Array<'a>),
}

impl<'a> Value<'a> {
    /// The value, if it is an integer that fits `T`.
    pub fn integer<T: TryFrom<i128>>(self) -> Option<T> {
        if let Self::Integer(value) = self { value.try_into().ok() } else { None }
    }

    /// The value, if it is a number.
    pub fn float(self) -> Option<f64> {
        match self {
            Self::Integer(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            _ => None,
        }
    }

    /// The value, if it is a flag.
    pub fn bool(self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(value) } else { None }
    }

    /// The value, if it is text.
    pub fn string(self) -> Option<&'a str> {
        if let Self::String(value) = self { Some(value) } else { None }
    }

    /// The items, if the value is a list and `convert` accepts them all.
    pub fn list<T>(self, convert: impl FnMut(Self) -> Option<T>) -> Option<Vec<T>> {
        if let Self::Array(items) = self { items.map(convert).collect() } else { None }
    }
}

/// The items of a list, decoded as they are asked for.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    item_type: u32,
    len: usize,
    items: Cursor<'a>,
}

impl<'a> Iterator for Array<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        self.len = self.len.checked_sub(1)?;
        self.items.value(self.item_type, 0).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len, Some(self.len))
    }
}

impl ExactSizeIterator for Array<'_> {}

impl std::fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} items", self.len)
    }
}

/// The bytes that are still to be read.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a [u8]);

pub(super) fn cut_short() -> Error {
    Error::input("the file is cut short or damaged").advise("Download it again")
}

impl<'a> Cursor<'a> {
    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(*first)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn size(&mut self) -> Result<usize> {
        u64::from_le_bytes(self.bytes()?).try_into().map_err(|_| cut_short())
    }

    /// The number of things that follow, each of which takes at least a byte.
    pub fn count(&mut self) -> Result<usize> {
        let count = self.size()?;
        if count <= self.0.len() { Ok(count) } else { Err(cut_short()) }
    }

    pub fn string(&mut self) -> Result<&'a str> {
        let len = self.count()?;
        let (text, rest) = self.0.split_at(len);
        self.0 = rest;
        str::from_utf8(text).map_err(|_| Error::input("a string is not UTF-8"))
    }

    /// A type code and the value after it.
    pub fn typed_value(&mut self) -> Result<Value<'a>> {
        let value_type = self.u32()?;
        self.value(value_type, 0)
    }

    fn value(&mut self, value_type: u32, depth: usize) -> Result<Value<'a>> {
        Ok(match value_type {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string()?),
            9 if depth == MAX_ARRAY_DEPTH => return Err(Error::input("lists are nested too deeply")),
            9 => {
                let array = Array { item_type: self.u32()?, len: self.count()?, items: *self };
                for _ in 0..array.len {
                    self.value(array.item_type, depth + 1)?;
                }
                Value::Array(array)
            }
            10 => Value::Integer(u64::from_le_bytes(self.bytes()?).into()),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(Error::input(format!("unknown value type {value_type}"))),
        })
    }
}
