//! How far a loop's work has been verified.
//!
//! A clean spot check vouches for the steps since the last one, because a faulty kernel stays faulty. That fails once
//! a kernel is given up, since it can no longer be checked. The loop then goes back to a verified state.

use crate::runtime::Runtime;

/// The steps that a loop has taken since its last verified state.
pub struct UncheckedSteps {
    count: usize,
    changes: fn(&Runtime) -> u64,
    /// What `changes` gave before the first of them.
    changes_before: u64,
}

impl UncheckedSteps {
    /// For a loop whose steps stand unless a kernel proves faulty. A pin for an overflow then costs it no repeatability.
    pub fn until_a_late_fault() -> Self {
        Self { count: 0, changes: Runtime::late_faults, changes_before: 0 }
    }

    /// For a loop that can go back to exactly its last checked step, and so does after any fallback.
    pub fn until_any_fallback() -> Self {
        Self { count: 0, changes: Runtime::revision, changes_before: 0 }
    }

    /// Call it before each step.
    pub fn begin_step(&mut self, runtime: &Runtime) {
        if self.count == 0 {
            self.changes_before = (self.changes)(runtime);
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
        self.count > 0 && (self.changes)(runtime) != self.changes_before
    }

    /// Call it after a clean checked step, or a rollback.
    pub fn clear(&mut self) {
        self.count = 0;
    }
}
