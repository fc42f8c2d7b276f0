//! Catches faults that begin after the probe, and redoes the work that they spoiled.
//!
//! A pass first runs at full speed: spot checks only raise a flag on the device. If the flag is up or the result is not
//! finite, the pass runs again carefully, with every product checked before the next starts. That finds the first
//! module at fault and tells a faulty kernel from an overflow. Passes repeat until one ends with nothing changed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::Tensor;
use sconce_kernels::ops::gemm::FaultFlag;

use crate::drift::Recording;
use crate::runtime::lock;
use crate::site::{Ban, Pin};
use crate::{Error, ErrorKind, Fallback, Precision, Result, Route, Runtime, Site};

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

/// Which half of a training step a product belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    Backward,
}

/// How closely the products of a pass are watched.
#[derive(Clone)]
pub(crate) enum Watch {
    Off,
    /// Spot checks raise this flag, and nothing waits for them.
    Deferred(Arc<FaultFlag>),
    Careful,
}

/// A product that was spot checked.
struct Checked {
    site: Site,
    route: Option<Route>,
    precision: Precision,
}

struct Pass {
    owner: ThreadId,
    watch: Watch,
    loss_scaled: bool,
    redo: bool,
    checked: Vec<Checked>,
    /// Pins for overflow. They are reported only if they cure it.
    trial_pins: Vec<(Site, Fallback)>,
}

/// The pass in progress. One thread at a time has one.
#[derive(Default)]
pub(crate) struct Passes {
    current: Mutex<Option<Pass>>,
    ended: Condvar,
    checks: AtomicU64,
    late_faults: AtomicU64,
    pub(crate) recording: Mutex<Option<Recording>>,
}

impl Passes {
    fn with<T>(&self, action: impl FnOnce(&mut Pass) -> T) -> Option<T> {
        lock(&self.current).as_mut().filter(|pass| pass.owner == thread::current().id()).map(action)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.with(|_| ()).is_some()
    }

    pub(crate) fn watch(&self) -> Watch {
        self.with(|pass| pass.watch.clone()).unwrap_or(Watch::Off)
    }

    pub(crate) fn ask_for_redo(&self) {
        self.with(|pass| pass.redo = true);
    }

    /// A different seed for every spot check, so that over time they cover every output.
    pub(crate) fn next_seed(&self) -> u64 {
        self.checks.fetch_add(1, Ordering::Relaxed)
    }

    /// The label under which a deferred check raises the flag.
    pub(crate) fn label(&self, site: &Site, route: Option<Route>, precision: Precision) -> usize {
        let add = |pass: &mut Pass| {
            pass.checked.push(Checked { site: site.clone(), route, precision });
            pass.checked.len() - 1
        };
        self.with(add).unwrap_or(0)
    }
}

/// Ends the pass even if the work panics.
struct Running<'a>(&'a Passes);

impl<'a> Running<'a> {
    fn start(passes: &'a Passes, loss_scaled: bool) -> Self {
        let mut current = passes
            .ended
            .wait_while(lock(&passes.current), |pass| pass.is_some())
            .unwrap_or_else(PoisonError::into_inner);
        let owner = thread::current().id();
        *current = Some(Pass {
            owner,
            watch: Watch::Off,
            loss_scaled,
            redo: false,
            checked: Vec::new(),
            trial_pins: Vec::new(),
        });
        Self(passes)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        *lock(&self.0.current) = None;
        self.0.ended.notify_one();
    }
}

impl Runtime {
    /// Prepares to run work under this runtime's protection, with spot checks on.
    pub fn guard(&self) -> Guard<'_> {
        Guard { runtime: self, spot_check: true, loss_scaled: false }
    }

    /// Fails with [`ErrorKind::NonFinite`] if `tensor` holds a NaN or an infinity. It waits for the device.
    pub fn require_finite(&self, what: &str, tensor: &Tensor) -> Result<()> {
        match self.0.backend.summary(tensor)?.largest.is_finite() {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::NonFinite, format!("{what} is not finite"))),
        }
    }

    /// How often a route has failed after passing its probe. When this grows, whatever was computed without a spot check
    /// since the last clean one cannot be trusted: the route may have been silently wrong before it failed openly.
    pub fn late_faults(&self) -> u64 {
        self.0.passes.late_faults.load(Ordering::Relaxed)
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
    pub fn run<T>(self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let state = &self.runtime.0;
        if state.passes.is_running() {
            return work();
        }
        let running = Running::start(&state.passes, self.loss_scaled);
        let outcome = self.repeat(&mut work);
        let trial_pins = state.passes.with(|pass| std::mem::take(&mut pass.trial_pins)).unwrap_or_default();
        let outcome = outcome.and_then(|value| {
            trial_pins.iter().try_for_each(|(_, fallback)| self.runtime.record(fallback.clone())).map(|()| value)
        });
        if outcome.is_err() {
            trial_pins.iter().for_each(|(site, _)| site.state.set_pin(Pin::None));
        }
        drop(running);
        state.log.announce(&state.options);
        state.prober.release_if_idle();
        outcome
    }

    fn repeat<T>(&self, work: &mut dyn FnMut() -> Result<T>) -> Result<T> {
        let (passes, backend) = (&self.runtime.0.passes, &self.runtime.0.backend);
        let (mut spot_check, mut careful, mut unexplained) = (self.spot_check, false, 0);
        loop {
            let flag = (spot_check && !careful).then(|| FaultFlag::new(backend).map(Arc::new)).transpose()?;
            let watch = if careful { Watch::Careful } else { flag.clone().map_or(Watch::Off, Watch::Deferred) };
            passes.with(|pass| (pass.watch, pass.redo, pass.checked) = (watch, false, Vec::new()));
            let outcome = work();
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::NonFinite) {
                return outcome;
            }
            let redo = passes.with(|pass| pass.redo) == Some(true);
            if let Some(label) = flag.map_or(Ok(None), |flag| flag.read(backend))? {
                passes.with(|pass| {
                    pass.checked
                        .get(label)
                        .map(|checked| checked.site.ban_for_wrong_values(checked.route, checked.precision))
                });
                careful = true;
            } else if redo {
                careful &= outcome.is_err();
            } else if outcome.is_err() && !careful {
                careful = true;
            } else if careful && outcome.is_ok() {
                // The careful pass found nothing, so the result must also hold at full speed.
                (careful, unexplained) = (false, unexplained + 1);
                if unexplained > MAX_UNEXPLAINED {
                    return Err(Error::new(
                        ErrorKind::NoSafeRoute,
                        "results change from one run of the same work to the next",
                    ));
                }
            } else {
                return outcome
                    .map_err(|error| error.advise("It is not finite in f32 either, so no kernel is at fault"));
            }
            spot_check = true;
        }
    }
}

impl Site {
    pub(crate) fn ban(&self, ban: Ban) {
        self.runtime.0.passes.late_faults.fetch_add(1, Ordering::Relaxed);
        self.state.ban(ban);
    }

    pub(crate) fn ban_for_wrong_values(&self, route: Option<Route>, precision: Precision) {
        self.ban(Ban { route, precision, reason: "a spot check found wrong values, so the kernel is faulty".into() });
    }

    /// What to do about values that are really out of range in `what`: lower the loss scale, pin, or give up.
    pub(crate) fn out_of_range(&self, what: &str, direction: Direction) -> Error {
        let (precision, passes) = (self.precision(), &self.runtime.0.passes);
        let message = format!("the {what} of {} is not finite", self.path());
        if direction == Direction::Backward && passes.with(|pass| pass.loss_scaled) == Some(true) {
            return Error::new(ErrorKind::GradientOverflow, message);
        }
        if precision != Precision::F32 {
            let reason = match precision {
                Precision::F16 => {
                    format!("its {what} overflows f16. This is no kernel's fault; bf16 has the range of f32")
                }
                _ => format!("its {what} is not finite in {precision}, and is in f32"),
            };
            self.state.set_pin(Pin::Reported);
            passes.with(|pass| {
                pass.trial_pins.push((self.clone(), Fallback::new(self.path(), precision, Precision::F32, reason)))
            });
            passes.ask_for_redo();
        }
        Error::new(ErrorKind::NonFinite, message)
    }
}
