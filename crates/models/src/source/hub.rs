//! The settings for reaching the Hub, under the names that Python's `huggingface_hub` reads.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::expand_home;

/// The least time that a download may make no progress for, before it is given up.
const PATIENCE: Duration = Duration::from_secs(60);

/// How far the download of one file has come.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Download {
    /// Its name in the repository.
    pub file: String,
    /// The bytes received so far. Equal to `total` in the last report.
    pub done: u64,
    /// Its size in bytes.
    pub total: u64,
}

type OnProgress = Arc<dyn Fn(&Download) + Send + Sync>;

/// How to reach the Hugging Face Hub, and where its files are cached. Making one does no I/O.
#[derive(Clone)]
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub struct Hub {
    pub(super) cache: PathBuf,
    pub(super) endpoint: String,
    pub(super) offline: bool,
    pub(super) patience: Duration,
    pub(super) on_progress: Option<OnProgress>,
    pub(super) stop: Arc<AtomicBool>,
}

impl Hub {
    /// Follows `HF_HUB_CACHE`, `HF_HOME`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`.
    ///
    /// Downloads are authorised with `HF_TOKEN`, or else with the token that `hf auth login` stored.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| lookup(name).filter(|value| !value.is_empty());
        let folder = |name, inside| variable(name).map(|value| Path::new(&value).join(inside));
        let cache = folder("HF_HUB_CACHE", "")
            .or_else(|| folder("HUGGINGFACE_HUB_CACHE", ""))
            .or_else(|| folder("HF_HOME", "hub"))
            .or_else(|| folder("XDG_CACHE_HOME", "huggingface/hub"))
            .unwrap_or_else(|| "~/.cache/huggingface/hub".into());
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str());
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Self {
            cache: expand_home(&cache),
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
            patience: timeout.map_or(PATIENCE, Duration::from_secs).max(PATIENCE),
            on_progress: None,
            stop: Arc::default(),
        }
    }

    /// With `true`, uses only the cache. With `false`, `HF_HUB_OFFLINE` still applies.
    #[must_use]
    pub fn offline(mut self, offline: bool) -> Self {
        self.offline |= offline;
        self
    }

    /// Calls `report` as each download advances, on the thread that asked for the file.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(&Download) + Send + Sync + 'static) -> Self {
        self.on_progress = Some(Arc::new(report));
        self
    }

    /// Once `stop` is set, waiting for a download ends with [`Cancelled`](sconce_runtime::ErrorKind::Cancelled). A transfer
    /// that has begun goes on into the cache for as long as the process lives.
    #[must_use]
    pub fn stop_when(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").field("cache", &self.cache).field("offline", &self.offline).finish_non_exhaustive()
    }
}
