//! Finds the GGUF model that a name means, among the files of a folder or of a Hub repository.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Hub, Location, ModelSource};
use crate::gguf::parts::PartName;
use crate::text::expand_home;
use crate::weights::FOLDER_FILES;
use crate::{Error, Result};

const ENDING: &str = ".gguf";
/// What is in the names of GGUF files that hold no language model.
const OTHER_KINDS: [&str; 2] = ["mmproj", "imatrix"];
const MAX_LISTED: usize = 60;

/// The local path of the GGUF model that `name` means, with all its parts downloaded. `None` if it names none.
///
/// That is a file, a folder whose only weights are one GGUF model, `owner/name/file.gguf` on the Hub, or a folder or
/// repository followed by a type, as in `owner/name:Q4_K_M`. For a repository alone, see [`ModelSource::lone_gguf`].
pub fn find_gguf(name: &str, hub: &Hub) -> Result<Option<PathBuf>> {
    let path = expand_home(Path::new(name));
    if path.is_dir() {
        return ModelSource(Location::Folder(path)).lone_gguf();
    }
    if path.exists() {
        let mut magic = [0; 4];
        let begins_so = path.is_file() && File::open(&path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
        return Ok((name.ends_with(ENDING) || begins_so && magic == *b"GGUF").then_some(path));
    }
    if let Some((place, rest)) = name.rsplit_once(':') {
        let (tag, revision) = split_revision(rest);
        return ModelSource::resolve(&format!("{place}{revision}"), hub)?.tagged_gguf(tag).map(Some);
    }
    let (file, revision) = split_revision(name);
    match file.splitn(3, '/').collect::<Vec<_>>()[..] {
        // A mistyped path into a folder is not for the Hub.
        [owner, repository, inside]
            if inside.ends_with(ENDING) && !expand_home(Path::new(owner)).join(repository).exists() =>
        {
            let id = format!("{owner}/{repository}{revision}");
            if super::hub_id(&id, hub).is_err() {
                return Ok(None);
            }
            ModelSource::resolve(&id, hub)?.all_parts(inside).map(Some)
        }
        _ => Ok(None),
    }
}

/// The revision keeps its `@`.
fn split_revision(text: &str) -> (&str, &str) {
    text.split_at(text.find('@').unwrap_or(text.len()))
}

/// The first file of each model among `files`.
fn models(files: &[String]) -> Vec<&str> {
    let is_model = |name: &&str| {
        let own = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        let is_first = PartName::parse(name).is_none_or(|part| part.number == 1);
        own.ends_with(ENDING)
            && !own.starts_with('.')
            && is_first
            && !OTHER_KINDS.iter().any(|kind| own.starts_with(kind))
    };
    let mut models: Vec<&str> = files.iter().map(String::as_str).filter(is_model).collect();
    models.sort_unstable();
    models
}

/// Whether `tag` is in `name` as whole words, so that `F16` is not in `BF16`, nor `Q2_K` in `Q2_K_L`.
fn has_tag(name: &str, tag: &str) -> bool {
    let (name, tag) = (name.to_lowercase(), tag.to_lowercase());
    name.match_indices(&tag).any(|(start, _)| {
        let (before, after) = (&name[..start], &name[start + tag.len()..]);
        let begins_a_word = before.is_empty() || before.ends_with(['-', '.', '/', '_']);
        !tag.is_empty() && begins_a_word && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

fn listed(models: &[&str]) -> String {
    let mut lines: Vec<String> = models.iter().take(MAX_LISTED).map(|name| name.escape_debug().to_string()).collect();
    if models.len() > MAX_LISTED {
        lines.push(format!("and {} more", models.len() - MAX_LISTED));
    }
    lines.join(", ")
}

impl ModelSource {
    /// The local path of its one GGUF model, downloaded. `None` if it has none, or has other weights. Several are an error.
    pub fn lone_gguf(&self) -> Result<Option<PathBuf>> {
        // Whatever is wrong with a place that cannot be listed shows when its other files are opened.
        let files = self
            .files()
            .or_else(|error| if error.kind() == crate::ErrorKind::Cancelled { Err(error) } else { Ok(Vec::new()) })?;
        let mut models = models(&files);
        // A folder of models is no model, and a repository may keep its one in a folder.
        models.retain(|name| !self.is_folder() || !name.contains('/'));
        match models[..] {
            _ if files.iter().any(|name| FOLDER_FILES.contains(&name.as_str())) => Ok(None),
            [] => Ok(None),
            [only] => self.all_parts(only).map(Some),
            _ => Err(self.choice_error(format!("{self} has {} GGUF models", models.len()), &models)),
        }
    }

    fn tagged_gguf(&self, tag: &str) -> Result<PathBuf> {
        let files = self.files()?;
        let all = models(&files);
        let tagged: Vec<&str> = all.iter().copied().filter(|name| has_tag(name, tag)).collect();
        match tagged[..] {
            [only] => self.all_parts(only),
            [] if all.is_empty() => {
                Err(Error::input(format!("{self} has no GGUF files"))
                    .advise(format!("Leave out {:?}", format!(":{tag}"))))
            }
            [] => Err(self.choice_error(format!("{self} has no GGUF model of the type {tag:?}"), &all)),
            _ => {
                Err(self.choice_error(format!("{self} has {} GGUF models of the type {tag:?}", tagged.len()), &tagged))
            }
        }
    }

    fn choice_error(&self, cause: String, choices: &[&str]) -> Error {
        let place = self.to_string();
        let place = if self.is_folder() { place.trim_end_matches('/') } else { split_revision(&place).0 };
        let advice = format!("Name one as {place}:TYPE or {place}/FILE. The choices are {}", listed(choices));
        Error::input(cause).advise(advice)
    }

    /// The local path of the file `name`, with the other parts of its model beside it.
    fn all_parts(&self, name: &str) -> Result<PathBuf> {
        for part in PartName::parse(name).iter().flat_map(PartName::all) {
            self.file(&part)?;
        }
        self.file(name)
    }

    fn files(&self) -> Result<Vec<String>> {
        match &self.0 {
            Location::Folder(folder) => files_in(folder),
            Location::Hub(repository) => repository.files(),
        }
    }
}

/// The names in `folder`, and in the folders directly inside it, where the parts of large models are kept.
pub(super) fn files_in(folder: &Path) -> Result<Vec<String>> {
    let names_in = |folder: &Path| -> std::io::Result<Vec<String>> {
        Ok(folder.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    };
    let mut files = Vec::new();
    for name in names_in(folder).map_err(|cause| Error::reading(folder, cause))? {
        match names_in(&folder.join(&name)) {
            Ok(inner) => files.extend(inner.into_iter().map(|inner| format!("{name}/{inner}"))),
            Err(_) => files.push(name),
        }
    }
    Ok(files)
}
