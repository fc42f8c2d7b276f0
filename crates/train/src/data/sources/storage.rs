//! Positioned reads from a data file, or from a temporary file of what had to be unpacked.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use sconce_runtime::{Error, Result};

use crate::data::decode;

/// A run of bytes in a file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub start: u64,
    pub length: u64,
}

/// Opens the file anew each time: a data set can have more shards than a process may keep open.
pub(super) fn read(path: &Path, extent: Extent) -> Result<Vec<u8>> {
    let mut bytes = decode::buffer(extent.length)?;
    File::open(path).and_then(|file| file.read_exact_at(&mut bytes, extent.start)).map_err(Error::input)?;
    Ok(bytes)
}

/// A nameless temporary file, made at first use. The system frees it however the process ends.
#[derive(Default)]
pub(super) struct Scratch {
    file: OnceLock<Result<File>>,
    end: AtomicU64,
}

impl Scratch {
    /// The start of `length` bytes that no other caller gets.
    pub fn reserve(&self, length: u64) -> u64 {
        self.end.fetch_add(length, Ordering::Relaxed)
    }

    pub fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        self.file()?.write_all_at(bytes, start).map_err(failure)
    }

    pub fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = decode::buffer(extent.length)?;
        self.file()?.read_exact_at(&mut bytes, extent.start).map_err(failure)?;
        Ok(bytes)
    }

    fn file(&self) -> Result<&File> {
        self.file.get_or_init(|| tempfile::tempfile_in(folder()).map_err(failure)).as_ref().map_err(Error::clone)
    }
}

/// `/var/tmp` comes before `/tmp`, which is often kept in memory.
fn folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}

fn failure(cause: std::io::Error) -> Error {
    Error::failed(format!("cannot unpack the data set into {}: {cause}", folder().display()))
        .advise("Set TMPDIR to a folder with room for it")
}
