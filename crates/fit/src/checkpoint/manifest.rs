//! The manifest: everything in a checkpoint but its tensors.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use sconce_formats::sha256;
use sconce_formats::staged::StagedFile;
use sconce_runtime::{Error, Report, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::LossScale;

const FORMAT: &str = "sconce-checkpoint";
/// Every release must open every version up to its own. `tests/fixtures/checkpoint-v1` holds it to that.
const VERSION: u64 = 1;
const FILE: &str = "manifest.json";
/// In the format of `sha256sum`.
pub(super) const CHECKSUM: &str = "manifest.sha256";

/// A checkpoint's format, the checksums of its tensors, and its state.
#[derive(Serialize, Deserialize)]
pub struct Manifest<Record> {
    format: String,
    version: u64,
    /// By the name of each file.
    pub sha256: BTreeMap<String, String>,
    /// Where the run stood.
    #[serde(flatten)]
    pub state: State<Record>,
}

/// Where a run stood. The generators and the position in the data follow from its seed and `step`.
#[derive(Serialize, Deserialize)]
pub struct State<Record> {
    /// The steps taken.
    pub step: u64,
    /// What only the task knows.
    #[serde(flatten)]
    pub task: Record,
    /// The loss scale of the next step.
    pub loss_scale: LossScale,
    /// Its losses and validations.
    pub history: History,
    /// The device and the pins.
    pub runtime: Report,
}

/// What a run has seen so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// The latest step's loss.
    pub loss: f64,
    /// The validation before the first step, unless the validation samples have changed since.
    pub initial: Option<Validation>,
    /// The validation with the best monitored figure.
    pub best: Option<Validation>,
    /// That figure, unless it is the loss.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) monitor: Option<String>,
    /// The newest validation after a step. Not every checkpoint of version 1 has it.
    #[serde(default)]
    pub latest: Option<Validation>,
    /// Validations since the best one.
    pub(crate) stale: u64,
    /// Whether the latest step is still to be validated, because that failed or the samples have changed.
    #[serde(default)]
    pub(crate) validation_due: bool,
    /// The step whose weights the moving average started from.
    #[serde(default)]
    pub average_from: u64,
}

/// The figures of one validation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Validation {
    /// The steps taken before it.
    pub step: u64,
    /// The task's loss.
    pub loss: f64,
    /// The task's other figures.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl Validation {
    pub(crate) fn figures(&self) -> impl Iterator<Item = (&str, f64)> {
        let metrics = self.metrics.iter().map(|(name, value)| (name.as_str(), *value));
        [("loss", self.loss)].into_iter().chain(metrics)
    }
}

impl<Record: DeserializeOwned> Manifest<Record> {
    /// The outer error is for a whole manifest from a newer release, and the inner one for damage.
    pub fn read(folder: &Path) -> Result<Result<Self>> {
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
}

impl<Record: Serialize> Manifest<Record> {
    pub(super) fn new(sha256: BTreeMap<String, String>, state: State<Record>) -> Self {
        Self { format: FORMAT.into(), version: VERSION, sha256, state }
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        StagedFile::replace(&folder.join(FILE), |file| writeln!(file, "{:#}", serde_json::to_value(self)?))?;
        let checksum = sha256(folder.join(FILE))?;
        StagedFile::replace(&folder.join(CHECKSUM), |file| writeln!(file, "{checksum}  {FILE}"))
    }
}
