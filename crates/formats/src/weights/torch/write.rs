//! Writes a flat state dict in PyTorch's zip format.
//!
//! The archive always uses zip64, so that small files take the same path as those over 4 GiB. It is written here
//! because the `zip` crate's writer prints to stderr when a disk is full.

use std::path::Path;

use candle_core::Tensor;

use super::pickle::op;
use crate::Result;
use crate::staged::Existing;
use crate::weights::TensorInfo;
use crate::weights::output::{self, Output};

/// Writes tensors from any device as a dict of CPU tensors that `torch.load` reads, with `weights_only` and `mmap` too.
///
/// The file appears whole and synced to disk, or not at all. An earlier file at `path` is replaced only then.
pub fn write_torch(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    let path = path.as_ref();
    let infos = output::describe(path, tensors)?;
    let mut zip = Zip { out: Output::create(path, Existing::Replace)?, directory: Vec::new(), entries: 0 };
    zip.add("data.pkl", &state_dict(&infos))?;
    zip.add("byteorder", b"little")?;
    for (key, (_, tensor)) in tensors.iter().enumerate() {
        output::with_bytes(tensor, |bytes| zip.add(&format!("data/{key}"), bytes))?;
    }
    zip.add("version", b"3\n")?;
    zip.finish()
}

/// Pickles the dict with protocol 2. Each tensor has its own storage, whose key is its position.
fn state_dict(infos: &[TensorInfo]) -> Vec<u8> {
    let mut pickle = vec![op::PROTO, 2, op::EMPTY_DICT];
    for (key, TensorInfo { name, dtype, shape, .. }) in infos.iter().enumerate() {
        let count: usize = shape.iter().product();
        let (rebuild, class, length, explicit_type) = match dtype.torch_storage() {
            Some(class) => ("_rebuild_tensor_v2", global("torch", class), count, Vec::new()),
            None => {
                let untyped = global("torch.storage", "UntypedStorage");
                ("_rebuild_tensor_v3", untyped, count * dtype.size(), global("torch", dtype.torch_dtype()))
            }
        };
        let storage = tuple([text("storage"), class, text(&key.to_string()), text("cpu"), integer(length)]);
        let arguments = tuple([
            [storage, vec![op::BINPERSID]].concat(),
            integer(0),
            tuple(shape.iter().copied().map(integer)),
            tuple((1..=shape.len()).map(|axis| integer(shape[axis..].iter().product()))),
            vec![op::NEWFALSE],
            [global("collections", "OrderedDict"), vec![op::EMPTY_TUPLE, op::REDUCE]].concat(),
            explicit_type,
        ]);
        pickle.extend([text(name), global("torch._utils", rebuild), arguments, vec![op::REDUCE, op::SETITEM]].concat());
    }
    pickle.push(op::STOP);
    pickle
}

pub(in crate::weights) fn text(text: &str) -> Vec<u8> {
    [&[op::BINUNICODE][..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

pub(in crate::weights) fn integer(value: usize) -> Vec<u8> {
    [&[op::LONG1, 8][..], &(value as u64).to_le_bytes()].concat()
}

pub(in crate::weights) fn global(module: &str, name: &str) -> Vec<u8> {
    [&[op::GLOBAL], format!("{module}\n{name}\n").as_bytes()].concat()
}

pub(in crate::weights) fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [op::MARK].into_iter().chain(items.into_iter().flatten()).chain([op::TUPLE]).collect()
}

/// Joins little-endian fields.
macro_rules! fields {
    ($($field:expr),* $(,)?) => { [$(&$field.to_le_bytes()[..]),*].concat() };
}

/// Where PyTorch starts each entry's data, so that it can be mapped.
const ALIGNMENT: u64 = 64;
const ZIP64_VERSION: u16 = 45;
const ZIP64_FIELD: u16 = 1;
const PADDING_FIELD: u16 = u16::from_le_bytes(*b"FB");
/// In a 32-bit field, this says that the value is in the zip64 field.
const SEE_ZIP64: u32 = u32::MAX;
/// 1 January 1980, so that the same tensors always give the same file.
const DATE: u16 = 0x21;

struct Zip {
    out: Output,
    directory: Vec<u8>,
    entries: u64,
}

impl Zip {
    fn add(&mut self, name: &str, data: &[u8]) -> Result<()> {
        let name = format!("archive/{name}").into_bytes();
        let (offset, length) = (self.out.written(), data.len() as u64);
        let (flags, stored, time, crc) = (0u16, 0u16, 0u16, crc32fast::hash(data));
        let common = fields![ZIP64_VERSION, flags, stored, time, DATE, crc, SEE_ZIP64, SEE_ZIP64, name.len() as u16];

        let mut extra = fields![ZIP64_FIELD, 16u16, length, length, PADDING_FIELD];
        // The signature, and the lengths of the extra fields and of the padding, take eight more bytes.
        let unpadded = offset + (8 + common.len() + name.len() + extra.len()) as u64;
        let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
        extra.extend(fields![padding as u16]);
        extra.resize(extra.len() + padding as usize, 0);
        self.out.put(&[&b"PK\x03\x04"[..], &common, &fields![extra.len() as u16], &name, &extra].concat())?;
        self.out.put(data)?;

        let extra = fields![ZIP64_FIELD, 24u16, length, length, offset];
        let (comment_length, disk, attributes) = (0u16, 0u16, (0u16, 0u32));
        let rest = fields![extra.len() as u16, comment_length, disk, attributes.0, attributes.1, SEE_ZIP64];
        self.directory.extend([&b"PK\x01\x02"[..], &fields![ZIP64_VERSION], &common, &rest, &name, &extra].concat());
        self.entries += 1;
        Ok(())
    }

    fn finish(self) -> Result<()> {
        let Self { mut out, directory, entries } = self;
        let (start, length, disk) = (out.written(), directory.len() as u64, 0u32);
        out.put(&directory)?;
        let zip64_end = fields![ZIP64_VERSION, ZIP64_VERSION, disk, disk, entries, entries, length, start];
        out.put(&[&b"PK\x06\x06"[..], &fields![zip64_end.len() as u64], &zip64_end].concat())?;
        out.put(&[&b"PK\x06\x07"[..], &fields![disk, start + length, 1u32]].concat())?;
        out.put(&[&b"PK\x05\x06"[..], &fields![disk, u16::MAX, u16::MAX, SEE_ZIP64, SEE_ZIP64, 0u16]].concat())?;
        out.commit()
    }
}
