//! A run's folder: the lock on it, and what is written there for people to read.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sconce_formats::staged::StagedFile;
use sconce_runtime::{Error, Report, Result};
use serde_json::{Value, json};

use crate::Picture;
use crate::checkpoint::{Store, Validation};
use crate::tensorboard::TensorBoard;

const METRICS: &str = "metrics.jsonl";
const FINAL: &str = "final";
const SHEETS: &str = "sheets";

/// Held for as long as a run writes. The system releases it however the process ends.
pub struct Lock(#[expect(dead_code, reason = "dropping it is what unlocks")] File);

impl Lock {
    /// Makes the folder if need be, and fails if another run is writing to it.
    pub fn take(folder: &Path) -> Result<Self> {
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

/// A run's folder, open for writing.
pub struct Folder {
    path: PathBuf,
    metrics: File,
    board: TensorBoard,
    _lock: Lock,
}

impl Folder {
    /// The file that holds the config that a run was last started with.
    pub const CONFIG: &str = "run.toml";

    /// Whether `path` holds anything that a new run would overwrite. One that failed before its first step does not.
    pub fn holds_run(path: &Path) -> bool {
        let has_metrics = path.join(METRICS).metadata().is_ok_and(|file| file.len() > 0);
        has_metrics || path.join(FINAL).exists() || !Store::of_run(path).list().is_empty()
    }

    /// Opens the folder of a run that stands after `step`, and stores the text of its `config`.
    pub fn open(path: &Path, lock: Lock, config: &str, step: u64) -> Result<Self> {
        StagedFile::remove_abandoned(path);
        StagedFile::remove_abandoned(&path.join(SHEETS));
        StagedFile::replace(&path.join(Self::CONFIG), |file| file.write_all(config.as_bytes()))?;
        // A run that starts over also validates at step 0 again.
        let (metrics, mut board) = open_logs(path, step, if step == 0 { 0 } else { step + 1 })?;
        board.hyperparameters(&config.parse().map_err(Error::failed)?)?;
        Ok(Self { path: path.into(), metrics, board, _lock: lock })
    }

    /// Forgets the steps after `step`.
    pub(crate) fn rewind(&mut self, step: u64) -> Result<()> {
        (self.metrics, self.board) = open_logs(&self.path, step, step + 1)?;
        Ok(())
    }

    /// `figures` is an object of numbers.
    pub(crate) fn log_step(&mut self, step: u64, figures: Value, validation: Option<&Validation>) -> Result<()> {
        let mut line = figures;
        line["step"] = json!(step);
        for (name, value) in line.as_object().into_iter().flatten().filter(|(name, _)| *name != "step") {
            self.board.scalar(&format!("train/{name}"), step, value.as_f64().unwrap_or_default())?;
        }
        for (name, value) in validation.into_iter().flat_map(Validation::figures) {
            line[format!("val_{name}")] = json!(value);
        }
        self.metrics
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::writing(&self.path.join(METRICS), cause))?;
        self.board.flush()
    }

    /// Returns the path of the picture.
    pub(crate) fn log_validation(
        &mut self,
        validation: &Validation,
        picture: Option<&Picture>,
    ) -> Result<Option<PathBuf>> {
        for (name, value) in validation.figures() {
            self.board.scalar(&format!("val/{name}"), validation.step, value)?;
        }
        let Some(picture) = picture else { return Ok(None) };
        self.board.image(&format!("val/{}", picture.tag), validation.step, picture)?;
        let path = self.path.join(SHEETS).join(format!("step-{:08}.png", validation.step));
        StagedFile::replace(&path, |file| file.write_all(&picture.png))?;
        Ok(Some(path))
    }

    /// Puts the metrics on the disk, so that no checkpoint is ever ahead of them.
    pub(crate) fn sync(&self) -> Result<()> {
        self.metrics.sync_data().map_err(|cause| Error::writing(&self.path.join(METRICS), cause))
    }

    pub(crate) fn write_report(&self, report: &Report) -> Result<()> {
        StagedFile::replace(&self.path.join("runtime.json"), |file| writeln!(file, "{:#}", json!(report)))
    }

    pub(crate) fn has_final(&self) -> bool {
        self.path.join(FINAL).exists()
    }

    /// Moves the result of a run that is being extended aside, so that `final` is never out of date.
    pub(crate) fn retire_final(&self) -> Result<()> {
        let path = self.path.join(FINAL);
        match (1..).map(|number| self.path.join(format!("{FINAL}-earlier-{number}"))).find(|aside| !aside.exists()) {
            Some(aside) if path.exists() => fs::rename(&path, aside).map_err(|cause| Error::writing(&path, cause)),
            _ => Ok(()),
        }
    }

    /// Has `export` fill the `final` folder, unless there is one.
    pub(crate) fn write_final(&self, export: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let path = self.path.join(FINAL);
        if !path.exists() {
            export(&path)?;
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
