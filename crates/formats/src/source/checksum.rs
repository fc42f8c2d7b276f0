//! Checks cached files against the Hub's checksums, which are the names of their blobs.
//!
//! A blob is hashed once. A stamp then records its size and times, and it is hashed again only if those change.

use std::fs::{self, Metadata};
use std::io::{self};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sha1::Sha1;
use sha2::Sha256;

use super::Hub;
use super::cache::{Cache, is_hex, write_whole};
use crate::checksum::hash;

/// A blob's name, where that is a checksum. A mirror's need not be.
#[derive(Clone, Debug)]
pub(super) enum Checksum {
    /// Of a file in Git LFS or Xet.
    Sha256(String),
    /// Of a file in Git itself.
    Sha1(String),
}

impl Checksum {
    pub fn from_etag(etag: &str) -> Option<Self> {
        if is_hex(etag, 64) {
            Some(Self::Sha256(etag.to_ascii_lowercase()))
        } else if is_hex(etag, 40) {
            Some(Self::Sha1(etag.to_ascii_lowercase()))
        } else {
            None
        }
    }

    /// Of the blob that a snapshot's file links to.
    pub fn of_link(path: &Path) -> Option<Self> {
        Self::from_etag(fs::read_link(path).ok()?.file_name()?.to_str()?)
    }

    fn hex(&self) -> &str {
        let (Self::Sha256(hex) | Self::Sha1(hex)) = self;
        hex
    }

    /// Hashes the file. Fails with [`io::ErrorKind::Interrupted`] once `stop` is set.
    pub fn matches(&self, path: &Path, stop: &AtomicBool) -> io::Result<bool> {
        match self {
            Self::Sha256(hex) => Ok(hash::<Sha256>("", path, stop)? == *hex),
            Self::Sha1(hex) => {
                let git_header = format!("blob {}\0", path.metadata()?.len());
                // Some mirrors name a file by the SHA-1 of its contents alone.
                Ok(hash::<Sha1>(&git_header, path, stop)? == *hex || hash::<Sha1>("", path, stop)? == *hex)
            }
        }
    }
}

/// The record that a blob matched its checksum.
pub(super) struct Stamp {
    pub checksum: Checksum,
    /// In the cache, and then among the user's own files, for a cache that is read-only.
    folders: [PathBuf; 2],
}

impl Stamp {
    pub fn new(hub: &Hub, cache: &Cache, checksum: Checksum) -> Self {
        Self { checksum, folders: [cache.folder().join(".verified"), hub.own_stamps.clone()] }
    }

    /// Whether the file has not changed since it matched.
    pub fn is_current(&self, file: &Metadata) -> bool {
        let state = state(file);
        let recorded = |folder: &PathBuf| fs::read_to_string(folder.join(self.checksum.hex()));
        self.folders.iter().any(|folder| recorded(folder).is_ok_and(|recorded| recorded == state))
    }

    /// If it can be written nowhere, the file is merely hashed again next time.
    pub fn record(&self, file: &Metadata) {
        for folder in &self.folders {
            if write_whole(folder, &folder.join(self.checksum.hex()), &state(file)).is_ok() {
                return;
            }
        }
    }

    /// Whether the file at `path` matches the checksum, hashing it unless the stamp is current.
    pub fn verify(&self, path: &Path, stop: &AtomicBool) -> io::Result<bool> {
        // Taken first, so that a change during the hashing is not stamped.
        let file = path.metadata()?;
        if self.is_current(&file) {
            return Ok(true);
        }
        let matches = self.checksum.matches(path, stop)?;
        if matches {
            self.record(&file);
        }
        Ok(matches)
    }
}

/// Unlike the time of modification, the time of change is not kept by copying, and cannot be set back.
#[cfg(unix)]
fn state(file: &Metadata) -> String {
    use std::os::unix::fs::MetadataExt;
    format!("{} {}.{:09} {}.{:09}", file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec())
}

#[cfg(not(unix))]
fn state(file: &Metadata) -> String {
    format!("{} {:?}", file.len(), file.modified().ok())
}
