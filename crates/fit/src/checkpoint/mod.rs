//! Training checkpoints.
//!
//! A checkpoint is a folder of two safetensors files and a manifest with their checksums. It is written under a hidden
//! name and renamed once it is on the disk.

mod manifest;
mod store;
mod tensors;

use std::path::{Path, PathBuf};

pub use manifest::{History, Manifest, State, Validation};
use sconce_formats::sha256;
use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
pub use store::Store;
pub use tensors::Named;

/// The file of all that is needed to run the model.
pub const WEIGHTS: &str = "model.safetensors";
/// The file of what only training needs.
pub const OPTIMIZER: &str = "optimizer.safetensors";

/// What a task puts into a checkpoint.
pub struct Contents<Record> {
    /// For the manifest.
    pub record: Record,
    /// For [`WEIGHTS`].
    pub weights: Named,
    /// For [`OPTIMIZER`].
    pub optimizer: Named,
}

/// Whether `path` is a checkpoint's folder, whole or not.
pub fn is_checkpoint(path: &Path) -> bool {
    path.join(manifest::CHECKSUM).exists() || path.join(OPTIMIZER).exists()
}

/// A checkpoint whose files match their checksums.
pub struct Checkpoint<Record> {
    /// Its folder.
    pub path: PathBuf,
    /// Where its run stood.
    pub state: State<Record>,
}

impl<Record: DeserializeOwned> Checkpoint<Record> {
    /// Reads the manifest, and checks every file against it.
    pub fn open(path: &Path) -> Result<Self> {
        Self::verify(path, Manifest::read(path)??)
    }

    fn verify(path: &Path, manifest: Manifest<Record>) -> Result<Self> {
        for name in [WEIGHTS, OPTIMIZER] {
            if manifest.sha256.get(name) != Some(&sha256(path.join(name))?) {
                return Err(Error::reading(&path.join(name), "it is damaged: its checksum is not the manifest's"));
            }
        }
        Ok(Self { path: path.into(), state: manifest.state })
    }
}
