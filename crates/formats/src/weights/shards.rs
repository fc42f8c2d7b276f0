//! Model folders and shard indexes, as transformers writes them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::safetensors::MAX_JSON_BYTES;
use super::view::Buffer;
use super::{Contents, LeftOut, detect, sharded};
use crate::{Error, Result};

/// The names that a model folder's weights may have, best first. Those that end in `.json` are shard indexes.
pub const FOLDER_FILES: &[&str] =
    &["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

pub(super) fn file_in_folder(folder: &Path) -> Result<PathBuf> {
    // A dangling link is chosen too, so that the error names it.
    let found = FOLDER_FILES.iter().map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok());
    if let Some(path) = found {
        return Ok(path);
    }
    sharded::check_folder(&names_in(folder)?).map_err(|cause| Error::reading(folder, cause))?;
    Err(Error::reading(folder, format!("it holds none of {}", FOLDER_FILES.join(", ")))
        .advise("Give a model's folder, or the weight file itself"))
}

/// Sorted.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in folder.read_dir().map_err(|cause| Error::reading(folder, cause))? {
        let entry = entry.map_err(|cause| Error::reading(folder, cause))?;
        names.push(entry.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

#[derive(Deserialize)]
struct Index {
    /// The shard of each tensor.
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(path: &Path) -> Result<Self> {
        let file = Buffer::map(path)?;
        if !detect::as_text(&file).starts_with(b"{") {
            return Err(Error::reading(path, detect::what_it_is_instead(&file)));
        }
        let invalid = |why: String| Error::reading(path, format!("it is JSON, but not a shard index: {why}"));
        if file.len() > MAX_JSON_BYTES {
            return Err(invalid(format!("it is longer than {MAX_JSON_BYTES} bytes")));
        }
        let index: Self = serde_json::from_slice(detect::as_text(&file)).map_err(|cause| invalid(cause.to_string()))?;
        let stays_inside = |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        match index.weight_map.values().find(|name| !stays_inside(name)) {
            Some(name) => Err(invalid(format!("the shard {name:?} is outside its folder"))),
            None => Ok(index),
        }
    }

    fn shards(&self) -> BTreeSet<&String> {
        self.weight_map.values().collect()
    }
}

/// The files that a shard index refers to, relative to its folder.
pub fn shard_names(index: &Path) -> Result<Vec<String>> {
    Ok(Index::read(index)?.shards().into_iter().cloned().collect())
}

pub(super) fn read(path: &Path) -> Result<Contents> {
    let index = Index::read(path)?;
    let mut whole: Option<Contents> = None;
    let mut names = HashSet::new();
    for name in index.shards() {
        let shard_path = path.with_file_name(name);
        let name = name.escape_debug();
        if !shard_path.exists() {
            return Err(Error::reading(path, format!("its shard {name} is missing. Download or copy it again")));
        }
        let shard = detect::read_single(&shard_path, &Buffer::map(&shard_path)?)?;
        // Found here and not afterwards, or one shard under many spellings of its name could fill the memory.
        if let Some((twice, _)) = shard.tensors.iter().find(|(info, _)| !names.insert(info.name.clone())) {
            return Err(Error::reading(path, format!("{:?} is in {name} and in another shard", twice.name)));
        }
        match &mut whole {
            Some(whole) => {
                whole.tensors.extend(shard.tensors);
                whole.left_out.extend(shard.left_out);
                for (key, value) in shard.metadata {
                    let earlier = whole.metadata.insert(key.clone(), value.clone());
                    if earlier.is_some_and(|earlier| earlier != value) {
                        let what = format!("a metadata value that the shard {name} replaces");
                        whole.left_out.push(LeftOut { name: key, what });
                    }
                }
            }
            None => whole = Some(shard),
        }
    }
    if let Some((tensor, shard)) = index.weight_map.iter().find(|(tensor, _)| !names.contains(*tensor)) {
        let shard = shard.escape_debug();
        let cause = format!("{tensor:?} is not in {shard}. The index and the shards come from different saves");
        return Err(Error::reading(path, cause));
    }
    whole.ok_or_else(|| Error::reading(path, "it lists no shards"))
}
