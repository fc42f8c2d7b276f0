//! The training loop.
//!
//! The state after a step whose spot check passed is verified. Only such states are validated, saved, or kept to roll
//! back to. Every rank runs this loop and takes the same turns in it. Only the first has the folder.

mod ends;
mod rescue;
#[cfg(test)]
mod tests;
mod validation;
mod verified;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use sconce_runtime::Result;
use sconce_runtime::ops::UncheckedSteps;
use sconce_runtime::supervised::Period;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::rescue::Trust;
use self::verified::Verified;
use crate::checkpoint::{History, Store, Validation};
use crate::settings::{Timeline, TrainConfig};
use crate::{Folder, Ranks, StepFigures, Task};

/// How a job runs, and where it starts.
pub struct Options {
    /// The intervals, the patience and the checkpoints to keep.
    pub train: TrainConfig,
    /// The length of the run.
    pub timeline: Timeline,
    /// The decay of the task's moving average, or 0.
    pub ema: f64,
    /// The processes that share the job.
    pub ranks: Ranks,
    /// Where checkpoints go.
    pub store: Store,
    /// The run's folder, on rank 0.
    pub folder: Option<Folder>,
    /// Once it is set, the job takes one more step, saves and returns.
    pub stop: Arc<AtomicBool>,
    /// The steps that the task has taken already.
    pub step: u64,
    /// What those steps saw.
    pub history: History,
    /// Whether the validation samples are known to have changed since.
    pub validation_has_changed: bool,
}

/// What a job tells its observer.
pub enum Event<'a, Step> {
    /// A step was taken.
    Stepped {
        /// Its figures.
        step: &'a Step,
        /// Its speed.
        samples_per_s: f64,
    },
    /// A validation ended. Only rank 0 is told.
    Validated {
        /// Its figures.
        validation: &'a Validation,
        /// The picture that it left.
        picture: Option<&'a Path>,
    },
    /// A checkpoint was written. Only rank 0 is told.
    Saved {
        /// Its folder.
        checkpoint: &'a Path,
    },
}

/// How a job ended.
pub struct Outcome {
    /// The steps taken, those before a resume included.
    pub steps: u64,
    /// The step whose weights are the result: the last, or with early stopping the best.
    pub final_step: u64,
    /// Its losses and validations.
    pub history: History,
    /// Whether validation stopped improving.
    pub stopped_early: bool,
    /// Whether it was asked to stop. It then has a checkpoint to resume from, and no model.
    pub interrupted: bool,
    /// The `final` folder, on rank 0.
    pub model: Option<PathBuf>,
}

/// A task on its way to the end of a run.
pub struct Job<'a, T: Task> {
    task: &'a mut T,
    observer: &'a mut dyn FnMut(Event<T::Step>),
    train: TrainConfig,
    timeline: Timeline,
    ema: f64,
    ranks: Ranks,
    store: Store,
    folder: Option<Folder>,
    stop: Arc<AtomicBool>,
    /// The steps taken.
    step: u64,
    history: History,
    trust: Trust<T::Batch>,
    unchecked: UncheckedSteps,
    verified: Option<Verified>,
    /// The newest step that has a checkpoint, or for which one was attempted.
    saved_step: u64,
}

/// What one rank alone knows before a step.
#[derive(Serialize, Deserialize)]
struct News {
    stop: bool,
    snapshot_is_old: bool,
}

impl<'a, T: Task> Job<'a, T> {
    /// Trains `task` to the end. Before it returns an error, it saves the newest state that it can vouch for.
    pub fn run(task: &'a mut T, options: Options, observer: &'a mut dyn FnMut(Event<T::Step>)) -> Result<Outcome> {
        let Options { train, timeline, ema, ranks, store, folder, stop, step, history, validation_has_changed } =
            options;
        let observer = &mut |event: Event<T::Step>| {
            // It may be writing to a full pipe.
            let _waiting = Period::of_waiting();
            observer(event);
        };
        let mut job = Job {
            task,
            observer,
            train,
            timeline,
            ema,
            ranks,
            store,
            folder,
            stop,
            step,
            history,
            trust: Trust::Checked,
            unchecked: UncheckedSteps::default(),
            verified: None,
            saved_step: step,
        };
        let ending = job.start(validation_has_changed).and_then(|()| job.train().map_err(|error| job.rescue(error)));
        // Most wanted when the run has failed, and then the failure is the error to return.
        let reported = job.write_report();
        let interrupted = ending?;
        reported?;
        job.finish(interrupted)
    }

    /// Returns whether it was interrupted.
    fn train(&mut self) -> Result<bool> {
        self.keep_verified(true)?;
        let validate_every = self.timeline.interval(self.train.validate_every);
        let checkpoint_every = self.timeline.interval(self.train.checkpoint_every);
        let mut is_first = true;
        while self.has_steps_left() {
            let start = Instant::now();
            let computing = Period::of_computing();
            let number = self.step + 1;
            let batch = self.task.next_batch()?;
            let News { stop, snapshot_is_old } = self.pool_news()?;
            let due = |every: u64| number == self.timeline.steps || number.is_multiple_of(every);
            let validating = due(validate_every);
            let saving = due(checkpoint_every) || stop;
            let checked = is_first || validating || saving || due(self.train.check_every);

            let Some(step) = self.step_or_roll_back(batch, checked)? else {
                is_first = true;
                continue;
            };
            is_first = false;
            let samples_per_s = self.train.batch as f64 / start.elapsed().as_secs_f64();
            (self.observer)(Event::Stepped { step: &step, samples_per_s });
            let improved = self.validate_and_log(&step, samples_per_s, validating)?;

            let saving = saving || improved || self.out_of_patience();
            if saving || (checked && snapshot_is_old) {
                self.keep_verified(saving)?;
            }
            // A slow disk is no hang.
            drop(computing);
            if saving {
                self.save_verified()?;
            }
            if stop && number < self.timeline.steps {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `None` says that the job went back to its verified state instead.
    fn step_or_roll_back(&mut self, batch: T::Batch, checked: bool) -> Result<Option<T::Step>> {
        self.trust = Trust::Lost;
        self.unchecked.begin_step(self.task.runtime());
        // Together, so that every rank knows whether its state can still be vouched for.
        let step = self.ranks.together(|| self.task.step(&batch, checked));
        // Counted at once, since a step of several updates may keep the first and meet a fault in the next.
        if !checked {
            self.unchecked.add();
        }
        match self.ranks.any(self.unchecked.need_rollback(self.task.runtime())) {
            // It repeats the step's own error, which says more.
            Err(error) => return Err(step.err().unwrap_or(error)),
            Ok(true) => return self.roll_back().and(step).map(|_| None),
            Ok(false) => {}
        }
        let step = step?;
        self.step += 1;
        self.history.loss = step.loss();
        if checked {
            self.unchecked.clear();
            self.trust = Trust::Checked;
        } else {
            self.trust = Trust::Unchecked(batch);
        }
        Ok(Some(step))
    }

    /// Returns whether a validation was the best so far.
    fn validate_and_log(&mut self, step: &T::Step, samples_per_s: f64, validating: bool) -> Result<bool> {
        // The step is logged even if its validation fails, since it will be saved.
        let outcome = if validating { self.validate().map(Some) } else { Ok(None) };
        self.history.validation_due = outcome.is_err();
        let validation = outcome.clone().unwrap_or_default();
        let improved = validation.clone().is_some_and(|validation| self.note_validation(validation));
        let mut figures = json!(step);
        figures[format!("{}_per_s", T::SAMPLES)] = json!(samples_per_s);
        let number = self.step;
        let logged = self.write(|folder| folder.log_step(number, figures, validation.as_ref()));
        outcome?;
        logged?;
        Ok(improved)
    }

    /// What the ranks know between them.
    fn pool_news(&self) -> Result<News> {
        let all = self.ranks.all(News {
            stop: self.stop.load(Ordering::Relaxed),
            snapshot_is_old: self.verified.as_ref().is_none_or(Verified::is_old),
        })?;
        Ok(News {
            stop: all.iter().any(|news| news.stop),
            snapshot_is_old: all.iter().all(|news| news.snapshot_is_old),
        })
    }

    fn out_of_patience(&self) -> bool {
        self.train.patience > 0 && self.history.stale >= self.train.patience
    }

    fn has_steps_left(&self) -> bool {
        self.step < self.timeline.steps && !self.out_of_patience()
    }

    fn notify(&self, message: impl std::fmt::Display) {
        self.ranks.notify(self.task.runtime(), message);
    }

    fn write(&mut self, action: impl FnOnce(&mut Folder) -> Result<()>) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), action)
    }

    fn write_report(&self) -> Result<()> {
        self.folder.as_ref().map_or(Ok(()), |folder| folder.write_report(&self.task.runtime().report()))
    }
}
