//! Finding the files under a folder.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use sconce_runtime::{Error, Result};

use crate::data::notes::Notes;
use crate::data::splits::role_in;

/// A file or folder, relative to the folder that is walked.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Found {
    pub path: PathBuf,
    /// Whether it is also found by another path. A split may be made of links to folders that are beside it.
    pub is_repeat: bool,
}

pub(super) fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

/// The outermost folder on `path` that may be a split.
fn split_folder(path: &Path) -> Option<PathBuf> {
    let depth = path.iter().position(|name| role_in(&name.to_string_lossy()).is_some())?;
    Some(path.iter().take(depth + 1).collect())
}

/// The visible files under `root`, in bytewise order.
///
/// Links are followed, but each folder is read once for a split, under its real name if it has one below `root`. A
/// dangling link is listed, so that it is reported.
pub(super) fn walk(root: &Path, notes: &mut Notes) -> Result<Vec<Found>> {
    let canonical = |path: &Path| path.canonicalize().map_err(|cause| Error::reading(path, cause));
    let real_root = canonical(root)?;
    let mut files = Vec::new();
    let mut visited = HashSet::new();
    let mut visited_in_split = HashSet::new();
    let mut folders = vec![Found::default()];
    let mut links = BTreeSet::new();
    while let Some(next) = folders.pop().or_else(|| links.pop_first()) {
        let folder = root.join(&next.path);
        let real = canonical(&folder)?;
        // A run that is kept among its images must not train on its own sheets.
        if real != real_root && ["run.toml", "metrics.jsonl"].iter().all(|name| folder.join(name).exists()) {
            notes.add("passed over, as the folder of a run", next.path.display());
            continue;
        }
        let is_repeat = next.is_repeat || !visited.insert(real.clone());
        let is_new_to_split =
            split_folder(&next.path).is_some_and(|split| visited_in_split.insert((split, real.clone())));
        if is_repeat && !is_new_to_split {
            continue;
        }
        let unreadable = |cause| Error::reading(&folder, cause);
        for entry in fs::read_dir(&folder).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name();
            let kind = entry.file_type().map_err(unreadable)?;
            // Only root may read `lost+found`, which sits at the top of every ext4 disk.
            if is_hidden(&name) || name == "lost+found" {
                continue;
            }
            let found = Found { path: next.path.join(name), is_repeat };
            if kind.is_dir() {
                folders.push(found);
            } else if kind.is_symlink() && entry.path().is_dir() {
                // A link upwards is a loop, and would bring in the neighbours of the folder that was asked for.
                let target = canonical(&entry.path())?;
                if !real.starts_with(&target) && !real_root.starts_with(&target) {
                    links.insert(found);
                }
            } else if kind.is_file() || entry.path().metadata().map_or(true, |target| target.is_file()) {
                files.push(found);
            }
        }
    }
    files.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    Ok(files)
}
