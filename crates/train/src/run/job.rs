//! The training loop.
//!
//! A spot check that passes vouches for the steps since the last one, because a faulty kernel stays faulty. So the state
//! after a checked step is verified. Only such states are validated, saved, or kept to roll back to.
//!
//! Every rank runs this loop and takes the same turns in it. Only the first has the folder.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use sconce_models::vision::Autoencoder;
use sconce_runtime::{Error, Result, Runtime};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::images::{Images, spread, training_transform};
use super::{Observer, Progress, RunSummary, Validation};
use crate::checkpoint::{Checkpoint, History, Plan, State};
use crate::config::{Config, worker_count};
use crate::data::{Skipped, TrainingBatches};
use crate::output::sheet;
use crate::trainer::Snapshot;
use crate::{Evaluator, Ranks, Trainer};

/// A verified state is copied to the host no more often than keeps that under half a percent of the time.
const SNAPSHOT_SPACING: u32 = 200;
const SHEET_IMAGES: usize = 8;

pub(super) struct Job<'a> {
    pub(super) config: Config,
    pub(super) steps: u64,
    pub(super) frozen_encoder: bool,
    pub(super) trainer: Trainer,
    pub(super) images: Images,
    pub(super) folder: Option<Folder>,
    pub(super) history: History,
    pub(super) observer: Observer<'a>,
    pub(super) stop: Arc<AtomicBool>,
    pub(super) skipped: Vec<Skipped>,
}

/// The state to roll back to.
struct Verified {
    snapshot: Snapshot,
    history: History,
    taken: Instant,
}

/// What one rank alone knows before a step.
#[derive(Serialize, Deserialize)]
struct News {
    stop: bool,
    snapshot_is_old: bool,
    skipped: Vec<Skipped>,
}

impl Job<'_> {
    fn runtime(&self) -> &Runtime {
        self.trainer.model().runtime()
    }

    fn ranks(&self) -> &Ranks {
        self.trainer.ranks()
    }

    fn notify(&self, message: impl std::fmt::Display) {
        self.ranks().notify(self.runtime(), message);
    }

    fn write(&mut self, action: impl FnOnce(&mut Folder) -> Result<()>) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), action)
    }

    pub(super) fn run(mut self) -> Result<RunSummary> {
        let outcome = self.train();
        // Most wanted when the run has failed, and then the failure is the error to return.
        let report = self.runtime().report();
        let reported = self.write(|folder| folder.write_report(&report));
        let interrupted = outcome?;
        reported?;
        let folder = self.folder.as_ref().filter(|_| !interrupted);
        let model = folder.map(|folder| folder.write_final(|| self.final_model(folder))).transpose()?;
        let History { loss, initial, best, .. } = self.history;
        if initial.zip(best).is_some_and(|(initial, best)| best.loss > initial.loss) {
            self.notify("no validation was as good as the one before the first step: the starting weights are better");
        }
        let (steps, runtime) = (self.trainer.steps_taken(), self.runtime().report());
        let stopped_early = self.out_of_patience() && steps < self.steps;
        Ok(RunSummary { steps, loss, initial, best, stopped_early, interrupted, model, skipped: self.skipped, runtime })
    }

    fn out_of_patience(&self) -> bool {
        self.config.train.patience > 0 && self.history.stale >= self.config.train.patience
    }

    /// Returns whether it was interrupted.
    fn train(&mut self) -> Result<bool> {
        let (step, report) = (self.trainer.steps_taken(), self.runtime().report());
        let (parameters, images) = (self.trainer.model().weights().counts().0, self.images.train.len());
        (self.observer)(Progress::Started { step, steps: self.steps, parameters, images, runtime: &report });
        self.write(|folder| folder.write_report(&report))?;
        if step < self.steps && !self.out_of_patience() {
            self.write(|folder| folder.retire_final())?;
        }
        let mut batches = self.batches()?;
        if step == 0 {
            if self.images.val_is_seen {
                self.notify("there is no validation set, so progress is shown on some of the training images");
            }
            self.history.initial = Some(self.validate()?);
        }
        let (mut verified, mut unchecked_steps, mut first) = (self.verified()?, 0, true);
        self.require_same_weights(&verified.snapshot)?;
        let [validate_every, checkpoint_every] = [self.config.train.validate_every, self.config.train.checkpoint_every]
            .map(|span| self.trainer.timeline().steps_in(span));
        while self.trainer.steps_taken() < self.steps && !self.out_of_patience() {
            let (start, number) = (Instant::now(), self.trainer.steps_taken() + 1);
            let batch = batches.next().ok_or_else(|| Error::failed("the image loader stopped"))??;
            let News { stop: stopping, snapshot_is_old, skipped } = self.pool(News {
                stop: self.stop.load(Ordering::Relaxed),
                snapshot_is_old: verified.taken.elapsed() > SNAPSHOT_SPACING * verified.snapshot.cost,
                skipped: batch.skipped,
            })?;
            self.note_skipped(skipped, true);
            let (train, due) = (&self.config.train, |every: u64| number == self.steps || number.is_multiple_of(every));
            let (validating, saving) = (due(validate_every), due(checkpoint_every) || stopping);
            let checked = std::mem::take(&mut first) || validating || saving || due(train.check_every);

            let faults = self.runtime().late_faults();
            let step = self.trainer.step(&batch.pixels, checked);
            // The decoder is updated before the discriminator's pass, which may be the one that meets the fault.
            let unchecked_update = !checked && self.trainer.head_weights().is_some();
            // An error here repeats the step's own, which says more.
            let faulted = self.ranks().any(self.runtime().late_faults() > faults);
            if faulted.map_err(|error| step.clone().err().unwrap_or(error))?
                && (unchecked_steps > 0 || unchecked_update)
            {
                self.roll_back(&verified)?;
                step?;
                (batches, unchecked_steps, first) = (self.batches()?, 0, true);
                continue;
            }
            let step = step?;
            unchecked_steps = if checked { 0 } else { unchecked_steps + 1 };
            self.history.loss = step.loss;
            let images_per_s = self.config.train.batch as f64 / start.elapsed().as_secs_f64();
            (self.observer)(Progress::Stepped { step: &step, images_per_s });

            let validation = validating.then(|| self.validate()).transpose()?;
            let improved = validation.is_some_and(|validation| self.note_validation(validation));
            self.write(|folder| folder.log_step(&step, images_per_s, validation.as_ref()))?;
            let saving = saving || improved || self.out_of_patience();
            if saving || (checked && snapshot_is_old) {
                // Dropped first, so that the host never holds two.
                drop(verified);
                verified = self.verified()?;
            }
            if saving {
                self.require_same_weights(&verified.snapshot)?;
                self.save(&verified.snapshot)?;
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

    /// A checkpoint holds rank 0's weights, and stands for all.
    fn require_same_weights(&self, snapshot: &Snapshot) -> Result<()> {
        self.ranks().odd_one_out(|| snapshot.checksum())?.map_or(Ok(()), |rank| {
            Err(Error::failed(format!("after step {}, the weights of rank {rank} are not rank 0's", snapshot.step)))
        })
    }

    fn batches(&self) -> Result<TrainingBatches> {
        let Config { data, train, .. } = &self.config;
        let transform = training_transform(self.trainer.model().architecture(), data.augment)?;
        let (first, workers, strict) =
            (self.trainer.steps_taken(), worker_count(data.workers), self.runtime().is_strict());
        let slots = (train.batch, self.ranks().share(train.batch));
        Ok(TrainingBatches::new(self.images.train.clone(), transform, train.seed, slots, first, workers, strict))
    }

    fn note_skipped(&mut self, files: Vec<Skipped>, announce: bool) {
        for file in files {
            if !self.skipped.iter().any(|known| known.path == file.path) {
                announce.then(|| self.notify(format!("skipped {}: {}", file.path, file.reason)));
                self.skipped.push(file);
            }
        }
    }

    fn verified(&self) -> Result<Verified> {
        Ok(Verified { snapshot: self.trainer.snapshot()?, history: self.history.clone(), taken: Instant::now() })
    }

    fn roll_back(&mut self, verified: &Verified) -> Result<()> {
        let (from, to) = (self.trainer.steps_taken(), verified.snapshot.step);
        self.notify(format!(
            "a kernel was found faulty near step {from}, so the run goes back to its verified state after step {to}"
        ));
        self.history = verified.history.clone();
        self.trainer.restore(&verified.snapshot)?;
        self.write(|folder| folder.rewind(to))
    }

    fn validate(&mut self) -> Result<Validation> {
        let (model, val) = (self.trainer.averaged_model()?, &self.images.val);
        let (shown, mut groups, mut first) = (spread(val.len(), SHEET_IMAGES), Vec::new(), true);
        let (mut first_here, ranks) = (true, self.ranks());
        let may_be_shown = |index| std::mem::take(&mut first_here) || shown.contains(&index);
        // The masks are the same at every validation, so that its losses can be compared.
        let evaluation = Evaluator::new(&model)
            .seed(self.config.train.seed)
            .workers(self.config.data.workers)
            .ranks(ranks)
            .for_some(val, may_be_shown, |image| {
                groups.extend((std::mem::take(&mut first) || shown.contains(&image.index)).then(|| image.pictures()));
                Ok(())
            })?;
        let validation = Validation {
            step: self.trainer.steps_taken(),
            loss: evaluation.loss,
            psnr: evaluation.psnr,
            ssim: evaluation.ssim,
        };
        self.note_skipped(evaluation.skipped, false);
        if let Some(folder) = &mut self.folder {
            let path = folder.log_validation(&validation, &sheet(&groups)?)?;
            (self.observer)(Progress::Validated { validation: &validation, sheet: &path });
        }
        Ok(validation)
    }

    /// Returns whether it is the best so far.
    fn note_validation(&mut self, validation: Validation) -> bool {
        let improved = self.history.best.is_none_or(|best| validation.loss < best.loss);
        (self.history.best, self.history.stale) =
            if improved { (Some(validation), 0) } else { (self.history.best, self.history.stale + 1) };
        improved
    }

    fn save(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (model, runtime) = (self.trainer.model(), self.runtime().report());
        let Some(folder) = &self.folder else { return Ok(()) };
        folder.sync()?;
        folder.write_report(&runtime)?;
        let state = State {
            step: snapshot.step,
            architecture: model.architecture().clone(),
            frozen_encoder: self.frozen_encoder,
            config: self.config.clone(),
            data_fingerprint: self.images.train.fingerprint(),
            loss_scale: snapshot.loss_scale,
            discriminator_updates: snapshot.discriminator.as_ref().map(|state| state.updates),
            history: self.history.clone(),
            plan: Plan {
                micro_batch: self.trainer.micro_batch(),
                threads: rayon::current_num_threads(),
                ranks: self.ranks().size(),
            },
            runtime,
        };
        let path = folder.store.save(state, snapshot, &self.trainer)?;
        (self.observer)(Progress::Saved { checkpoint: &path });
        Ok(())
    }

    /// The last weights, or with early stopping the best ones, read back from their checkpoint.
    fn final_model(&self, folder: &Folder) -> Result<Autoencoder> {
        match self.history.best.filter(|best| self.config.train.patience > 0 && best.step != self.trainer.steps_taken())
        {
            Some(best) => Checkpoint::open(&folder.store.path(best.step))
                .map_err(|error| {
                    error.advise("It held the best weights. `sconce export` can write a model from another checkpoint")
                })?
                .blueprint()?
                .load(self.runtime()),
            None => self.trainer.averaged_model(),
        }
    }
}
