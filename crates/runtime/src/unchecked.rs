//! How far a loop's work has been verified.
//!
//! A clean check vouches for the steps since the last one, because a faulty kernel stays faulty. That fails once a
//! kernel is given up, since it can no longer be checked. The loop then goes back to a verified state.

use crate::runtime::Runtime;

/// The steps that a loop has taken since its last verified state.
#[derive(Default)]
pub struct UncheckedSteps {
    count: usize,
    /// The late faults before the first of them.
    faults_before: u64,
}

impl UncheckedSteps {
    /// Call it before each step.
    pub fn begin_step(&mut self, runtime: &Runtime) {
        if self.count == 0 {
            self.faults_before = runtime.late_faults();
        }
    }

    /// Counts a step whose result was kept without a check.
    pub fn add(&mut self) {
        self.count += 1;
    }

    /// Whether no later check can vouch for them.
    pub fn need_rollback(&self, runtime: &Runtime) -> bool {
        self.count > 0 && runtime.late_faults() != self.faults_before
    }

    /// Call it after a clean checked step, or a rollback.
    pub fn clear(&mut self) {
        self.count = 0;
    }
}
