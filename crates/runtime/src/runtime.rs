//! The runtime: a device, a precision policy, and the record of what was decided.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::{Device, Tensor};
use sconce_kernels::Backend;

use crate::options::RuntimeOptions;
use crate::pass::Passes;
use crate::placement::DeviceId;
use crate::policy::{Ladder, Log, Pin, SitePolicy, TF32, tf32_works};
use crate::probe::Prober;
use crate::report::{Fallback, Report};
use crate::supervised;
use crate::sync::lock;
use crate::{Error, ErrorKind, Precision, Result, glob};

/// A device whose matrix products are probed before use and checked while in use.
///
/// It is a value: clones share one policy, and two runtimes in a process share nothing. Any number of threads may use
/// one at once.
#[derive(Clone)]
pub struct Runtime(pub(crate) Arc<State>);

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let State { device, precision, .. } = &*self.0;
        f.debug_struct("Runtime").field("device", device).field("precision", precision).finish_non_exhaustive()
    }
}

pub(crate) struct State {
    pub(crate) options: RuntimeOptions,
    pub(crate) device: DeviceId,
    pub(crate) backend: Backend,
    /// The type asked for, and the type that passed the start-up probe.
    pub(crate) asked: Precision,
    pub(crate) precision: Precision,
    /// Whether TF32 took the place of `asked` at start-up.
    pub(crate) tf32_everywhere: bool,
    pub(crate) tf32_works: OnceLock<bool>,
    /// For each injected fault, whether it is a flip that has happened.
    pub(crate) flips_done: Vec<AtomicBool>,
    pub(crate) prober: Prober,
    pub(crate) ladder: Ladder,
    pub(crate) log: Log,
    pub(crate) passes: Passes,
    pub(crate) sites: Mutex<BTreeMap<String, Arc<SitePolicy>>>,
    /// The policy of replayed graphs, which span modules.
    pub(crate) replays: Arc<SitePolicy>,
    pub(crate) products: AtomicU64,
    pub(crate) flops: AtomicU64,
}

impl Runtime {
    /// Default settings, to change and then [`open`](RuntimeOptions::open).
    pub fn options() -> RuntimeOptions {
        RuntimeOptions::default()
    }

    /// The candle device that tensors for this runtime must be created on.
    pub fn device(&self) -> &Device {
        self.0.backend.device()
    }

    /// The same device, by name.
    pub fn device_id(&self) -> DeviceId {
        self.0.device
    }

    /// The GPU's product name, or `cpu`.
    pub fn device_name(&self) -> String {
        self.0.backend.gpu().map_or("cpu".into(), |gpu| gpu.info().name.clone())
    }

    /// The type that modules compute in unless they are pinned.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// Whether fallbacks are errors.
    #[doc(hidden)]
    pub fn is_strict(&self) -> bool {
        self.0.options.strict
    }

    /// The policy so far.
    pub fn report(&self) -> Report {
        let pinned = |site: &&Arc<SitePolicy>| {
            matches!(site.pin(), Pin::Tf32 | Pin::Reported) || self.0.asked != self.0.precision
        };
        Report {
            device: self.0.device,
            dtype: self.0.precision,
            fallbacks: self.0.log.fallbacks(),
            pinned: lock(&self.0.sites).values().filter(pinned).map(|site| site.path.clone()).collect(),
            restarts: supervised::restarts(),
            probe_seconds: self.0.prober.seconds(),
        }
    }

    /// Pins the modules that an earlier report lists, and keeps the reasons, as a resumed run must.
    #[doc(hidden)]
    pub fn adopt_pins(&self, earlier: &Report) {
        let f32 = Precision::F32.to_string();
        let went =
            |site: &str, to: &str| earlier.fallbacks.iter().any(|fallback| fallback.site == site && fallback.to == to);
        for (path, site) in lock(&self.0.sites).iter().filter(|(path, _)| earlier.pinned.contains(path)) {
            if went(path, &f32) || !(went(path, TF32) || went("*", TF32)) {
                site.set_pin(Pin::Reported);
            } else if site.pin() == Pin::None {
                site.set_pin(Pin::Tf32);
            }
        }
        let is_behind_a_pin = |fallback: &&Fallback| fallback.to == f32 || fallback.to == TF32;
        self.0.log.inherit(earlier.fallbacks.iter().filter(is_behind_a_pin));
    }

    /// Fails if a glob given to [`RuntimeOptions::pin_f32`] matches no module. Call it once the model is built.
    pub fn check_pins(&self) -> Result<()> {
        let paths: Vec<String> = lock(&self.0.sites).keys().cloned().collect();
        let unmatched = |glob: &&String| !paths.iter().any(|path| glob::covers(glob, path));
        for glob in self.0.options.faults.iter().filter_map(|fault| fault.site.as_ref()).filter(unmatched) {
            self.notify(format!("the injected fault's site `{glob}` matches no module"));
        }
        let Some(glob) = self.0.options.pins.iter().find(unmatched) else { return Ok(()) };
        let examples: Vec<&str> = paths.iter().step_by(paths.len() / 4 + 1).map(String::as_str).collect();
        Err(Error::input(format!("the pin `{glob}` matches no module. Paths look like {}", examples.join(", "))))
    }

    /// The floating-point operations of all matrix products so far, probes left out.
    #[doc(hidden)]
    pub fn flops(&self) -> u64 {
        self.0.flops.load(Ordering::Relaxed)
    }

    /// The most GPU memory that tensors have held at once, or `None` on the CPU.
    pub fn peak_bytes(&self) -> Option<usize> {
        self.0.backend.gpu()?.peak_bytes().ok()
    }

    /// Runs `work` on a GPU, and returns the calls and the total time of each kernel and each shape of product in it.
    #[doc(hidden)]
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, usize, std::time::Duration)>> {
        self.0
            .backend
            .gpu()
            .ok_or_else(|| Error::input("only work on a GPU can be profiled; on the CPU, use `perf`"))?
            .profile(work)
    }

    /// Waits for all submitted work, and reports a fault in it.
    pub fn synchronize(&self) -> Result<()> {
        self.0.backend.synchronize()
    }

    /// Passes a sentence to the handler given to [`RuntimeOptions::on_notice`].
    #[doc(hidden)]
    pub fn notify(&self, message: impl fmt::Display) {
        self.0.options.notify(message);
    }

    /// Fails with [`ErrorKind::NonFinite`] if `tensor` holds a NaN or an infinity. It waits for the device.
    pub fn require_finite(&self, what: &str, tensor: &Tensor) -> Result<()> {
        if !self.0.backend.summary(tensor)?.largest.is_finite() {
            return Err(Error::new(ErrorKind::NonFinite, format!("{what} is not finite")));
        }
        Ok(())
    }

    /// How often a route has failed after passing its probe. When this grows, whatever was computed without a spot check
    /// since the last clean one cannot be trusted: the route may have been silently wrong before it failed openly.
    pub fn late_faults(&self) -> u64 {
        self.0.passes.late_faults()
    }

    /// A number that grows with every fallback and every caught fault.
    #[doc(hidden)]
    pub fn revision(&self) -> u64 {
        self.0.log.len() as u64 + self.late_faults()
    }

    /// Whether TF32 can take the place of a 16-bit type here. It is probed the first time.
    pub(crate) fn has_tf32(&self) -> Result<bool> {
        let State { options, prober, backend, asked, .. } = &*self.0;
        if let Some(works) = self.0.tf32_works.get() {
            return Ok(*works);
        }
        let works = *asked != Precision::F32 && tf32_works(options, prober, backend)?;
        Ok(*self.0.tf32_works.get_or_init(|| works))
    }

    /// Notes a fallback. It is announced with others like it when the guarded pass ends, or at once outside one.
    pub(crate) fn record(&self, fallback: Fallback) -> Result<()> {
        self.0.log.record(&self.0.options, fallback)?;
        if !self.0.passes.is_running() {
            self.0.log.announce(&self.0.options);
        }
        Ok(())
    }
}
