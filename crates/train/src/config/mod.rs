//! A run's settings, read from TOML. Checkpoints store these types, so their fields only grow.

mod model;
mod parse;

use std::path::PathBuf;

pub use model::{Kind, ModelConfig, PartConfig};
use sconce_runtime::placement::DeviceRequest;
use sconce_runtime::{Error, Precision, Result};
use serde::{Deserialize, Serialize};

/// Everything that defines a training run. Every key has a default, and an unknown key is an error.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// What is trained.
    pub model: ModelConfig,
    /// What it is trained on.
    pub data: DataConfig,
    /// For how long, and what happens on the way.
    pub train: TrainConfig,
    /// AdamW and its schedule.
    pub optimizer: OptimizerConfig,
    /// Where and in what type.
    pub runtime: RuntimeConfig,
}

/// The `[data]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DataConfig {
    /// The training images. A folder with `train` and `val` inside gives both sets.
    pub train: Option<PathBuf>,
    /// The validation images.
    pub val: Option<PathBuf>,
    /// Without `val`, this many training images are set aside for validation.
    pub holdout: usize,
    /// Whether training images are cropped at random. Otherwise they are prepared as for evaluation.
    pub augment: bool,
    /// Threads that decode images. 0 is one for each core.
    pub workers: usize,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self { train: None, val: None, holdout: 0, augment: true, workers: 0 }
    }
}

/// The `[train]` table. An interval of 0 means only at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainConfig {
    /// Optimiser steps. It wins over `epochs`.
    pub steps: Option<u64>,
    /// Passes over the training images.
    pub epochs: f64,
    /// Images in a step, over all ranks.
    pub batch: usize,
    /// Images in one pass, whose gradients are accumulated. The default is as many as fit.
    pub micro_batch: Option<usize>,
    /// Whether blocks are run again in the backward pass, to save memory.
    pub recompute: bool,
    /// Decides the first weights, the order of images, crops, masks and noise.
    pub seed: u64,
    /// Steps between validations.
    pub validate_every: u64,
    /// Stops after this many validations without a better loss, and ends with the best weights. 0 never stops.
    pub patience: u64,
    /// Steps between checkpoints.
    pub checkpoint_every: u64,
    /// How many of the newest checkpoints are kept, besides the best.
    pub keep_checkpoints: usize,
    /// Steps between spot checks. A step before a checkpoint or a validation is always checked.
    pub check_every: u64,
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
            validate_every: 1000,
            patience: 0,
            checkpoint_every: 1000,
            keep_checkpoints: 3,
            check_every: 20,
        }
    }
}

/// The `[optimizer]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// The peak learning rate.
    pub lr: f64,
    /// Where the cosine ends.
    pub final_lr: f64,
    /// The linear warm-up: a share of all steps if below 1, and otherwise a number of steps.
    pub warmup: f64,
    /// The decay of the two moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled decay of everything but biases and norms.
    pub weight_decay: f64,
    /// The largest gradient norm. 0 does not clip.
    pub clip: f64,
    /// The decay of a moving average of the weights, which is then what is validated and exported. 0 keeps none.
    pub ema: f64,
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        Self {
            lr: 2e-4,
            final_lr: 0.0,
            warmup: 0.05,
            betas: [0.9, 0.95],
            epsilon: 1e-8,
            weight_decay: 0.0,
            clip: 0.0,
            ema: 0.0,
        }
    }
}

/// The `[runtime]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RuntimeConfig {
    /// A device such as `cuda:1`. It is remapped on a machine that lacks it.
    pub device: Option<String>,
    /// The type to compute in. `auto` is the same as leaving it out.
    #[serde(deserialize_with = "parse::precision")]
    pub dtype: Option<Precision>,
    /// Globs of modules to keep in f32.
    pub pin_f32: Vec<String>,
    /// Whether a resumed run drops the pins that fallbacks had made, as it can once their cause is cured.
    pub forget_pins: bool,
    /// The seconds that one rank may keep the others waiting. The default is 600.
    pub rank_timeout: Option<f64>,
}

fn require(key: &str, value: impl std::fmt::Debug, holds: bool, wanted: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::input(format!("`{key}` is {value:?}, and must be {wanted}"))) }
}

impl Config {
    /// Fails on a value that is out of range.
    pub fn validate(&self) -> Result<()> {
        let (TrainConfig { steps, epochs, batch, micro_batch, keep_checkpoints, seed, .. }, optimizer) =
            (self.train.clone(), &self.optimizer);
        require("train.steps", steps.unwrap_or(1), steps != Some(0), "at least 1")?;
        require("train.epochs", epochs, epochs > 0.0 && epochs.is_finite(), "above 0")?;
        require("train.batch", batch, (1..=1 << 20).contains(&batch), "1 to 1,048,576")?;
        require("train.micro_batch", 0, micro_batch != Some(0), "at least 1")?;
        require("train.keep_checkpoints", keep_checkpoints, keep_checkpoints > 0, "at least 1")?;
        require("train.seed", seed, i64::try_from(seed).is_ok(), "below 2^63")?;
        if let Some(device) = &self.runtime.device {
            device.parse::<DeviceRequest>().map_err(|error| error.within("`runtime.device`"))?;
        }
        if let Some(seconds) = self.runtime.rank_timeout {
            require("runtime.rank_timeout", seconds, seconds > 0.0 && seconds <= 1e9, "above 0 and at most 1e9")?;
        }
        require("data.workers", self.data.workers, self.data.workers <= 1024, "at most 1,024")?;
        let OptimizerConfig { lr, final_lr, warmup, betas, epsilon, weight_decay, clip, ema } = *optimizer;
        for (key, value) in
            [("lr", lr), ("final_lr", final_lr), ("warmup", warmup), ("weight_decay", weight_decay), ("clip", clip)]
        {
            require(&format!("optimizer.{key}"), value, (0.0..1e30).contains(&value), "a finite number, 0 or more")?;
        }
        for (key, value) in [("betas", betas[0]), ("betas", betas[1]), ("ema", ema)] {
            require(&format!("optimizer.{key}"), value, (0.0..1.0).contains(&value), "at least 0 and below 1")?;
        }
        require("optimizer.epsilon", epsilon, (1e-30..1e30).contains(&epsilon), "above 0")
    }

    /// The length of a run on `images` training images.
    pub fn total_steps(&self, images: usize) -> u64 {
        self.train.steps.unwrap_or((self.train.epochs * images as f64 / self.train.batch as f64).ceil() as u64).max(1)
    }
}

/// `workers`, with 0 meaning one for each core.
pub(crate) fn worker_count(workers: usize) -> usize {
    if workers > 0 { workers } else { std::thread::available_parallelism().map_or(1, usize::from) }
}
