//! Catches faults that begin after the probe, and redoes the work that they spoiled.
//!
//! A pass first runs at full speed: spot checks only raise a flag on the device. If the flag is up or the result is not
//! finite, the pass runs again carefully, with every product checked before the next starts. That finds the first
//! module at fault and tells a faulty kernel from an overflow. Passes repeat until one ends with nothing changed.

use std::sync::Arc;

use sconce_kernels::ops::gemm::FaultFlag;

use crate::pass::{WRONG_VALUES, Watch};
use crate::runtime::Runtime;
use crate::{Error, ErrorKind, Result};

/// Results that go wrong and then come right again with no culprit, before the machine is given up on.
const MAX_UNEXPLAINED: usize = 3;

/// Runs work under a runtime's protection. Made by [`Runtime::guard`].
///
/// Each guarded layer protects itself. One guard around several redoes them together after a fallback, and lets a loop
/// pay for spot checks on some steps only.
///
/// ```
/// use candle_core::{DType, Module, Tensor};
/// use sconce_runtime::{Runtime, protect::Linear};
///
/// let runtime = Runtime::options().open()?;
/// let x = Tensor::ones((4, 4), DType::F32, runtime.device())?;
/// let [up, down] = ["up", "down"].map(|path| Linear::new(&runtime, path, x.clone(), None));
/// for step in 0..3 {
///     let y = runtime.guard().spot_check(step % 2 == 0).run(|| Ok(down.forward(&up.forward(&x)?)?))?;
///     assert_eq!(y.mean_all()?.to_scalar::<f32>()?, 16.0);
/// }
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Guard<'a> {
    runtime: &'a Runtime,
    spot_check: bool,
    loss_scaled: bool,
}

impl Runtime {
    /// Prepares to run work under this runtime's protection, with spot checks on.
    pub fn guard(&self) -> Guard<'_> {
        Guard { runtime: self, spot_check: true, loss_scaled: false }
    }
}

impl<'a> Guard<'a> {
    /// The runtime that it belongs to.
    #[doc(hidden)]
    pub fn runtime(self) -> &'a Runtime {
        self.runtime
    }

    /// Whether products are spot checked. Non-finite results are caught either way.
    pub fn spot_check(self, spot_check: bool) -> Self {
        Self { spot_check, ..self }
    }

    /// Says that the caller can lower a loss scale, so an overflow in the backward pass is returned as
    /// [`ErrorKind::GradientOverflow`] and pins nothing.
    #[doc(hidden)]
    pub fn loss_scaled(self, loss_scaled: bool) -> Self {
        Self { loss_scaled, ..self }
    }

    /// Runs `work` until it ends with a result that can be trusted.
    ///
    /// `work` may be called several times, so it must change nothing that it cannot overwrite. It reports a non-finite
    /// result as [`ErrorKind::NonFinite`], as [`Runtime::require_finite`] does. Inside another guard, it is called once
    /// and the outer guard decides.
    ///
    /// A guard covers its own thread. Guarded work on other threads, which `work` may start, protects itself, and a
    /// fallback in any thread redoes all the work in progress.
    pub fn run<T>(self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let state = &self.runtime.0;
        // A rayon worker that waits in one pass takes up unrelated tasks, which that pass could not redo. So there each
        // guard has its own, unless drift is being measured across them.
        let is_rayon_worker = rayon::current_thread_index().is_some();
        if state.passes.with(|outer| !is_rayon_worker || outer.observations.is_some()) == Some(true) {
            return work();
        }
        let running = state.passes.start(self.loss_scaled);
        let outcome = self.repeat(&mut work).and_then(|value| self.confirm_trial_pins().map(|()| value));
        drop(running);
        state.log.announce(&state.options);
        state.prober.release_if_idle();
        outcome
    }

    fn confirm_trial_pins(&self) -> Result<()> {
        let passes = &self.runtime.0.passes;
        for (site, fallback) in passes.with(|pass| std::mem::take(&mut pass.trial_pins)).unwrap_or_default() {
            self.runtime.record(fallback)?;
            passes.pin(&site);
        }
        Ok(())
    }

    fn repeat<T>(&self, work: &mut dyn FnMut() -> Result<T>) -> Result<T> {
        let passes = &self.runtime.0.passes;
        let mut spot_check = self.spot_check;
        let mut careful = false;
        let mut unexplained = 0;
        loop {
            let watch = self.begin_attempt(spot_check, careful)?;
            let policy_changes = passes.policy_changes();
            let outcome = work();
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::NonFinite) {
                return outcome;
            }
            let redo = passes.with(|pass| pass.redo) == Some(true) || passes.policy_changes() != policy_changes;
            if self.ban_what_failed(&watch)? {
                careful = true;
            } else if redo {
                careful &= outcome.is_err();
            } else if outcome.is_err() && !careful {
                careful = true;
            } else if careful && outcome.is_ok() {
                // The careful pass found nothing, so the result must also hold at full speed.
                careful = false;
                unexplained += 1;
                if unexplained > MAX_UNEXPLAINED {
                    let message = "results change from one run of the same work to the next";
                    return Err(Error::new(ErrorKind::NoSafeRoute, message));
                }
            } else {
                return outcome
                    .map_err(|error| error.advise("It is not finite in f32 either, so no kernel is at fault"));
            }
            spot_check = true;
        }
    }

    fn begin_attempt(&self, spot_check: bool, careful: bool) -> Result<Watch> {
        let state = &self.runtime.0;
        let watch = if careful {
            Watch::Careful
        } else if spot_check {
            Watch::Deferred(Arc::new(FaultFlag::new(&state.backend)?))
        } else {
            Watch::Off
        };
        state.passes.with(|pass| {
            pass.watch = watch.clone();
            pass.redo = false;
            pass.checked.clear();
        });
        Ok(watch)
    }

    /// Whether a deferred spot check has failed. The first kernel that failed one is banned at its module.
    fn ban_what_failed(&self, watch: &Watch) -> Result<bool> {
        let state = &self.runtime.0;
        let Watch::Deferred(flag) = watch else { return Ok(false) };
        let Some(label) = flag.read(&state.backend)? else { return Ok(false) };
        if let Some((site, kernel)) = state.passes.with(|pass| pass.checked.get(label).cloned()).flatten() {
            state.passes.ban(&site, kernel, WRONG_VALUES);
        }
        Ok(true)
    }
}
