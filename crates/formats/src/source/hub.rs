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
type OnNotice = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub(super) struct Proxies {
    pub http: Option<String>,
    pub https: Option<String>,
    /// The hosts that are reached directly, with commas between them.
    pub exempt: Option<String>,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
enum Token {
    Withheld,
    Given(String),
    InFile(PathBuf),
}

/// How to reach the Hugging Face Hub, and where its files are cached. Making one does no I/O.
#[derive(Clone)]
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub struct Hub {
    pub(super) cache: PathBuf,
    /// Where verified files are recorded if the cache is read-only.
    pub(super) own_stamps: PathBuf,
    pub(super) endpoint: String,
    pub(super) proxies: Proxies,
    token: Token,
    pub(super) offline: bool,
    pub(super) patience: Duration,
    /// An `HF_HUB_DOWNLOAD_TIMEOUT` that is no number, which a download refuses.
    pub(super) invalid_timeout: Option<String>,
    pub(super) on_progress: Option<OnProgress>,
    on_notice: Option<OnNotice>,
    pub(super) stop: Arc<AtomicBool>,
}

impl Hub {
    /// Follows `HF_HUB_CACHE`, `HF_HOME`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_HUB_DOWNLOAD_TIMEOUT` and the proxies.
    ///
    /// Downloads are authorised with `HF_TOKEN`, or else with the token that `hf auth login` stored.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| lookup(name).filter(|value| !value.is_empty());
        let folder = |name, inside| variable(name).map(|value| Path::new(&value).join(inside));
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str());
        let caches = folder("XDG_CACHE_HOME", "").unwrap_or_else(|| "~/.cache".into());
        let home = folder("HF_HOME", "").unwrap_or_else(|| caches.join("huggingface"));
        let cache = folder("HF_HUB_CACHE", "").or_else(|| folder("HUGGINGFACE_HUB_CACHE", ""));

        let token = if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true) {
            Token::Withheld
        } else if let Some(token) = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")) {
            Token::Given(token)
        } else {
            Token::InFile(expand_home(&variable("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from)))
        };
        let either = |lower, upper| variable(lower).or_else(|| variable(upper));
        let proxies = Proxies {
            http: either("http_proxy", "HTTP_PROXY").or_else(|| either("all_proxy", "ALL_PROXY")),
            https: either("https_proxy", "HTTPS_PROXY").or_else(|| either("all_proxy", "ALL_PROXY")),
            exempt: either("no_proxy", "NO_PROXY"),
        };
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT");
        let patience = timeout.as_ref().and_then(|text| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok());
        Self {
            cache: expand_home(&cache.unwrap_or_else(|| home.join("hub"))),
            own_stamps: expand_home(&caches.join("sconce/verified")),
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            proxies,
            token,
            offline: either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE").is_some_and(is_true),
            patience: patience.unwrap_or(PATIENCE).max(PATIENCE),
            invalid_timeout: timeout.filter(|_| patience.is_none()),
            on_progress: None,
            on_notice: None,
            stop: Arc::default(),
        }
    }

    #[cfg(feature = "hub")]
    pub(super) fn token(&self) -> Option<String> {
        let token = match &self.token {
            Token::Withheld => return None,
            Token::Given(token) => token.clone(),
            Token::InFile(path) if !path.exists() => return None,
            Token::InFile(path) => {
                let unreadable = |error: &_| self.notify(format!("the Hub is asked without a token: {error}"));
                crate::text::read_text(path).inspect_err(unreadable).ok()?
            }
        };
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }

    pub(super) fn can_download(&self) -> bool {
        cfg!(feature = "hub") && !self.offline
    }

    pub(super) fn notify(&self, notice: String) {
        if let Some(handler) = &self.on_notice {
            handler(&notice);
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

    /// Calls `handler` with a sentence about a long wait, a damaged file in the cache or a file without a checksum, on the
    /// thread that asked for the file.
    #[must_use]
    pub fn on_notice(mut self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.on_notice = Some(Arc::new(handler));
        self
    }

    /// Once `stop` is set, waiting for a download ends with [`Cancelled`](crate::ErrorKind::Cancelled). A transfer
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
