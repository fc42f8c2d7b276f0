//! Files and folders that appear whole or not at all. Each is written under a hidden name and then renamed.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

/// The hidden names in use. They are made, renamed and removed only under this lock.
static STAGED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn staged() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    STAGED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all that is staged, for a process that is about to end without unwinding. Later staging blocks for ever.
pub fn discard_staged() {
    let staged = staged();
    for path in staged.iter() {
        remove(path);
    }
    std::mem::forget(staged);
}

fn remove(path: &Path) {
    let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
}

/// One of [`STAGED`]. Dropping it removes whatever still has that name.
#[derive(Debug)]
struct HiddenName {
    path: PathBuf,
    is_renamed: bool,
}

impl HiddenName {
    fn create<T>(path: &Path, create: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        let mut staged = staged();
        let created = create(path)?;
        staged.insert(path.into());
        Ok((Self { path: path.into(), is_renamed: false }, created))
    }

    fn rename(&mut self, destination: &Path) -> io::Result<()> {
        let mut staged = staged();
        fs::rename(&self.path, destination)?;
        staged.remove(&self.path);
        self.is_renamed = true;
        Ok(())
    }
}

impl Drop for HiddenName {
    fn drop(&mut self) {
        // After a rename, another writer may have taken the name.
        if !self.is_renamed {
            let mut staged = staged();
            remove(&self.path);
            staged.remove(&self.path);
        }
    }
}

/// What to do about a file that is already at the destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Existing {
    Replace,
    Refuse,
}

/// A hidden file beside its destination. Dropping it unpublished removes it and leaves an earlier file untouched.
#[derive(Debug)]
pub struct StagedFile {
    file: BufWriter<File>,
    hidden: HiddenName,
    destination: PathBuf,
    existing: Existing,
}

impl StagedFile {
    /// Starts a file that will replace `destination`, or what that links to. It makes any missing folders.
    pub fn create(destination: &Path) -> Result<Self> {
        let failed = |cause| Error::writing(destination, cause);
        require_plain(destination)?;
        if destination.is_symlink() {
            return Self::beside(&destination.canonicalize().map_err(failed)?, Existing::Replace);
        }
        // Under the lock, or this could bring back a staged folder that was just discarded.
        let lock = staged();
        fs::create_dir_all(folder_of(destination)).map_err(failed)?;
        drop(lock);
        Self::beside(destination, Existing::Replace)
    }

    /// Starts a file that will have exactly the name `destination`, in a folder that exists.
    pub(crate) fn beside(destination: &Path, existing: Existing) -> Result<Self> {
        if existing == Existing::Refuse && destination.symlink_metadata().is_ok() {
            return Err(already_exists(destination));
        }
        require_plain(destination)?;
        if !folder_of(destination).is_dir() {
            return Err(refused(destination, "its folder does not exist"));
        }
        // Another thread may be writing beside it, or a killed process with the same id may have left its file.
        let mut attempt = 0;
        loop {
            let path = destination.with_file_name(format!(".sconce-{}-{attempt}.partial", std::process::id()));
            match HiddenName::create(&path, |path| File::create_new(path)) {
                Ok((hidden, file)) => {
                    return Ok(Self { file: BufWriter::new(file), hidden, destination: destination.into(), existing });
                }
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                Err(cause) => return Err(Error::writing(destination, cause)),
            }
        }
    }

    /// Writes a whole small file at once.
    pub fn replace(destination: &Path, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        let mut file = Self::create(destination)?;
        file.write(write)?;
        file.publish()
    }

    /// Runs `write`, and names the destination if it fails.
    pub fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        write(&mut self.file).map_err(|cause| Error::writing(&self.destination, cause))
    }

    /// Puts the file on the disk, and then in its place.
    pub fn publish(mut self) -> Result<()> {
        let failed = |cause| Error::writing(&self.destination, cause);
        self.file.flush().map_err(failed)?;
        self.file.get_ref().sync_all().map_err(failed)?;
        // A link, unlike a rename, fails if the name was taken meanwhile. Some file systems have no links.
        let linked = self.existing == Existing::Refuse && fs::hard_link(&self.hidden.path, &self.destination).is_ok();
        if !linked {
            if self.existing == Existing::Refuse && self.destination.symlink_metadata().is_ok() {
                return Err(already_exists(&self.destination));
            }
            self.hidden.rename(&self.destination).map_err(failed)?;
        }
        sync_names(folder_of(&self.destination));
        Ok(())
    }

    /// Removes what killed processes had staged in `folder`. The caller must know that nobody is writing there.
    pub fn remove_abandoned(folder: &Path) {
        Self::remove_named(".sconce-", folder);
    }

    /// Removes what the dead `process` had staged in `folder`.
    pub fn remove_left_by(process: u32, folder: &Path) {
        Self::remove_named(&format!(".sconce-{process}-"), folder);
    }

    fn remove_named(prefix: &str, folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.to_str().is_some_and(|name| name.starts_with(prefix) && name.ends_with(".partial")) {
                remove(&entry.path());
            }
        }
    }
}

/// A hidden folder to fill. Dropping it unpublished removes it.
#[derive(Debug)]
pub struct StagedFolder(HiddenName);

impl StagedFolder {
    /// Makes the folder `hidden` and any above it, in place of one that a killed process left.
    pub fn create(hidden: &Path) -> Result<Self> {
        remove(hidden);
        let created = HiddenName::create(hidden, |path| fs::create_dir_all(path));
        created.map(|(name, ())| Self(name)).map_err(|cause| Error::writing(hidden, cause))
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Renames it to `destination`, which must be absent or empty.
    pub fn publish(mut self, destination: &Path) -> Result<()> {
        sync_names(self.path());
        self.0.rename(destination).map_err(|cause| Error::writing(destination, cause))?;
        sync_names(folder_of(destination));
        Ok(())
    }
}

/// Makes the names in `folder` durable. Not every system can sync a folder, and the files are whole either way.
fn sync_names(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn require_plain(path: &Path) -> Result<()> {
    if path.file_name().is_none() || path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(refused(path, "it is not a regular file"));
    }
    Ok(())
}

/// The error for an output that the caller should not have asked for.
pub(crate) fn refused(path: &Path, why: impl fmt::Display) -> Error {
    Error::input(Error::writing(path, why))
}

fn already_exists(path: &Path) -> Error {
    refused(path, "it already exists. Remove it or choose another name")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_full_disk_is_an_error_that_leaves_the_earlier_file_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        fs::write(&path, "earlier").unwrap();
        // A short write fails only when it is flushed, and a long one at once.
        for length in [10, 1 << 20] {
            let mut out = StagedFile::create(&path).unwrap();
            out.file = BufWriter::new(File::options().write(true).open("/dev/full").unwrap());
            let written = out.write(|file| file.write_all(&vec![0; length]));
            let error = written.and_then(move |()| out.publish()).unwrap_err();
            assert!(error.to_string().contains("No space left"), "{error}");
            assert_eq!(fs::read(&path).unwrap(), b"earlier");
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_file_that_appears_during_the_write_is_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let out = StagedFile::beside(&path, Existing::Refuse).unwrap();
        fs::write(&path, "theirs").unwrap();
        assert!(out.publish().unwrap_err().to_string().contains("already exists"));
        assert_eq!(fs::read(&path).unwrap(), b"theirs");
    }

    #[test]
    fn what_is_abandoned_leaves_the_earlier_file_and_no_litter() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("scores.csv");
        fs::write(&path, "earlier").unwrap();
        let mut file = StagedFile::create(&path).unwrap();
        file.write(|file| file.write_all(&[0; 20_000])).unwrap();
        let staging = StagedFolder::create(&folder.path().join(".model.partial")).unwrap();
        StagedFile::replace(&staging.path().join("decoder/config.json"), |file| file.write_all(b"{}")).unwrap();
        drop((file, staging));
        assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_folder_is_refused_before_any_work() {
        let folder = tempfile::tempdir().unwrap();
        assert!(StagedFile::create(folder.path()).unwrap_err().to_string().contains("not a regular file"));
    }
}
