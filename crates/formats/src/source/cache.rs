//! One repository's folder in the cache. The layout is `huggingface_hub`'s.
//!
//! In `models--OWNER--NAME`, `refs/REVISION` holds a commit's hash, `snapshots/COMMIT/` links its files to `blobs/ETAG`,
//! `.no_exist/COMMIT/` marks those it lacks, and `trees/COMMIT.json` may list them. Our own listings are in
//! `.listings/COMMIT.json`. Every change is one rename, so readers need no lock.

use std::fs::{self, File};
use std::io::{self, Write};
#[cfg(all(feature = "hub", unix))]
use std::os::unix::fs::symlink;
#[cfg(all(feature = "hub", windows))]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use super::Hub;
use super::repository::RepositoryId;

#[derive(Clone, Debug)]
pub(super) struct Cache {
    root: PathBuf,
    name: String,
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Replaces the file `path` at once, by way of a temporary one in `scratch`.
pub(super) fn write_whole(scratch: &Path, path: &Path, text: &str) -> io::Result<()> {
    create_parent(path)?;
    // Made by hand, because tempfile's own are unreadable to the other users of a shared cache.
    let mut file = tempfile::Builder::new().make_in(scratch, |path| File::create_new(path))?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

impl Cache {
    pub fn of(hub: &Hub, id: &RepositoryId) -> Self {
        Self { root: hub.cache.clone(), name: format!("models--{}--{}", id.owner, id.name) }
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join(&self.name)
    }

    /// The commit that `revision` stood for when it was cached.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let folder = self.folder();
        let commit = fs::read_to_string(folder.join("refs").join(revision));
        let commit = commit.as_deref().unwrap_or(revision).trim();
        let has = |kind: &str| folder.join(kind).join(commit).is_dir();
        (is_commit(commit) && (has("snapshots") || has(".no_exist"))).then(|| commit.to_owned())
    }

    pub fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit).join(name)
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder().join(".no_exist").join(commit).join(name)
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).is_file()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        let mark = self.absence(commit, name);
        create_parent(&mark)?;
        fs::write(mark, "")
    }

    /// The names in our listing of the commit, or Python's. It only saves requests, so an unreadable one is the same as none.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        if let Ok(names) = crate::text::read_json(&self.own_listing(commit)) {
            return serde_json::from_value(names).ok();
        }
        let path = self.folder().join("trees").join(format!("{commit}.json"));
        let listing = crate::text::read_json(&path).ok().filter(|listing| listing["format_version"] == 1)?;
        Some(listing["files"].as_object()?.keys().cloned().collect())
    }

    fn own_listing(&self, commit: &str) -> PathBuf {
        self.folder().join(".listings").join(format!("{commit}.json"))
    }
}

#[cfg(feature = "hub")]
impl Cache {
    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder().join("blobs").join(etag)
    }

    /// The file that Python and Sconce both `flock` while they download the blob.
    pub fn lock_file(&self, etag: &str) -> io::Result<File> {
        let path = self.root.join(".locks").join(&self.name).join(format!("{etag}.lock"));
        create_parent(&path)?;
        File::options().append(true).create(true).open(&path).or_else(|_| File::open(&path))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision == commit {
            return Ok(());
        }
        write_whole(&self.folder(), &self.folder().join("refs").join(revision), commit)
    }

    pub fn set_listing(&self, revision: &str, commit: &str, names: &[String]) -> io::Result<()> {
        fs::create_dir_all(self.snapshot(commit, ""))?;
        write_whole(&self.folder(), &self.own_listing(commit), &serde_json::to_string(names)?)?;
        self.set_commit(revision, commit)
    }

    /// Makes the blob the commit's file `name`.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let path = self.snapshot(commit, name);
        create_parent(&path)?;
        let depth = Path::new(name).components().count();
        let target = format!("{}blobs/{etag}", "../".repeat(depth + 1));
        match tempfile::Builder::new().make_in(self.folder(), |link| symlink(&target, link)) {
            Ok(link) => Ok(link.persist(&path)?),
            // As in Python, a file system without links gets the file itself.
            Err(_) => fs::rename(self.blob(etag), &path),
        }
    }
}
