//! A whole training job in a folder: how it is set up or resumed. The loop is in `job`.

mod folder;
mod images;
mod job;
mod rescue;
mod resume;
mod skips;
mod validation;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sconce_models::source::Hub;
use sconce_models::vision::Trainable;
use sconce_runtime::{Error, Report, Result, Runtime, RuntimeOptions};
use serde::{Deserialize, Serialize};

use self::folder::{Folder, Lock};
use self::images::Images;
use self::job::Job;
use self::rescue::Trust;
pub(crate) use self::resume::Contents;
use self::resume::{adopt, inherit_pins, newest_checkpoint};
use self::skips::Skips;
pub(crate) use self::skips::too_many_unreadable;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::Config;
use crate::data::{Dataset, Skipped};
use crate::trainer::Critics;
use crate::{Loss, Ranks, Step, Trainer};

/// The figures of one validation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// The steps taken before it.
    pub step: u64,
    /// The model's own loss.
    pub loss: f64,
    /// Peak signal-to-noise ratio in dB.
    pub psnr: f64,
    /// Structural similarity.
    pub ssim: f64,
}

impl Validation {
    fn figures(&self) -> [(&'static str, f64); 3] {
        [("loss", self.loss), ("psnr", self.psnr), ("ssim", self.ssim)]
    }
}

/// What a run tells its observer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The model is loaded.
    #[non_exhaustive]
    Started {
        /// The steps already taken.
        step: u64,
        /// All steps.
        steps: u64,
        /// The number of trained parameters.
        parameters: usize,
        /// Training images.
        images: usize,
        /// The device and type.
        runtime: &'a Report,
    },
    /// A step was taken.
    #[non_exhaustive]
    Stepped {
        /// Its figures.
        step: &'a Step,
        /// Its speed.
        images_per_s: f64,
    },
    /// A validation ended. Only rank 0 is told.
    #[non_exhaustive]
    Validated {
        /// Its figures.
        validation: &'a Validation,
        /// The sheet of pictures that it left.
        sheet: &'a Path,
    },
    /// A checkpoint was written. Only rank 0 is told.
    #[non_exhaustive]
    Saved {
        /// Its folder.
        checkpoint: &'a Path,
    },
}

/// How a run ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// The steps taken, those before a resume included.
    pub steps: u64,
    /// The training images, counting any that are unreadable.
    pub images: usize,
    /// The validation images, likewise. It is 0 if progress is shown on training images.
    pub val_images: usize,
    /// The last step's loss.
    pub loss: f64,
    /// The validation before the first step, unless the validation images have changed since.
    pub initial: Option<Validation>,
    /// The validation with the lowest loss.
    pub best: Option<Validation>,
    /// Whether validation stopped improving.
    pub stopped_early: bool,
    /// Whether it was asked to stop. It then has a checkpoint to resume from, and no model.
    pub interrupted: bool,
    /// The `final` folder, on rank 0.
    #[serde(serialize_with = "lossy")]
    pub model: Option<PathBuf>,
    /// Images that could not be read, since the run was last started.
    pub skipped: Vec<Skipped>,
    /// The device, fallbacks and pins.
    pub runtime: Report,
}

fn lossy<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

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
        let path = folder.join(folder::CONFIG);
        if path.exists() {
            return Config::from_file(&path).map(Some);
        }
        let newest_whole =
            Store::of_run(folder).list().into_iter().rev().find_map(|(_, path)| Checkpoint::open(&path).ok());
        Ok(newest_whole.map(|checkpoint| checkpoint.state.config))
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
        ranks.run(|| self.set_up(&ranks)?.run())
    }

    fn set_up(self, ranks: &Ranks) -> Result<Job<'a>> {
        let Self { mut config, out, resume, options, hub, default_images, loss, observer, stop, .. } = self;
        config.validate()?;
        if config.lpips.weight > 0.0 {
            // Before any model is fetched.
            config.lpips.heads()?;
        }
        // For what is true of every rank.
        let notices = if ranks.is_first() { options.clone() } else { Runtime::options() };
        let claim = || {
            let lock = Lock::take(&out)?;
            match !resume && folder::holds_run(&out) {
                true => Err(Error::input(format!(
                    "{} already holds a run: resume it with `--resume`, or choose another folder",
                    out.display()
                ))),
                false => Ok(lock),
            }
        };
        let early_lock = (ranks.is_first() && out.exists()).then(claim).transpose()?;
        let mut images = Images::open(&config.data, default_images)?;
        let mut checkpoint = newest_checkpoint(ranks, &out, &notices)?;
        if let Some(checkpoint) = &checkpoint {
            images = images.as_begun(&config.data, &checkpoint.state.data_fingerprint);
        }
        for note in &images.notes {
            notices.notify(note);
        }
        let names = images.train.fingerprint();
        require_same_run(ranks, &config, &names)?;
        let contents = Contents::of(&images, ranks)?;
        let (blueprint, trainable) = match &mut checkpoint {
            Some(checkpoint) => {
                adopt(checkpoint, &mut config, &notices)?;
                if let Some(change) = contents.training_change(&names, &checkpoint.state) {
                    notices.notify(change);
                }
                let trainable =
                    if checkpoint.state.frozen_encoder { Trainable::Decoder } else { Trainable::Everything };
                (checkpoint.blueprint()?.use_average(false), trainable)
            }
            None if resume && out.join("final").exists() => {
                return Err(Error::input(format!(
                    "the run in {} has finished, and has no checkpoint left to go on from",
                    out.display()
                )));
            }
            None => {
                if resume {
                    notices.notify(format!("{} has no checkpoint, so the run starts at the beginning", out.display()));
                }
                if std::mem::take(&mut config.runtime.forget_pins) {
                    notices.notify("`runtime.forget_pins` has no effect, since there is no checkpoint to resume from");
                }
                config.model.open(&hub)?
            }
        };

        let same_setting = |checkpoint: &&Checkpoint| checkpoint.state.config.runtime.device == config.runtime.device;
        let same_setting = checkpoint.as_ref().filter(same_setting).filter(|_| ranks.size() == 1);
        let device = same_setting.map(|checkpoint| checkpoint.state.runtime.device.to_string());
        let device = device
            .or(config.runtime.device.clone().filter(|device| device != "auto"))
            .or(blueprint.saved_on().map(Into::into));
        let options = device.into_iter().fold(options, RuntimeOptions::saved_on);
        let options = config.runtime.dtype.into_iter().fold(options, RuntimeOptions::precision);
        let runtime = ranks.open_runtime(config.runtime.pin_f32.iter().fold(options, RuntimeOptions::pin_f32))?;
        let model = blueprint.build(&runtime, trainable, config.train.seed)?;

        let (steps, mut planned) = (config.total_steps(images.train.len()), config.clone());
        let plan =
            checkpoint.as_ref().map(|checkpoint| checkpoint.state.plan).filter(|plan| plan.ranks == ranks.size());
        planned.train.micro_batch = config.train.micro_batch.or(plan.map(|plan| plan.micro_batch));
        let mut trainer = Trainer::with_critics(model, &planned, images.train.len(), ranks, Critics::Named(&hub))?;
        runtime.check_pins()?;
        for note in config.idle_settings(&trainer.timeline()) {
            notices.notify(note);
        }
        loss.into_iter().for_each(|loss| trainer.set_loss(loss));
        if let Some(checkpoint) = &checkpoint {
            // It holds for this resume only, so that later pins survive the next one.
            if !std::mem::take(&mut config.runtime.forget_pins) {
                inherit_pins(&runtime, &checkpoint.state.runtime, &notices);
            }
            trainer.restore(&checkpoint.snapshot(&trainer)?)?;
        }
        let open_folder = || Folder::open(&out, early_lock.map_or_else(claim, Ok)?, &config, trainer.steps_taken());
        let folder = ranks.is_first().then(open_folder).transpose()?;
        let val_has_changed = checkpoint.as_ref().is_some_and(|earlier| contents.val_differs_from(&earlier.state));
        Ok(Job {
            config,
            steps,
            frozen_encoder: trainable == Trainable::Decoder,
            saved_step: trainer.steps_taken(),
            trainer,
            images,
            names,
            contents,
            val_has_changed,
            store: Store::of_run(&out),
            folder,
            history: checkpoint.map(|checkpoint| checkpoint.state.history).unwrap_or_default(),
            observer,
            stop,
            skips: Skips::default(),
            trust: Trust::Checked,
            verified: None,
        })
    }
}

/// Ranks may differ in where their files are and in how they compute, and in nothing that defines the run.
fn require_same_run(ranks: &Ranks, config: &Config, names: &str) -> Result<()> {
    let mut shared = Config { runtime: Default::default(), ..config.clone() };
    (shared.data.train, shared.data.val, shared.data.workers) = (None, None, 0);
    (shared.model.from, shared.model.encoder.from, shared.model.latent_statistics) = (None, None, None);
    (shared.lpips.vgg, shared.lpips.heads, shared.discriminator.backbone) = Default::default();
    if let Some(rank) = ranks.odd_one_out(|| shared.to_toml())? {
        return Err(Error::input(format!("the config of rank {rank} is not rank 0's")));
    }
    match ranks.odd_one_out(|| Ok(names.to_owned()))? {
        Some(rank) => Err(Error::input(format!("rank {rank} finds other training images than rank 0"))),
        None => Ok(()),
    }
}
