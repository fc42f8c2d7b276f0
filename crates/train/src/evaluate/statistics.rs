//! The mean and variance of an RAE's latents over a data set.

use std::path::Path;

use candle_core::{Device, Tensor};
use sconce_models::vision::Task;
use sconce_runtime::ops::Arithmetic::{Divide, Multiply, Subtract};
use sconce_runtime::{Error, Result};
use serde::Serialize;

use super::shard::Round;
use super::{Evaluator, none_readable};
use crate::data::{Dataset, Skipped};
use sconce_formats::staged::StagedFile;

/// What latent statistics were taken over.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LatentSummary {
    /// Images counted.
    pub images: usize,
    /// Images that could not be read.
    pub skipped: Vec<Skipped>,
}

impl Evaluator<'_> {
    /// Takes the mean and the population variance of each value of an RAE's latents, before any statistics that it has
    /// already. Rank 0 writes them to `out` as RAE's `stat.pt`.
    pub fn write_latent_statistics(&self, dataset: &Dataset, out: &Path) -> Result<LatentSummary> {
        self.ranks.together(|| self.measure_latents(dataset, out))
    }

    fn measure_latents(&self, dataset: &Dataset, out: &Path) -> Result<LatentSummary> {
        let architecture = self.model.architecture();
        let site = self.model.weights().site().clone();
        if !matches!(architecture.task, Task::Rae { .. }) {
            return Err(Error::input("only an RAE has latent statistics, and this model is a ViT-MAE"));
        }
        // Tried now, so that a bad path fails before any work.
        self.ranks.is_first().then(|| StagedFile::create(out)).transpose()?;
        let ((shard, mut plan), len) =
            (self.shard(dataset)?, architecture.patches() * architecture.encoder.stack.width);
        let (mut sums, mut squares, mut skipped) = (vec![0.0; len], vec![0.0; len], Vec::new());
        for round in shard {
            let Round { images, unreadable, done } = round?;
            // The device reduces a batch around its own mean, where f32 does not cancel. The host adds batches in f64.
            let batches = self.in_batches(&images, &mut plan, &self.ranks, |batch, pixels, noise| {
                let features = self.model.features(pixels, noise)?;
                let features = features.flatten_from(1)?;
                let mean = site.combine_with_number(&site.sum_rows(&features)?, Divide, batch.len() as f64)?;
                let centred = site.combine(&features, Subtract, &mean)?;
                let spread = site.sum_rows(&site.combine(&centred, Multiply, &centred)?)?;
                Ok((batch.len() as f64, site.download(&mean)?, site.download(&spread)?))
            })?;
            for (count, means, spreads) in batches {
                for (((sum, square), mean), spread) in sums.iter_mut().zip(&mut squares).zip(means).zip(spreads) {
                    *sum += count * f64::from(mean);
                    *square += count * f64::from(mean).powi(2) + f64::from(spread);
                }
            }
            self.note_skipped(self.ranks.all(unreadable)?.concat(), &mut skipped);
            (self.on_progress)(done)?;
        }
        let images = dataset.len() - skipped.len();
        if images == 0 {
            return Err(none_readable(&skipped));
        }
        self.warn_if_many(&skipped, images);
        self.ranks.sum_on_first(&mut sums).and_then(|()| self.ranks.sum_on_first(&mut squares))?;
        if self.ranks.is_first() {
            let means = sums.iter().map(|sum| sum / images as f64);
            let variances =
                means.clone().zip(squares).map(|(mean, square)| (square / images as f64 - mean * mean).max(0.0));
            let mean = Tensor::from_iter(means.map(|mean| mean as f32), &Device::Cpu)?;
            let variance = Tensor::from_iter(variances.map(|variance| variance as f32), &Device::Cpu)?;
            self.model.write_latent_statistics(out, [&mean, &variance])?;
        }
        Ok(LatentSummary { images, skipped })
    }
}
