//! A module's place in the policy.

use std::sync::Arc;

use candle_core::Tensor;
use sconce_kernels::Backend;

use crate::pass::{Observation, Pass};
use crate::policy::{Pin, SitePolicy, TF32};
use crate::report::Fallback;
use crate::runtime::Runtime;
use crate::sync::lock;
use crate::{ErrorKind, Precision, Result, glob};

/// How many values of an output are kept when drift is measured.
const OBSERVED_VALUES: usize = 1 << 15;

/// A module, labelled with its path. All of a model's arithmetic is a method of one.
///
/// A pin covers a module's weights, inputs and outputs. So whatever feeds a module produces [`Site::precision`], and a
/// module's own result is f32 if either it or its consumer is pinned.
#[derive(Clone)]
pub struct Site {
    pub(crate) runtime: Runtime,
    pub(crate) policy: Arc<SitePolicy>,
}

impl Runtime {
    /// The module at `path`, through which its arithmetic is done.
    #[doc(hidden)]
    pub fn site(&self, path: &str) -> Site {
        let mut sites = lock(&self.0.sites);
        let policy = sites.entry(path.into()).or_insert_with(|| {
            let pinned = self.0.options.pins.iter().any(|glob| glob::covers(glob, path));
            Arc::new(SitePolicy::new(path, if pinned { Pin::Reported } else { Pin::None }))
        });
        Site { runtime: self.clone(), policy: policy.clone() }
    }

    /// A label for work that belongs to no module, so that no pin matches it and no report lists it.
    #[doc(hidden)]
    pub fn unlisted_site(&self, label: &str) -> Site {
        Site { runtime: self.clone(), policy: Arc::new(SitePolicy::new(label, Pin::None)) }
    }
}

impl Site {
    /// The runtime that this module belongs to.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// The module's path.
    pub fn path(&self) -> &str {
        &self.policy.path
    }

    /// Marks a module that always computes in f32.
    #[must_use]
    pub fn pinned(self) -> Self {
        if self.policy.pin() == Pin::None {
            self.policy.set_pin(Pin::BuiltIn);
        }
        self
    }

    /// Marks a module that f16's narrow range is known to hurt.
    #[must_use]
    pub fn pinned_under_f16(self) -> Self {
        if self.runtime.precision() == Precision::F16 { self.pinned() } else { self }
    }

    /// The type that this module computes in now. It can change between guarded passes, so ask each time.
    pub fn precision(&self) -> Precision {
        let pinned = self.policy.pin() != Pin::None || self.runtime.0.passes.keeps_in_f32(&self.policy);
        if pinned { Precision::F32 } else { self.runtime.precision() }
    }

    /// The type of this module's result, for a consumer that computes in `consumer`.
    pub fn output_for(&self, consumer: Precision) -> Precision {
        if self.precision() == consumer { consumer } else { Precision::F32 }
    }

    /// Whether its f32 stands in for a 16-bit type that failed, and so may be multiplied as TF32.
    pub(crate) fn allows_tf32(&self) -> Result<bool> {
        let state = &self.runtime.0;
        let stands_in = match self.policy.pin() {
            Pin::None => state.tf32_everywhere,
            pin => pin == Pin::Tf32,
        };
        Ok(stands_in && !state.passes.keeps_in_f32(&self.policy) && self.runtime.has_tf32()?)
    }

    /// Moves this module to f32 or TF32 because no route works in `from`. The pass has used rounded values, so it is redone.
    pub(crate) fn fall_back_to_f32(&self, from: Precision, reason: String) -> Result<()> {
        let (pin, to) = if self.runtime.has_tf32()? {
            (Pin::Tf32, TF32.into())
        } else {
            (Pin::Reported, Precision::F32.to_string())
        };
        self.runtime.record(Fallback::new(self.path(), from, to, reason))?;
        self.runtime.0.passes.pin(&self.policy, pin);
        self.runtime.0.passes.ask_for_redo();
        Ok(())
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.runtime.0.backend
    }

    /// Runs `work`, and puts the module's path on its error.
    pub(crate) fn labelled<T>(&self, work: impl FnOnce(&Backend) -> Result<T>) -> Result<T> {
        work(self.backend()).map_err(|error| match error.kind() {
            // Without `sync`, a fault surfaces at some later module, which must not get the blame.
            ErrorKind::DeviceFault if !self.runtime.0.options.sync => error,
            // These name their module already.
            ErrorKind::NonFinite | ErrorKind::GradientOverflow => error,
            _ => error.within(self.path()),
        })
    }

    /// Keeps part of the module's first `output`, if drift is being measured.
    pub(crate) fn observe(&self, output: &Tensor) -> Result<()> {
        let passes = &self.runtime.0.passes;
        let is_first = |pass: &mut Pass| {
            pass.observations.as_ref().is_some_and(|seen| seen.iter().all(|seen| seen.site.path != self.path()))
        };
        if passes.with(is_first) == Some(true) {
            let sample = output.flatten_all()?.narrow(0, 0, output.elem_count().min(OBSERVED_VALUES))?;
            let observation = Observation { site: self.policy.clone(), values: self.backend().download(&sample)? };
            passes.with(|pass| pass.observations.get_or_insert_default().push(observation));
        }
        Ok(())
    }
}
