//! A whole training job in a folder.

mod images;
mod progress;
mod resume;
mod set_up;
mod skips;
mod task;
mod validation;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sconce_fit::checkpoint::Store;
use sconce_fit::{Folder, Job, Task};
use sconce_models::source::Hub;
use sconce_runtime::{Result, Runtime, RuntimeOptions};

pub(crate) use self::images::Images;
pub use self::progress::{Progress, RunSummary, Validation};
pub(crate) use self::resume::Fingerprints;
pub(crate) use self::skips::too_many_unreadable;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::data::Dataset;
use crate::{Loss, Ranks};

type Observer<'a> = Box<dyn FnMut(Progress) + 'a>;

/// A training job.
///
/// ```
/// use sconce_train::{Run, config::Config};
///
/// # let (model, images) = ("../../tests/fixtures/vision/mae", "../../tests/fixtures/vision/images");
/// # let folder = tempfile::tempdir()?;
/// let mut config = Config::from_toml("train = { steps = 3, batch = 2 }")?;
/// (config.model.from, config.data.train) = (Some(model.into()), Some(images.into()));
/// let summary = Run::new(config, folder.path()).on_progress(|progress| println!("{progress:?}")).train()?;
/// assert_eq!((summary.steps, summary.model), (3, Some(folder.path().join("final"))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Run<'a> {
    config: Config,
    out: PathBuf,
    resume: bool,
    options: RuntimeOptions,
    hub: Hub,
    default_images: Option<Dataset>,
    loss: Option<Box<dyn Loss>>,
    observer: Observer<'a>,
    stop: Arc<AtomicBool>,
    ranks: Option<Ranks>,
}

impl<'a> Run<'a> {
    /// A run that writes to the folder `out`.
    pub fn new(config: Config, out: impl Into<PathBuf>) -> Self {
        let (options, hub, observer) = (Runtime::options(), Hub::from_env(), Box::new(|_: Progress| ()));
        Self {
            config,
            out: out.into(),
            resume: false,
            options,
            hub,
            default_images: None,
            loss: None,
            observer,
            stop: Arc::default(),
            ranks: None,
        }
    }

    /// The config that the run in `folder` was last started with, if there is one.
    pub fn saved_config(folder: &Path) -> Result<Option<Config>> {
        let path = folder.join(Folder::CONFIG);
        if path.exists() {
            return Config::from_file(&path).map(Some);
        }
        let newest_whole =
            Store::of_run(folder).list().into_iter().rev().find_map(|(_, path)| Checkpoint::open(&path).ok());
        Ok(newest_whole.map(|checkpoint| checkpoint.state.task.config))
    }

    /// Goes on from the folder's newest whole checkpoint, or from the start if it has none.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// The runtime's settings. The config's type and pins are added to them.
    pub fn runtime(self, options: RuntimeOptions) -> Self {
        Self { options, ..self }
    }

    /// Where models named by a Hub id come from.
    pub fn hub(self, hub: Hub) -> Self {
        Self { hub, ..self }
    }

    /// The images to train on if the config names none.
    pub fn default_images(self, images: Dataset) -> Self {
        Self { default_images: Some(images), ..self }
    }

    /// Trains with `loss` in place of the model's own. Validation still uses the model's own.
    pub fn loss(self, loss: impl Loss + 'static) -> Self {
        Self { loss: Some(Box::new(loss)), ..self }
    }

    /// Calls `observer` as the run goes on.
    pub fn on_progress(self, observer: impl FnMut(Progress) + 'a) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Once `stop` is set, the run takes one more step, which is spot checked, writes a checkpoint and returns.
    pub fn stop_when(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// The processes that share the run. Without this, it joins any that a launcher started, by [`Ranks::for_training`].
    pub fn ranks(self, ranks: &Ranks) -> Self {
        Self { ranks: Some(ranks.clone()), ..self }
    }

    /// Runs to the end. Nothing is written until the data and the model have loaded. Before it returns an error, it
    /// writes a checkpoint of the newest state that it can vouch for.
    pub fn train(mut self) -> Result<RunSummary> {
        let ranks = self.ranks.take().map_or_else(|| Ranks::for_training(&self.config), Ok)?;
        ranks.run(|| self.train_on(&ranks))
    }

    fn train_on(mut self, ranks: &Ranks) -> Result<RunSummary> {
        let mut observer = std::mem::replace(&mut self.observer, Box::new(|_| ()));
        let (mut task, options) = self.set_up(ranks)?;
        let images = task.images.train.len();
        let has_normalised_targets = task.trainer.model().architecture().has_normalised_targets();
        observer(Progress::Started {
            step: options.step,
            steps: options.timeline.steps,
            parameters: task.trainer.model().weights().counts().0,
            images,
            has_normalised_targets,
            runtime: &task.runtime().report(),
        });
        if task.images.val_is_seen && options.train.patience > 0 {
            task.notify("there is no validation set, so `train.patience` judges by some of the training images");
        }
        if task.images.val_is_seen && options.step == 0 {
            task.notify("there is no validation set, so progress is shown on some of the training images");
        }
        let outcome = Job::run(&mut task, options, &mut |event| progress::relay(event, &mut observer))?;
        Ok(RunSummary {
            steps: outcome.steps,
            images,
            val_images: if task.images.val_is_seen { 0 } else { task.images.val.len() },
            loss: outcome.history.loss,
            initial: outcome.history.initial.as_ref().map(Validation::of),
            best: outcome.history.best.as_ref().map(Validation::of),
            monitor: task.config.train.monitor.clone(),
            stopped_early: outcome.stopped_early,
            interrupted: outcome.interrupted,
            model: outcome.model,
            runtime: task.runtime().report(),
            skipped: task.skips.into_files(),
        })
    }
}
