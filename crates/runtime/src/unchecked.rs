//! How far a loop's work has been verified.
//!
//! A clean spot check vouches for the steps since the last one, because a faulty kernel stays faulty. That fails once
//! the policy changes: a kernel that was given up can no longer be checked. The loop then goes back to its last verified
//! state.

use crate::runtime::Runtime;

/// The steps that a loop has taken since its last verified state.
#[derive(Default)]
pub struct UncheckedSteps {
    count: usize,
    /// The runtime's revision before the first of them.
    revision: u64,
}

impl UncheckedSteps {
    /// Call it before each step.
    pub fn begin_step(&mut self, runtime: &Runtime) {
        if self.count == 0 {
            self.revision = runtime.revision();
        }
    }

    /// Counts a step whose result was kept without a spot check.
    pub fn add(&mut self) {
        self.count += 1;
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether no later check can vouch for them.
    pub fn need_rollback(&self, runtime: &Runtime) -> bool {
        self.count > 0 && runtime.revision() != self.revision
    }

    /// Call it after a clean checked step, or a rollback.
    pub fn clear(&mut self) {
        self.count = 0;
    }
}
