//! Catches faults that begin after the probe, and redoes the work that they spoiled.
//!
//! A pass first runs at full speed: spot checks only raise a flag on the device. If the flag is up or the result is not
//! finite, the pass runs again carefully, with every product checked before the next starts. That finds the first
//! module at fault and tells a faulty kernel from an overflow. Passes repeat until one ends with nothing changed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use sconce_kernels::ops::gemm::FaultFlag;

use crate::pass::{Pass, WRONG_VALUES, Watch};
use crate::policy::{Kernel, Pin, SitePolicy};
use crate::report::Fallback;
use crate::runtime::Runtime;
use crate::supervised::{Period, note_failure};
use crate::{Error, ErrorKind, Result};

/// Results that go wrong and then come right again with no culprit, before the machine is given up on.
const MAX_UNEXPLAINED: usize = 3;

/// Runs work under a runtime's protection. Made by [`Runtime::guard`].
///
/// Each guarded layer protects itself, and waits for the device to do so. One guard around several redoes them together
/// after a fallback. For a training step use [`Guard::backward`], which leaves the update outside the work that is redone.
///
/// ```
/// use candle_core::{DType, Module, Tensor};
/// use candle_nn::{Optimizer, SGD};
/// use sconce_runtime::{Runtime, nn};
///
/// let runtime = Runtime::options().open()?;
/// let variables = nn::Variables::new(&runtime, 0);
/// let head = nn::linear(4, 1, variables.builder().pp("head"))?;
/// let x = Tensor::ones((8, 4), DType::F32, runtime.device())?;
/// let mut optimizer = SGD::new(variables.var_map().all_vars(), 0.1)?;
/// let (loss, gradients) = runtime.guard().backward(&variables, || head.forward(&x)?.sqr()?.mean_all())?;
/// optimizer.step(&gradients)?;
/// assert!(head.forward(&x)?.sqr()?.mean_all()?.to_scalar::<f32>()? < loss.to_scalar()?);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Guard<'a> {
    runtime: &'a Runtime,
    spot_check: bool,
    loss_scaled: bool,
    checks_result: bool,
    caller_rolls_back: bool,
    checksums: bool,
    forgives_once: bool,
}

impl Runtime {
    /// Prepares to run work under this runtime's protection, with spot checks on.
    pub fn guard(&self) -> Guard<'_> {
        Guard {
            runtime: self,
            spot_check: true,
            loss_scaled: false,
            checks_result: false,
            caller_rolls_back: false,
            checksums: false,
            forgives_once: false,
        }
    }
}

impl<'a> Guard<'a> {
    /// The runtime that it belongs to.
    #[doc(hidden)]
    pub fn runtime(self) -> &'a Runtime {
        self.runtime
    }

    /// Whether products are spot checked. Non-finite results are caught either way.
    ///
    /// Without spot checks a silent fault passes. A later pass that finds it redoes only its own work, and gives a notice
    /// of how many results are in doubt. So a loop that checks some steps only must roll back when
    /// [`Runtime::late_faults`] grows, as `sconce::fit` does.
    pub fn spot_check(self, spot_check: bool) -> Self {
        Self { spot_check, ..self }
    }

    /// Whether a pass with spot checks also takes a checksum of each linear product, which covers all its outputs.
    ///
    /// That reads each operand and result once more. `sconce::fit` does it on its checked steps.
    pub fn checksums(self, checksums: bool) -> Self {
        Self { checksums, ..self }
    }

    /// Like [`Self::spot_check`] with checksums, for a loop that keeps account of its unchecked steps.
    #[doc(hidden)]
    pub fn spot_check_with_rollback(self, spot_check: bool) -> Self {
        Self { spot_check, checksums: true, caller_rolls_back: true, ..self }
    }

    /// For a loop that checks every pass. A kernel's first wrong result costs only a redo if it does not come again, so
    /// a passing fault changes no bit of the result.
    #[doc(hidden)]
    pub fn forgives_once(self) -> Self {
        Self { forgives_once: true, ..self }
    }

    /// Says that the work requires its result to be finite, so that the layers in it need not wait for the device.
    #[doc(hidden)]
    pub fn checks_result(self) -> Self {
        Self { checks_result: true, ..self }
    }

    /// Says that the caller can lower a loss scale, so an overflow in the backward pass is returned as
    /// [`ErrorKind::GradientOverflow`] and pins nothing.
    #[doc(hidden)]
    pub fn loss_scaled(self, loss_scaled: bool) -> Self {
        Self { loss_scaled, ..self }
    }

    /// Runs `work` until it ends with a result that can be trusted.
    ///
    /// `work` may be called several times, so it must change nothing that it cannot overwrite: an optimiser's step in it
    /// would be taken twice. It reports a non-finite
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
        let faults = state.passes.late_faults();
        let _computing = Period::of_computing();
        let Self { loss_scaled, checks_result, checksums, .. } = self;
        let running = state.passes.start(Pass { loss_scaled, checks_result, checksums, ..Pass::default() });
        let outcome = self.repeat(&mut work).and_then(|value| self.confirm_trial_pins().map(|()| value));
        drop(running);
        if let Err(error) = &outcome {
            note_failure(error);
        }
        state.log.announce(&state.options);
        self.account_for_unverified(state.passes.late_faults() > faults);
        state.prober.release_if_idle();
        outcome
    }

    fn account_for_unverified(&self, met_a_fault: bool) {
        let unverified = &self.runtime.0.passes.unverified;
        if self.spot_check || met_a_fault {
            let count = unverified.swap(0, Ordering::Relaxed);
            if met_a_fault && count > 0 {
                self.runtime.notify(format!(
                    "the {count} passes before this fault had no spot checks, so their results may be wrong. Redo them"
                ));
            }
        } else if !self.caller_rolls_back {
            unverified.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn confirm_trial_pins(&self) -> Result<()> {
        let passes = &self.runtime.0.passes;
        for (site, fallback) in passes.with(|pass| std::mem::take(&mut pass.trial_pins)).unwrap_or_default() {
            self.runtime.record(fallback)?;
            passes.pin(&site, Pin::Reported);
        }
        Ok(())
    }

    fn repeat<T>(&self, work: &mut dyn FnMut() -> Result<T>) -> Result<T> {
        let passes = &self.runtime.0.passes;
        let mut spot_check = self.spot_check;
        let mut careful = false;
        let mut unexplained = 0;
        let mut forgiven = Vec::new();
        loop {
            self.begin_attempt(spot_check, careful)?;
            let policy_changes = passes.policy_changes();
            let outcome = work();
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::NonFinite) {
                return outcome;
            }
            let redo = passes.with(|pass| pass.redo) == Some(true) || passes.policy_changes() != policy_changes;
            if self.blame_what_failed(&mut forgiven)? {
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
                self.report_passing_faults(forgiven)?;
                return outcome
                    .map_err(|error| error.advise("It is not finite in f32 either, so no kernel is at fault"));
            }
            spot_check = true;
        }
    }

    fn begin_attempt(&self, spot_check: bool, careful: bool) -> Result<()> {
        let state = &self.runtime.0;
        let watch = if careful {
            Watch::Careful
        } else if spot_check {
            Watch::Deferred(Arc::new(FaultFlag::new(&state.backend)?))
        } else {
            Watch::Off
        };
        state.passes.with(|pass| {
            pass.watch = watch;
            pass.redo = false;
            pass.checked.clear();
        });
        Ok(())
    }

    /// Whether a deferred check has failed. The first kernel that failed one is banned at its module, or is `forgiven`.
    fn blame_what_failed(&self, forgiven: &mut Vec<(Arc<SitePolicy>, Kernel)>) -> Result<bool> {
        let state = &self.runtime.0;
        let Watch::Deferred(flag) = state.passes.watch() else { return Ok(false) };
        let Some(label) = flag.read(&state.backend)? else { return Ok(false) };
        if let Some((site, kernel)) = state.passes.with(|pass| pass.checked.get(label).cloned()).flatten() {
            if self.forgives_once && site.warn(kernel) {
                forgiven.push((site, kernel));
            } else {
                state.passes.ban(&site, kernel, WRONG_VALUES);
            }
        }
        Ok(true)
    }

    fn report_passing_faults(&self, forgiven: Vec<(Arc<SitePolicy>, Kernel)>) -> Result<()> {
        for (site, _) in forgiven.iter().filter(|(site, kernel)| site.why_banned(*kernel).is_none()) {
            let reason =
                "a check found a wrong value, which did not come again. That can be a sign of failing hardware";
            self.runtime.record(Fallback::new(&site.path, "a wrong product", "the same product again", reason))?;
        }
        Ok(())
    }
}
