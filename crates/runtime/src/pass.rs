//! The guarded passes in progress. A pass belongs to its thread, and no thread waits for another's.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use sconce_kernels::ops::gemm::FaultFlag;

use crate::policy::{Kernel, Pin, SitePolicy};
use crate::report::Fallback;
use crate::sync::lock;

/// Which half of a training step a product belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    Backward,
}

/// How closely the products of a pass are watched.
#[derive(Clone, Default)]
pub(crate) enum Watch {
    #[default]
    Off,
    /// Spot checks raise this flag, and nothing waits for them.
    Deferred(Arc<FaultFlag>),
    /// Each product is checked before the next starts.
    Careful,
}

/// Part of a module's first output in a pass.
pub(crate) struct Observation {
    pub(crate) site: Arc<SitePolicy>,
    pub(crate) values: Vec<f32>,
}

#[derive(Default)]
pub(crate) struct Pass {
    pub(crate) watch: Watch,
    pub(crate) loss_scaled: bool,
    /// Whether its work ends by requiring a finite result, so that the layers in it need not.
    pub(crate) checks_result: bool,
    /// Whether a watched product gets a checksum beside its spot check.
    pub(crate) checksums: bool,
    /// Whether it has used values that a fallback of its own has since put in doubt.
    pub(crate) redo: bool,
    /// The products with a deferred spot check. The flag holds an index into them.
    pub(crate) checked: Vec<(Arc<SitePolicy>, Kernel)>,
    /// Pins for overflow. They hold in this pass alone, until they are seen to cure it.
    pub(crate) trial_pins: Vec<(Arc<SitePolicy>, Fallback)>,
    /// These two are for measuring drift.
    pub(crate) all_in_f32: bool,
    pub(crate) observations: Option<Vec<Observation>>,
}

thread_local! {
    /// This thread's passes, innermost last, each with the address of its runtime's [`Passes`].
    static RUNNING: RefCell<Vec<(*const Passes, Pass)>> = const { RefCell::new(Vec::new()) };
}

/// What the passes of one runtime share.
#[derive(Default)]
pub(crate) struct Passes {
    spot_checks: AtomicU64,
    late_faults: AtomicU64,
    /// Users' passes without spot checks, since the last clean one with them.
    pub(crate) unverified: AtomicU64,
    /// Counts pins and bans. Each is made under this lock, so a pass that saw one also sees the count grow.
    policy_changes: Mutex<u64>,
}

/// Ends the pass even if the work panics.
pub(crate) struct Running(());

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.with_borrow_mut(Vec::pop);
    }
}

impl Passes {
    pub(crate) fn start(&self, pass: Pass) -> Running {
        RUNNING.with_borrow_mut(|running| running.push((self, pass)));
        Running(())
    }

    /// Applies `action` to this thread's pass, if it is in one.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Pass) -> T) -> Option<T> {
        RUNNING.with_borrow_mut(|running| {
            let (_, pass) = running.iter_mut().rfind(|(owner, _)| std::ptr::eq(*owner, self))?;
            Some(action(pass))
        })
    }

    pub(crate) fn is_running(&self) -> bool {
        self.with(|_| ()).is_some()
    }

    pub(crate) fn watch(&self) -> Watch {
        self.with(|pass| pass.watch.clone()).unwrap_or_default()
    }

    pub(crate) fn ask_for_redo(&self) {
        self.with(|pass| pass.redo = true);
    }

    /// Whether this thread's pass keeps `site` in f32, whatever the policy says.
    pub(crate) fn keeps_in_f32(&self, site: &Arc<SitePolicy>) -> bool {
        let is_on_trial = |pass: &Pass| pass.trial_pins.iter().any(|(pinned, _)| Arc::ptr_eq(pinned, site));
        self.with(|pass| pass.all_in_f32 || is_on_trial(pass)).unwrap_or(false)
    }

    /// A different seed for every spot check, so that over time they cover every output.
    pub(crate) fn next_seed(&self) -> u64 {
        self.spot_checks.fetch_add(1, Ordering::Relaxed)
    }

    /// The label under which a deferred check raises the flag.
    pub(crate) fn label(&self, site: &Arc<SitePolicy>, kernel: Kernel) -> usize {
        let add = |pass: &mut Pass| {
            pass.checked.push((site.clone(), kernel));
            pass.checked.len() - 1
        };
        self.with(add).unwrap_or(0)
    }

    pub(crate) fn pin(&self, site: &SitePolicy, pin: Pin) {
        let mut changes = lock(&self.policy_changes);
        if ![pin, Pin::Reported].contains(&site.pin()) {
            site.set_pin(pin);
            *changes += 1;
        }
    }

    pub(crate) fn ban(&self, site: &SitePolicy, kernel: Kernel, reason: &str) {
        let mut changes = lock(&self.policy_changes);
        site.ban(kernel, reason);
        self.late_faults.fetch_add(1, Ordering::Relaxed);
        *changes += 1;
    }

    pub(crate) fn policy_changes(&self) -> u64 {
        *lock(&self.policy_changes)
    }

    pub(crate) fn late_faults(&self) -> u64 {
        self.late_faults.load(Ordering::Relaxed)
    }
}

/// Why a kernel that fails a check is banned.
pub(crate) const WRONG_VALUES: &str = "a check found wrong values, so the kernel is faulty";
