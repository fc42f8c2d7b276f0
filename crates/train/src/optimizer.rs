//! AdamW's state, and f16's loss scale.

use candle_core::Tensor;
use sconce_models::vision::Weights;
use sconce_runtime::Result;
use sconce_runtime::ops::{AdamW, AdamWBuffers};
use serde::{Deserialize, Serialize};

use crate::config::OptimizerConfig;

/// A power of two that lifts f16 gradients clear of underflow. A step that overflows is redone, not skipped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScale {
    pub(crate) factor: f64,
    clean_steps: u64,
}

impl LossScale {
    pub(crate) const INITIAL: Self = Self { factor: 65_536.0, clean_steps: 0 };
    const GROW_EVERY: u64 = 200;
    const LARGEST: f64 = (1u64 << 32) as f64;

    pub(crate) fn shrink(&mut self) {
        *self = Self { factor: self.factor / 2.0, clean_steps: 0 };
    }

    pub(crate) fn count_clean_step(&mut self) {
        self.clean_steps += 1;
        if self.clean_steps >= Self::GROW_EVERY {
            *self = Self { factor: (2.0 * self.factor).min(Self::LARGEST), clean_steps: 0 };
        }
    }
}

pub(crate) struct Optimizer {
    pub(crate) config: OptimizerConfig,
    pub(crate) moments: [Tensor; 2],
    pub(crate) average: Option<Tensor>,
}

impl Optimizer {
    pub(crate) fn new(config: &OptimizerConfig, weights: &Weights) -> Result<Self> {
        let average = (config.ema > 0.0).then(|| weights.trained().copy()).transpose()?;
        Ok(Self {
            config: config.clone(),
            moments: [weights.zeros_like_trained()?, weights.zeros_like_trained()?],
            average,
        })
    }

    /// Applies update `step`. The true gradients are `gradients / loss_scale`, and their norm is `norm`.
    pub(crate) fn update(
        &self,
        weights: &Weights,
        gradients: &Tensor,
        (loss_scale, norm): (f64, f64),
        step: u64,
        rate: f64,
    ) -> Result<()> {
        let OptimizerConfig { betas, epsilon, weight_decay, decay_all, clip, ema, .. } = self.config;
        let clipping = if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
        weights.site().adamw(
            AdamW {
                rate,
                betas,
                epsilon,
                weight_decay,
                step,
                gradient_scale: clipping / loss_scale,
                average_decay: ema,
            },
            AdamWBuffers {
                weights: weights.trained(),
                gradients,
                moments: self.moments.each_ref(),
                average: self.average.as_ref(),
                copy: weights.trained_copy(),
                decayed: if decay_all { gradients.elem_count() } else { weights.decayed() },
            },
        )
    }
}
