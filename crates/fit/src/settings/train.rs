//! The `[train]` table.

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{Span, Timeline, require, require_span};

/// The `[train]` table. An interval of 0 means only at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainConfig {
    /// Optimiser steps. It wins over `epochs`.
    pub steps: Option<u64>,
    /// Passes over the training samples.
    pub epochs: f64,
    /// Samples in a step, over all ranks.
    pub batch: usize,
    /// Samples in one pass, whose gradients are accumulated. The default is as many as fit.
    pub micro_batch: Option<usize>,
    /// Whether blocks are run again in the backward pass, to save memory.
    pub recompute: bool,
    /// Decides the first weights, the order of samples, crops, masks and noise.
    pub seed: u64,
    /// The time between validations.
    pub validate_every: Span,
    /// The validation figure that decides which weights are the best, such as `loss` or `psnr`.
    #[serde(skip_serializing_if = "is_loss")]
    pub monitor: String,
    /// Stops after this many validations without a better figure, and ends with the best weights. 0 never stops.
    pub patience: u64,
    /// The time between checkpoints.
    pub checkpoint_every: Span,
    /// How many of the newest checkpoints are kept, besides the best.
    pub keep_checkpoints: usize,
    /// Steps between spot checks. A step before a checkpoint or a validation is always checked.
    pub check_every: u64,
}

/// The figure that every validation has.
pub(crate) const LOSS: &str = "loss";

fn is_loss(name: &str) -> bool {
    name == LOSS
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: 1.0,
            batch: 64,
            micro_batch: None,
            recompute: false,
            seed: 0,
            validate_every: Span::Steps(1000),
            monitor: LOSS.into(),
            patience: 0,
            checkpoint_every: Span::Steps(1000),
            keep_checkpoints: 3,
            check_every: 20,
        }
    }
}

impl TrainConfig {
    /// Fails on a value that is out of range.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        let Self { steps, epochs, batch, micro_batch, keep_checkpoints, seed, .. } = *self;
        require("train.steps", steps.unwrap_or(1), steps != Some(0), "at least 1")?;
        require("train.epochs", epochs, epochs > 0.0 && epochs.is_finite(), "above 0")?;
        require("train.batch", batch, (1..=1 << 20).contains(&batch), "1 to 1,048,576")?;
        require("train.micro_batch", 0, micro_batch != Some(0), "at least 1")?;
        require("train.keep_checkpoints", keep_checkpoints, keep_checkpoints > 0, "at least 1")?;
        require("train.seed", seed, i64::try_from(seed).is_ok(), "below 2^63")?;
        require_span("train.validate_every", Some(self.validate_every))?;
        require_span("train.checkpoint_every", Some(self.checkpoint_every))
    }

    /// Fails if these settings would make the run that had `before` another one.
    #[doc(hidden)]
    pub fn require_same_run(&self, before: &Self) -> Result<()> {
        for (key, was, is) in [("batch", before.batch as u64, self.batch as u64), ("seed", before.seed, self.seed)] {
            if was != is {
                return Err(Error::input(format!(
                    "`train.{key}` was {was} and is now {is}, which a resumed run cannot change"
                )));
            }
        }
        Ok(())
    }

    /// A sentence for a key that another leaves without effect.
    #[doc(hidden)]
    pub fn idle_settings(&self) -> Option<String> {
        let is_idle = self.steps.is_some() && self.epochs != Self::default().epochs;
        is_idle.then(|| "`train.epochs` has no effect, since `train.steps` is set".into())
    }

    /// The length of a run on so many training `samples`, and of its epochs.
    #[doc(hidden)]
    pub fn timeline(&self, samples: usize) -> Timeline {
        let steps = self.steps.unwrap_or((self.epochs * samples as f64 / self.batch as f64).ceil() as u64);
        Timeline { steps: steps.max(1), samples, batch: self.batch }
    }
}
