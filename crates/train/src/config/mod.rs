//! A run's settings, read from TOML. Checkpoints store these types, so their fields only grow.

mod critics;
mod idle;
mod model;
mod optimizer;
mod parse;
mod rae;
mod span;

use std::path::PathBuf;

pub use critics::{DiscriminatorConfig, DiscriminatorLoss, GanConfig, LpipsConfig};
pub use model::{Kind, ModelConfig, PartConfig};
pub use optimizer::{OptimizerConfig, Schedule};
use sconce_runtime::placement::DeviceRequest;
use sconce_runtime::{Error, Precision, Result};
use serde::{Deserialize, Serialize};
pub use span::Span;
pub(crate) use span::Timeline;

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
    /// The perceptual loss.
    pub lpips: LpipsConfig,
    /// The adversarial loss.
    pub gan: GanConfig,
    /// The network behind that loss.
    pub discriminator: DiscriminatorConfig,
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
    /// The split of `train` to train on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// The validation images.
    pub val: Option<PathBuf>,
    /// Without `val`, this many training images are set aside for validation.
    pub holdout: usize,
    /// Whether training images are cropped at random. Otherwise they are prepared as for evaluation.
    pub augment: bool,
    /// Threads that decode images. 0 is one for each core.
    pub workers: usize,
    /// The share of the training or the validation images that may be unreadable before the run stops. The default is a
    /// tenth, and for a small set ten images or half of it, whichever is less.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unreadable: Option<f64>,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self { train: None, split: None, val: None, holdout: 0, augment: true, workers: 0, max_unreadable: None }
    }
}

impl DataConfig {
    /// How many of a set of so many `images` may be unreadable.
    pub(crate) fn tolerated(&self, images: usize) -> usize {
        match self.max_unreadable {
            Some(share) => (share * images as f64) as usize,
            None => (images / 10).max((images / 2).min(10)),
        }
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
    /// The time between validations.
    pub validate_every: Span,
    /// Stops after this many validations without a better loss, and ends with the best weights. 0 never stops.
    pub patience: u64,
    /// The time between checkpoints.
    pub checkpoint_every: Span,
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
            validate_every: Span::Steps(1000),
            patience: 0,
            checkpoint_every: Span::Steps(1000),
            keep_checkpoints: 3,
            check_every: 20,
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

fn require_amount(key: &str, value: f64) -> Result<()> {
    require(key, value, (0.0..1e30).contains(&value), "a finite number, 0 or more")
}

fn require_span(key: &str, span: Option<Span>) -> Result<()> {
    span.map_or(Ok(()), |span| require(key, span, span.is_valid(), "finite and 0 or more, with a share below 1"))
}

impl Config {
    /// Fails on a value that is out of range.
    pub fn validate(&self) -> Result<()> {
        let TrainConfig { steps, epochs, batch, micro_batch, keep_checkpoints, seed, .. } = self.train;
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
        if let Some(share) = self.data.max_unreadable {
            require("data.max_unreadable", share, (0.0..=1.0).contains(&share), "a share from 0 to 1")?;
        }
        require_span("train.validate_every", Some(self.train.validate_every))?;
        require_span("train.checkpoint_every", Some(self.train.checkpoint_every))?;
        self.optimizer.validate("optimizer")?;
        self.lpips.validate()?;
        self.gan.validate()?;
        self.discriminator.validate()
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
