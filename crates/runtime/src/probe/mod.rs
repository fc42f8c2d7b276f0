//! Runs probes, in this process or in a child that may crash in their place.

mod cases;
mod child;
mod job;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use sconce_kernels::Backend;

pub(crate) use cases::{cases, gemm_job};
pub use child::serve_probes;
pub(crate) use job::{Job, Passed, Setup, Verdict};

use crate::Result;
use crate::options::RuntimeOptions;
use crate::supervised::Period;
use crate::sync::lock;
use child::Child;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A child holds a GPU context of its own, so it is ended once the job has stopped meeting new shapes.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

enum Worker {
    Here(Backend),
    /// Started when it is needed, and again after each crash.
    Child(Option<Child>),
}

struct State {
    worker: Worker,
    last_used: Instant,
    waited: Duration,
}

pub(crate) struct Prober {
    setup: Setup,
    timeout: Duration,
    state: Mutex<State>,
}

impl Prober {
    /// Starts a child if `options` ask for one and the device allows it, then calls `open` while the child gets ready.
    pub(crate) fn start(
        options: &RuntimeOptions,
        setup: Setup,
        shareable: bool,
        open: impl FnOnce() -> Result<Backend>,
    ) -> Result<(Self, Backend)> {
        if options.probe_in_child && !shareable {
            options.notify("the GPU is in exclusive mode, so probes run in this process and a crash in one ends it");
        }
        let child = (options.probe_in_child && shareable).then(|| Child::spawn(setup)).transpose()?;
        let backend = open()?;
        let worker = if child.is_some() { Worker::Child(child) } else { Worker::Here(backend.clone()) };
        let state = Mutex::new(State { worker, last_used: Instant::now(), waited: Duration::ZERO });
        Ok((Self { setup, timeout: options.probe_timeout.unwrap_or(DEFAULT_TIMEOUT), state }, backend))
    }

    /// The outer error says that the probe could not be run, and the inner one that it failed.
    pub(crate) fn run(&self, job: &Job) -> Result<Verdict> {
        let (mut state, start) = (lock(&self.state), Instant::now());
        let verdict = match &mut state.worker {
            Worker::Here(backend) => backend.forbid_recording().and_then(|()| job.run(backend).into_verdict(false)),
            Worker::Child(slot) => {
                let _waiting = Period::of_waiting();
                let mut child = slot.take().map_or_else(|| Child::spawn(self.setup), Ok)?;
                let answer = child.ask(job, self.timeout)?;
                *slot = answer.leaves_device_usable().then_some(child);
                answer.into_verdict(true)
            }
        };
        state.last_used = Instant::now();
        state.waited += start.elapsed();
        verdict
    }

    pub(crate) fn release_if_idle(&self) {
        let mut state = lock(&self.state);
        if state.last_used.elapsed() > IDLE_LIMIT
            && let Worker::Child(slot) = &mut state.worker
        {
            *slot = None;
        }
    }

    pub(crate) fn seconds(&self) -> f64 {
        lock(&self.state).waited.as_secs_f64()
    }
}
