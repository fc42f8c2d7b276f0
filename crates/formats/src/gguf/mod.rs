//! Reads GGUF files of versions 2 and 3.
//!
//! The file is mapped, and opening it checks every length and offset in the header. Only names and positions are
//! kept: values and tensors borrow from the map, so no count in a damaged file can make the reader allocate much.

mod ggml_type;
mod header;
#[cfg(test)]
mod tests;
mod value;

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

pub use self::ggml_type::GgmlType;
use self::header::Header;
use self::value::Cursor;
pub use self::value::{Array, Value};
use crate::{Error, Result};

/// An open GGUF file. The file must not be changed while it is open.
pub struct Gguf {
    path: PathBuf,
    map: Mmap,
    header: Header,
}

/// A tensor as it lies in the file.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Tensor<'a> {
    /// Its name, such as `blk.0.attn_q.weight`.
    pub name: &'a str,
    /// How its values are stored.
    pub ggml_type: GgmlType,
    /// Its dimensions, outermost first as in PyTorch. The file lists them the other way round.
    pub shape: &'a [usize],
    /// Its blocks, row after row.
    pub bytes: &'a [u8],
}

impl Gguf {
    /// Maps the file and checks its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.metadata().map_err(|cause| Error::reading(path, cause))?.is_file() {
            return Err(Error::reading(path, "not a regular file"));
        }
        let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        // SAFETY: the map is read-only, and the type's contract is that the file does not change under it.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| Error::reading(path, cause))?;
        let header = Header::parse(&map).map_err(|cause| Error::reading(path, cause))?;
        Ok(Self { path: path.to_owned(), map, header })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every metadata key and its value, sorted by key.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.header.metadata.keys().filter_map(|key| Some((key.as_str(), self.value(key)?)))
    }

    fn value(&self, key: &str) -> Option<Value<'_>> {
        Cursor(&self.map[*self.header.metadata.get(key)?..]).typed_value().ok()
    }

    /// The value of `key` if it is there, as in `gguf.optional("general.name", Value::string)`.
    /// A value that `convert` rejects is an error.
    pub fn optional<'a, T>(&'a self, key: &str, convert: impl FnOnce(Value<'a>) -> Option<T>) -> Result<Option<T>> {
        let unexpected = || Error::reading(&self.path, format!("metadata key {key:?} has the wrong type or range"));
        self.value(key).map(|value| convert(value).ok_or_else(unexpected)).transpose()
    }

    /// Like [`Self::optional`], but a missing key is an error too.
    pub fn required<'a, T>(&'a self, key: &str, convert: impl FnOnce(Value<'a>) -> Option<T>) -> Result<T> {
        self.optional(key, convert)?.ok_or_else(|| Error::reading(&self.path, format!("no metadata key {key:?}")))
    }

    /// Every tensor, sorted by name.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.header.tensors.keys().filter_map(|name| self.tensor(name))
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        let (name, entry) = self.header.tensors.get_key_value(name)?;
        Some(Tensor { name, ggml_type: entry.ggml_type, shape: &entry.shape, bytes: &self.map[entry.bytes.clone()] })
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gguf").field(&self.path).finish()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?}", self.name, self.ggml_type, self.shape)
    }
}
