//! Work done ahead on a private thread pool, and handed back in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};

use rayon::{ThreadPool, ThreadPoolBuilder};
use sconce_runtime::{Error, ErrorKind, Result};

/// Tells running jobs that nobody is waiting for them any more.
#[derive(Clone, Default)]
pub(super) struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "image loading was stopped"));
        }
        Ok(())
    }
}

pub(super) type Job<T> = Box<dyn FnOnce(&Stop) -> Result<T> + Send>;

/// The results of a sequence of jobs, a fixed number of which are under way or waiting to be taken.
pub(super) struct Prefetch<T> {
    /// The failure to start, if any, is the only item.
    state: Result<Running<T>, Option<Error>>,
}

struct Running<T> {
    pool: ThreadPool,
    jobs: Box<dyn Iterator<Item = Job<T>> + Send>,
    pending: VecDeque<Receiver<Result<T>>>,
    stop: Stop,
}

impl<T: Send + 'static> Prefetch<T> {
    pub fn start(jobs: Result<impl Iterator<Item = Job<T>> + Send + 'static>, workers: usize, ahead: usize) -> Self {
        let running = jobs.and_then(|jobs| {
            let pool = ThreadPoolBuilder::new()
                .num_threads(workers.max(1))
                .thread_name(|index| format!("sconce-data-{index}"))
                // Without a handler rayon aborts. The job's closed channel reports the failure instead.
                .panic_handler(|_| {})
                .build()
                .map_err(|cause| Error::failed(format!("cannot start {workers} image-loading threads: {cause}")))?;
            let mut running = Running { pool, jobs: Box::new(jobs), pending: VecDeque::new(), stop: Stop::default() };
            while running.pending.len() < ahead && running.submit() {}
            Ok(running)
        });
        Self { state: running.map_err(Some) }
    }
}

impl<T: Send + 'static> Running<T> {
    /// Starts the next job, if there is one.
    fn submit(&mut self) -> bool {
        let Some(job) = self.jobs.next() else { return false };
        let ((sender, receiver), stop) = (sync_channel(1), self.stop.clone());
        // A send fails only when the consumer has gone.
        self.pool.spawn_fifo(move || drop(sender.send(stop.check().and_then(|()| job(&stop)))));
        self.pending.push_back(receiver);
        true
    }
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.stop.0.store(true, Ordering::Relaxed);
    }
}

impl<T: Send + 'static> Iterator for Prefetch<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let running = match &mut self.state {
            Ok(running) => running,
            Err(failure) => return failure.take().map(Err),
        };
        let result = running.pending.pop_front()?.recv();
        running.submit();
        Some(result.unwrap_or_else(|_| Err(Error::failed("an image-loading thread crashed"))))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn work_stays_a_bounded_way_ahead_and_ends_on_drop() {
        let (started, starts) = channel();
        let jobs = (0..).map(move |number: usize| -> Job<usize> {
            let started = started.clone();
            Box::new(move |stop| {
                started.send(number).unwrap();
                if number < 5 {
                    return Ok(number);
                }
                loop {
                    stop.check()?;
                    std::thread::yield_now();
                }
            })
        });
        let taken: Result<Vec<_>> = Prefetch::start(Ok(jobs), 8, 3).take(5).collect();
        assert_eq!(taken.unwrap(), [0, 1, 2, 3, 4]);
        // The channel closes only when every job has ended.
        assert!(starts.iter().max().unwrap() < 5 + 3);
    }
}
