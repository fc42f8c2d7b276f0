//! A run's `checkpoints` folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use sconce_formats::sha256;
use sconce_formats::staged::StagedFolder;
use sconce_runtime::weights::write_safetensors;
use sconce_runtime::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Checkpoint, Manifest, Named, State};
use crate::Ranks;

/// Where a checkpoint is while it is being written or deleted.
const STAGING: &str = ".partial";

/// The checkpoints of one run.
pub struct Store(PathBuf);

impl Store {
    /// Those of the run in the folder `run`.
    pub fn of_run(run: &Path) -> Self {
        Self(run.join("checkpoints"))
    }

    /// The folder of the checkpoint after `step`.
    pub(crate) fn path(&self, step: u64) -> PathBuf {
        self.0.join(format!("step-{step:08}"))
    }

    /// The checkpoints, oldest first.
    pub fn list(&self) -> Vec<(u64, PathBuf)> {
        let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("step-")?.parse().ok();
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut found: Vec<_> = paths.filter_map(|path| Some((step(&path)?, path))).collect();
        found.sort();
        found
    }

    /// The newest whole checkpoint. Damaged ones after it are set aside under another name, and `warn` is told.
    fn newest_whole<Record: DeserializeOwned>(&self, warn: impl Fn(String)) -> Result<Option<Checkpoint<Record>>> {
        let mut damaged = Vec::new();
        for (_, path) in self.list().into_iter().rev() {
            match Manifest::read(&path)?.and_then(|manifest| Checkpoint::verify(&path, manifest)) {
                Err(damage) => damaged.push((path, damage)),
                Ok(checkpoint) => {
                    for (path, damage) in damaged {
                        let aside = (0..)
                            .map(|copy| path.with_extension(format!("damaged{}", "-again".repeat(copy))))
                            .find(|aside| !aside.exists());
                        fs::rename(&path, aside.unwrap_or_default()).map_err(|cause| Error::writing(&path, cause))?;
                        warn(format!("{damage}. Going back to {}", checkpoint.path.display()));
                    }
                    return Ok(Some(checkpoint));
                }
            }
        }
        damaged
            .into_iter()
            .next()
            .map_or(Ok(None), |(_, damage)| Err(damage.advise("The run has no whole checkpoint to resume from")))
    }

    /// The checkpoint that all `ranks` resume from. Rank 0 chooses it, since that may set damaged ones aside.
    pub fn resume_point<Record: DeserializeOwned>(
        &self,
        ranks: &Ranks,
        warn: impl Fn(String),
    ) -> Result<Option<Checkpoint<Record>>> {
        let found = if ranks.is_first() { self.newest_whole(warn)? } else { None };
        match (ranks.first(found.as_ref().map(|checkpoint| checkpoint.state.step))?, found) {
            (Some(step), None) => Checkpoint::open(&self.path(step))
                .map(Some)
                .map_err(|error| error.advise("To resume, every rank must be able to read the run's folder")),
            (_, found) => Ok(found),
        }
    }

    /// Writes a checkpoint, and only then deletes those that are neither among the `keep` newest nor the best.
    pub(crate) fn save(&self, state: State<impl Serialize>, files: [(&str, Named); 2], keep: usize) -> Result<PathBuf> {
        let path = self.path(state.step);
        let best = state.history.best.as_ref().map(|best| best.step);
        let staging = StagedFolder::create(&self.0.join(STAGING))?;
        let mut checksums = BTreeMap::new();
        for (name, tensors) in files {
            let file = staging.path().join(name);
            write_safetensors(&file, &tensors, &[("saved_on", &state.runtime.device.to_string())])?;
            checksums.insert(name.to_string(), sha256(&file)?);
        }
        Manifest::new(checksums, state).write(staging.path())?;
        staging.publish(&path)?;
        for (_, old) in self.list().into_iter().rev().skip(keep).filter(|(step, _)| Some(*step) != best) {
            // Renamed first, so that a kill cannot leave half of one under a checkpoint's name.
            let doomed = StagedFolder::create(&self.0.join(STAGING))?;
            fs::rename(&old, doomed.path())
                .and_then(|()| fs::remove_dir_all(doomed.path()))
                .map_err(|cause| Error::writing(&old, cause))?;
        }
        Ok(path)
    }
}
