//! Where in a training run a model's weights are from.

use std::fmt;

use sconce_formats::sha256;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};
use serde::Serialize;

use super::source::Source;

/// What a model's files say of the training that its weights were loaded from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Origin {
    /// The optimiser steps behind them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// Which of a run's two sets they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<WeightSet>,
}

/// One of the sets of weights in a training checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum WeightSet {
    /// The moving average.
    Ema,
    /// Those that the optimiser updates.
    Trained,
}

impl fmt::Display for WeightSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ema => "ema",
            Self::Trained => "trained",
        })
    }
}

impl Origin {
    /// Of the decoder in `source`. `step` is given if it is known from outside the file.
    pub(super) fn of(source: &Source, mut step: Option<u64>) -> Result<Self> {
        for key in ["step", "global_step"] {
            if step.is_none() {
                step = source.file().metadata_value(key)?.and_then(|step| step.as_u64());
            }
        }
        Ok(Self { step, weights: source.weight_set() })
    }
}

/// The checkpoint that a run's final model was written from.
#[derive(Clone, Debug)]
pub(super) struct RunCheckpoint {
    file: WeightFile,
    sha256: String,
    /// The set that the final model holds.
    pub(super) exported: WeightSet,
}

impl RunCheckpoint {
    /// `None` unless the decoder in `exported` is that of `file`. Every step changes the last layer, so it tells.
    pub(super) fn matching(exported: &WeightFile, file: WeightFile, sha256: &str) -> Option<Self> {
        let head = exported.tensors().iter().find(|tensor| tensor.name.ends_with("decoder_pred.weight"))?;
        let (set, stored) = match file.bytes("ema.decoder.head.weight") {
            Ok(average) => (WeightSet::Ema, average),
            Err(_) => (WeightSet::Trained, file.bytes("model.decoder.head.weight").ok()?),
        };
        if stored != exported.bytes(&head.name).ok()? {
            return None;
        }
        drop(stored);
        Some(Self { file, sha256: sha256.into(), exported: set })
    }

    /// Checked only here, since most uses of a final model never read it.
    pub(super) fn verified(&self) -> Result<&WeightFile> {
        if sha256(self.file.path())? != self.sha256 {
            return Err(Error::reading(self.file.path(), "it is damaged: its checksum is not the manifest's"));
        }
        Ok(&self.file)
    }
}
