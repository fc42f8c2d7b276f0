//! The manifest: everything in a checkpoint but its tensors.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use sconce_formats::sha256;
use sconce_models::vision::Architecture;
use sconce_runtime::{Error, Report, Result};
use serde::{Deserialize, Serialize};

use crate::Validation;
use crate::config::Config;
use crate::optimizer::LossScale;
use crate::run::Contents;
use sconce_formats::staged::StagedFile;

const FORMAT: &str = "sconce-checkpoint";
/// Every release must open every version up to its own. `tests/fixtures/checkpoint-v1` holds it to that.
const VERSION: u64 = 1;
const FILE: &str = "manifest.json";
/// In the format of `sha256sum`.
pub(super) const CHECKSUM: &str = "manifest.sha256";

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: String,
    version: u64,
    pub(super) sha256: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(super) state: State,
}

/// Where a run stood. The generators and the position in the data follow from the config's seed and `step`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) step: u64,
    pub(crate) architecture: Architecture,
    pub(crate) frozen_encoder: bool,
    pub(crate) config: Config,
    /// Of the training images' names.
    pub(crate) data_fingerprint: String,
    /// Not every checkpoint of version 1 has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) contents: Option<Contents>,
    pub(crate) loss_scale: LossScale,
    /// If the checkpoint holds a discriminator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) discriminator_updates: Option<u64>,
    pub(crate) history: History,
    pub(crate) plan: Plan,
    /// The device and the pins.
    pub(crate) runtime: Report,
}

/// What a run has seen so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// The latest step's loss.
    pub(crate) loss: f64,
    pub(crate) initial: Option<Validation>,
    pub(crate) best: Option<Validation>,
    /// Validations since the best one.
    pub(crate) stale: u64,
    /// Whether the latest step is still to be validated, because that failed or the images have changed.
    #[serde(default)]
    pub(crate) validation_due: bool,
    /// The step whose weights the moving average started from.
    #[serde(default)]
    pub(crate) average_from: u64,
}

/// The choices that decide the order of sums, and so the last bits of a result.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) micro_batch: usize,
    pub(crate) threads: usize,
    #[serde(default = "one")]
    pub(crate) ranks: usize,
}

fn one() -> usize {
    1
}

impl Manifest {
    pub(super) fn new(sha256: BTreeMap<String, String>, state: State) -> Self {
        Self { format: FORMAT.into(), version: VERSION, sha256, state }
    }

    /// The outer error is for a whole manifest from a newer release, and the inner one for damage.
    pub(super) fn read(folder: &Path) -> Result<Result<Self>> {
        let path = folder.join(FILE);
        let read = |path: &Path| std::fs::read_to_string(path).map_err(|cause| Error::reading(path, cause));
        let whole = || {
            if !read(&folder.join(CHECKSUM))?.starts_with(&sha256(&path)?) {
                return Err(Error::reading(&path, format!("it is damaged: its checksum is not the one in {CHECKSUM}")));
            }
            serde_json::from_str::<serde_json::Value>(&read(&path)?).map_err(|cause| Error::reading(&path, cause))
        };
        let value = match whole() {
            Ok(value) => value,
            Err(damage) => return Ok(Err(damage)),
        };
        if value["format"] != FORMAT || value["version"].as_u64().is_none_or(|version| version > VERSION) {
            let found = format!("its format is {} version {}", value["format"], value["version"]);
            return Err(Error::reading(
                &path,
                format!("{found}, and this release reads up to version {VERSION}. Update Sconce"),
            ));
        }
        Self::deserialize(value).map(Ok).map_err(|cause| Error::reading(&path, cause))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        StagedFile::replace(&folder.join(FILE), |file| writeln!(file, "{:#}", serde_json::to_value(self)?))?;
        let checksum = sha256(folder.join(FILE))?;
        StagedFile::replace(&folder.join(CHECKSUM), |file| writeln!(file, "{checksum}  {FILE}"))
    }
}
