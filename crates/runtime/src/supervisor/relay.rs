//! Ctrl-C, SIGTERM and hang-ups, on their way from a supervisor to its job.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::sync::lock;
use crate::{Error, Result};

const STOPPING: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];

/// Whether this process was started with `signal` ignored.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: with no new action this only reads the current one, into plain memory.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Passes on to a job's process every signal that asks the program to stop.
pub(super) struct Relay {
    ignored: Vec<i32>,
    state: Arc<Mutex<Relayed>>,
}

#[derive(Default)]
struct Relayed {
    job: Option<i32>,
    /// The first signal that ends the job.
    stop: Option<i32>,
    terminated_at: Option<Instant>,
}

fn send(job: i32, signal: i32) {
    // SAFETY: this only sends a signal, to our own child.
    unsafe { libc::kill(job, signal) };
}

impl Relay {
    /// Listening comes first. Otherwise an early signal would kill this process, and the job with no time to tidy up.
    pub(super) fn start(outlives_ctrl_c: bool) -> Result<Self> {
        let ignored = STOPPING.into_iter().filter(|signal| is_ignored(*signal)).collect();
        let state = Arc::<Mutex<Relayed>>::default();
        let shared = state.clone();
        // Under `nohup` a hang-up is ignored, and a handler would undo that.
        let heard = STOPPING.into_iter().filter(|signal| *signal != SIGHUP || !is_ignored(SIGHUP));
        let mut signals =
            Signals::new(heard).map_err(|cause| Error::failed(format!("cannot handle signals: {cause}")))?;
        let pass_on = move |signal| {
            let mut state = lock(&shared);
            if signal != SIGINT {
                state.terminated_at.get_or_insert_with(Instant::now);
            }
            if signal != SIGINT || !outlives_ctrl_c {
                state.stop.get_or_insert(signal);
            }
            if let Some(job) = state.job {
                send(job, signal);
            }
        };
        std::thread::spawn(move || signals.forever().for_each(pass_on));
        Ok(Self { ignored, state })
    }

    fn state(&self) -> MutexGuard<'_, Relayed> {
        lock(&self.state)
    }

    pub(super) fn spawn(&self, job: &mut Command) -> std::io::Result<Child> {
        let ignored = self.ignored.clone();
        // SAFETY: `signal` may be called between fork and exec. The job ignores what it would have without our handlers.
        unsafe {
            job.pre_exec(move || {
                for signal in &ignored {
                    libc::signal(*signal, libc::SIG_IGN);
                }
                Ok(())
            })
        };
        let mut state = self.state();
        let child = job.spawn()?;
        state.job = Some(child.id().cast_signed());
        if let Some(signal) = state.stop {
            send(child.id().cast_signed(), signal);
        }
        Ok(child)
    }

    /// Call it before the process is waited for, after which its id may be another's.
    pub(super) fn release(&self) {
        self.state().job = None;
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.state().stop.is_some()
    }

    /// When SIGTERM or a hang-up came.
    pub(super) fn terminated_at(&self) -> Option<Instant> {
        self.state().terminated_at
    }
}
