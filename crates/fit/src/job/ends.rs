//! What comes before a job's first step, and after its last.

use std::path::Path;

use sconce_runtime::Result;

use super::{Job, Outcome};
use crate::{Folder, Task};

/// A moving average is worth a warning if more than this share of it is still the weights that it started from.
const YOUNG_AVERAGE: f64 = 0.25;

impl<T: Task> Job<'_, T> {
    pub(super) fn start(&mut self, validation_has_changed: bool) -> Result<()> {
        self.write_report()?;
        let step = self.step;
        let steps = self.timeline.steps;
        let exported = self.final_step();
        let has_new_monitor = self.adopt_monitor();
        if step == 0 {
            self.history.initial = Some(self.validate()?);
        } else {
            self.catch_up_on_validation(validation_has_changed, has_new_monitor)?;
        }
        if self.has_steps_left() {
            self.warn_of_young_average(steps);
        }
        if self.has_steps_left() || self.final_step() != exported {
            self.write(|folder| folder.retire_final())?;
        } else if self.folder.as_ref().is_some_and(Folder::has_final) {
            let key = if step < steps { "train.patience" } else { "train.steps" };
            self.notify(format!(
                "the run has finished after {step} steps, so no setting changes its `final` model. To go on, raise `{key}`"
            ));
        } else if step > steps {
            self.notify(format!("the run has taken {step} steps already, which is more than the {steps} asked for"));
        }
        Ok(())
    }

    pub(super) fn finish(self, interrupted: bool) -> Result<Outcome> {
        let model = match &self.folder {
            Some(folder) if !interrupted => Some(folder.write_final(|path| self.export(path))?),
            _ => None,
        };
        if let (Some(initial), Some(best)) = (&self.history.initial, &self.history.best)
            && self.beats(initial, best)
        {
            self.notify("no validation was as good as the one before the first step: the starting weights are better");
        }
        if !interrupted && self.final_step() != self.timeline.steps {
            self.warn_of_young_average(self.final_step());
        }
        let stopped_early = self.out_of_patience() && self.step < self.timeline.steps;
        Ok(Outcome {
            steps: self.step,
            final_step: self.final_step(),
            history: self.history,
            stopped_early,
            interrupted,
            model,
        })
    }

    /// The step whose weights are the result: the last, or with early stopping the best.
    fn final_step(&self) -> u64 {
        match &self.history.best {
            Some(best) if self.train.patience > 0 => best.step,
            _ => self.step,
        }
    }

    fn export(&self, path: &Path) -> Result<()> {
        let model = if self.final_step() == self.step {
            self.task.model(None)?
        } else {
            self.task.model(Some(&self.store.path(self.final_step()))).map_err(|error| {
                error.advise("It held the best weights. `sconce export` can write a model from another checkpoint")
            })?
        };
        self.task.export(&model, path)
    }

    fn warn_of_young_average(&self, step: u64) {
        let ema = self.ema;
        let share = ema.powf(step.saturating_sub(self.history.average_from) as f64);
        if ema > 0.0 && share > YOUNG_AVERAGE {
            self.notify(format!(
                "after step {step}, the moving average is still {:.0}% its initial weights, and it is what is validated \
                 and exported. Lower `optimizer.ema` from {ema}, or take the trained weights with `--no-ema`",
                100.0 * share
            ));
        }
    }
}
