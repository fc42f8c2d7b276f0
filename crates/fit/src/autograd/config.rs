//! The settings of a fit.

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::settings::{OptimizerConfig, TrainConfig};

/// The `[train]` and `[optimizer]` tables. Every key has a default, and an unknown key is an error.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// For how long, and what happens on the way.
    pub train: TrainConfig,
    /// AdamW and its schedule.
    pub optimizer: OptimizerConfig,
}

impl Config {
    /// Reads and checks the text of a TOML file.
    pub fn from_toml(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text).map_err(|cause| Error::input(&cause).with_source(cause))?;
        config.validate()?;
        Ok(config)
    }

    pub(super) fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(Error::failed)
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.train.validate()?;
        if self.train.recompute {
            return Err(Error::input("`train.recompute` is for Sconce's own models").advise("Set `train.micro_batch`"));
        }
        self.optimizer.validate("optimizer")
    }
}
