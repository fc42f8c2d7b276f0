//! Where a model's files come from: a local folder, or the Hugging Face Hub through the cache that Python uses too.
//!
//! The cache comes first. A model that is in it opens without the network, and all its files come from the commit
//! that was cached, so a run gives the same result after the repository has changed. Every file is checked against the
//! Hub's checksum, when it arrives and again whenever it has changed on disk.
//!
//! ```no_run
//! use sconce_formats::source::{Hub, ModelSource};
//!
//! let source = ModelSource::resolve("facebook/dinov2-small", &Hub::from_env())?;
//! let (config, weights) = (source.file("config.json")?, source.weights()?);
//! # Ok::<(), sconce_formats::Error>(())
//! ```

mod cache;
mod checksum;
#[cfg(feature = "hub")]
mod download;
mod gguf;
mod hub;
mod published;
mod repository;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Component, Path, PathBuf};

use crate::weights::WeightFile;
use crate::{Error, Result};

pub use self::gguf::find_gguf;
pub use self::hub::{Download, Hub};
#[doc(hidden)]
pub use self::published::Published;
use self::repository::{Repository, RepositoryId};
use crate::text::{self, expand_home};

/// The files of one model. Displayed as its folder or its Hub id.
#[derive(Clone, Debug)]
pub struct ModelSource(Location);

#[derive(Clone, Debug)]
enum Location {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl ModelSource {
    /// Finds the folder `name`, or else the Hub model `owner/name` with an optional `@revision`.
    ///
    /// A name that looks like a path is never sent to the Hub.
    pub fn resolve(name: &str, hub: &Hub) -> Result<Self> {
        let path = expand_home(Path::new(name));
        if path.is_dir() {
            return Ok(Self(Location::Folder(path)));
        }
        if path.exists() {
            return Err(Error::input(format!("{name} is a file, not a model. Give the model's folder or its Hub id")));
        }
        Ok(Self(Location::Hub(Box::new(Repository::open(hub_id(name, hub)?, hub)?))))
    }

    /// Whether the files are in a local folder, so that looking for one downloads nothing.
    #[doc(hidden)]
    pub fn is_folder(&self) -> bool {
        matches!(self.0, Location::Folder(_))
    }

    /// The local path of a file that the model must have, downloading it if need be.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let found = match &self.0 {
            Location::Folder(_) => self.optional_file(name)?,
            Location::Hub(repository) => repository.file(inside(name)?)?,
        };
        found.ok_or_else(|| {
            Error::input(format!("{self} has no {name}. Check that it is the model you mean, and complete"))
        })
    }

    /// The local path of a file that the model may lack.
    ///
    /// Without the network, a file that a cached model's cache says nothing about counts as absent.
    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        let name = inside(name)?;
        match &self.0 {
            // A dangling link is present, so that reading it fails and its settings are not silently left out.
            Location::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())),
            Location::Hub(repository) => repository.optional_file(name),
        }
    }

    /// Parses a JSON file that the model must have.
    #[doc(hidden)]
    pub fn json(&self, name: &str) -> Result<serde_json::Value> {
        text::read_json(&self.file(name)?)
    }

    /// Parses a JSON file that the model may lack.
    #[doc(hidden)]
    pub fn optional_json(&self, name: &str) -> Result<Option<serde_json::Value>> {
        self.optional_file(name)?.map(|path| text::read_json(&path)).transpose()
    }

    /// Opens the model's weights, downloading every shard that is missing. Prefers safetensors.
    pub fn weights(&self) -> Result<WeightFile> {
        match &self.0 {
            Location::Folder(folder) => WeightFile::open(folder),
            Location::Hub(repository) => WeightFile::open(repository.weights()?),
        }
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Location::Folder(folder) => folder.display().fmt(f),
            Location::Hub(repository) => repository.id.fmt(f),
        }
    }
}

/// The repository that `name` means, given that it is no existing path.
fn hub_id(name: &str, hub: &Hub) -> Result<RepositoryId> {
    let missing = Error::input(format!("the path {name:?} does not exist"));
    let Some(id) = RepositoryId::parse(name) else {
        return Err(missing.advise("Give a model's folder, or a Hub id such as facebook/vit-mae-base"));
    };
    let beside_a_folder = !name.contains('@') && Path::new(name).parent().is_some_and(Path::is_dir);
    if beside_a_folder && id.cached_commit(hub).is_none() {
        return Err(missing.advise(format!("If the model on the Hub is meant, write {name}@main")));
    }
    Ok(id)
}

/// File names can come from a downloaded config, which must not reach outside the model.
fn inside(name: &str) -> Result<&str> {
    if name.is_empty() || !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(Error::input(format!("{name:?} is not the name of a file inside a model")));
    }
    Ok(name)
}
