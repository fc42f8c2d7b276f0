//! Downloads one file into the cache.
//!
//! The work is done on a thread of its own, so that the caller can stop waiting while a read or a pause blocks.

mod describe;
mod http;
pub(super) mod listing;
mod lock;
pub(super) mod plain;
mod retry;
mod transfer;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use crate::{Error, ErrorKind, Result};

use self::describe::{Description, RemoteFile, describe};
use self::http::Client;
use self::retry::{Failure, Retries};
use super::cache::{Cache, create_parent};
use super::checksum::{Checksum, Stamp};
use super::repository::{Answer, RepositoryId, Wait};
use super::{Download, Hub};

/// How often a waiting thread looks at the flag that stops it, or at a lock.
const POLL: Duration = Duration::from_millis(100);
/// How long the Hub has under [`Wait::Brief`].
const BRIEF_WAIT: Duration = Duration::from_secs(3);

enum Event {
    Progress { done: u64, total: u64 },
    Notice(String),
    Finished(Result<Answer>),
}

pub(super) fn download(hub: &Hub, id: &RepositoryId, revision: &str, name: &str, wait: Wait) -> Result<Answer> {
    let failed = |error: Error| error.within(format!("cannot download {name} of {id}"));
    let (sender, events) = mpsc::channel();
    let job = Job {
        client: Client::new(hub)?,
        cache: Cache::of(hub, id),
        hub: hub.clone(),
        id: id.clone(),
        revision: revision.into(),
        name: name.into(),
        events: sender,
    };
    let work = move || job.send(Event::Finished(job.run(wait)));
    std::thread::Builder::new().name("download".into()).spawn(work).map_err(|cause| failed(Error::failed(cause)))?;

    let report = |done, total| {
        if let Some(report) = &hub.on_progress {
            report(&Download { file: name.into(), done, total });
        }
    };
    while !hub.stop.load(Ordering::Relaxed) {
        match events.recv_timeout(POLL) {
            // The last report waits until the file is verified and cached.
            Ok(Event::Progress { done, total }) if done < total => report(done, total),
            Ok(Event::Progress { .. }) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Event::Notice(notice)) => hub.notify(format!("{name} of {id}: {notice}")),
            Ok(Event::Finished(Ok(Answer::Found(path)))) => {
                let length = transfer::length(&path);
                report(length, length);
                return Ok(Answer::Found(path));
            }
            Ok(Event::Finished(Ok(Answer::Unknown(error)))) => return Ok(Answer::Unknown(failed(error))),
            Ok(Event::Finished(answer)) => return answer.map_err(failed),
            Err(RecvTimeoutError::Disconnected) => return Err(failed(Error::failed("its thread ended early"))),
        }
    }
    Err(Error::new(ErrorKind::Cancelled, format!("the download of {name} of {id} was cancelled")))
}

struct Job {
    client: Client,
    cache: Cache,
    hub: Hub,
    id: RepositoryId,
    revision: String,
    name: String,
    events: Sender<Event>,
}

impl Job {
    /// The job goes on if nobody is listening.
    fn send(&self, event: Event) {
        _ = self.events.send(event);
    }

    fn notify(&self, notice: String) {
        self.send(Event::Notice(notice));
    }

    fn unwritable(&self, cause: io::Error) -> Error {
        Error::writing(&self.cache.folder(), cause).advise("Set HF_HOME to a writable folder with enough room")
    }

    /// Once the Hub has described the file it is known to exist, so later failures are errors and not `Unknown`.
    fn run(&self, wait: Wait) -> Result<Answer> {
        let mut retries = Retries::default();
        let (commit, answer) = match self.describe(wait, &mut retries) {
            Err(error) => return Ok(Answer::Unknown(error)),
            Ok(Description::Absent(None)) => return Ok(Answer::Absent),
            Ok(Description::Absent(Some(commit))) => {
                // A cached model whose cache is read-only must still open.
                let marked = self.cache.mark_absent(&commit, &self.name);
                if commit != self.revision {
                    marked.map_err(|cause| self.unwritable(cause))?;
                }
                (commit, Answer::Absent)
            }
            Ok(Description::File(remote)) => {
                retries.note_progress();
                let path = self.fetch(&remote, &mut retries)?;
                (remote.commit, Answer::Found(path))
            }
        };
        // Last, so that whoever reads the revision finds the commit's folder.
        self.cache.set_commit(&self.revision, &commit).map_err(|cause| self.unwritable(cause))?;
        Ok(answer)
    }

    fn describe(&self, wait: Wait, retries: &mut Retries) -> Result<Description> {
        let address = self.client.address(&self.id, &self.revision, &self.name);
        let limit = if wait == Wait::Brief { BRIEF_WAIT.min(self.hub.patience) } else { self.hub.patience };
        loop {
            match describe(&self.client, &address, &self.revision, limit) {
                Ok(description) => return Ok(description),
                Err(Failure::Passing(cause, _)) if wait == Wait::Brief => return Err(Error::failed(cause)),
                Err(failure) => retries.pause(failure, |notice| self.notify(notice))?,
            }
        }
    }

    fn fetch(&self, remote: &RemoteFile, retries: &mut Retries) -> Result<PathBuf> {
        let path = self.cache.snapshot(&remote.commit, &self.name);
        let blob = self.cache.blob(&remote.etag);
        let partial = blob.with_added_extension("incomplete");
        create_parent(&blob).map_err(|cause| self.unwritable(cause))?;
        let _lock = self.lock(remote);
        if self.is_intact(remote, &path) {
            return Ok(path);
        }
        if !self.is_intact(remote, &blob) {
            let stored = self.transfer(remote, &partial, retries).and_then(|()| self.store(remote, &partial, &blob));
            // Without a lock, another process may have finished first and taken the partial file away.
            if stored.is_err() && !self.is_intact(remote, &blob) {
                if transfer::length(&partial) == 0 {
                    _ = fs::remove_file(&partial);
                }
                stored?;
            }
        }
        self.cache.link(&remote.commit, &self.name, &remote.etag).map_err(|cause| self.unwritable(cause))?;
        Ok(path)
    }

    fn stamp(&self, remote: &RemoteFile) -> Option<Stamp> {
        Checksum::from_etag(&remote.etag).map(|checksum| Stamp::new(&self.hub, &self.cache, checksum))
    }

    fn is_intact(&self, remote: &RemoteFile, path: &Path) -> bool {
        match self.stamp(remote) {
            Some(stamp) => stamp.verify(path, &AtomicBool::new(false)).unwrap_or(false),
            None => path.metadata().is_ok_and(|file| remote.size.is_none_or(|size| size == file.len())),
        }
    }

    /// Makes a verified file the blob.
    fn store(&self, remote: &RemoteFile, partial: &Path, blob: &Path) -> Result<()> {
        let stamp = self.stamp(remote);
        // Files in Git itself are small and mostly text, so one that differs may be somebody's edit.
        if stamp.as_ref().is_some_and(|stamp| matches!(stamp.checksum, Checksum::Sha1(_))) && blob.exists() {
            let kept = blob.with_added_extension("changed");
            fs::copy(blob, &kept).map_err(|cause| self.unwritable(cause))?;
            self.notify(format!(
                "the changed file is kept as {}. To edit a model, copy it to a folder",
                kept.display()
            ));
        }
        fs::rename(partial, blob).map_err(|cause| self.unwritable(cause))?;
        if let Some(stamp) = stamp {
            stamp.record(&blob.metadata().map_err(|cause| self.unwritable(cause))?);
        }
        Ok(())
    }
}
