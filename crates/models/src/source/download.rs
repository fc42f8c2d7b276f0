//! Downloads one file into the cache with hf-hub.
//!
//! hf-hub has no timeouts, so it runs on a thread of its own that is abandoned if it falls silent.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFResult};
use sconce_runtime::{Error, ErrorKind, Result};

use super::repository::{Answer, RepositoryId};
use super::{Download, Hub};

/// How often a silent download looks at the flag that stops it.
const POLL: Duration = Duration::from_millis(100);

enum Event {
    Size(u64),
    Received(u64),
    /// Another process is downloading the same file.
    Waiting,
    Finished(HFResult<PathBuf>),
}

struct Events(Sender<Event>);

impl Events {
    /// Whether anybody is still listening.
    fn send(&self, event: Event) -> bool {
        self.0.send(event).is_ok()
    }
}

impl ProgressHandler for Events {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        self.send(match event {
            DownloadEvent::Start { total_bytes, .. } => Event::Size(*total_bytes),
            DownloadEvent::Progress { files } => Event::Received(files.iter().map(|file| file.bytes_completed).sum()),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => Event::Received(*bytes_completed),
            DownloadEvent::Complete => return,
        });
    }
}

/// Waits at most `wait` for the Hub's first answer.
pub(super) fn download(hub: &Hub, id: &RepositoryId, revision: &str, name: &str, mut wait: Duration) -> Result<Answer> {
    let failed = |cause: String| Error::failed(format!("cannot download {name} of {id}: {cause}"));
    let (sender, events) = mpsc::channel();
    let job = (hub.clone(), id.clone(), revision.to_owned(), name.to_owned());
    let work = move || {
        let events = Events(sender);
        events.send(Event::Finished(transfer(&job.0, &job.1, &job.2, &job.3, &events)));
    };
    std::thread::Builder::new().name("download".into()).spawn(work).map_err(|cause| failed(cause.to_string()))?;

    let report =
        |done, total| hub.on_progress.iter().for_each(|report| report(&Download { file: name.into(), done, total }));
    let (mut size, mut done) = (None, 0);
    let failure = loop {
        let event = next_event(&events, wait, hub);
        if hub.stop.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, format!("the download of {name} of {id} was cancelled")));
        }
        match event {
            Ok(Event::Size(total)) => (size, wait) = (Some(total), hub.patience),
            Ok(Event::Received(bytes)) => {
                done = bytes.max(done);
                size.into_iter().filter(|&total| done < total).for_each(|total| report(done, total));
            }
            Ok(Event::Waiting) => {}
            Ok(Event::Finished(Ok(path))) => {
                let length = checked_length(&path, size).map_err(|cause| failed(cause).advise("Try again"))?;
                report(length, length);
                return Ok(Answer::Found(path));
            }
            Ok(Event::Finished(Err(HFError::EntryNotFound { .. }))) => return Ok(Answer::Absent),
            Ok(Event::Finished(Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }))) => {
                break Error::input(format!("{id} is not a folder, and the Hub does not have it or refuses access")).advise(
                    "Check the spelling. If the model is gated or private, accept its terms on its page and set HF_TOKEN",
                );
            }
            Ok(Event::Finished(Err(HFError::Io(cause)))) => {
                break Error::writing(&hub.cache, cause).advise("Set HF_HOME to a writable folder with enough room");
            }
            Ok(Event::Finished(Err(HFError::Url(cause)))) => {
                break Error::input(format!("HF_ENDPOINT is invalid: {cause}"));
            }
            Ok(Event::Finished(Err(cause))) => break failed(with_root_cause(&cause)).advise(NO_NETWORK),
            Err(_) => break failed(format!("the Hub was silent for {wait:.0?}")).advise(NO_NETWORK),
        }
    };
    // Once the Hub has given its size, the file is known to exist, and must not be taken for absent.
    if size.is_some() { Err(failure) } else { Ok(Answer::Unknown(failure)) }
}

/// Times out after `wait`, or as soon as the hub is told to stop.
fn next_event(events: &Receiver<Event>, wait: Duration, hub: &Hub) -> Result<Event, RecvTimeoutError> {
    let start = Instant::now();
    loop {
        match events.recv_timeout(POLL.min(wait)) {
            Err(RecvTimeoutError::Timeout) if start.elapsed() < wait && !hub.stop.load(Ordering::Relaxed) => {}
            outcome => return outcome,
        }
    }
}

const NO_NETWORK: &str = "Check the network and HF_ENDPOINT, or give a folder that holds the model";

fn transfer(hub: &Hub, id: &RepositoryId, revision: &str, name: &str, events: &Events) -> HFResult<PathBuf> {
    let client =
        HFClient::builder().endpoint(&hub.endpoint).cache_dir(&hub.cache).retry_max_attempts(2).build_sync()?;
    let repository = client.model(&id.owner, &id.name);
    loop {
        let progress = Progress::new(Events(events.0.clone()));
        match repository.download_file().filename(name).revision(revision).progress(progress).send() {
            Err(HFError::CacheLockTimeout { .. }) if events.send(Event::Waiting) => {}
            result => return result,
        }
    }
}

/// hf-hub caches whatever body it is sent, even an error page. One of the wrong length is removed again.
fn checked_length(path: &Path, announced: Option<u64>) -> Result<u64, String> {
    let length = path.metadata().map_err(|cause| cause.to_string())?.len();
    match announced {
        Some(announced) if announced != 0 && announced != length => {
            let removed = path.canonicalize().and_then(fs::remove_file);
            removed.map_err(|cause| format!("{} is damaged and cannot be removed: {cause}", path.display()))?;
            Err(format!("{length} bytes arrived where {announced} were announced"))
        }
        _ => Ok(length),
    }
}

/// A request's own message does not say whether the name, the connection or the certificate failed.
fn with_root_cause(error: &HFError) -> String {
    match std::iter::successors(std::error::Error::source(error), |cause| cause.source()).last() {
        Some(root) => format!("{error}: {root}"),
        None => error.to_string(),
    }
}
