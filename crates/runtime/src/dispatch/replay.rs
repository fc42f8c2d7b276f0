//! Replays a pass on a GPU with one call, once it has been seen to repeat.
//!
//! A graph is the rung above launching each kernel. Its plans were verified and its injected faults applied as it was
//! recorded, so it holds only under the policy of that time. It has no spot checks, so it serves only passes without them.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::TensorId;
use sconce_kernels::gpu::Graph;

use super::rung::Attempt;
use crate::Result;
use crate::pass::Watch;
use crate::policy::Kernel;
use crate::report::Fallback;
use crate::runtime::Runtime;
use crate::site::Site;

struct Recorded<T> {
    graph: Graph,
    result: T,
    /// The job's products before the recording.
    earlier: u64,
    /// What each replay adds to the job's totals.
    products: u64,
    flops: u64,
}

/// One pass's recording. It must not outlive the tensors that the pass reads.
pub struct Replay<T> {
    /// The last pass, and the revision of the policy that it ran under.
    last: Option<(TensorId, u64)>,
    recorded: Option<Recorded<T>>,
    unrecordable: bool,
}

impl<T> Default for Replay<T> {
    fn default() -> Self {
        Self { last: None, recorded: None, unrecordable: false }
    }
}

impl<T: Clone> Replay<T> {
    /// The result of `work`, whose launches are the same whenever `identity` is. A later replay overwrites it.
    pub fn run(&mut self, runtime: &Runtime, identity: TensorId, work: impl Fn() -> Result<T>) -> Result<T> {
        let state = &runtime.0;
        let watch = state.passes.watch();
        let this = Some((identity, runtime.revision()));
        if self.last != this || matches!(watch, Watch::Careful) {
            *self = Self { last: this, ..Self::default() };
            return work();
        }
        let site = Site { runtime: runtime.clone(), policy: state.replays.clone() };
        let kernel = Kernel { route: None, precision: runtime.precision() };
        let can_replay = state.backend.gpu().is_some() && !state.options.sync && matches!(watch, Watch::Off);
        if !can_replay || self.unrecordable || site.policy.why_banned(kernel).is_some() {
            return work();
        }

        self.recorded.take_if(|recorded| recorded.misses_a_fault(runtime));
        if self.recorded.is_none() {
            self.recorded = Recorded::new(runtime, &work);
        }
        let Some(recorded) = &self.recorded else {
            self.unrecordable = true;
            return work();
        };
        match site.launch_or_ban(kernel, || state.backend.replay(&recorded.graph))? {
            Attempt::Done(()) => {
                state.products.fetch_add(recorded.products, Relaxed);
                state.flops.fetch_add(recorded.flops, Relaxed);
                Ok(recorded.result.clone())
            }
            Attempt::Refused(reason) => {
                runtime.record(Fallback::new(site.path(), "a replayed graph", "separate launches", reason))?;
                work()
            }
        }
    }
}

impl<T> Recorded<T> {
    /// Records `work` without running it, or gives `None` if it cannot be recorded under the present policy.
    fn new(runtime: &Runtime, work: impl Fn() -> Result<T>) -> Option<Self> {
        let state = &runtime.0;
        let revision = runtime.revision();
        let earlier = state.products.load(Relaxed);
        let earlier_flops = state.flops.load(Relaxed);
        let mut result = None;
        let graph = state.backend.record(&mut || work().map(|made| result = Some(made)));
        // Nothing has run yet.
        let products = state.products.swap(earlier, Relaxed).saturating_sub(earlier);
        let flops = state.flops.swap(earlier_flops, Relaxed).saturating_sub(earlier_flops);
        match graph {
            Ok(_) if runtime.revision() != revision => None,
            Ok(graph) => result.map(|result| Self { graph, result, earlier, products, flops }),
            // An error that has nothing to do with recording comes again when the work is launched.
            Err(_) => None,
        }
    }

    /// Whether an injected fault begins between the recording and the end of the next replay.
    fn misses_a_fault(&self, runtime: &Runtime) -> bool {
        let end = runtime.0.products.load(Relaxed) + self.products;
        let mut onsets = runtime.0.options.faults.iter().filter_map(|fault| fault.after);
        onsets.any(|onset| self.earlier < onset && onset < end)
    }
}
