//! Finding the files under a folder, and telling which of them are images.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use sconce_runtime::{Error, Result};

use crate::data::decode;

/// The second row cannot be decoded. Those files are listed so that they are reported and do not just vanish.
const IMAGE_EXTENSIONS: [&[&str]; 2] =
    [&["jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff"], &["gif", "heic", "heif", "avif", "jxl"]];

/// Camera raw files start as TIFF does, but would decode to a thumbnail or to sensor data.
const RAW_EXTENSIONS: [&str; 8] = ["arw", "cr2", "dng", "nef", "nrw", "pef", "sr2", "srw"];

/// The extension in lower case, or nothing.
pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

pub(super) fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

/// Whether a file is named as an image or, failing that, starts as one.
pub(super) fn is_image<R: Read>(path: &Path, contents: impl FnOnce() -> Option<R>) -> bool {
    let extension = extension(path);
    if IMAGE_EXTENSIONS.iter().any(|row| row.contains(&extension.as_str())) {
        return true;
    }
    let mut head = Vec::new();
    !RAW_EXTENSIONS.contains(&extension.as_str())
        && contents().is_some_and(|contents| contents.take(decode::SIGNATURE_BYTES).read_to_end(&mut head).is_ok())
        && decode::format_of(&head).is_some()
}

pub(super) fn is_image_file(path: &Path) -> bool {
    is_image(path, || File::open(path).ok())
}

/// The visible files under `root`, relative to it, in bytewise order.
///
/// Links are followed, but each folder is read once, under its real name if it has one below `root`. A dangling link
/// is listed, so that loading reports it.
pub(super) fn walk(root: &Path) -> Result<Vec<PathBuf>> {
    let canonical = |path: &Path| path.canonicalize().map_err(|cause| Error::reading(path, cause));
    let real_root = canonical(root)?;
    let (mut files, mut visited) = (Vec::new(), HashSet::new());
    let (mut folders, mut links) = (vec![PathBuf::new()], BTreeSet::new());
    while let Some(relative) = folders.pop().or_else(|| links.pop_first()) {
        let folder = root.join(&relative);
        let real = canonical(&folder)?;
        // A run that is kept among its images must not train on its own sheets.
        let is_a_run = real != real_root && ["run.toml", "metrics.jsonl"].iter().all(|name| folder.join(name).exists());
        if is_a_run || !visited.insert(real.clone()) {
            continue;
        }
        let unreadable = |cause| Error::reading(&folder, cause);
        for entry in fs::read_dir(&folder).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let (name, kind) = (entry.file_name(), entry.file_type().map_err(unreadable)?);
            // Only root may read `lost+found`, which sits at the top of every ext4 disk.
            if is_hidden(&name) || name == "lost+found" {
                continue;
            }
            let path = relative.join(name);
            if kind.is_dir() {
                folders.push(path);
            } else if kind.is_symlink() && entry.path().is_dir() {
                // A link upwards is a loop, and would bring in the neighbours of the folder that was asked for.
                let target = canonical(&entry.path())?;
                if !real.starts_with(&target) && !real_root.starts_with(&target) {
                    links.insert(path);
                }
            } else if kind.is_file() || entry.path().metadata().map_or(true, |target| target.is_file()) {
                files.push(path);
            }
        }
    }
    files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(files)
}
