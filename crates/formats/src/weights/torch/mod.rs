//! PyTorch's two containers. Each holds a pickle that describes the tensors, and the storages that they are views of.

mod left_out;
mod numpy;
mod objects;
pub(super) mod pickle;
pub(super) mod plain_data;
mod state_dict;
mod tensor;
pub(super) mod write;

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::sync::Arc;

use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use self::pickle::{Pickle, Value};
use self::tensor::Storage;
pub use self::write::write_torch;
use super::view::{Buffer, MAX_EXPANSION, Region};
use super::{Contents, Format, LeftOut, truncated};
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
    let source = file.part(start, file.len() - start)?;
    let mut found = state_dict::read(&contents, &source, Format::TorchLegacy, file.len(), storage)?;
    if position < file.len() {
        let what = format!("{} bytes after the end of the checkpoint, such as a second save", file.len() - position);
        found.left_out.push(LeftOut { name: String::new(), what });
    }
    Ok(found)
}

/// The zip format is one folder that holds `data.pkl`, and each storage as `data/KEY`.
pub(super) fn read_zip(buffer: &Arc<Buffer>) -> Result<Contents> {
    // Left to itself, the library allows for data in front of the archive, and guesses how much from where the directory
    // ends. PyTorch puts 76 bytes of zip64 records there, so the guess is wrong if the first entry is as long as they.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = Archive {
        zip: ZipArchive::with_config(config, Cursor::new(&***buffer)).map_err(truncated)?,
        file: Region::whole(buffer),
        opened: HashMap::new(),
        may_inflate: buffer.len().saturating_mul(MAX_INFLATION).saturating_add(MAX_EXPANSION),
    };
    if archive.is_followed_by_another() {
        return Err(Error::input("it is several archives end to end. Save each to a file of its own"));
    }
    let folder = archive.folder()?;
    let mut entry = |name: &str| archive.entry(&[&folder, name.as_bytes()].concat());
    if entry("byteorder")?.is_some_and(|order| *order == *b"big") {
        return Err(Error::input("it was saved on a big-endian machine. Load it with PyTorch here and save it again"));
    }
    let mut required = |name: &str| entry(name)?.ok_or_else(|| truncated(format!("its entry {name} is missing")));
    let pickle = required("data.pkl")?;
    let storage = |key: &str| required(&format!("data/{key}"));
    state_dict::read(&Pickle::parse(&mut &*pickle)?, &pickle, Format::TorchZip, buffer.len(), storage)
}

struct Archive<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    file: Region,
    /// By index, so that tensors which share a storage inflate it once.
    opened: HashMap<usize, Region>,
    may_inflate: usize,
}

impl Archive<'_> {
    /// Whether the 22 bytes that end an archive are followed by the start of one, anywhere after the directory.
    fn is_followed_by_another(&self) -> bool {
        let directory = usize::try_from(self.zip.central_directory_start()).unwrap_or(usize::MAX);
        let rest = self.file.get(directory..).unwrap_or_default();
        rest.windows(26).any(|bytes| bytes.starts_with(b"PK\x05\x06") && bytes.ends_with(b"PK\x03\x04"))
    }

    /// The folder that holds the checkpoint, with its slash.
    fn folder(&self) -> Result<Vec<u8>> {
        let folders = self.zip.file_names_raw().filter_map(|name| name.strip_suffix(b"data.pkl"));
        let folders: Vec<_> = folders.filter(|folder| folder.is_empty() || folder.ends_with(b"/")).collect();
        let Some(outermost) = folders.iter().min_by_key(|folder| folder.len()) else {
            return Err(Error::input("it is a zip archive that torch.save did not write. Unpack it first"));
        };
        if let Some(other) = folders.iter().find(|folder| !folder.starts_with(outermost)) {
            let [first, second] = [outermost, other].map(|folder| String::from_utf8_lossy(folder));
            return Err(Error::input(format!("it holds two checkpoints, {first:?} and {second:?}. Zip each alone")));
        }
        Ok(outermost.to_vec())
    }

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
