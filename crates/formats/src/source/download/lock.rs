//! Waits for another process that is downloading the same blob.
//!
//! The lock only saves traffic. So a download goes on without it if the file system has none, or if its holder stalls.

use std::fs::{self, File, TryLockError};
use std::time::{Duration, Instant};

use super::describe::RemoteFile;
use super::transfer::length;
use super::{Event, Job, POLL};

/// A shorter wait is not worth a notice.
const QUIET_WAIT: Duration = Duration::from_secs(3);

impl Job {
    pub(super) fn lock(&self, remote: &RemoteFile) -> Option<File> {
        let lock = self.cache.lock_file(&remote.etag).ok()?;
        let start = Instant::now();
        let mut last_progress = start;
        let mut done = 0;
        let mut is_announced = false;
        while last_progress.elapsed() < self.hub.patience {
            match lock.try_lock() {
                Ok(()) => return Some(lock),
                Err(TryLockError::Error(_)) => return None,
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
            }
            if !is_announced && start.elapsed() > QUIET_WAIT {
                self.notify("waiting for another process that is downloading it".into());
                is_announced = true;
            }
            let arrived = self.arrived(&remote.etag);
            if arrived != done {
                done = arrived;
                last_progress = Instant::now();
                if let Some(total) = remote.size {
                    self.send(Event::Progress { done, total });
                }
            }
        }
        self.notify("the process that has locked it makes no progress, so this one downloads it".into());
        None
    }

    /// The bytes in the blob's partial files. Python's have a random part in their names.
    fn arrived(&self, etag: &str) -> u64 {
        let Ok(entries) = fs::read_dir(self.cache.blob("")) else { return 0 };
        let is_partial = |name: &str| name.starts_with(etag) && name.ends_with(".incomplete");
        let partials = entries.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_partial));
        partials.map(|entry| length(&entry.path())).sum()
    }
}
