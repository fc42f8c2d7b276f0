//! One commit of a Hub repository, seen through the cache.
//!
//! The layout is `huggingface_hub`'s. In `models--OWNER--NAME`, `refs/REVISION` holds a commit's hash,
//! `snapshots/COMMIT/` has its files, `.no_exist/COMMIT/` marks those it lacks, and `trees/COMMIT.json` may list them.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sconce_runtime::weights::{FOLDER_FILES, shard_names};
use sconce_runtime::{Error, Result};

use super::Hub;

/// How long a cached model waits to hear whether it has an optional file.
const BRIEF_WAIT: Duration = Duration::from_secs(3);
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

    fn folder(&self, hub: &Hub) -> PathBuf {
        hub.cache.join(format!("models--{}--{}", self.owner, self.name))
    }

    /// The commit that the revision stood for when it was cached.
    pub fn cached_commit(&self, hub: &Hub) -> Option<String> {
        let folder = self.folder(hub);
        let commit = fs::read_to_string(folder.join("refs").join(&self.revision));
        let commit = commit.as_deref().unwrap_or(&self.revision).trim();
        let is_hash = commit.len() == 40 && commit.bytes().all(|b| b.is_ascii_hexdigit());
        let known = is_hash && ["snapshots", ".no_exist"].iter().any(|kind| folder.join(kind).join(commit).is_dir());
        known.then(|| commit.to_owned())
    }
}

impl fmt::Display for RepositoryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if self.revision == DEFAULT_REVISION { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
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
    commit: String,
    /// The names in Python's listing of the commit, if it cached one.
    listing: Option<Arc<[String]>>,
    /// Whether the first answer was a file. If the Hub gave none, it is not waited for again over optional files.
    reachable: Arc<OnceLock<bool>>,
}

impl Repository {
    pub fn open(id: RepositoryId, hub: &Hub) -> Result<Self> {
        let reachable = Arc::new(OnceLock::new());
        if id.cached_commit(hub).is_none() {
            // Either answer records the revision's commit in the cache, if the repository exists.
            match ask(hub, &id, &id.revision, "config.json", hub.patience)? {
                Answer::Found(_) => _ = reachable.set(true),
                Answer::Absent => {}
                Answer::Unknown(error) => return Err(error),
            }
        }
        let commit = id.cached_commit(hub).ok_or_else(|| {
            Error::input(format!("{id} is neither a folder nor a model on the Hub"))
                .advise("Check the spelling and the revision, and set HF_TOKEN if the model is private")
        })?;
        let listing = read_listing(&id.folder(hub).join("trees").join(format!("{commit}.json")));
        Ok(Self { id, hub: hub.clone(), commit, listing, reachable })
    }

    fn in_cache(&self, kind: &str, name: &str) -> PathBuf {
        self.id.folder(&self.hub).join(kind).join(&self.commit).join(name)
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.in_cache("snapshots", name)).filter(|path| path.exists())
    }

    /// Whether the commit has the file, if the cache can tell.
    fn has(&self, name: &str) -> Option<bool> {
        if self.cached(name).is_some() {
            return Some(true);
        }
        let listed = self.listing.as_ref().map(|names| names.iter().any(|listed| listed == name));
        listed.or_else(|| self.in_cache(".no_exist", name).is_file().then_some(false))
    }

    fn find(&self, name: &str, wait: Duration) -> Result<Answer> {
        if self.has(name) == Some(false) {
            return Ok(Answer::Absent);
        }
        if let Some(path) = self.cached(name) {
            return Ok(Answer::Found(path));
        }
        let answer = ask(&self.hub, &self.id, &self.commit, name, wait)?;
        match answer {
            Answer::Found(_) => _ = self.reachable.set(true),
            Answer::Unknown(_) => _ = self.reachable.set(false),
            // hf-hub leaves no mark when a mirror's 404 names no commit. Such a 404 may also mean "no access", so it is
            // believed for good only after a download has succeeded. Without the mark, the Hub is merely asked again.
            Answer::Absent if self.reachable.get() == Some(&true) => {
                let mark = self.in_cache(".no_exist", name);
                let _ = mark.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&mark, ""));
            }
            Answer::Absent => {}
        }
        Ok(answer)
    }

    /// `None` only if the commit is known to lack the file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.find(name, self.hub.patience)? {
            Answer::Found(path) => Ok(Some(path)),
            Answer::Absent => Ok(None),
            Answer::Unknown(error) => Err(error),
        }
    }

    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        // Whatever fetched the weights has most likely fetched the small files that go with them.
        let offline = self.hub.offline || !cfg!(feature = "hub");
        let likely_absent = self.has(name).is_none() && (offline || self.cached_weights().is_some());
        match self.reachable.get() {
            Some(false) if likely_absent => Ok(None),
            None if likely_absent => match self.find(name, BRIEF_WAIT.min(self.hub.patience))? {
                Answer::Found(path) => Ok(Some(path)),
                Answer::Absent | Answer::Unknown(_) => Ok(None),
            },
            _ => self.file(name),
        }
    }

    fn cached_weights(&self) -> Option<PathBuf> {
        FOLDER_FILES.iter().find_map(|name| self.cached(name))
    }

    /// The weight file or shard index, with all its shards beside it. A cached one is taken before a better one.
    pub fn weights(&self) -> Result<PathBuf> {
        let downloaded = || FOLDER_FILES.iter().find_map(|name| self.file(name).transpose());
        let none = || Error::input(format!("{} has no weights: none of {}", self.id, FOLDER_FILES.join(", ")));
        let path = self.cached_weights().map(Ok).or_else(downloaded).ok_or_else(none)??;
        if path.extension().is_some_and(|extension| extension == "json") {
            for shard in shard_names(&path)? {
                self.file(&shard)?.ok_or_else(|| Error::input(format!("{} lacks its shard {shard}", self.id)))?;
            }
        }
        Ok(path)
    }
}

/// A listing only saves requests, so one that cannot be read is the same as none.
fn read_listing(path: &Path) -> Option<Arc<[String]>> {
    let listing = super::text::read_json(path).ok().filter(|listing| listing["format_version"] == 1)?;
    Some(listing["files"].as_object()?.keys().cloned().collect())
}

/// Downloads a file into the cache, waiting at most `wait` for the Hub's first answer.
#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn ask(hub: &Hub, id: &RepositoryId, revision: &str, name: &str, wait: Duration) -> Result<Answer> {
    #[cfg(feature = "hub")]
    if !hub.offline {
        return super::download::download(hub, id, revision, name, wait);
    }
    let (why, cure) = if cfg!(feature = "hub") {
        ("offline mode is on", "Run once online, without HF_HUB_OFFLINE")
    } else {
        ("this build cannot download", "Turn on the `hub` feature of sconce or sconce-models")
    };
    let missing = format!("{name} of {id} is not in the cache at {}, and {why}", hub.cache.display());
    Ok(Answer::Unknown(Error::input(format!("{missing}. {cure}, or give a folder that holds the model"))))
}
