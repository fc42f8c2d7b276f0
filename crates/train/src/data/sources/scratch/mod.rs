//! A temporary file for what has to be unpacked, of which the processes on a machine keep one copy.
//!
//! Room in a shared file is reserved only while a data set is opened, so every process lays it out alike. Two that
//! unpack the same thing write the same bytes to the same place, and none ever waits for another.

#[cfg(target_os = "linux")]
mod sharing;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use sconce_runtime::{Error, Result};
use sha2::{Digest, Sha256};

use super::storage::Extent;
use crate::data::decode;

/// Tells one layout from another. A shared file starts with it.
type Key = [u8; 32];

struct Backing {
    /// Dropped first, so that the file is not offered once it is closed.
    #[cfg(target_os = "linux")]
    _offer: Option<sharing::Offer>,
    file: File,
}

/// A nameless file, made at first use. The system frees it however the processes end.
#[derive(Default)]
pub(super) struct Scratch {
    /// `None` if this process keeps it to itself.
    key: Option<Key>,
    backing: OnceLock<Result<Backing>>,
    end: AtomicU64,
    #[cfg(feature = "parquet")]
    overflow: OnceLock<Box<Scratch>>,
}

impl Scratch {
    /// The file of all the processes that run this program and open these very files in this order.
    pub fn shared(files: impl Iterator<Item = PathBuf>) -> Self {
        Self { key: key_of(files).ok(), end: AtomicU64::new(size_of::<Key>() as u64), ..Self::default() }
    }

    /// This process's own file, for what does not fit the room that was reserved.
    #[cfg(feature = "parquet")]
    pub fn overflow(&self) -> &Self {
        self.overflow.get_or_init(Box::default)
    }

    /// The start of `length` bytes that no other caller gets.
    pub fn reserve(&self, length: u64) -> u64 {
        self.end.fetch_add(length, Ordering::Relaxed)
    }

    /// Copies all of `reader` to the end. Nothing else may reserve room meanwhile.
    pub fn append(&self, mut reader: impl Read) -> Result<Extent> {
        let mut extent = Extent { start: self.reserve(0), length: 0 };
        let mut piece = vec![0; 1 << 18];
        loop {
            let length = reader.read(&mut piece).map_err(Error::input)?;
            if length == 0 {
                return Ok(extent);
            }
            self.write(self.reserve(length as u64), &piece[..length])?;
            extent.length += length as u64;
        }
    }

    pub fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        self.file()?.write_all_at(bytes, start).map_err(failure)
    }

    pub fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = decode::buffer(extent.length)?;
        self.file()?.read_exact_at(&mut bytes, extent.start).map_err(failure)?;
        Ok(bytes)
    }

    pub fn file(&self) -> Result<&File> {
        let backing = self.backing.get_or_init(|| back(self.key).map_err(failure));
        backing.as_ref().map(|backing| &backing.file).map_err(Error::clone)
    }
}

#[cfg(target_os = "linux")]
fn back(key: Option<Key>) -> io::Result<Backing> {
    let file = tempfile::tempfile_in(folder())?;
    let (file, offer) = match key {
        Some(key) => sharing::share(file, &key)?,
        None => (file, None),
    };
    Ok(Backing { _offer: offer, file })
}

#[cfg(not(target_os = "linux"))]
fn back(_: Option<Key>) -> io::Result<Backing> {
    Ok(Backing { file: tempfile::tempfile_in(folder())? })
}

fn key_of(files: impl Iterator<Item = PathBuf>) -> io::Result<Key> {
    let mut hasher = Sha256::new();
    // Another build may lay the file out otherwise.
    for path in files.chain([std::env::current_exe()?]) {
        let file = path.metadata()?;
        for number in [file.dev(), file.ino(), file.len(), file.ctime() as u64, file.ctime_nsec() as u64] {
            hasher.update(number.to_le_bytes());
        }
    }
    Ok(hasher.finalize().into())
}

/// `/var/tmp` comes before `/tmp`, which is often kept in memory.
fn folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}

fn failure(cause: io::Error) -> Error {
    Error::failed(format!("cannot unpack the data set into {}: {cause}", folder().display()))
        .advise("Set TMPDIR to a folder with room for it")
}
