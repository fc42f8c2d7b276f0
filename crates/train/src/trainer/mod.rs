//! One optimiser step. Nothing changes until the guard has accepted the gradients, so any step can be redone.

use std::ops::Range;
use std::time::{Duration, Instant};

use candle_core::Tensor;
use sconce_models::vision::{Autoencoder, Gradients, Input, Keep, Noise};
use sconce_runtime::stream::{BatchPlan, Bound};
use sconce_runtime::{Error, ErrorKind, Precision, Result, Rng};
use serde::Serialize;

use crate::config::Config;
use crate::loss::{Loss, differentiate};
use crate::optimizer::{LossScale, Optimizer, learning_rate};
use crate::ranks::{Ranks, Reducer};

/// What one step did.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub step: u64,
    /// The mean loss of its images, before the update.
    pub loss: f64,
    /// The learning rate.
    pub lr: f64,
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
}

/// Everything that training changes, on the host.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) step: u64,
    pub(crate) loss_scale: LossScale,
    pub(crate) weights: Tensor,
    pub(crate) moments: [Tensor; 2],
    pub(crate) average: Option<Tensor>,
    /// How long it took to make.
    pub(crate) cost: Duration,
}

impl Snapshot {
    /// Of the weights' bits.
    pub(crate) fn checksum(&self) -> Result<u32> {
        const PIECE: usize = 1 << 20;
        let (mut hasher, len) = (crc32fast::Hasher::new(), self.weights.elem_count());
        for start in (0..len).step_by(PIECE) {
            let values = self.weights.narrow(0, start, PIECE.min(len - start))?.to_vec1::<f32>()?;
            hasher.update(values.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened());
        }
        Ok(hasher.finalize())
    }
}

/// A model, its gradients and its optimiser.
pub struct Trainer {
    model: Autoencoder,
    gradients: Gradients,
    optimizer: Optimizer,
    loss: Option<Box<dyn Loss>>,
    plan: BatchPlan,
    keep: Keep,
    seed: u64,
    step: u64,
    steps: u64,
    loss_scale: LossScale,
    reducer: Reducer,
    /// `train.batch`, and this rank's part of it.
    batch: usize,
    share: Range<usize>,
}

impl Trainer {
    /// Prepares to train `model` in place for `steps` steps, with the `train` and `optimizer` tables of `config`.
    pub fn new(model: Autoencoder, config: &Config, steps: u64) -> Result<Self> {
        Self::on_ranks(model, config, steps, &Ranks::default())
    }

    /// Like [`Self::new`], as one of `ranks`. Each starts from the same weights, on a runtime from
    /// [`Ranks::open_runtime`], and gives [`Self::step`] its [share](Ranks::share) of `train.batch`.
    pub fn on_ranks(model: Autoencoder, config: &Config, steps: u64, ranks: &Ranks) -> Result<Self> {
        ranks.together(|| Self::set_up(model, config, steps, ranks))
    }

    fn set_up(model: Autoencoder, config: &Config, steps: u64, ranks: &Ranks) -> Result<Self> {
        config.validate()?;
        if config.train.batch < ranks.size() {
            let (batch, size) = (config.train.batch, ranks.size());
            return Err(Error::input(format!(
                "`train.batch` is {batch}, which leaves some of the {size} ranks no image"
            )));
        }
        if model.weights().trained().elem_count() == 0 {
            return Err(Error::input(
                "the model was loaded for inference: make it with `Blueprint::build` to train it",
            ));
        }
        // First, so that the memory that the engine takes is not planned for images.
        let reducer = Reducer::new(ranks, model.runtime())?;
        let (gradients, optimizer) =
            (Gradients::new(model.weights())?, Optimizer::new(&config.optimizer, model.weights())?);
        let (train, runtime) = (&config.train, model.runtime());
        let keep = if train.recompute { Keep::Inputs } else { Keep::Activations };
        let wanted = train.micro_batch.unwrap_or(train.batch).min(train.batch.div_ceil(ranks.size()));
        let (footprint, limits) = (model.footprint(keep), ranks.limits(runtime)?);
        let plan = BatchPlan::new(Some(wanted), &footprint, &limits)?;
        if !matches!(plan.bound_by(), Bound::Request { .. }) {
            runtime.notify(format!(
                "gradients are accumulated over micro-batches of {}: {}",
                plan.batch(),
                plan.bound_by()
            ));
        }
        // The same on every rank, so that all shrink it alike and give up alike.
        let plan = BatchPlan::new(Some(ranks.least(plan.batch())?), &footprint, &limits)?;
        Ok(Self {
            model,
            gradients,
            optimizer,
            loss: None,
            plan,
            keep,
            seed: train.seed,
            step: 0,
            steps,
            loss_scale: LossScale::INITIAL,
            reducer,
            batch: train.batch,
            share: ranks.share(train.batch),
        })
    }

    /// Trains with `loss` in place of the model's own.
    pub fn set_loss(&mut self, loss: Box<dyn Loss>) {
        self.loss = Some(loss);
    }

    /// The model being trained.
    pub fn model(&self) -> &Autoencoder {
        &self.model
    }

    /// The model to validate or export: with the moving average of the weights, if one is kept.
    pub fn averaged_model(&self) -> Result<Autoencoder> {
        self.optimizer.average.clone().map_or(Ok(self.model.clone()), |average| self.model.with_trained(average))
    }

    /// Steps taken so far.
    pub fn steps_taken(&self) -> u64 {
        self.step
    }

    pub(crate) fn ranks(&self) -> &Ranks {
        self.reducer.ranks()
    }

    /// The most images in one pass.
    pub fn micro_batch(&self) -> usize {
        self.plan.batch()
    }

    /// Takes a step on packed RGB images of the model's size. With `spot_check`, its products are checked.
    ///
    /// If [`Runtime::late_faults`](sconce_runtime::Runtime::late_faults) grows, this step is right but the unchecked
    /// ones before it may not be. [`Run`](crate::Run) then rolls back.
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

    /// The images of a step on all ranks, when this one has `here`. Alone, a step may have any number.
    fn global_batch(&self, here: usize) -> usize {
        if self.ranks().size() > 1 { self.batch } else { here }
    }

    /// The randomness of this rank's images in the next step.
    pub(crate) fn noise(&self, batch: usize) -> Vec<Noise> {
        let rng = Rng::new(self.seed).named("training noise").fork(self.step);
        (0..batch).map(|index| Noise::Seeded(rng.fork((self.share.start + index) as u64))).collect()
    }

    pub(crate) fn step_with(&mut self, images: &Tensor, noise: &[Noise], spot_check: bool) -> Result<Step> {
        let ranks = self.ranks().clone();
        let (loss, scaled_norm) = loop {
            match ranks.together(|| self.accumulate(images, noise, spot_check)) {
                Ok(result) => break result,
                Err(error) if error.kind() == ErrorKind::GradientOverflow => self.loss_scale.shrink(),
                Err(error) if self.plan.shrink(&error) => {
                    let notice = format!("trying micro-batches of {} after: {error}", self.plan.batch());
                    ranks.notify(self.model.runtime(), notice);
                }
                Err(error) if error.kind() == ErrorKind::NonFinite => {
                    return Err(error
                        .within(format!("training diverged at step {}", self.step + 1))
                        .advise("Lower `optimizer.lr`, or set `optimizer.clip`"));
                }
                Err(error) => return Err(error),
            }
        };
        let (scale, step) = (self.scale(), self.step + 1);
        let (grad_norm, lr) = (scaled_norm / scale, learning_rate(&self.optimizer.config, step, self.steps));
        self.optimizer.update(self.model.weights(), self.gradients.complete()?, (scale, grad_norm), step, lr)?;
        self.step = step;
        if self.model.runtime().precision() == Precision::F16 {
            self.loss_scale.count_clean_step();
        }
        Ok(Step { step, loss, lr, grad_norm })
    }

    fn scale(&self) -> f64 {
        if self.model.runtime().precision() == Precision::F16 { self.loss_scale.factor } else { 1.0 }
    }

    /// Fills the gradients, and returns the loss and their norm, all over every rank's images.
    fn accumulate(&mut self, images: &Tensor, noise: &[Noise], spot_check: bool) -> Result<(f64, f64)> {
        let (batch, scale, model) = (self.global_batch(noise.len()), self.scale(), &self.model);
        // Even parts, so that the last one is not a new and slow shape.
        let each = noise.len().div_ceil(noise.len().div_ceil(self.plan.batch()));
        let prepare = |(index, noise): (usize, &[Noise])| {
            model.prepare(images.narrow(0, index * each, noise.len())?, noise, true)
        };
        let inputs: Vec<Input> = noise.chunks(each).enumerate().map(prepare).collect::<Result<_>>()?;
        let guard = model.runtime().guard().spot_check(spot_check).loss_scaled(scale > 1.0);
        let (mut loss, norm) = self.reducer.backward(guard, &mut self.gradients, |gradients| {
            let mut losses = Vec::new();
            for input in &inputs {
                let share = input.batch() as f64 / batch as f64;
                let (prediction, tape) = model.forward(input, self.keep)?;
                let (loss, gradient) = match &self.loss {
                    Some(loss) => differentiate(&**loss, model, input, &prediction, scale * share)?,
                    None => model.loss_and_gradient(input, &prediction, scale / batch as f64)?,
                };
                drop(prediction);
                losses.push((loss, share));
                if losses.len() == inputs.len() {
                    gradients.begin_last_pass();
                }
                model.backward(input, tape, &gradient, gradients)?;
            }
            let (site, mut loss) = (model.weights().site(), 0.0);
            for (values, share) in losses {
                loss += share * site.download(&values)?.into_iter().map(f64::from).sum::<f64>()
                    / values.elem_count() as f64;
            }
            match loss.is_finite() {
                true => Ok([loss]),
                false => Err(Error::new(ErrorKind::NonFinite, format!("the loss is {loss}"))),
            }
        })?;
        self.ranks().sum(&mut loss).map(|()| (loss[0], norm))
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let (start, site) = (Instant::now(), self.model.weights().site());
        let fetch = |flat: &Tensor| if flat.device().is_cpu() { Ok(flat.copy()?) } else { site.to_host(flat) };
        Ok(Snapshot {
            step: self.step,
            loss_scale: self.loss_scale,
            weights: fetch(self.model.weights().trained())?,
            moments: [fetch(&self.optimizer.moments[0])?, fetch(&self.optimizer.moments[1])?],
            average: self.optimizer.average.as_ref().map(fetch).transpose()?,
            cost: start.elapsed(),
        })
    }

    pub(crate) fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        let weights = self.model.weights();
        let put = |host: &Tensor, flat: &Tensor| weights.site().overwrite_from_host(host, flat);
        put(&snapshot.weights, weights.trained())?;
        weights.trained_copy().map_or(Ok(()), |copy| weights.site().copy(weights.trained(), copy))?;
        snapshot.moments.iter().zip(&self.optimizer.moments).try_for_each(|(host, flat)| put(host, flat))?;
        // An average that the run did not have before starts at the weights.
        self.optimizer
            .average
            .iter()
            .try_for_each(|flat| put(snapshot.average.as_ref().unwrap_or(&snapshot.weights), flat))?;
        (self.step, self.loss_scale) = (snapshot.step, snapshot.loss_scale);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
