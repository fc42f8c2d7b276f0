//! A run's folder: the lock on it, and what is written there for people to read.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sconce_models::vision::Autoencoder;
use sconce_runtime::{Error, Report, Result};
use serde_json::{Value, json};

use super::Validation;
use crate::Step;
use crate::checkpoint::Store;
use crate::config::Config;
use crate::data::Image;
use crate::output::TensorBoard;
use sconce_formats::staged::StagedFile;

const METRICS: &str = "metrics.jsonl";
const FINAL: &str = "final";
const SHEETS: &str = "sheets";
pub(super) const CONFIG: &str = "run.toml";

/// Whether `folder` holds anything that a new run would overwrite. One that failed before its first step does not.
pub(super) fn holds_run(folder: &Path) -> bool {
    let has_metrics = folder.join(METRICS).metadata().is_ok_and(|file| file.len() > 0);
    has_metrics || folder.join(FINAL).exists() || !Store::of_run(folder).list().is_empty()
}

/// Held for as long as a run writes. The system releases it however the process ends.
pub(super) struct Lock(#[expect(dead_code, reason = "dropping it is what unlocks")] File);

impl Lock {
    pub(super) fn take(folder: &Path) -> Result<Self> {
        let unusable = |cause| Error::input(format!("cannot use {} as a run's folder: {cause}", folder.display()));
        let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock"))).map_err(unusable)?;
        // A run that was just killed may take a moment to go.
        for _ in 0..20 {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(50)),
                Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
            }
        }
        Err(Error::input(format!(
            "another run is writing to {}: wait for it, or choose another folder",
            folder.display()
        )))
    }
}

pub(super) struct Folder {
    path: PathBuf,
    metrics: File,
    board: TensorBoard,
    _lock: Lock,
}

impl Folder {
    /// Opens the folder of a run that stands after `step`.
    pub(super) fn open(path: &Path, lock: Lock, config: &Config, step: u64) -> Result<Self> {
        StagedFile::remove_abandoned(path);
        StagedFile::remove_abandoned(&path.join(SHEETS));
        let text = config.to_toml()?;
        StagedFile::replace(&path.join(CONFIG), |file| file.write_all(text.as_bytes()))?;
        // A run that starts over also validates at step 0 again.
        let (metrics, board) = open_logs(path, step, if step == 0 { 0 } else { step + 1 })?;
        Ok(Self { path: path.into(), metrics, board, _lock: lock })
    }

    /// Forgets the steps after `step`.
    pub(super) fn rewind(&mut self, step: u64) -> Result<()> {
        (self.metrics, self.board) = open_logs(&self.path, step, step + 1)?;
        Ok(())
    }

    pub(super) fn log_step(&mut self, step: &Step, images_per_s: f64, validation: Option<&Validation>) -> Result<()> {
        let mut line = json!(step);
        line["images_per_s"] = json!(images_per_s);
        for (name, value) in line.as_object().into_iter().flatten().filter(|(name, _)| *name != "step") {
            self.board.scalar(&format!("train/{name}"), step.step, value.as_f64().unwrap_or_default())?;
        }
        for (name, value) in validation.into_iter().flat_map(Validation::figures) {
            line[format!("val_{name}")] = json!(value);
        }
        self.metrics
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::writing(&self.path.join(METRICS), cause))?;
        self.board.flush()
    }

    /// Returns the path of the sheet.
    pub(super) fn log_validation(&mut self, validation: &Validation, sheet: &Image) -> Result<PathBuf> {
        for (name, value) in validation.figures() {
            self.board.scalar(&format!("val/{name}"), validation.step, value)?;
        }
        self.board.image("val/reconstructions", validation.step, sheet)?;
        let (folder, name) = (self.path.join(SHEETS), format!("step-{:08}.png", validation.step));
        fs::create_dir_all(&folder).map_err(|cause| Error::writing(&folder, cause))?;
        sheet.save_png(folder.join(&name)).map(|()| folder.join(name))
    }

    /// Puts the metrics on the disk, so that no checkpoint is ever ahead of them.
    pub(super) fn sync(&self) -> Result<()> {
        self.metrics.sync_data().map_err(|cause| Error::writing(&self.path.join(METRICS), cause))
    }

    pub(super) fn write_report(&self, report: &Report) -> Result<()> {
        StagedFile::replace(&self.path.join("runtime.json"), |file| writeln!(file, "{:#}", json!(report)))
    }

    pub(super) fn has_final(&self) -> bool {
        self.path.join(FINAL).exists()
    }

    /// Moves the result of a run that is being extended aside, so that `final` is never out of date.
    pub(super) fn retire_final(&self) -> Result<()> {
        let path = self.path.join(FINAL);
        match (1..).map(|number| self.path.join(format!("{FINAL}-earlier-{number}"))).find(|aside| !aside.exists()) {
            Some(aside) if path.exists() => fs::rename(&path, aside).map_err(|cause| Error::writing(&path, cause)),
            _ => Ok(()),
        }
    }

    pub(super) fn write_final(&self, model: impl FnOnce() -> Result<Autoencoder>) -> Result<PathBuf> {
        let path = self.path.join(FINAL);
        if !path.exists() {
            model()?.export(&path)?;
        }
        Ok(path)
    }
}

/// Opens both logs for appending after `step`, without later lines or one that a kill cut short.
fn open_logs(folder: &Path, step: u64, first_stale: u64) -> Result<(File, TensorBoard)> {
    let path = folder.join(METRICS);
    let open = || {
        let file = File::options().read(true).append(true).create(true).open(&path)?;
        let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            if serde_json::from_slice::<Value>(&line)
                .is_ok_and(|line| line["step"].as_u64().is_some_and(|logged| logged > step))
            {
                break;
            }
            kept += std::mem::take(&mut line).len() as u64;
        }
        file.set_len(kept).map(|()| file)
    };
    let file = open().map_err(|cause| Error::writing(&path, cause))?;
    let events = folder.join("tensorboard");
    Ok((file, TensorBoard::create(&events, events.exists().then_some(first_stale))?))
}
