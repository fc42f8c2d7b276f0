//! A thread that owns a library's state and makes its blocking calls.
//!
//! The caller can then compute meanwhile, and can give up on a call that never returns. A job owns all that it touches,
//! so one that was given up on harms nothing.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Instant;

use sconce_runtime::supervised::Period;
use sconce_runtime::{Error, Result};

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

pub(super) struct Worker<S>(Sender<Job<S>>);

/// The result of a job, to come.
#[must_use]
pub(super) struct Pending<T>(Receiver<Result<T>>);

impl<S: 'static> Worker<S> {
    /// Makes the state by `open` on a new thread, where it is dropped after the worker is. `None` if `deadline` passed.
    pub(super) fn start(
        name: &str,
        deadline: Instant,
        open: impl FnOnce() -> Result<S> + Send + 'static,
    ) -> Result<Option<Self>> {
        let ((jobs, queue), (report, opened)) = (channel::<Job<S>>(), channel());
        let work = move || match open() {
            Ok(mut state) => {
                report.send(Ok(())).ok();
                queue.iter().for_each(|job| job(&mut state));
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name(format!("sconce-{name}")).spawn(work);
        thread.map_err(|cause| Error::failed(format!("cannot start a thread for {name}: {cause}")))?;
        Ok(Pending(opened).wait(deadline)?.map(|()| Self(jobs)))
    }

    /// Jobs run one at a time, in this order.
    pub(super) fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (report, result) = channel();
        // A thread that has gone shows in `wait`.
        self.0.send(Box::new(move |state| drop(report.send(job(state))))).ok();
        Pending(result)
    }
}

impl<T> Pending<T> {
    /// `None` if `deadline` passed.
    pub(super) fn wait(self, deadline: Instant) -> Result<Option<T>> {
        let _waiting = Period::of_waiting();
        match self.0.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(result) => result.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::failed("the thread that talks to other ranks crashed")),
        }
    }
}
