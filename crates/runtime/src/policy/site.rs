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
}

impl SitePolicy {
    pub(crate) fn new(path: &str, pin: Pin) -> Self {
        Self { path: path.into(), pin: Mutex::new(pin), bans: Mutex::default() }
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

    pub(crate) fn why_banned(&self, kernel: Kernel) -> Option<String> {
        lock(&self.bans).iter().find(|(banned, _)| *banned == kernel).map(|(_, reason)| reason.clone())
    }
}
