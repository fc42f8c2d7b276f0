//! The one dispatch that every matrix product goes through.
//!
//! ```text
//! policy → verified plan → launch limits → launch → (injected fault) → spot check
//! ```
//!
//! A shape is probed when a model first multiplies it, so no list of shapes can fall out of step with the models. If
//! that pins a module halfway through a pass, the pass goes on to find every other such module, and the guard redoes it.

pub(crate) mod attention;
mod causal;
mod gelu;
mod gemm;
mod ladder;
mod linear;
mod own_kernel;
pub(crate) mod project;
pub(crate) mod replay;

pub(crate) use ladder::Ladder;

use candle_core::Tensor;
use sconce_kernels::Backend;

use crate::fault::{self, Symptom, Target};
use crate::{Precision, Result, Route, Site};

/// What became of one launch by one route.
enum Attempt<T> {
    Done(T),
    /// The route is at fault, and has been banned at this module.
    RouteFailed,
}

impl Site {
    pub(crate) fn backend(&self) -> &Backend {
        &self.runtime.0.backend
    }

    /// What an injected fault does to a product here. A job's own products are counted, and probes are not.
    fn symptom(&self, route: Option<Route>, precision: Precision, k: usize, in_job: bool) -> Option<Symptom> {
        let state = &self.runtime.0;
        let earlier = in_job.then(|| state.products.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        fault::symptom(&state.options.faults, Target { site: Some(self.path()), route, precision, k, earlier })
    }

    fn count_flops(&self, flops: u64) {
        self.runtime.0.flops.fetch_add(flops, std::sync::atomic::Ordering::Relaxed);
    }

    fn largest(&self, tensor: &Tensor) -> Result<f32> {
        Ok(self.backend().summary(tensor)?.largest)
    }
}
