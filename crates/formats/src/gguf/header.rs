//! Parses and checks everything before the tensor data.

use std::collections::BTreeMap;
use std::ops::Range;

use super::GgmlType;
use super::value::{Cursor, cut_short};
use crate::{Error, Result};

// The first two are far above any real file's, and bound the memory that a damaged one can claim.
const MAX_ENTRIES: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 512;
const MAX_DIMS: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;

pub(super) struct TensorEntry {
    pub ggml_type: GgmlType,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

pub(super) struct Header {
    /// Where each key's type code and value begin.
    pub metadata: BTreeMap<String, usize>,
    pub tensors: BTreeMap<String, TensorEntry>,
}

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let mut cursor = Cursor(file.strip_prefix(b"GGUF").ok_or_else(|| Error::input("not a GGUF file"))?);
        let position = |cursor: &Cursor| file.len() - cursor.0.len();
        check_version(cursor.u32()?)?;
        let (tensor_count, key_count) = (cursor.count()?, cursor.count()?);

        let mut alignment = DEFAULT_ALIGNMENT;
        let metadata = named_entries(&mut cursor, key_count, "metadata key", |key, cursor| {
            let start = position(cursor);
            let value = cursor.typed_value()?;
            if key == "general.alignment" {
                let power_of_two = value.integer::<u32>().filter(|value| value.is_power_of_two());
                alignment = power_of_two.ok_or_else(|| Error::input("not a power of two"))? as usize;
            }
            Ok(start)
        })?;
        let mut tensors = named_entries(&mut cursor, tensor_count, "tensor", |_, cursor| tensor(cursor, alignment))?;

        let data = position(&cursor).next_multiple_of(alignment);
        for (name, TensorEntry { bytes, .. }) in &mut tensors {
            let end = data.checked_add(bytes.end).filter(|&end| end <= file.len());
            let end = end.ok_or_else(|| cut_short().within(format!("tensor {name:?}")))?;
            *bytes = data + bytes.start..end;
        }
        check_disjoint(&tensors)?;
        Ok(Self { metadata, tensors })
    }
}

fn check_version(version: u32) -> Result<()> {
    let problem = match version {
        2 | 3 => return Ok(()),
        _ if matches!(version.swap_bytes(), 2 | 3) => "big-endian GGUF is not supported".into(),
        _ => format!("GGUF version {version} is not supported"),
    };
    Err(Error::input(problem).advise("Use a little-endian file of version 2 or 3"))
}

fn named_entries<'a, T>(
    cursor: &mut Cursor<'a>,
    count: usize,
    what: &str,
    mut read: impl FnMut(&str, &mut Cursor<'a>) -> Result<T>,
) -> Result<BTreeMap<String, T>> {
    if count > MAX_ENTRIES {
        return Err(Error::input(format!("{count} {what}s are more than the limit of {MAX_ENTRIES}")));
    }
    let mut entries = BTreeMap::new();
    for _ in 0..count {
        let name = cursor.string()?;
        if name.len() > MAX_NAME_BYTES {
            return Err(Error::input(format!("a {what}'s name is longer than {MAX_NAME_BYTES} bytes")));
        }
        let entry = read(name, cursor).map_err(|error| error.within(format!("{what} {name:?}")))?;
        if entries.insert(name.to_owned(), entry).is_some() {
            return Err(Error::input(format!("{what} {name:?} appears twice")));
        }
    }
    Ok(entries)
}

/// One tensor's description, with its bytes counted from the start of the data.
fn tensor(cursor: &mut Cursor, alignment: usize) -> Result<TensorEntry> {
    let dims = cursor.u32()?;
    if dims > MAX_DIMS {
        return Err(Error::input(format!("{dims} dimensions are more than the limit of {MAX_DIMS}")));
    }
    let mut shape = (0..dims).map(|_| cursor.size()).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let code = cursor.u32()?;
    let ggml_type = GgmlType::from_code(code).ok_or_else(|| Error::input(format!("unknown ggml type {code}")))?;
    let (row, block) = (shape.last().copied().unwrap_or(1), ggml_type.block_len());
    if !row.is_multiple_of(block) {
        return Err(Error::input(format!("a row of {row} is not a whole number of {ggml_type} blocks of {block}")));
    }
    let start = cursor.size()?;
    if !start.is_multiple_of(alignment) {
        return Err(Error::input(format!("offset {start} is not a multiple of {alignment}")));
    }
    let values = shape.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim));
    let end = values.and_then(|values| (values / block).checked_mul(ggml_type.block_bytes())?.checked_add(start));
    Ok(TensorEntry { ggml_type, shape, bytes: start..end.ok_or_else(cut_short)? })
}

/// Shared bytes would let a small file pose as a huge model.
fn check_disjoint(tensors: &BTreeMap<String, TensorEntry>) -> Result<()> {
    let mut spans: Vec<_> = tensors.iter().map(|(name, entry)| (entry.bytes.start, entry.bytes.end, name)).collect();
    spans.sort_unstable();
    match spans.windows(2).find(|pair| pair[0].1 > pair[1].0) {
        Some(pair) => Err(Error::input(format!("tensors {:?} and {:?} overlap", pair[0].2, pair[1].2))),
        None => Ok(()),
    }
}
