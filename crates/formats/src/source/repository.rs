//! One commit of a Hub repository, seen through the cache.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::weights::{FOLDER_FILES, shard_names};
use crate::{Error, ErrorKind, Result};

use super::Hub;
use super::cache::Cache;
use super::checksum::{Checksum, Stamp};

/// Hashing a file of this size takes long enough to be explained.
const SLOW_TO_HASH: u64 = 1 << 29;
const DEFAULT_REVISION: &str = "main";
/// Endings that make `a/b` a mistyped path and not a Hub id.
const FILE_ENDINGS: [&str; 10] =
    [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".json", ".toml", ".yaml", ".yml"];

#[derive(Clone, Debug)]
pub(super) struct RepositoryId {
    pub owner: String,
    pub name: String,
    revision: String,
}

impl RepositoryId {
    /// `None` unless `text` is `owner/name` or `owner/name@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = id.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
        };
        let is_file = id == text && FILE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let valid = [owner, name].into_iter().chain(revision.split('/')).all(is_word) && !is_file;
        valid.then(|| Self { owner: owner.into(), name: name.into(), revision: revision.into() })
    }

    /// The commit that the revision stood for when it was cached.
    pub fn cached_commit(&self, hub: &Hub) -> Option<String> {
        Cache::of(hub, self).commit(&self.revision)
    }
}

impl fmt::Display for RepositoryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if self.revision == DEFAULT_REVISION { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

/// How long to wait for the Hub to say whether it has a file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wait {
    /// A few seconds and one attempt, for a cached model's optional file.
    Brief,
    Full,
}

/// What came of asking the Hub for a file.
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub(super) enum Answer {
    Found(PathBuf),
    Absent,
    /// The Hub was not asked, did not answer or would not say.
    Unknown(Error),
}

#[derive(Clone, Debug)]
pub(super) struct Repository {
    pub id: RepositoryId,
    hub: Hub,
    cache: Cache,
    commit: String,
    /// The names of the commit's files, if the cache has a listing.
    listing: Option<Arc<[String]>>,
    /// Whether the first answer was a file. If the Hub gave none, it is not waited for again over optional files.
    reachable: Arc<OnceLock<bool>>,
}

impl Repository {
    pub fn open(id: RepositoryId, hub: &Hub) -> Result<Self> {
        let reachable = Arc::new(OnceLock::new());
        if id.cached_commit(hub).is_none() {
            // Either answer records the revision's commit in the cache, if the repository exists.
            match ask(hub, &id, &id.revision, "config.json", Wait::Full)? {
                Answer::Found(_) => _ = reachable.set(true),
                // A mirror's 404 may name no commit, and a repository of GGUF files has no config.
                Answer::Absent if id.cached_commit(hub).is_none() => _ = list(hub, &id, &id.revision),
                Answer::Absent => {}
                Answer::Unknown(error) => return Err(error),
            }
        }
        let commit = id.cached_commit(hub).ok_or_else(|| {
            Error::input(format!("{id} is neither a folder nor a model on the Hub"))
                .advise("Check the spelling and the revision, and set HF_TOKEN if the model is private")
        })?;
        let cache = Cache::of(hub, &id);
        let listing = cache.listing(&commit).map(Arc::from);
        Ok(Self { id, hub: hub.clone(), cache, commit, listing, reachable })
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.cache.snapshot(&self.commit, name)).filter(|path| path.exists())
    }

    /// Whether the commit has the file, if the cache can tell.
    fn has(&self, name: &str) -> Option<bool> {
        if self.cached(name).is_some() {
            return Some(true);
        }
        let listed = self.listing.as_ref().map(|names| names.iter().any(|listed| listed == name));
        listed.or_else(|| self.cache.is_absent(&self.commit, name).then_some(false))
    }

    /// The cached file at `path` if it matches its checksum, and otherwise a fresh download.
    fn verified(&self, name: &str, path: PathBuf) -> Result<PathBuf> {
        if self.is_intact(name, &path)? {
            return Ok(path);
        }
        let damaged = format!("{} does not match the Hub's checksum, so it is damaged or edited", path.display());
        if !self.hub.can_download() {
            let advice = "Run once online to download it again. To use an edited model, give its folder";
            return Err(Error::input(damaged).advise(advice));
        }
        self.hub.notify(format!("{damaged}. Downloading it again"));
        match ask(&self.hub, &self.id, &self.commit, name, Wait::Full) {
            Ok(Answer::Found(path)) => Ok(path),
            Ok(Answer::Absent) => Err(Error::input(format!("{damaged}, and the Hub no longer has it"))),
            Ok(Answer::Unknown(error)) | Err(error) => Err(error.within(damaged)),
        }
    }

    fn is_intact(&self, name: &str, path: &Path) -> Result<bool> {
        let Some(checksum) = Checksum::of_link(path) else { return Ok(true) };
        let stamp = Stamp::new(&self.hub, &self.cache, checksum);
        if path.metadata().is_ok_and(|file| file.len() >= SLOW_TO_HASH && !stamp.is_current(&file)) {
            self.hub.notify(format!("checking the cached {name} of {} against its checksum, once", self.id));
        }
        stamp.verify(path, &self.hub.stop).map_err(|cause| match cause.kind() {
            io::ErrorKind::Interrupted => {
                Error::new(ErrorKind::Cancelled, format!("the check of {name} of {} was cancelled", self.id))
            }
            _ => Error::reading(path, cause),
        })
    }

    fn find(&self, name: &str, wait: Wait) -> Result<Answer> {
        if self.has(name) == Some(false) {
            return Ok(Answer::Absent);
        }
        if let Some(path) = self.cached(name) {
            return self.verified(name, path).map(Answer::Found);
        }
        let answer = ask(&self.hub, &self.id, &self.commit, name, wait)?;
        match answer {
            Answer::Found(_) => _ = self.reachable.set(true),
            Answer::Unknown(_) => _ = self.reachable.set(false),
            // A mirror's 404 that names no commit has left no mark. It may also mean "no access", so it is believed for
            // good only after a download has succeeded. Without the mark, the Hub is merely asked again.
            Answer::Absent if self.reachable.get() == Some(&true) => _ = self.cache.mark_absent(&self.commit, name),
            Answer::Absent => {}
        }
        Ok(answer)
    }

    /// `None` only if the commit is known to lack the file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.find(name, Wait::Full)? {
            Answer::Found(path) => Ok(Some(path)),
            Answer::Absent => Ok(None),
            Answer::Unknown(error) => Err(error),
        }
    }

    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        // Whatever fetched the weights has most likely fetched the small files that go with them.
        let offline = !self.hub.can_download();
        let likely_absent = self.has(name).is_none() && (offline || self.cached_weights().is_some());
        match self.reachable.get() {
            Some(false) if likely_absent => Ok(None),
            None if likely_absent => match self.find(name, Wait::Brief)? {
                Answer::Found(path) => Ok(Some(path)),
                Answer::Unknown(_) if !offline => {
                    let id = &self.id;
                    self.hub.notify(format!(
                        "the Hub did not say whether {id} has {name}, so only its cached files are used"
                    ));
                    Ok(None)
                }
                Answer::Absent | Answer::Unknown(_) => Ok(None),
            },
            _ => self.file(name),
        }
    }

    /// The names of the commit's files. If the Hub cannot be asked, those of the GGUF files in the cache.
    pub fn files(&self) -> Result<Vec<String>> {
        if let Some(listing) = &self.listing {
            return Ok(listing.to_vec());
        }
        list(&self.hub, &self.id, &self.commit).or_else(|error| {
            let cached = super::gguf::files_in(&self.cache.snapshot(&self.commit, "")).unwrap_or_default();
            if error.kind() == ErrorKind::Cancelled || !cached.iter().any(|name| name.ends_with(".gguf")) {
                return Err(error);
            }
            if self.hub.can_download() {
                self.hub
                    .notify(format!("the Hub did not list the files of {}, so only its cached ones are used", self.id));
            }
            Ok(cached)
        })
    }

    fn cached_weights(&self) -> Option<&'static str> {
        FOLDER_FILES.iter().copied().find(|name| self.cached(name).is_some())
    }

    /// The weight file or shard index, with all its shards beside it. A cached one is taken before a better one.
    pub fn weights(&self) -> Result<PathBuf> {
        let mut names = self.cached_weights().into_iter().chain(FOLDER_FILES.iter().copied());
        let none = || Error::input(format!("{} has no weights: none of {}", self.id, FOLDER_FILES.join(", ")));
        let path = names.find_map(|name| self.file(name).transpose()).ok_or_else(none)??;
        if path.extension().is_some_and(|extension| extension == "json") {
            for shard in shard_names(&path)? {
                self.file(&shard)?.ok_or_else(|| Error::input(format!("{} lacks its shard {shard}", self.id)))?;
            }
        }
        Ok(path)
    }
}

/// Downloads a file into the cache.
#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn ask(hub: &Hub, id: &RepositoryId, revision: &str, name: &str, wait: Wait) -> Result<Answer> {
    #[cfg(feature = "hub")]
    if !hub.offline {
        return super::download::download(hub, id, revision, name, wait);
    }
    Ok(Answer::Unknown(not_cached(hub, id, name)))
}

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn list(hub: &Hub, id: &RepositoryId, revision: &str) -> Result<Vec<String>> {
    #[cfg(feature = "hub")]
    if !hub.offline {
        return super::download::listing::list(hub, id, revision);
    }
    Err(not_cached(hub, id, "the list of files"))
}

fn not_cached(hub: &Hub, id: &RepositoryId, name: &str) -> Error {
    let (why, cure) = if cfg!(feature = "hub") {
        ("offline mode is on", "Run once online, without HF_HUB_OFFLINE")
    } else {
        ("this build cannot download", "Turn on the `hub` feature of sconce or sconce-models")
    };
    let missing = format!("{name} of {id} is not in the cache at {}, and {why}", hub.cache.display());
    Error::input(format!("{missing}. {cure}, or give a folder that holds the model"))
}
