//! AdamW's state, its schedule, and f16's loss scale.

use candle_core::Tensor;
use sconce_models::vision::Weights;
use sconce_runtime::Result;
use sconce_runtime::ops::{AdamW, AdamWBuffers};
use serde::{Deserialize, Serialize};

use crate::config::OptimizerConfig;

/// The rate of update `step`, counted from 1: linear up to the peak, then half a cosine down to the last step.
pub(crate) fn learning_rate(config: &OptimizerConfig, step: u64, steps: u64) -> f64 {
    let (step, steps) = (step as f64, steps as f64);
    let warmup = if config.warmup < 1.0 { config.warmup * steps } else { config.warmup }.round();
    if step <= warmup {
        return config.lr * step / warmup;
    }
    let progress = ((step - 1.0 - warmup) / (steps - warmup).max(1.0)).min(1.0);
    config.final_lr + (config.lr - config.final_lr) * 0.5 * (1.0 + (std::f64::consts::PI * progress).cos())
}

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
        let OptimizerConfig { betas, epsilon, weight_decay, clip, ema, .. } = self.config;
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
                decayed: weights.decayed(),
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_warms_up_peaks_and_falls_without_wasting_a_step() {
        let config = OptimizerConfig { lr: 1.0, final_lr: 0.2, warmup: 0.2, ..OptimizerConfig::default() };
        assert_eq!([1, 2, 3].map(|step| learning_rate(&config, step, 10)), [0.5, 1.0, 1.0]);
        assert!((learning_rate(&config, 7, 10) - 0.6).abs() < 1e-12);
        assert!(learning_rate(&config, 10, 10) > 0.2);
        assert_eq!(learning_rate(&config, 1, 1), 1.0);
        assert_eq!(learning_rate(&OptimizerConfig { warmup: 4.0, ..config }, 1, 10), 0.25);
    }
}
