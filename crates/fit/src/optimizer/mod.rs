//! AdamW's state.

mod loss_scale;

use candle_core::Tensor;
use sconce_runtime::Result;
use sconce_runtime::ops::{AdamW, AdamWBuffers};
use sconce_runtime::parameters::Weights;

pub use self::loss_scale::LossScale;
use crate::settings::OptimizerConfig;

/// AdamW over a network's flat weights, with clipping and a moving average.
pub struct Optimizer {
    /// Its settings.
    pub config: OptimizerConfig,
    pub(crate) moments: [Tensor; 2],
    /// The moving average of the weights, if one is kept.
    pub average: Option<Tensor>,
}

impl Optimizer {
    /// Starts with zero moments, and an average that equals `weights`.
    pub fn new(config: &OptimizerConfig, weights: &Weights) -> Result<Self> {
        let average = (config.ema > 0.0).then(|| weights.trained().copy()).transpose()?;
        Ok(Self {
            config: config.clone(),
            moments: [weights.zeros_like_trained()?, weights.zeros_like_trained()?],
            average,
        })
    }

    /// Applies update `step`. The true gradients are `gradients / loss_scale`, and their norm is `norm`.
    pub fn update(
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
