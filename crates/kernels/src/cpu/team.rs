//! Parallel loops that last microseconds.
//!
//! A token takes hundreds of them, and waking a sleeping thread costs as much as the loop. So the caller works on the
//! loop itself, and the threads that it borrows from rayon spin for a moment before they go back. There is no second pool.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// How long a helper waits for the next loop.
const LINGER: Duration = Duration::from_micros(500);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Loop {
    task: *const Task<'static>,
    tasks: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: the pointer is to a `Sync` closure, and `work` says when it may be followed.
unsafe impl Send for Loop {}
// SAFETY: as above.
unsafe impl Sync for Loop {}

impl Loop {
    fn work(&self) {
        while let index = self.claimed.fetch_add(1, Relaxed)
            && index < self.tasks
        {
            // SAFETY: `Team::run` does not return while a claimed task is unfinished, so the closure is alive.
            let task = unsafe { &*self.task };
            if catch_unwind(AssertUnwindSafe(|| task(index))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.finished.fetch_add(1, Release);
        }
    }
}

#[derive(Default)]
pub(crate) struct Team {
    current: RwLock<Option<Arc<Loop>>>,
    posted: AtomicUsize,
    helpers: AtomicUsize,
}

impl Team {
    /// Calls `task` once with each of `0..tasks`.
    pub(crate) fn run(self: &Arc<Self>, tasks: usize, task: &Task) {
        if tasks <= 1 {
            return (0..tasks).for_each(task);
        }
        // SAFETY: only the lifetime changes, and the wait below outlasts every use.
        let task = unsafe { std::mem::transmute::<*const Task, *const Task<'static>>(task) };
        let (claimed, finished, panicked) = Default::default();
        let shared = Arc::new(Loop { task, tasks, claimed, finished, panicked });
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = Some(shared.clone());
        self.posted.fetch_add(1, Release);
        let wanted = rayon::current_num_threads().min(tasks) - 1;
        while self.helpers.fetch_update(AcqRel, Acquire, |helpers| (helpers < wanted).then_some(helpers + 1)).is_ok() {
            let team = self.clone();
            rayon::spawn(move || team.help());
        }
        shared.work();
        while !spin_until(|| shared.finished.load(Acquire) == tasks) {}
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }

    fn help(&self) {
        let mut seen = 0;
        while spin_until(|| self.posted.load(Acquire) != seen) {
            seen = self.posted.load(Acquire);
            let current = self.current.read().unwrap_or_else(PoisonError::into_inner).clone();
            current.inspect(|current| current.work());
        }
        self.helpers.fetch_sub(1, Release);
    }
}

/// Whether `ready` came true within [`LINGER`].
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        for _ in 0..1024 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        // The thread that is waited for may need this core.
        std::thread::yield_now();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_with_two_callers_and_after_a_panic() {
        let team = Arc::<Team>::default();
        assert!(catch_unwind(AssertUnwindSafe(|| team.run(9, &|index| assert_ne!(index, 5)))).is_err());
        let count = || {
            for tasks in 0..200 {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                team.run(tasks, &|index| _ = runs[index].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| (scope.spawn(count).thread().id(), count()));
    }
}
