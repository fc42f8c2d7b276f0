//! What the writers share: a file that appears whole or not at all, and tensors as bytes.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::{Device, Tensor};

use super::{StoredType, TensorInfo};
use crate::{Error, Result};

/// What to do about a file that is already at the destination.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Existing {
    Replace,
    Refuse,
}

/// A hidden file beside its destination, which is renamed by [`Self::commit`] and otherwise removed.
pub(super) struct Output {
    file: BufWriter<File>,
    written: u64,
    partial: PathBuf,
    path: PathBuf,
    existing: Existing,
}

impl Output {
    pub fn create(path: &Path, existing: Existing) -> Result<Self> {
        if existing == Existing::Refuse && path.symlink_metadata().is_ok() {
            return Err(already_exists(path));
        }
        if path.file_name().is_none() || path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(refused(path, "it is not a regular file"));
        }
        if !folder_of(path).is_dir() {
            return Err(refused(path, "its folder does not exist"));
        }
        // Another thread may be writing beside it, or a killed process with the same id may have left its file.
        let mut attempt = 0;
        loop {
            let partial = path.with_file_name(format!(".sconce-{}-{attempt}.partial", std::process::id()));
            match File::create_new(&partial) {
                Ok(file) => {
                    return Ok(Self { file: BufWriter::new(file), written: 0, partial, path: path.into(), existing });
                }
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                Err(cause) => return Err(Error::writing(path, cause)),
            }
        }
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|cause| Error::writing(&self.path, cause))
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn commit(mut self) -> Result<()> {
        let failed = |cause| Error::writing(&self.path, cause);
        self.file.flush().and_then(|()| self.file.get_ref().sync_all()).map_err(failed)?;
        // A link, unlike a rename, fails if the name was taken meanwhile. Some file systems have no links.
        let linked = self.existing == Existing::Refuse && fs::hard_link(&self.partial, &self.path).is_ok();
        if !linked {
            if self.existing == Existing::Refuse && self.path.symlink_metadata().is_ok() {
                return Err(already_exists(&self.path));
            }
            fs::rename(&self.partial, &self.path).map_err(failed)?;
            self.partial.clear();
        }
        // This makes the new name durable. Not every system can sync a folder, and the file is whole either way.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // After a rename the path is empty, and there is nothing to remove.
        let _ = fs::remove_file(&self.partial);
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The error for an output that the caller should not have asked for.
pub(super) fn refused(path: &Path, why: impl fmt::Display) -> Error {
    Error::input(Error::writing(path, why))
}

fn already_exists(path: &Path) -> Error {
    refused(path, "it already exists. Remove it or choose another name")
}

/// Checks that `tensors` can be written to `path`, and describes them.
pub(super) fn describe(path: &Path, tensors: &[(String, Tensor)]) -> Result<Vec<TensorInfo>> {
    let mut names = HashSet::new();
    let mut infos = Vec::with_capacity(tensors.len());
    for (name, tensor) in tensors {
        if !names.insert(name) {
            return Err(refused(path, format!("two tensors are named {name:?}")));
        }
        let unsupported = || refused(path, format!("{name}: the type {:?} is not supported", tensor.dtype()));
        let dtype = StoredType::from_candle(tensor.dtype()).ok_or_else(unsupported)?;
        infos.push(TensorInfo { name: name.clone(), dtype, shape: tensor.dims().to_vec(), saved_on: None });
    }
    Ok(infos)
}

/// Lends the row-major bytes of a tensor that [`describe`] accepted.
pub(super) fn with_bytes(tensor: &Tensor, put: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
    if tensor.elem_count() == 0 {
        return put(&[]);
    }
    // candle downloads the whole allocation behind a view, and parameters are views of one large buffer.
    let host =
        if tensor.device().is_cpu() { tensor.clone() } else { tensor.force_contiguous()?.to_device(&Device::Cpu)? };
    put(&safetensors::View::data(&host))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_an_error_that_leaves_the_earlier_file_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        fs::write(&path, "earlier").unwrap();
        // A short write fails only when it is flushed, and a long one at once.
        for length in [10, 1 << 20] {
            let mut out = Output::create(&path, Existing::Replace).unwrap();
            out.file = BufWriter::new(File::options().write(true).open("/dev/full").unwrap());
            let error = out.put(&vec![0; length]).and_then(move |()| out.commit()).unwrap_err();
            assert!(error.to_string().contains("No space left"), "{error}");
            assert_eq!(fs::read(&path).unwrap(), b"earlier");
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_file_that_appears_during_the_write_is_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let out = Output::create(&path, Existing::Refuse).unwrap();
        fs::write(&path, "theirs").unwrap();
        assert!(out.commit().unwrap_err().to_string().contains("already exists"));
        assert_eq!(fs::read(&path).unwrap(), b"theirs");
    }
}
