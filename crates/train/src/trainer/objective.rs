//! The decoder's side of a step: its loss terms, and the gradient of their sum.
//!
//! The adaptive weight compares the gradients that the terms give the last layer's weight. Each is one product with
//! that layer's input, so no network is gone through twice. It is taken over the global batch before the decoder's
//! backward pass starts, so it depends neither on micro-batches nor on ranks.

use candle_core::Tensor;
use sconce_models::vision::{Input, Keep, Lpips, Prediction, Tape};
use sconce_runtime::ops::{Arithmetic, Sink};
use sconce_runtime::parameters::Gradients;
use sconce_runtime::{Precision, Result};

use super::adversary::Adversary;
use super::pass::{Pass, require_finite};
use crate::loss::{Loss, differentiate};

const NAMES: [&str; 3] = ["loss", "LPIPS loss", "adversarial loss"];

/// The terms that are in use in one step.
pub(super) struct Objective<'a> {
    /// In place of the model's own loss.
    pub(super) custom: Option<&'a dyn Loss>,
    /// With its weight.
    pub(super) lpips: Option<(&'a Lpips, f64)>,
    pub(super) adversary: Option<&'a Adversary>,
    pub(super) keep: Keep,
}

/// What a pass found, over the global batch.
pub(super) struct Outcome {
    pub(super) total: f64,
    pub(super) pixel: f64,
    pub(super) lpips: Option<f64>,
    /// The adversarial loss and its adaptive weight.
    pub(super) gan: Option<(f64, f64)>,
    pub(super) scaled_norm: f64,
}

/// Values that are still on the device: the term that each belongs to, and the factor on its sum.
#[derive(Default)]
struct Tally(Vec<(usize, Tensor, f64)>);

impl Tally {
    /// This rank's part of the mean of each term. It waits for the device.
    fn read(self, pass: &Pass, adversarial: f64) -> Result<[f64; 3]> {
        let mut means = [0.0, 0.0, adversarial];
        for (term, values, share) in self.0 {
            let sum: f64 = pass.model.weights().site().download(&values)?.into_iter().map(f64::from).sum();
            means[term] += share * sum / values.elem_count() as f64;
        }
        require_finite(NAMES, means)
    }
}

impl Objective<'_> {
    /// Fills `gradients` for the whole objective.
    pub(super) fn differentiate(&self, pass: &Pass, gradients: &mut Gradients) -> Result<Outcome> {
        let (mut means, scaled_norm, adaptive) = match self.adversary {
            Some(adversary) => self.with_adversary(pass, adversary, gradients)?,
            None => {
                let (means, norm) = pass.reducer.backward(pass.guard, gradients, |gradients| {
                    let mut tally = Tally::default();
                    backward_in(pass, 0..pass.parts.len(), gradients, |_, input| {
                        let (prediction, tape) = pass.model.forward(input, self.keep)?;
                        Ok((tape, self.likeness(pass, input, &prediction, &mut tally)?))
                    })?;
                    tally.read(pass, 0.0)
                })?;
                (means, norm, 0.0)
            }
        };
        pass.reducer.ranks().sum(&mut means)?;
        let [pixel, lpips, gan] = means;
        let weighted = self.lpips.map_or(0.0, |(_, weight)| weight * lpips)
            + self.adversary.map_or(0.0, |adversary| adversary.gan.weight * adaptive * gan);
        let (lpips, gan) = (self.lpips.map(|_| lpips), self.adversary.map(|_| (gan, adaptive)));
        Ok(Outcome { total: pixel + weighted, pixel, lpips, gan, scaled_norm })
    }

    /// The prediction's gradient from the terms that compare it with the original.
    fn likeness(&self, pass: &Pass, input: &Input, prediction: &Prediction, tally: &mut Tally) -> Result<Tensor> {
        let (model, share) = (pass.model, input.batch() as f64 / pass.batch as f64);
        let each_image = pass.loss_scale / pass.batch as f64;
        let (losses, mut gradient) = match self.custom {
            Some(loss) => differentiate(loss, model, input, prediction, pass.loss_scale * share)?,
            None => model.loss_and_gradient(input, prediction, each_image)?,
        };
        tally.0.push((0, losses, share));
        if let Some((lpips, weight)) = self.lpips {
            let (pictures, originals) = (model.reconstructions(prediction)?, model.originals(input)?);
            let (distances, grad) = lpips.compare(&pictures, &originals, Some(weight * each_image))?;
            tally.0.push((1, distances, share));
            if let Some(grad) = grad {
                gradient = model.weights().site().combine(&gradient, Arithmetic::Add, &grad)?;
            }
        }
        Ok(gradient)
    }

    /// Returns this rank's part of each term, the gradient's norm, and the adaptive weight.
    fn with_adversary(
        &self,
        pass: &Pass,
        adversary: &Adversary,
        gradients: &mut Gradients,
    ) -> Result<([f64; 3], f64, f64)> {
        let model = pass.model;
        let site = model.weights().site().clone();
        // There is room for the activations of one micro-batch, so the others go forward a second time.
        let kept_part = pass.parts.len() - 1;
        let ((means, grads, mut kept), pulls) = pass.reducer.tensors(pass.guard, || {
            let weights = adversary.network.settled_weights()?;
            let pulls = [(); 2].map(|()| site.zeros(model.last_layer_shape(), Precision::F32));
            let pulls = pulls.into_iter().collect::<Result<Vec<_>>>()?;
            let (mut tally, mut adversarial, mut grads, mut kept) = (Tally::default(), 0.0, Vec::new(), None);
            for (index, (input, places)) in pass.parts.iter().enumerate() {
                let (prediction, tape) =
                    model.forward(input, if index == kept_part { self.keep } else { Keep::Nothing })?;
                let likeness = site.cast(&self.likeness(pass, input, &prediction, &mut tally)?, Precision::F32)?;
                let (loss, fooling) =
                    adversary.fool(pass, &weights, &model.reconstructions(&prediction)?, places.clone())?;
                for (grad, pull) in [&likeness, &fooling].into_iter().zip(&pulls) {
                    model.last_layer_gradient(&tape, grad, &Sink { tensor: pull.clone(), accumulate: index > 0 })?;
                }
                adversarial += loss;
                grads.push([likeness, fooling]);
                kept = (index == kept_part).then_some(tape);
            }
            pulls.iter().try_for_each(|pull| model.runtime().require_finite("the last layer's gradient", pull))?;
            Ok(((tally.read(pass, adversarial)?, grads, kept), pulls))
        })?;

        let norm = |term: usize| site.summary(&pulls[term]).map(|summary| summary.norm / pass.loss_scale);
        let adaptive =
            pass.reducer.ranks().first((norm(0)? / (norm(1)? + 1e-6)).min(adversary.gan.max_adaptive_weight))?;
        let ((), scaled_norm) = pass.reducer.backward(pass.guard, gradients, |gradients| {
            let mut tape_of = |index: usize, input: &Input| match kept.take_if(|_| index == kept_part) {
                Some(tape) => Ok(tape),
                None => model.forward(input, self.keep).map(|(_, tape)| tape),
            };
            backward_in(pass, (0..pass.parts.len()).rev(), gradients, |index, input| {
                let [likeness, fooling] = &grads[index];
                let tape = tape_of(index, input)?;
                let weighted =
                    site.combine_with_number(fooling, Arithmetic::Multiply, adversary.gan.weight * adaptive)?;
                Ok((tape, site.combine(likeness, Arithmetic::Add, &weighted)?))
            })
        })?;
        Ok((means, scaled_norm, adaptive))
    }
}

/// Takes the micro-batches backward in `order`, from the tape and the prediction's gradient that `start` gives each.
fn backward_in(
    pass: &Pass,
    order: impl Iterator<Item = usize>,
    gradients: &mut Gradients,
    mut start: impl FnMut(usize, &Input) -> Result<(Tape, Tensor)>,
) -> Result<()> {
    for (done, index) in order.enumerate() {
        let (input, _) = &pass.parts[index];
        let (tape, gradient) = start(index, input)?;
        if done + 1 == pass.parts.len() {
            gradients.begin_last_pass();
        }
        pass.model.backward(input, tape, &gradient, gradients)?;
    }
    Ok(())
}
