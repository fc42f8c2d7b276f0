//! Replays a pass on a GPU with one call, once it has been seen to repeat.
//!
//! A graph is the rung above launching each kernel. Its plans were verified and its injected faults applied as it was
//! recorded, so it holds only under the policy of that time. The checks of a watched pass are recorded with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::TensorId;
use sconce_kernels::gpu::{Graph, Workspace};

use super::rung::Attempt;
use crate::Result;
use crate::pass::Watch;
use crate::policy::{Kernel, SitePolicy};
use crate::report::Fallback;
use crate::runtime::Runtime;
use crate::site::Site;
use crate::supervised::link::is_locating;
use crate::supervised::note_progress;

struct Recorded<T> {
    graph: Graph,
    result: T,
    /// The job's products before the recording.
    earlier: u64,
    /// What each replay adds to the job's totals.
    products: u64,
    flops: u64,
    /// The flag that its checks raise, and what their labels stand for.
    watch: Watch,
    checked: Vec<(Arc<SitePolicy>, Kernel)>,
    /// An injected flip happens once, so such a graph is replayed once.
    holds_a_flip: bool,
}

/// One pass's recording. It must not outlive the tensors that the pass reads.
pub struct Replay<T> {
    /// The last pass, the revision of the policy that it ran under, and whether it was watched.
    last: Option<(TensorId, u64, bool)>,
    recorded: Option<Recorded<T>>,
    unrecordable: bool,
}

impl<T> Default for Replay<T> {
    fn default() -> Self {
        Self { last: None, recorded: None, unrecordable: false }
    }
}

impl<T: Clone> Replay<T> {
    /// The result of `work`, whose launches are the same whenever `identity` is. The next replay in
    /// `workspace` overwrites it.
    pub fn run(
        &mut self,
        runtime: &Runtime,
        workspace: &Workspace,
        identity: TensorId,
        work: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let state = &runtime.0;
        let watch = state.passes.watch();
        let this = Some((identity, runtime.revision(), matches!(watch, Watch::Deferred(_))));
        // A careful pass follows every failed check, so no recording keeps a flag that is up.
        if self.last != this || matches!(watch, Watch::Careful) {
            *self = Self { last: this, ..Self::default() };
            return work();
        }
        let site = Site { runtime: runtime.clone(), policy: state.replays.clone() };
        let kernel = Kernel { route: None, precision: runtime.precision() };
        let can_replay = state.backend.gpu().is_some() && !state.options.sync && !is_locating();
        if !can_replay || self.unrecordable || site.policy.why_banned(kernel).is_some() {
            return work();
        }

        self.recorded.take_if(|recorded| recorded.holds_a_flip || recorded.misses_a_fault(runtime));
        if self.recorded.is_none() {
            self.recorded = Recorded::new(runtime, workspace, &work);
        }
        let Some(recorded) = &self.recorded else {
            self.unrecordable = true;
            return work();
        };
        match site.launch_or_ban(kernel, || state.backend.replay(&recorded.graph))? {
            Attempt::Done(()) => {
                note_progress();
                state.passes.with(|pass| {
                    pass.watch = recorded.watch.clone();
                    pass.checked.clone_from(&recorded.checked);
                });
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
    fn new(runtime: &Runtime, workspace: &Workspace, work: impl Fn() -> Result<T>) -> Option<Self> {
        let state = &runtime.0;
        let revision = runtime.revision();
        let earlier = state.products.load(Relaxed);
        let earlier_flops = state.flops.load(Relaxed);
        let flips = || state.flips_done.iter().map(|is_done| is_done.load(Relaxed)).collect::<Vec<_>>();
        let earlier_flips = flips();
        let watch = state.passes.watch();
        let launch_checks = || match &watch {
            Watch::Deferred(flag) => flag.launch_pending(&state.backend),
            _ => Ok(()),
        };
        let mut result = None;
        let graph = state.backend.record(workspace, &mut || {
            let outcome = work().map(|made| result = Some(made));
            // Even after an error, or they would later check products that never ran.
            launch_checks().and(outcome)
        });
        let checked = state.passes.with(|pass| pass.checked.clone()).unwrap_or_default();
        let holds_a_flip = flips() != earlier_flips;
        // Nothing has run yet.
        let products = state.products.swap(earlier, Relaxed).saturating_sub(earlier);
        let flops = state.flops.swap(earlier_flops, Relaxed).saturating_sub(earlier_flops);
        // An error that has nothing to do with recording comes again when the work is launched.
        let (Some(graph), Some(result)) = (graph.ok().filter(|_| runtime.revision() == revision), result) else {
            for (is_done, earlier) in state.flips_done.iter().zip(earlier_flips) {
                is_done.store(earlier, Relaxed);
            }
            return None;
        };
        Some(Self { graph, result, earlier, products, flops, watch, checked, holds_a_flip })
    }

    /// Whether an injected fault begins between the recording and the end of the next replay.
    fn misses_a_fault(&self, runtime: &Runtime) -> bool {
        let end = runtime.0.products.load(Relaxed) + self.products;
        let mut onsets = runtime.0.options.faults.iter().filter_map(|fault| fault.after);
        onsets.any(|onset| self.earlier < onset && onset < end)
    }
}
