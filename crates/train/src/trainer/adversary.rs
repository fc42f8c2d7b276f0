//! The discriminator's side of a step.

use std::ops::Range;

use candle_core::Tensor;
use sconce_fit::Optimizer;
use sconce_fit::settings::Timeline;
use sconce_models::vision::{Discriminator, HeadWeights, Judgement, Keep, Pictures};
use sconce_runtime::Result;
use sconce_runtime::parameters::Gradients;

use super::pass::{Pass, require_finite};
use super::{DiscriminatorStep, augment};
use crate::config::{Config, DiscriminatorConfig, DiscriminatorLoss, GanConfig};

/// A discriminator, its gradients and its optimiser.
pub(super) struct Adversary {
    pub(super) network: Discriminator,
    pub(super) optimizer: Optimizer,
    pub(super) updates: u64,
    pub(super) gan: GanConfig,
    pub(super) gradients: Gradients,
    config: DiscriminatorConfig,
    timeline: Timeline,
}

/// The gradients of one update are ready.
pub(super) struct Judged {
    /// The loss, and the mean logits of originals and of reconstructions.
    means: [f64; 3],
    scaled_norm: f64,
    weights: HeadWeights,
}

/// The loss of a logit that is `margin` on the right side of zero, and its slope.
fn penalty(loss: DiscriminatorLoss, margin: f64) -> (f64, f64) {
    match loss {
        DiscriminatorLoss::Hinge if margin < 1.0 => (1.0 - margin, -1.0),
        DiscriminatorLoss::Hinge => (0.0, 0.0),
        DiscriminatorLoss::Softplus => {
            ((-margin).max(0.0) + (-margin.abs()).exp().ln_1p(), -1.0 / (1.0 + margin.exp()))
        }
    }
}

impl Adversary {
    pub(super) fn new(network: Discriminator, config: &Config, timeline: Timeline) -> Result<Self> {
        Ok(Self {
            optimizer: Optimizer::new(&config.discriminator.optimizer, network.weights())?,
            gradients: Gradients::new(network.weights())?,
            network,
            updates: 0,
            gan: config.gan.clone(),
            config: config.discriminator.clone(),
            timeline,
        })
    }

    /// Whether the decoder's loss has the adversarial term after `step` steps.
    pub(super) fn counts_after(&self, step: u64) -> bool {
        step >= self.timeline.steps_in(self.gan.start)
    }

    /// How often the discriminator is updated in the step after `step` steps.
    pub(super) fn updates_after(&self, step: u64) -> u64 {
        if step >= self.timeline.steps_in(self.config.start.unwrap_or(self.gan.start)) {
            self.config.updates
        } else {
            0
        }
    }

    /// Whether the step after `step` steps has any use for it.
    pub(super) fn takes_part_after(&self, step: u64) -> bool {
        self.counts_after(step) || self.updates_after(step) > 0
    }

    /// These reconstructions' part of the decoder's adversarial loss, which is minus the mean logit, and its gradient.
    pub(super) fn fool(
        &self,
        pass: &Pass,
        weights: &HeadWeights,
        pictures: &Pictures,
        places: Range<usize>,
    ) -> Result<(f64, Tensor)> {
        let (share, mut loss) = (1.0 / (pass.batch * self.network.logits_per_picture()) as f64, 0.0);
        let gradient = self.network.picture_gradient(Judgement {
            pictures,
            quantise: false,
            augmentations: &augment::draw(
                &self.config,
                &pass.augmentation_rng(0),
                places,
                pass.model.architecture().size(),
            ),
            weights,
            grad: &mut |logit| {
                loss -= share * f64::from(logit);
                (-share * pass.loss_scale) as f32
            },
        })?;
        Ok((loss, gradient))
    }

    /// Fills the gradients for this step's update number `update`, from fresh reconstructions and their originals.
    pub(super) fn judge(&mut self, pass: &Pass, update: u64) -> Result<Judged> {
        let (Self { network, config, gradients, .. }, model) = (self, pass.model);
        let share = 1.0 / (pass.batch * network.logits_per_picture()) as f64;
        let ((mut means, weights), scaled_norm) = pass.reducer.backward(pass.guard, gradients, |gradients| {
            // RAE calls the heads once for each kind of picture, and each call advances the power method.
            let for_fakes = network.next_weights(None)?;
            let for_originals = network.next_weights(Some(&for_fakes))?;
            let (mut loss, mut logits) = (0.0, [0.0; 2]);
            for (input, places) in &pass.parts {
                let fakes = model.reconstructions(&model.forward(input, Keep::Nothing)?.0)?;
                let kinds = [(fakes, &for_fakes, -1.0), (model.originals(input)?, &for_originals, 1.0)];
                for (turn, (pictures, weights, side)) in kinds.iter().enumerate() {
                    let rng = pass.augmentation_rng(1 + 2 * update + turn as u64);
                    let grad = &mut |logit: f32| {
                        let (cost, grad) = penalty(config.loss, side * f64::from(logit));
                        loss += 0.5 * share * cost;
                        logits[turn] += share * f64::from(logit);
                        (0.5 * share * side * grad * pass.loss_scale) as f32
                    };
                    let augmentations = &augment::draw(config, &rng, places.clone(), model.architecture().size());
                    let judgement = Judgement { pictures, quantise: turn == 0, augmentations, weights, grad };
                    network.head_gradients(judgement, gradients)?;
                }
            }
            let names = ["discriminator's loss", "mean logit of originals", "mean logit of reconstructions"];
            Ok((require_finite(names, [loss, logits[1], logits[0]])?, for_originals))
        })?;
        pass.reducer.ranks().sum(&mut means).map(|()| Judged { means, scaled_norm, weights })
    }

    pub(super) fn update(
        &mut self,
        Judged { means, scaled_norm, weights }: Judged,
        loss_scale: f64,
    ) -> Result<DiscriminatorStep> {
        let (update, grad_norm, [loss, real_logit, fake_logit]) = (self.updates + 1, scaled_norm / loss_scale, means);
        let lr = self.optimizer.config.rate(update, &self.timeline);
        self.network.keep_vectors(&weights)?;
        self.optimizer.update(
            self.network.weights(),
            self.gradients.complete()?,
            (loss_scale, grad_norm),
            update,
            lr,
        )?;
        self.updates = update;
        Ok(DiscriminatorStep { loss, lr, grad_norm, real_logit, fake_logit })
    }
}
