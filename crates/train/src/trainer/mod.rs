//! One step: the decoder's update, then any of the discriminator's.
//!
//! An update changes nothing until the guard has accepted its gradients, so the pass before it can always be redone.

mod adversary;
mod augment;
mod batch_memory;
mod objective;
mod pass;
mod set_up;
mod snapshot;
mod step;

use std::ops::Range;

use candle_core::Tensor;
use sconce_fit::settings::Timeline;
use sconce_fit::{LossScale, Optimizer, Ranks, Reducer, Retry};
use sconce_models::vision::{Autoencoder, Keep, Lpips, Noise};
use sconce_runtime::parameters::Gradients;
use sconce_runtime::stream::BatchPlan;
use sconce_runtime::{Error, Precision, Result, Rng};
pub(crate) use set_up::Critics;
pub use step::{DiscriminatorStep, Step};

use self::adversary::Adversary;
use self::objective::{Objective, Outcome};
use self::pass::Pass;
use crate::config::LpipsConfig;
use crate::loss::Loss;

/// A model, its gradients and its optimiser, and the networks that judge it.
///
/// ```
/// use sconce_models::source::Hub;
/// use sconce_train::{Trainer, config::Config};
///
/// let mut config = Config::from_toml("train = { steps = 10, batch = 2 }")?;
/// # let name = "../../tests/fixtures/vision/mae";
/// config.model.from = Some(name.into());
/// let (blueprint, trainable) = config.model.open(&Hub::from_env())?;
/// let model = blueprint.build(&sconce_runtime::Runtime::options().open()?, trainable, 0)?;
/// let two_grey_images = vec![128; 2 * model.image_size().pow(2) * 3];
/// let mut trainer = Trainer::new(model, &config, 2)?;
/// assert_eq!(trainer.step(&two_grey_images, true)?.step, 1);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
pub struct Trainer {
    model: Autoencoder,
    gradients: Gradients,
    optimizer: Optimizer,
    loss: Option<Box<dyn Loss>>,
    lpips: Option<(Lpips, LpipsConfig)>,
    adversary: Option<Adversary>,
    plan: BatchPlan,
    keep: Keep,
    seed: u64,
    step: u64,
    timeline: Timeline,
    loss_scale: LossScale,
    reducer: Reducer,
    /// This rank's part of `train.batch`.
    share: Range<usize>,
}

/// The images of a step, as one pass takes them.
#[derive(Clone, Copy)]
struct Batch<'a> {
    images: &'a Tensor,
    /// The frozen encoder's output, in a step that needs it more than once.
    features: Option<&'a Tensor>,
    noise: &'a [Noise],
    spot_check: bool,
    /// Whether RAE's features get their noise.
    training: bool,
}

impl Trainer {
    /// Trains with `loss` in place of the model's own. LPIPS and the adversarial loss are added to it.
    pub fn set_loss(&mut self, loss: Box<dyn Loss>) {
        self.loss = Some(loss);
    }

    /// The model being trained.
    pub fn model(&self) -> &Autoencoder {
        &self.model
    }

    /// The model to validate or export: with the moving average of the weights, if one is kept.
    ///
    /// It is a copy, which later steps leave alone.
    pub fn averaged_model(&self) -> Result<Autoencoder> {
        self.averaged_view()?.detached()
    }

    /// Like [`Self::averaged_model`] without the copy, so it must be dropped before the next step.
    pub(crate) fn averaged_view(&self) -> Result<Autoencoder> {
        self.optimizer.average.clone().map_or(Ok(self.model.clone()), |average| self.model.with_trained(average))
    }

    /// Steps taken so far.
    pub fn steps_taken(&self) -> u64 {
        self.step
    }

    pub(crate) fn ranks(&self) -> &Ranks {
        self.reducer.ranks()
    }

    pub(crate) fn lpips(&self) -> Option<&Lpips> {
        self.lpips.as_ref().map(|(network, _)| network)
    }

    pub(crate) fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// The most images in one pass.
    pub fn micro_batch(&self) -> usize {
        self.plan.batch()
    }

    /// Takes a step on packed images of the model's size and format. With `spot_check`, its products are checked.
    ///
    /// If [`Runtime::late_faults`](sconce_runtime::Runtime::late_faults) grows, the unchecked steps before this one may
    /// be wrong, and so may this one if it is unchecked and has a discriminator. [`Run`](crate::Run) then rolls back.
    pub fn step(&mut self, pixels: &[u8], spot_check: bool) -> Result<Step> {
        let images = self.upload(pixels).map_err(|error| self.ranks().end(error))?;
        self.step_with(&images, &self.noise(images.dim(0)?), spot_check)
    }

    fn upload(&self, pixels: &[u8]) -> Result<Tensor> {
        let images = self.model.upload(pixels)?;
        match (images.dim(0)?, self.share.len()) {
            (given, share) if given != share && self.ranks().size() > 1 => {
                Err(Error::input(format!("it was given {given} images, and its share of `train.batch` is {share}")))
            }
            _ => Ok(images),
        }
    }

    /// The randomness of this rank's images in the next step.
    pub(crate) fn noise(&self, batch: usize) -> Vec<Noise> {
        let rng = Rng::new(self.seed).named("training noise").fork(self.step);
        (0..batch).map(|index| Noise::Seeded(rng.fork((self.share.start + index) as u64))).collect()
    }

    pub(crate) fn step_with(&mut self, images: &Tensor, noise: &[Noise], spot_check: bool) -> Result<Step> {
        let step = self.step + 1;
        let batch = Batch { images, features: None, noise, spot_check, training: true };
        let features = match self.adversary.as_ref().is_some_and(|adversary| adversary.takes_part_after(self.step)) {
            true => Some(self.until_it_fits(batch, |_, pass| pass.features())?),
            false => None,
        };
        let batch = Batch { features: features.as_ref(), ..batch };
        let Outcome { total, pixel, lpips, gan, scaled_norm } = self.until_it_fits(batch, |trainer, pass| {
            let Self { loss, lpips, adversary, timeline, gradients, .. } = trainer;
            let lpips = lpips.as_ref().filter(|(_, config)| pass.step >= timeline.steps_in(config.start));
            let objective = Objective {
                custom: loss.as_deref(),
                lpips: lpips.map(|(network, config)| (network, config.weight)),
                adversary: adversary.as_ref().filter(|adversary| adversary.counts_after(pass.step)),
                keep: trainer.keep,
            };
            objective.differentiate(pass, gradients)
        })?;
        let scale = self.scale();
        let grad_norm = scaled_norm / scale;
        let lr = self.optimizer.config.rate(step, &self.timeline);
        let gradients = self.gradients.complete()?;
        self.model.update_weights(|weights| self.optimizer.update(weights, gradients, (scale, grad_norm), step, lr))?;

        let mut discriminator = None;
        for update in 0..self.adversary.as_ref().map_or(0, |adversary| adversary.updates_after(self.step)) {
            let judged = self.until_it_fits(Batch { training: false, ..batch }, |trainer, pass| {
                trainer.adversary.as_mut().map(|adversary| adversary.judge(pass, update)).transpose()
            })?;
            let scale = self.scale();
            let ready = self.adversary.as_mut().zip(judged);
            discriminator = ready.map(|(adversary, judged)| adversary.update(judged, scale)).transpose()?;
        }
        self.step = step;
        if self.model.runtime().precision() == Precision::F16 {
            self.loss_scale.count_clean_step();
        }
        let pixel_loss = (self.lpips.is_some() || self.adversary.is_some()).then_some(pixel);
        let (gan_loss, adaptive_weight) = gan.unzip();
        Ok(Step { step, loss: total, lr, grad_norm, pixel_loss, lpips, gan_loss, adaptive_weight, discriminator })
    }

    fn scale(&self) -> f64 {
        if self.model.runtime().precision() == Precision::F16 { self.loss_scale.factor } else { 1.0 }
    }

    /// Runs `work` on every rank, and again with a lower loss scale or smaller micro-batches for as long as that may help.
    fn until_it_fits<T>(&mut self, batch: Batch, mut work: impl FnMut(&mut Self, &Pass) -> Result<T>) -> Result<T> {
        let (model, reducer) = (self.model.clone(), self.reducer.clone());
        loop {
            match reducer.ranks().together(|| self.pass(&model, &reducer, batch).and_then(|pass| work(self, &pass))) {
                Err(error) => {
                    let retry = Retry { loss_scale: &mut self.loss_scale, plan: &mut self.plan, step: self.step + 1 };
                    retry.after(error, reducer.ranks(), model.runtime())?;
                }
                outcome => return outcome,
            }
        }
    }

    fn pass<'a>(&self, model: &'a Autoencoder, reducer: &'a Reducer, batch: Batch) -> Result<Pass<'a>> {
        let (here, loss_scale) = (batch.noise.len(), self.scale());
        // Even parts, so that the last one is not a new and slow shape.
        let each = here.div_ceil(here.div_ceil(self.plan.batch()));
        let part = |(index, noise): (usize, &[Noise])| {
            let input = model.prepare(batch.images.narrow(0, index * each, noise.len())?, noise, batch.training)?;
            let features = batch.features.map(|all| all.narrow(0, index * each, noise.len())).transpose()?;
            let first = self.share.start + index * each;
            Ok((input.with_features(features), first..first + noise.len()))
        };
        Ok(Pass {
            model,
            reducer,
            guard: model.runtime().guard().spot_check_with_rollback(batch.spot_check).loss_scaled(loss_scale > 1.0),
            parts: batch.noise.chunks(each).enumerate().map(part).collect::<Result<_>>()?,
            // Alone, a step may have any number of images.
            batch: if self.ranks().size() > 1 { self.timeline.batch } else { here },
            step: self.step,
            loss_scale,
            seed: self.seed,
        })
    }
}

#[cfg(test)]
mod rank_tests;
#[cfg(test)]
mod recipe_tests;
#[cfg(test)]
mod tests;
