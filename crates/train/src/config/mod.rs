//! A run's settings, read from TOML. Checkpoints store these types, so their fields only grow.

mod critics;
mod idle;
mod model;
mod parse;
mod rae;

use std::path::PathBuf;
use std::time::Duration;

pub use critics::{DiscriminatorConfig, DiscriminatorLoss, FidConfig, GanConfig, LpipsConfig};
pub use model::{Kind, ModelConfig, PartConfig};
use sconce_fit::RankSettings;
pub use sconce_fit::settings::{OptimizerConfig, Schedule, Span, TrainConfig};
use sconce_fit::settings::{require, require_amount, require_span};
use sconce_runtime::placement::DeviceRequest;
use sconce_runtime::{Precision, Result};
use serde::{Deserialize, Serialize};

const MONITORS: [&str; 5] = ["loss", "psnr", "ssim", "lpips", "fid"];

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
    /// FID in validation.
    #[serde(skip_serializing_if = "FidConfig::is_default")]
    pub fid: FidConfig,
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

impl Config {
    /// Fails on a value that is out of range.
    pub fn validate(&self) -> Result<()> {
        self.train.validate()?;
        let monitor = self.train.monitor.as_str();
        require("train.monitor", monitor, MONITORS.contains(&monitor), "loss, psnr, ssim, lpips or fid")?;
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
        self.optimizer.validate("optimizer")?;
        self.lpips.validate()?;
        self.gan.validate()?;
        self.discriminator.validate()
    }

    pub(crate) fn validates_lpips(&self) -> bool {
        self.lpips.weight > 0.0 || self.train.monitor == "lpips"
    }

    pub(crate) fn validates_fid(&self) -> bool {
        self.fid.validate || self.train.monitor == "fid"
    }

    /// The length of a run on `images` training images.
    pub fn total_steps(&self, images: usize) -> u64 {
        self.train.timeline(images).steps
    }
}

impl RankSettings for Config {
    fn rank_timeout(&self) -> Result<Option<Duration>> {
        self.validate()?;
        Ok(self.runtime.rank_timeout.map(Duration::from_secs_f64))
    }
}

/// `workers`, with 0 meaning one for each core.
pub(crate) fn worker_count(workers: usize) -> usize {
    if workers > 0 { workers } else { std::thread::available_parallelism().map_or(1, usize::from) }
}
