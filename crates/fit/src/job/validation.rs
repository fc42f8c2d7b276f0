//! A run's validations, and the best of them.

use sconce_runtime::{Error, Result};

use super::{Event, Job};
use crate::checkpoint::Validation;
use crate::settings::LOSS;
use crate::{Scores, Task};

/// The same weights on the same samples keep their loss to within this share, on another device too.
const SAME_LOSS: f64 = 1e-3;

impl<T: Task> Job<'_, T> {
    /// Validates the present weights, and logs the result.
    pub(super) fn validate(&mut self) -> Result<Validation> {
        let model = self.task.model(None)?;
        let Scores { loss, metrics, picture } = self.task.validate(&model)?;
        let validation = Validation { step: self.step, loss, metrics };
        if self.monitored(&validation).is_none() {
            let known: Vec<&str> = validation.figures().map(|(name, _)| name).collect();
            let (monitor, known) = (&self.train.monitor, known.join(", "));
            return Err(Error::input(format!("`train.monitor` is {monitor}, and validation gives only {known}")));
        }
        if let Some(folder) = &mut self.folder {
            let path = folder.log_validation(&validation, picture.as_ref())?;
            (self.observer)(Event::Validated { validation: &validation, picture: path.as_deref() });
        }
        Ok(validation)
    }

    fn monitored(&self, validation: &Validation) -> Option<f64> {
        validation.figures().find(|(name, _)| *name == self.train.monitor).map(|(_, value)| value)
    }

    /// Whether `validation` has a better monitored figure than `other`.
    pub(super) fn beats(&self, validation: &Validation, other: &Validation) -> bool {
        match (self.monitored(validation), self.monitored(other)) {
            (Some(one), Some(other)) if T::MAXIMISED.contains(&&*self.train.monitor) => one > other,
            (Some(one), Some(other)) => one < other,
            _ => false,
        }
    }

    /// Records the monitored figure, and returns whether the run had another.
    pub(super) fn adopt_monitor(&mut self) -> bool {
        let monitor = Some(self.train.monitor.clone()).filter(|name| name != LOSS);
        std::mem::replace(&mut self.history.monitor, monitor.clone()) != monitor
    }

    /// Returns whether it is the best so far.
    pub(super) fn note_validation(&mut self, validation: Validation) -> bool {
        let improved = self.history.best.as_ref().is_none_or(|best| self.beats(&validation, best));
        self.history.latest = Some(validation.clone());
        if improved {
            self.history.best = Some(validation);
            self.history.stale = 0;
        } else {
            self.history.stale += 1;
        }
        improved
    }

    /// On a resume, makes the best validation comparable with those to come, and takes one that the checkpoint lacks.
    pub(super) fn catch_up_on_validation(&mut self, has_changed: bool, has_new_monitor: bool) -> Result<()> {
        let earlier = self.history.best.clone();
        // Fingerprints miss new values of the same size, and not every checkpoint has them. A score misses nothing.
        let rescored = self.rescore_best()?;
        let moved = earlier
            .as_ref()
            .zip(rescored.as_ref())
            .filter(|(was, is)| (was.loss - is.loss).abs() > SAME_LOSS * was.loss.abs());
        let has_new_figures = has_new_monitor
            || earlier
                .as_ref()
                .zip(rescored.as_ref())
                .is_some_and(|(was, is)| !was.metrics.keys().eq(is.metrics.keys()));
        let starts_afresh = has_changed || has_new_figures || moved.is_some();
        if starts_afresh {
            let what = match (has_changed, has_new_figures) {
                (true, _) => format!("the validation {} have", T::SAMPLES),
                (false, true) => "the validation's figures or `train.monitor` have".into(),
                (false, false) => format!("the validation {} or the precision have", T::SAMPLES),
            };
            let outcome = match (&earlier, &rescored) {
                (Some(was), Some(is)) => format!(
                    ", so the best weights so far were scored again, and patience starts afresh: the loss of step {} was \
                     {:.4} and is {:.4}",
                    was.step, was.loss, is.loss
                ),
                (Some(_), None) => ", so the best validation so far is forgotten".into(),
                (None, _) => String::new(),
            };
            self.notify(format!("{what} changed{outcome}"));
            self.history.initial = None;
            let present_is_scored = rescored.as_ref().is_some_and(|best| best.step == self.step);
            self.history.best = rescored;
            self.history.validation_due |= earlier.is_some() && !present_is_scored;
        }
        if std::mem::take(&mut self.history.validation_due) {
            let validation = self.validate()?;
            self.note_validation(validation);
        }
        if starts_afresh {
            self.history.stale = 0;
        }
        Ok(())
    }

    /// The best weights' figures on the present samples, if every rank can still read those weights.
    fn rescore_best(&mut self) -> Result<Option<Validation>> {
        let Some(Validation { step, .. }) = self.history.best else { return Ok(None) };
        let model = self.task.model(Some(&self.store.path(step)));
        if let Err(error) = &model {
            self.task.runtime().notify(format!("the best weights so far cannot be scored again: {error}"));
        }
        if self.ranks.any(model.is_err())? {
            return Ok(None);
        }
        let Scores { loss, metrics, .. } = self.task.validate(&model?)?;
        Ok(Some(Validation { step, loss, metrics }))
    }
}
