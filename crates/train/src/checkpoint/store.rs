//! A run's `checkpoints` folder.

use std::fs;
use std::path::{Path, PathBuf};

use sconce_formats::staged::StagedFolder;
use sconce_runtime::{Error, Result};

use super::{Checkpoint, Manifest, State};
use crate::trainer::{Snapshot, Trainer};

/// Where a checkpoint is while it is being written or deleted.
const STAGING: &str = ".partial";

pub(crate) struct Store(PathBuf);

impl Store {
    pub(crate) fn of_run(run: &Path) -> Self {
        Self(run.join("checkpoints"))
    }

    pub(crate) fn path(&self, step: u64) -> PathBuf {
        self.0.join(format!("step-{step:08}"))
    }

    /// The checkpoints, oldest first.
    pub(crate) fn list(&self) -> Vec<(u64, PathBuf)> {
        let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("step-")?.parse().ok();
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut found: Vec<_> = paths.filter_map(|path| Some((step(&path)?, path))).collect();
        found.sort();
        found
    }

    /// The newest whole checkpoint. Damaged ones after it are set aside under another name, and `warn` is told.
    pub(crate) fn newest_whole(&self, warn: impl Fn(String)) -> Result<Option<Checkpoint>> {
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

    /// Writes a checkpoint, and only then deletes those that are neither among the newest nor the best.
    pub(crate) fn save(&self, state: State, snapshot: &Snapshot, trainer: &Trainer) -> Result<PathBuf> {
        let path = self.path(state.step);
        let keep = state.config.train.keep_checkpoints;
        let best = state.history.best.map(|best| best.step);
        let staging = StagedFolder::create(&self.0.join(STAGING))?;
        super::write(staging.path(), state, snapshot, trainer)?;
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
