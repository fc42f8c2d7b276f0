//! A run's validations, and the best of them.

use sconce_models::vision::Autoencoder;
use sconce_runtime::Result;

use super::images::spread;
use super::job::Job;
use super::skips::too_many_unreadable;
use super::{Progress, Validation};
use crate::Evaluator;
use crate::data::Image;
use crate::output::sheet;

const SHEET_IMAGES: usize = 8;
/// The same weights on the same images keep their loss to within this share, on another device too.
const SAME_LOSS: f64 = 1e-3;

impl Job<'_> {
    /// Validates the present weights, and logs the result.
    pub(super) fn validate(&mut self) -> Result<Validation> {
        let (validation, pictures) = self.score(&self.trainer.averaged_model()?, self.trainer.steps_taken())?;
        if let Some(folder) = &mut self.folder {
            let path = folder.log_validation(&validation, &sheet(&pictures)?)?;
            (self.observer)(Progress::Validated { validation: &validation, sheet: &path });
        }
        Ok(validation)
    }

    /// The figures of `model`, which had taken `step` steps, and on rank 0 the pictures for its sheet.
    fn score(&mut self, model: &Autoencoder, step: u64) -> Result<(Validation, Vec<Vec<Image>>)> {
        let val = &self.images.val;
        let shown = spread(val.len(), SHEET_IMAGES);
        let mut pictures = Vec::new();
        let mut first_here = true;
        let may_be_shown = |index| std::mem::take(&mut first_here) || shown.contains(&index);
        // The masks are the same at every validation, so that its losses can be compared.
        let evaluation = Evaluator::new(model)
            .seed(self.config.train.seed)
            .workers(self.config.data.workers)
            .ranks(self.ranks())
            .for_some(val, may_be_shown, |image| {
                if pictures.is_empty() || shown.contains(&image.index) {
                    pictures.push(image.pictures());
                }
                Ok(())
            })
            .map_err(|error| error.within("validation"))?;
        let tolerated = self.config.data.tolerated(val.len());
        // Stand-ins count against the training images' limit, when training meets them.
        if evaluation.skipped.len() > tolerated && !self.images.val_is_seen {
            return Err(too_many_unreadable("validation", val.len(), tolerated, &evaluation.skipped[0]));
        }
        for file in &evaluation.skipped {
            self.skips.add(file);
        }
        Ok((Validation { step, loss: evaluation.loss, psnr: evaluation.psnr, ssim: evaluation.ssim }, pictures))
    }

    /// Returns whether it is the best so far.
    pub(super) fn note_validation(&mut self, validation: Validation) -> bool {
        let improved = self.history.best.is_none_or(|best| validation.loss < best.loss);
        if improved {
            self.history.best = Some(validation);
            self.history.stale = 0;
        } else {
            self.history.stale += 1;
        }
        improved
    }

    /// On a resume, makes the best validation comparable with those to come, and takes one that the checkpoint lacks.
    pub(super) fn catch_up_on_validation(&mut self) -> Result<()> {
        let earlier = self.history.best;
        // Fingerprints miss new pixels of the same size, and not every checkpoint has them. A score misses nothing.
        let rescored = self.rescore_best()?;
        let moved = earlier.zip(rescored).filter(|(was, is)| (was.loss - is.loss).abs() > SAME_LOSS * was.loss);
        let starts_afresh = self.val_has_changed || moved.is_some();
        if starts_afresh {
            let what = if self.val_has_changed { "images have" } else { "images or the precision have" };
            let outcome = match (earlier, rescored) {
                (Some(was), Some(is)) => format!(
                    ", so the best weights so far were scored again, and patience starts afresh: the loss of step {} was \
                     {:.4} and is {:.4}",
                    was.step, was.loss, is.loss
                ),
                (Some(_), None) => ", so the best validation so far is forgotten".into(),
                (None, _) => String::new(),
            };
            self.notify(format!("the validation {what} changed{outcome}"));
            self.history.initial = None;
            self.history.best = rescored;
            let present_is_scored = rescored.is_some_and(|best| best.step == self.trainer.steps_taken());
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

    /// The best weights' figures on the present images, if every rank can still read those weights.
    fn rescore_best(&mut self) -> Result<Option<Validation>> {
        let Some(Validation { step, .. }) = self.history.best else { return Ok(None) };
        let model = self.model_of(step);
        if let Err(error) = &model {
            self.runtime().notify(format!("the best weights so far cannot be scored again: {error}"));
        }
        if self.ranks().any(model.is_err())? {
            return Ok(None);
        }
        let (validation, _) = self.score(&model?, step)?;
        Ok(Some(validation))
    }
}
