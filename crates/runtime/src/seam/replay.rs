//! Replays a pass on a GPU with one call, once it has been seen to repeat.
//!
//! A replay skips the dispatch, so it is used only for passes that have no spot checks, and only while the policy is
//! the one that it was recorded under. It still counts its products, for the totals and for injected faults.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::TensorId;
use sconce_kernels::gpu::Graph;

use crate::guard::Watch;
use crate::{Result, Runtime};

struct Recorded<T> {
    graph: Graph,
    result: T,
    /// The job's products before the recording, and those in it.
    earlier: u64,
    products: u64,
    flops: u64,
}

/// One pass's recording. It must not outlive the tensors that the pass reads.
pub struct Replay<T> {
    /// The last pass, and the policy that it ran under.
    last: Option<(TensorId, u64)>,
    recorded: Option<Recorded<T>>,
    refused: bool,
}

impl<T> Default for Replay<T> {
    fn default() -> Self {
        Self { last: None, recorded: None, refused: false }
    }
}

impl Runtime {
    /// A number that grows with every fallback and every caught fault. What ran without a spot check before it grew may
    /// have used a route that is no longer there to be checked.
    #[doc(hidden)]
    pub fn revision(&self) -> u64 {
        self.0.log.len() as u64 + self.late_faults()
    }
}

impl<T: Clone> Replay<T> {
    /// The result of `work`, whose launches are the same whenever `identity` is. A later replay overwrites it.
    pub fn run(&mut self, runtime: &Runtime, identity: TensorId, work: impl Fn() -> Result<T>) -> Result<T> {
        let (state, this) = (&runtime.0, Some((identity, runtime.revision())));
        if self.last != this || matches!(state.passes.watch(), Watch::Careful) {
            *self = Self { last: this, ..Self::default() };
            return work();
        }
        if self.refused || state.options.sync || !matches!(state.passes.watch(), Watch::Off) {
            return work();
        }
        let (earlier, flops) = (state.products.load(Relaxed), state.flops.load(Relaxed));
        let mut onsets = state.options.faults.iter().filter_map(|fault| fault.after);
        self.recorded.take_if(|old| onsets.any(|after| old.earlier < after && after < earlier + old.products));
        if let Some(recorded) = &self.recorded {
            state.products.fetch_add(recorded.products, Relaxed);
            state.flops.fetch_add(recorded.flops, Relaxed);
            return state.backend.replay(&recorded.graph).map(|()| recorded.result.clone());
        }

        let mut result = None;
        match (state.backend.record(&mut || work().map(|made| result = Some(made))), result) {
            (Ok(graph), Some(result)) if self.last == Some((identity, runtime.revision())) => {
                let (products, flops) = (state.products.load(Relaxed) - earlier, state.flops.load(Relaxed) - flops);
                state.backend.replay(&graph)?;
                self.recorded = Some(Recorded { graph, result: result.clone(), earlier, products, flops });
                Ok(result)
            }
            // Nothing has run. An error that has nothing to do with recording will come again.
            _ => {
                self.refused = true;
                state.products.store(earlier, Relaxed);
                state.flops.store(flops, Relaxed);
                work()
            }
        }
    }
}
