//! Reads GGUF files of versions 2 and 3, whole or split into parts.
//!
//! The file is mapped, and opening it checks every length and offset in the header. Only names and positions are
//! kept: values and tensors borrow from the map, so no count in a damaged file can make the reader allocate much.

mod ggml_type;
mod header;
pub(crate) mod parts;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

pub use self::ggml_type::GgmlType;
use self::header::Header;
use self::parts::PartName;
use self::value::Cursor;
pub use self::value::{Array, Value};
use crate::{Error, Result};

/// An open GGUF file. The file must not be changed while it is open.
pub struct Gguf {
    path: PathBuf,
    /// The first has the metadata.
    parts: Vec<Part>,
    /// The part that has each tensor.
    owners: BTreeMap<String, usize>,
}

struct Part {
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
    /// Maps the file and checks its header. If it is any part of a split model, so are the others beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let named = Self::open_one(path.as_ref())?;
        let Some(count @ 2..) = named.optional("split.count", Value::integer::<usize>)? else { return Ok(named) };
        let name = named.path.file_name().unwrap_or_default().to_string_lossy();
        let Some(part) = PartName::parse(&name).filter(|part| part.count == count) else {
            let error =
                Error::reading(&named.path, format!("it is one of {count} parts (split.count), and is not named so"));
            return Err(error.advise(format!("Keep them in one folder, from NAME-00001-of-{count:05}.gguf on")));
        };
        let mut whole = Self { path: PathBuf::new(), parts: Vec::new(), owners: BTreeMap::new() };
        for name in part.all() {
            let next = Self::open_one(&named.path.with_file_name(name));
            whole
                .append(next.map_err(|error| error.advise(format!("The model needs all its {count} parts")))?, count)?;
        }
        match whole.optional("split.tensors.count", Value::integer::<usize>)? {
            Some(stated) if stated != whole.owners.len() => {
                let cause =
                    format!("its parts have {} tensors, and split.tensors.count is {stated}", whole.owners.len());
                Err(Error::reading(&whole.path, cause).advise("Use the parts of one model"))
            }
            _ => Ok(whole),
        }
    }

    fn append(&mut self, next: Self, count: usize) -> Result<()> {
        let index = self.parts.len();
        let stated = |key| next.optional(key, Value::integer::<usize>);
        let refuse = |cause: String| Err(Error::reading(&next.path, cause).advise("Use the parts of one model"));
        if [stated("split.no")?, stated("split.count")?] != [Some(index), Some(count)] {
            return refuse(format!("by its split.no and split.count, it is not part {} of {count}", index + 1));
        }
        for name in next.owners.keys() {
            if self.owners.insert(name.clone(), index).is_some() {
                return refuse(format!("an earlier part has the tensor {name:?} too"));
            }
        }
        if index == 0 {
            self.path = next.path;
        }
        self.parts.extend(next.parts);
        Ok(())
    }

    fn open_one(path: &Path) -> Result<Self> {
        if !path.metadata().map_err(|cause| Error::reading(path, cause))?.is_file() {
            return Err(Error::reading(path, "not a regular file"));
        }
        let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        // SAFETY: the map is read-only, and the type's contract is that the file does not change under it.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| Error::reading(path, cause))?;
        let header = Header::parse(&map).map_err(|cause| Error::reading(path, cause))?;
        let owners = header.tensors.keys().map(|name| (name.clone(), 0)).collect();
        Ok(Self { path: path.to_owned(), parts: vec![Part { map, header }], owners })
    }

    /// Where the file is, or its first part.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every metadata key and its value, sorted by key.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.parts[0].header.metadata.keys().filter_map(|key| Some((key.as_str(), self.value(key)?)))
    }

    fn value(&self, key: &str) -> Option<Value<'_>> {
        let Part { map, header } = &self.parts[0];
        Cursor(&map[*header.metadata.get(key)?..]).typed_value().ok()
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
        self.owners.keys().filter_map(|name| self.tensor(name))
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        let Part { map, header } = &self.parts[*self.owners.get(name)?];
        let (name, entry) = header.tensors.get_key_value(name)?;
        Some(Tensor { name, ggml_type: entry.ggml_type, shape: &entry.shape, bytes: &map[entry.bytes.clone()] })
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
