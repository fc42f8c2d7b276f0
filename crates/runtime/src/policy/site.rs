//! One module's policy.

use std::sync::Mutex;

use crate::sync::lock;
use crate::{Precision, Route};

/// Whether a module is kept in f32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pin {
    None,
    /// Known to be risky. Not reported.
    BuiltIn,
    /// Its 16-bit type has failed, and TF32 may take its place.
    Tf32,
    /// By request or by a fallback.
    Reported,
}

/// What a module can be banned from using.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Kernel {
    /// `None` for the module's fused kernel.
    pub(crate) route: Option<Route>,
    pub(crate) precision: Precision,
}

pub(crate) struct SitePolicy {
    pub(crate) path: String,
    pin: Mutex<Pin>,
    /// Kernels that failed on this module's real work, although they had passed the probe, and how.
    bans: Mutex<Vec<(Kernel, String)>>,
    /// Kernels that gave a wrong result once.
    warned: Mutex<Vec<Kernel>>,
}

impl SitePolicy {
    pub(crate) fn new(path: &str, pin: Pin) -> Self {
        Self { path: path.into(), pin: Mutex::new(pin), bans: Mutex::default(), warned: Mutex::default() }
    }

    pub(crate) fn pin(&self) -> Pin {
        *lock(&self.pin)
    }

    pub(crate) fn set_pin(&self, pin: Pin) {
        *lock(&self.pin) = pin;
    }

    pub(crate) fn ban(&self, kernel: Kernel, reason: &str) {
        lock(&self.bans).push((kernel, reason.into()));
    }

    /// Notes a wrong result of `kernel`, and returns whether it was the first.
    pub(crate) fn warn(&self, kernel: Kernel) -> bool {
        let mut warned = lock(&self.warned);
        let is_first = !warned.contains(&kernel);
        warned.push(kernel);
        is_first
    }

    pub(crate) fn why_banned(&self, kernel: Kernel) -> Option<String> {
        lock(&self.bans).iter().find(|(banned, _)| *banned == kernel).map(|(_, reason)| reason.clone())
    }
}
