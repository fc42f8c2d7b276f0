//! What the passes of one step have in common.

use std::ops::Range;

use candle_core::Tensor;
use sconce_fit::Reducer;
use sconce_models::vision::{Autoencoder, Input};
use sconce_runtime::{Error, ErrorKind, Guard, Result, Rng};

/// One pass over this rank's images.
pub(super) struct Pass<'a> {
    pub(super) model: &'a Autoencoder,
    pub(super) reducer: &'a Reducer,
    pub(super) guard: Guard<'a>,
    /// The micro-batches, and the places of their images in the global batch.
    pub(super) parts: Vec<(Input, Range<usize>)>,
    /// The images on all ranks.
    pub(super) batch: usize,
    /// The steps taken before this one.
    pub(super) step: u64,
    /// Multiplies every gradient.
    pub(super) loss_scale: f64,
    pub(super) seed: u64,
}

impl Pass<'_> {
    /// The frozen encoder's output for all of this rank's images, once the guard has accepted it.
    pub(super) fn features(&self) -> Result<Tensor> {
        self.reducer.ranks().guarded(self.guard, || {
            let parts =
                self.parts.iter().map(|(input, _)| self.model.frozen_features(input)).collect::<Result<Vec<_>>>()?;
            let features = self.model.weights().site().concatenate(&parts)?;
            self.model.runtime().require_finite("the encoder's output", &features)?;
            Ok(features)
        })
    }

    /// The randomness of the discriminator's look number `turn` at this step's images.
    pub(super) fn augmentation_rng(&self, turn: u64) -> Rng {
        Rng::new(self.seed).named("augmentation").fork(self.step).fork(turn)
    }
}

/// Fails in the way that makes the guard look for a culprit.
pub(super) fn require_finite<const N: usize>(names: [&str; N], values: [f64; N]) -> Result<[f64; N]> {
    match names.iter().zip(values).find(|(_, value)| !value.is_finite()) {
        Some((name, value)) => Err(Error::new(ErrorKind::NonFinite, format!("the {name} is {value}"))),
        None => Ok(values),
    }
}
