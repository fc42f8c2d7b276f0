//! PyTorch's two containers. Each holds a pickle that describes the tensors, and the storages that they are views of.

pub(super) mod pickle;
pub(super) mod plain_data;
mod state_dict;
pub(super) mod write;

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use self::pickle::{Pickle, Value};
use self::state_dict::Storage;
pub use self::write::write_torch;
use super::view::{Buffer, MAX_EXPANSION, Region};
use super::{Contents, Format, truncated};
use crate::{Error, Result};

/// The integer that the first pickle of a legacy file holds, little-endian.
const LEGACY_MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// Weights hardly compress, so an archive that inflates more than this many times is a bomb.
const MAX_INFLATION: usize = 8;

/// The legacy format is five pickles (magic, version, system, contents, storage keys) and then the storages.
pub(super) fn read_legacy(buffer: &Arc<Buffer>) -> Result<Contents> {
    let mut rest: &[u8] = buffer;
    if !matches!(Pickle::parse(&mut rest)?.root, Value::BigInt(LEGACY_MAGIC)) {
        return Err(Error::input("it is a Python pickle that torch.save did not write. Save it with torch.save"));
    }
    Pickle::parse(&mut rest)?;
    Pickle::parse(&mut rest)?;
    let start = buffer.len() - rest.len();
    let contents = Pickle::parse(&mut rest)?;
    let keys = Pickle::parse(&mut rest)?;

    // Lengths are in elements, so stepping over a storage needs its type, even if only a foreign object uses it.
    let mut element_sizes = HashMap::new();
    for id in contents.persistent_ids() {
        if let Some(storage) = Storage::parse(&contents, id)? {
            element_sizes.insert(storage.key, storage.dtype.size());
        }
    }
    let file = Region::whole(buffer);
    let mut position = file.len() - rest.len();
    let mut storages = HashMap::new();
    let unlisted = || truncated("its list of storages does not match its tensors");
    for key in keys.sequence(keys.root).ok_or_else(unlisted)? {
        let (key, element) = key.text().and_then(|key| element_sizes.remove_entry(key)).ok_or_else(unlisted)?;
        let count = file[position..].first_chunk().ok_or_else(|| truncated("a storage is missing"))?;
        let count = usize::try_from(u64::from_le_bytes(*count)).unwrap_or(usize::MAX);
        let storage = file.part(position + 8, count.saturating_mul(element))?;
        position += 8 + storage.len();
        storages.insert(key, storage);
    }
    let storage = |key: &str| storages.get(key).cloned().ok_or_else(unlisted);
    let found = state_dict::read(&contents, Format::TorchLegacy, file.len(), storage)?;
    Ok(Contents { pickle: Some(file.part(start, file.len() - start)?), ..found })
}

/// The zip format is one folder that holds `data.pkl`, and each storage as `data/KEY`.
pub(super) fn read_zip(buffer: &Arc<Buffer>) -> Result<Contents> {
    let mut archive = Archive {
        zip: ZipArchive::new(Cursor::new(&***buffer)).map_err(truncated)?,
        file: Region::whole(buffer),
        opened: HashMap::new(),
        may_inflate: buffer.len().saturating_mul(MAX_INFLATION).saturating_add(MAX_EXPANSION),
    };
    let folders = archive.zip.file_names_raw().filter_map(|name| name.strip_suffix(b"data.pkl"));
    let folder = folders.filter(|folder| folder.is_empty() || folder.ends_with(b"/")).min_by_key(|folder| folder.len());
    let folder =
        folder.ok_or_else(|| Error::input("it is a zip archive that torch.save did not write. Unpack it first"))?;
    let folder = folder.to_vec();
    let mut entry = |name: &str| archive.entry(&[&folder, name.as_bytes()].concat());
    if entry("byteorder")?.is_some_and(|order| *order == *b"big") {
        return Err(Error::input("it was saved on a big-endian machine. Load it with PyTorch here and save it again"));
    }
    let mut required = |name: &str| entry(name)?.ok_or_else(|| truncated(format!("its entry {name} is missing")));
    let pickle = required("data.pkl")?;
    let storage = |key: &str| required(&format!("data/{key}"));
    let found = state_dict::read(&Pickle::parse(&mut &*pickle)?, Format::TorchZip, buffer.len(), storage)?;
    Ok(Contents { pickle: Some(pickle), ..found })
}

struct Archive<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    file: Region,
    /// By index, so that tensors which share a storage inflate it once.
    opened: HashMap<usize, Region>,
    may_inflate: usize,
}

impl Archive<'_> {
    fn entry(&mut self, name: &[u8]) -> Result<Option<Region>> {
        let Some(index) = self.zip.index_for_name_raw(name) else { return Ok(None) };
        if let Some(region) = self.opened.get(&index) {
            return Ok(Some(region.clone()));
        }
        let entry = self.zip.by_index(index).map_err(truncated)?;
        let saturated = |value| usize::try_from(value).unwrap_or(usize::MAX);
        let length = saturated(entry.size());
        let region = match entry.data_start() {
            Some(start) if entry.compression() == CompressionMethod::Stored => {
                self.file.part(saturated(start), length)?
            }
            _ => {
                let bomb = || Error::input(format!("a compressed entry claims {length} bytes, which is absurdly many"));
                self.may_inflate = self.may_inflate.checked_sub(length).ok_or_else(bomb)?;
                let mut bytes = Vec::new();
                // The extra byte makes the reader reach the end, where it checks the CRC.
                entry.take((length as u64).saturating_add(1)).read_to_end(&mut bytes).map_err(truncated)?;
                Region::whole(&Arc::new(Buffer::Inflated(bytes)))
            }
        };
        self.opened.insert(index, region.clone());
        Ok(Some(region))
    }
}
