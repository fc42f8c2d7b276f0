//! RAE's latent statistics: a mean and a variance for each value of a latent, which later stages see standardised.
//!
//! The decoder's first step undoes the encoder's last, and noise is added before either. So a pass through both, in
//! training or in reconstruction, leaves the pair out.

use candle_core::Tensor;
use sconce_runtime::ops::Arithmetic::{Add, Divide, Multiply, Subtract};
use sconce_runtime::{Error, Precision, Result};

use super::Architecture;
use sconce_runtime::parameters::{Init, Layout, Parameter, Weights};

/// They are frozen parameters, and so go wherever the weights go.
pub(super) const NAMES: [&str; 2] = ["latent.mean", "latent.variance"];
/// RAE's default.
pub(super) const EPSILON: f64 = 1e-5;

pub(super) struct Statistics {
    mean: Parameter,
    variance: Parameter,
    epsilon: f64,
    /// The patches down and across the latents that they were taken over.
    grid: [usize; 2],
}

impl Statistics {
    pub(super) fn new(layout: &mut Layout, architecture: &Architecture) -> Option<Self> {
        let (epsilon, shape) =
            (architecture.latent_epsilon()?, [architecture.patches(), architecture.encoder.stack.width]);
        layout.trainable = false;
        let mean = layout.add(NAMES[0].into(), &shape, Init::Constant(0.0));
        Some(Self {
            mean,
            variance: layout.add(NAMES[1].into(), &shape, Init::Constant(1.0)),
            epsilon,
            grid: architecture.grid(),
        })
    }

    fn mean_and_deviation<'a>(&self, weights: &'a Weights, grid: [usize; 2]) -> Result<(&'a Tensor, Tensor)> {
        if grid != self.grid {
            return Err(Error::input(format!(
                "the latent statistics are for a grid of {:?}, and not {grid:?}",
                self.grid
            )));
        }
        let site = weights.site();
        let variance = site.combine_with_number(weights.get(self.variance, Precision::F32), Add, self.epsilon)?;
        let deviation = site.square_root(&variance)?;
        Ok((weights.get(self.mean, Precision::F32), deviation))
    }

    pub(super) fn standardise(&self, weights: &Weights, features: &Tensor, grid: [usize; 2]) -> Result<Tensor> {
        let (mean, deviation) = self.mean_and_deviation(weights, grid)?;
        let site = weights.site();
        site.combine(&site.combine(features, Subtract, mean)?, Divide, &deviation)
    }

    pub(super) fn restore(&self, weights: &Weights, latents: &Tensor, grid: [usize; 2]) -> Result<Tensor> {
        let (mean, deviation) = self.mean_and_deviation(weights, grid)?;
        let site = weights.site();
        site.combine(&site.combine(latents, Multiply, &deviation)?, Add, mean)
    }
}
