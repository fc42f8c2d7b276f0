//! The training loop.
//!
//! A spot check that passes vouches for the steps since the last one, because a faulty kernel stays faulty. So the state
//! after a checked step is verified. Only such states are validated, saved, or kept to roll back to.
//!
//! Every rank runs this loop and takes the same turns in it. Only the first has the folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use sconce_models::vision::Autoencoder;
use sconce_runtime::{Error, Result, Runtime};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::images::{Images, training_transform};
use super::rescue::Trust;
use super::skips::{Skips, too_many_unreadable};
use super::{Contents, Observer, Progress, RunSummary};
use crate::checkpoint::{Checkpoint, History, Plan, State, Store};
use crate::config::{Config, worker_count};
use crate::data::{Skipped, TrainingBatches};
use crate::trainer::Snapshot;
use crate::{Ranks, Trainer};

/// A verified state is copied to the host no more often than keeps that under half a percent of the time.
const SNAPSHOT_SPACING: u32 = 200;
/// A moving average is worth a warning if more than this share of it is still the weights that it started from.
const YOUNG_AVERAGE: f64 = 0.25;

pub(super) struct Job<'a> {
    pub(super) config: Config,
    pub(super) steps: u64,
    pub(super) frozen_encoder: bool,
    pub(super) trainer: Trainer,
    pub(super) images: Images,
    /// The fingerprint of the training images' names.
    pub(super) names: String,
    pub(super) contents: Contents,
    /// Since the checkpoint that was resumed from, as far as the fingerprints tell.
    pub(super) val_has_changed: bool,
    pub(super) store: Store,
    pub(super) folder: Option<Folder>,
    pub(super) history: History,
    pub(super) observer: Observer<'a>,
    pub(super) stop: Arc<AtomicBool>,
    pub(super) skips: Skips,
    pub(super) trust: Trust,
    pub(super) verified: Option<Verified>,
    /// The newest step that has a checkpoint, or for which one was attempted.
    pub(super) saved_step: u64,
}

/// A state to roll back to, or to save.
pub(super) struct Verified {
    pub(super) snapshot: Snapshot,
    history: History,
    taken: Instant,
}

impl Verified {
    fn is_old(&self) -> bool {
        self.taken.elapsed() > SNAPSHOT_SPACING * self.snapshot.cost
    }
}

/// What one rank alone knows before a step.
#[derive(Serialize, Deserialize)]
struct News {
    stop: bool,
    snapshot_is_old: bool,
    skipped: Vec<Skipped>,
}

impl Job<'_> {
    pub(super) fn runtime(&self) -> &Runtime {
        self.trainer.model().runtime()
    }

    pub(super) fn ranks(&self) -> &Ranks {
        self.trainer.ranks()
    }

    pub(super) fn notify(&self, message: impl std::fmt::Display) {
        self.ranks().notify(self.runtime(), message);
    }

    fn write(&mut self, action: impl FnOnce(&mut Folder) -> Result<()>) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), action)
    }

    pub(super) fn run(mut self) -> Result<RunSummary> {
        let outcome = self.start().and_then(|()| self.train().map_err(|error| self.rescue(error)));
        // Most wanted when the run has failed, and then the failure is the error to return.
        let report = self.runtime().report();
        let reported = self.write(|folder| folder.write_report(&report));
        let interrupted = outcome?;
        reported?;
        let folder = self.folder.as_ref().filter(|_| !interrupted);
        let model = folder.map(|folder| folder.write_final(|| self.final_model())).transpose()?;
        let History { loss, initial, best, .. } = self.history;
        if initial.zip(best).is_some_and(|(initial, best)| best.loss > initial.loss) {
            self.notify("no validation was as good as the one before the first step: the starting weights are better");
        }
        if !interrupted && self.final_step() != self.steps {
            self.warn_of_young_average(self.final_step());
        }
        let steps = self.trainer.steps_taken();
        Ok(RunSummary {
            steps,
            images: self.images.train.len(),
            val_images: if self.images.val_is_seen { 0 } else { self.images.val.len() },
            loss,
            initial,
            best,
            stopped_early: self.out_of_patience() && steps < self.steps,
            interrupted,
            model,
            runtime: self.runtime().report(),
            skipped: self.skips.into_files(),
        })
    }

    fn out_of_patience(&self) -> bool {
        self.config.train.patience > 0 && self.history.stale >= self.config.train.patience
    }

    fn has_steps_left(&self) -> bool {
        self.trainer.steps_taken() < self.steps && !self.out_of_patience()
    }

    /// All that comes before the first step.
    fn start(&mut self) -> Result<()> {
        let step = self.trainer.steps_taken();
        let report = self.runtime().report();
        let parameters = self.trainer.model().weights().counts().0;
        let images = self.images.train.len();
        (self.observer)(Progress::Started { step, steps: self.steps, parameters, images, runtime: &report });
        self.write(|folder| folder.write_report(&report))?;
        if self.images.val_is_seen && self.config.train.patience > 0 {
            self.notify("there is no validation set, so `train.patience` judges by some of the training images");
        }
        let exported = self.final_step();
        if step == 0 {
            if self.images.val_is_seen {
                self.notify("there is no validation set, so progress is shown on some of the training images");
            }
            self.history.initial = Some(self.validate()?);
        } else {
            self.catch_up_on_validation()?;
        }
        if self.has_steps_left() {
            self.warn_of_young_average(self.steps);
        }
        if self.has_steps_left() || self.final_step() != exported {
            self.write(|folder| folder.retire_final())?;
        } else if self.folder.as_ref().is_some_and(Folder::has_final) {
            let key = if step < self.steps { "train.patience" } else { "train.steps" };
            self.notify(format!(
                "the run has finished after {step} steps, so no setting changes its `final` model. To go on, raise `{key}`"
            ));
        } else if step > self.steps {
            self.notify(format!(
                "the run has taken {step} steps already, which is more than the {} asked for",
                self.steps
            ));
        }
        Ok(())
    }

    /// Returns whether it was interrupted.
    fn train(&mut self) -> Result<bool> {
        let mut batches = self.batches()?;
        self.keep_verified(true)?;
        let validate_every = self.trainer.timeline().interval(self.config.train.validate_every);
        let checkpoint_every = self.trainer.timeline().interval(self.config.train.checkpoint_every);
        let mut first = true;
        while self.has_steps_left() {
            let start = Instant::now();
            let number = self.trainer.steps_taken() + 1;
            let batch = batches.next().ok_or_else(|| Error::failed("the image loader stopped"))??;
            let News { stop: stopping, snapshot_is_old, skipped } = self.pool(News {
                stop: self.stop.load(Ordering::Relaxed),
                snapshot_is_old: self.verified.as_ref().is_none_or(Verified::is_old),
                skipped: batch.skipped,
            })?;
            self.note_skipped(&skipped)?;
            let due = |every: u64| number == self.steps || number.is_multiple_of(every);
            let validating = due(validate_every);
            let saving = due(checkpoint_every) || stopping;
            let checked = std::mem::take(&mut first) || validating || saving || due(self.config.train.check_every);

            let follows_unchecked = matches!(self.trust, Trust::Unchecked { .. });
            self.trust = Trust::Lost;
            let faults = self.runtime().late_faults();
            let step = self.trainer.step(&batch.pixels, checked);
            // The decoder is updated before the discriminator's pass, which may be the one that meets the fault.
            let unchecked_update = !checked && self.trainer.head_weights().is_some();
            // An error here repeats the step's own, which says more.
            let faulted = self.ranks().any(self.runtime().late_faults() > faults);
            if faulted.map_err(|error| step.clone().err().unwrap_or(error))? && (follows_unchecked || unchecked_update)
            {
                self.roll_back()?;
                step?;
                batches = self.batches()?;
                first = true;
                continue;
            }
            let step = step?;
            self.trust = if checked { Trust::Checked } else { Trust::Unchecked { pixels: batch.pixels } };
            self.history.loss = step.loss;
            let images_per_s = self.config.train.batch as f64 / start.elapsed().as_secs_f64();
            (self.observer)(Progress::Stepped { step: &step, images_per_s });

            // The step is logged even if its validation fails, since it will be saved.
            let outcome = validating.then(|| self.validate()).transpose();
            self.history.validation_due = outcome.is_err();
            let validation = outcome.clone().unwrap_or_default();
            let improved = validation.is_some_and(|validation| self.note_validation(validation));
            let logged = self.write(|folder| folder.log_step(&step, images_per_s, validation.as_ref()));
            outcome?;
            logged?;
            let saving = saving || improved || self.out_of_patience();
            if saving || (checked && snapshot_is_old) {
                self.keep_verified(saving)?;
            }
            if saving {
                self.save_verified()?;
            }
            if stopping && number < self.steps {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What the ranks know between them.
    fn pool(&self, news: News) -> Result<News> {
        let all = self.ranks().all(news)?;
        Ok(News {
            stop: all.iter().any(|news| news.stop),
            snapshot_is_old: all.iter().all(|news| news.snapshot_is_old),
            skipped: all.into_iter().flat_map(|news| news.skipped).collect(),
        })
    }

    fn batches(&self) -> Result<TrainingBatches> {
        let Config { data, train, .. } = &self.config;
        let images = self.images.train.clone();
        let transform = training_transform(self.trainer.model().architecture(), data.augment)?;
        let slots = (train.batch, self.ranks().share(train.batch));
        let first = self.trainer.steps_taken();
        let tolerated = (!self.runtime().is_strict()).then(|| data.tolerated(images.len()));
        Ok(TrainingBatches::new(images, transform, train.seed, slots, first, worker_count(data.workers), tolerated))
    }

    /// Lists and announces unreadable training images, and fails once there have been too many.
    fn note_skipped(&mut self, files: &[Skipped]) -> Result<()> {
        let images = self.images.train.len();
        let tolerated = self.config.data.tolerated(images);
        for file in files {
            if self.skips.count_in_training(file) > tolerated {
                return Err(too_many_unreadable("training", images, tolerated, file));
            }
            if self.skips.add(file) {
                self.notify(format!("skipped {}: {}", file.path, file.reason));
            }
        }
        Ok(())
    }

    pub(super) fn copy_state(&self) -> Result<Verified> {
        Ok(Verified { snapshot: self.trainer.snapshot()?, history: self.history.clone(), taken: Instant::now() })
    }

    /// Keeps the present state, which must be checked. A checkpoint holds rank 0's weights and stands for all, so before
    /// one the ranks `compare` theirs.
    fn keep_verified(&mut self, compare: bool) -> Result<()> {
        // Dropped first, so that the host never holds two.
        self.verified = None;
        let verified = self.copy_state()?;
        if compare && let Some(rank) = self.ranks().odd_one_out(|| verified.snapshot.checksum())? {
            self.trust = Trust::Lost;
            let step = verified.snapshot.step;
            return Err(Error::failed(format!("after step {step}, the weights of rank {rank} are not rank 0's")));
        }
        self.verified = Some(verified);
        Ok(())
    }

    fn roll_back(&mut self) -> Result<()> {
        let verified =
            self.verified.as_ref().ok_or_else(|| Error::failed("there is no verified state to go back to"))?;
        let from = self.trainer.steps_taken();
        let to = verified.snapshot.step;
        self.notify(format!(
            "a kernel was found faulty near step {from}, so the run goes back to its verified state after step {to}"
        ));
        self.history = verified.history.clone();
        self.trainer.restore(&verified.snapshot)?;
        self.write(|folder| folder.rewind(to))
    }

    /// Writes a checkpoint of the verified state unless it has one. Rank 0 gets its path.
    pub(super) fn save_verified(&mut self) -> Result<Option<PathBuf>> {
        let unsaved = self.verified.as_ref().filter(|verified| verified.snapshot.step > self.saved_step);
        let Some(Verified { snapshot, history, .. }) = unsaved else { return Ok(None) };
        self.saved_step = snapshot.step;
        let Some(folder) = &self.folder else { return Ok(None) };
        let runtime = self.runtime().report();
        folder.sync()?;
        folder.write_report(&runtime)?;
        let state = State {
            step: snapshot.step,
            architecture: self.trainer.model().architecture().clone(),
            frozen_encoder: self.frozen_encoder,
            config: self.config.clone(),
            data_fingerprint: self.names.clone(),
            contents: Some(self.contents.clone()),
            loss_scale: snapshot.loss_scale,
            discriminator_updates: snapshot.discriminator.as_ref().map(|state| state.updates),
            history: history.clone(),
            plan: Plan {
                micro_batch: self.trainer.micro_batch(),
                threads: rayon::current_num_threads(),
                ranks: self.ranks().size(),
            },
            runtime,
        };
        let path = self.store.save(state, snapshot, &self.trainer)?;
        (self.observer)(Progress::Saved { checkpoint: &path });
        Ok(Some(path))
    }

    fn warn_of_young_average(&self, step: u64) {
        let ema = self.config.optimizer.ema;
        let share = ema.powf(step.saturating_sub(self.history.average_from) as f64);
        if ema > 0.0 && share > YOUNG_AVERAGE {
            self.notify(format!(
                "after step {step}, the moving average is still {:.0}% its initial weights, and it is what is validated \
                 and exported. Lower `optimizer.ema` from {ema}, or take the trained weights with `--no-ema`",
                100.0 * share
            ));
        }
    }

    /// The step whose weights are the result: the last, or with early stopping the best.
    fn final_step(&self) -> u64 {
        let best = self.history.best.filter(|_| self.config.train.patience > 0);
        best.map_or(self.trainer.steps_taken(), |best| best.step)
    }

    fn final_model(&self) -> Result<Autoencoder> {
        if self.final_step() == self.trainer.steps_taken() {
            return self.trainer.averaged_model();
        }
        self.model_of(self.final_step()).map_err(|error| {
            error.advise("It held the best weights. `sconce export` can write a model from another checkpoint")
        })
    }

    /// The model that was validated after `step`, read back from its checkpoint.
    pub(super) fn model_of(&self, step: u64) -> Result<Autoencoder> {
        Checkpoint::open(&self.store.path(step))?.blueprint()?.load(self.runtime())
    }
}
