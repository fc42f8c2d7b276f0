//! The figures of one step.

use sconce_fit::StepFigures;
use serde::Serialize;

/// What one step did. Losses are means over its images, before the update.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub step: u64,
    /// The loss that was lowered: the weighted sum of the terms below, if there are several.
    pub loss: f64,
    /// The learning rate.
    pub lr: f64,
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
    /// In a run with other terms, the model's own loss, or the custom one in its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixel_loss: Option<f64>,
    /// The LPIPS distance, once it counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lpips: Option<f64>,
    /// Minus the mean logit of the reconstructions, once it counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gan_loss: Option<f64>,
    /// The factor that makes that term pull on the last layer as hard as the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adaptive_weight: Option<f64>,
    /// The discriminator's last update, once it is trained.
    #[serde(flatten)]
    pub discriminator: Option<DiscriminatorStep>,
}

impl StepFigures for Step {
    fn loss(&self) -> f64 {
        self.loss
    }
}

/// What one update of the discriminator did.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct DiscriminatorStep {
    /// Its loss.
    #[serde(rename = "discriminator_loss")]
    pub loss: f64,
    /// Its learning rate.
    #[serde(rename = "discriminator_lr")]
    pub lr: f64,
    /// The norm of its gradient, before clipping.
    #[serde(rename = "discriminator_grad_norm")]
    pub grad_norm: f64,
    /// The mean logit of the originals.
    pub real_logit: f64,
    /// The mean logit of the reconstructions.
    pub fake_logit: f64,
}
