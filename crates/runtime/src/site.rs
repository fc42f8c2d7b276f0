//! A module's place in the policy.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use crate::runtime::lock;
use crate::{Fallback, Precision, Result, Route, Runtime};

/// Whether a module is kept in f32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pin {
    None,
    /// Known to be risky. Not reported.
    BuiltIn,
    /// By request or by a fallback.
    Reported,
}

/// A route that failed on this module's real work, although it had passed the probe.
pub(crate) struct Ban {
    /// `None` for our own fused kernel.
    pub(crate) route: Option<Route>,
    pub(crate) precision: Precision,
    pub(crate) reason: String,
}

pub(crate) struct SiteState {
    pub(crate) path: String,
    pin: Mutex<Pin>,
    bans: Mutex<Vec<Ban>>,
}

impl SiteState {
    pub(crate) fn new(path: &str, pin: Pin) -> Self {
        Self { path: path.into(), pin: Mutex::new(pin), bans: Mutex::default() }
    }

    pub(crate) fn pin(&self) -> Pin {
        *lock(&self.pin)
    }

    pub(crate) fn set_pin(&self, pin: Pin) {
        *lock(&self.pin) = pin;
    }

    pub(crate) fn ban(&self, ban: Ban) {
        lock(&self.bans).push(ban);
    }

    pub(crate) fn why_banned(&self, route: Option<Route>, precision: Precision) -> Option<String> {
        lock(&self.bans)
            .iter()
            .find(|ban| (ban.route, ban.precision) == (route, precision))
            .map(|ban| ban.reason.clone())
    }
}

/// A module, labelled with its path. All of a model's arithmetic is a method of one.
///
/// A pin covers a module's weights, inputs and outputs. So whatever feeds a module produces [`Site::precision`], and a
/// module's own result is f32 if either it or its consumer is pinned.
#[derive(Clone)]
pub struct Site {
    pub(crate) runtime: Runtime,
    pub(crate) state: Arc<SiteState>,
}

impl Site {
    /// The runtime that this module belongs to.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// The module's path.
    pub fn path(&self) -> &str {
        &self.state.path
    }

    /// Marks a module that always computes in f32.
    #[must_use]
    pub fn pinned(self) -> Self {
        if self.state.pin() == Pin::None {
            self.state.set_pin(Pin::BuiltIn);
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
        let pinned = self.state.pin() != Pin::None || self.runtime.0.all_in_f32.load(Ordering::Relaxed);
        if pinned { Precision::F32 } else { self.runtime.precision() }
    }

    /// The type of this module's result, for a consumer that computes in `consumer`.
    pub fn output_for(&self, consumer: Precision) -> Precision {
        if self.precision() == consumer { consumer } else { Precision::F32 }
    }

    /// Moves this module to f32 because no route works in `from`. The pass has used rounded values, so it is redone.
    pub(crate) fn fall_back_to_f32(&self, from: Precision, reason: String) -> Result<()> {
        self.runtime.record(Fallback::new(self.path(), from, Precision::F32, reason))?;
        self.state.set_pin(Pin::Reported);
        self.runtime.0.passes.ask_for_redo();
        Ok(())
    }
}
