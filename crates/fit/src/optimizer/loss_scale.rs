//! The loss scale of f16 training.

use serde::{Deserialize, Serialize};

/// A power of two that lifts f16 gradients clear of underflow. A step that overflows is redone, not skipped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    /// Multiplies every gradient.
    pub factor: f64,
    clean_steps: u64,
}

impl LossScale {
    /// The scale of a first step.
    pub const INITIAL: Self = Self { factor: 65_536.0, clean_steps: 0 };
    const GROW_EVERY: u64 = 200;
    const LARGEST: f64 = (1u64 << 32) as f64;

    /// Halves it after an overflow.
    pub fn shrink(&mut self) {
        *self = Self { factor: self.factor / 2.0, clean_steps: 0 };
    }

    /// Doubles it after enough steps without one.
    pub fn count_clean_step(&mut self) {
        self.clean_steps += 1;
        if self.clean_steps >= Self::GROW_EVERY {
            *self = Self { factor: (2.0 * self.factor).min(Self::LARGEST), clean_steps: 0 };
        }
    }
}
