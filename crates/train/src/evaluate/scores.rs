//! Reconstructs each image, and adds up its scores.

use rayon::prelude::*;
use sconce_models::vision::Noise;
use sconce_runtime::Result;

use super::judges::{Features, SetDistances};
use super::results::Record;
use super::shard::Round;
use super::{Evaluated, Evaluation, Evaluator, none_readable};
use crate::data::{Dataset, Image};
use crate::metrics::{ImageMetrics, Summary};

impl Evaluator<'_> {
    /// Each image's result, and any features of the originals and of the reconstructions.
    fn score(
        &self,
        batch: &[&(usize, Image)],
        pixels: &[u8],
        noise: &[Noise],
    ) -> Result<(Vec<Evaluated>, [Features; 2])> {
        let results = batch.par_iter().zip(self.model.at_size(batch[0].1.size())?.reconstruct(pixels, noise)?);
        let mut results: Vec<Evaluated> = results
            .map(|((index, original), result)| Evaluated::new(*index, original, result))
            .collect::<Result<_>>()?;
        let originals: Vec<&Image> = results.iter().map(|result| &result.original).collect();
        let drawn: Vec<&Image> = results.iter().map(|result| &result.reconstruction).collect();
        let distances = self.judges.lpips(&drawn, &originals)?;
        let features = [self.judges.features(&originals)?, self.judges.features(&drawn)?];
        for (result, distance) in results.iter_mut().zip(distances.into_iter().flatten()) {
            result.scores.lpips = Some(distance);
        }
        Ok((results, features))
    }

    pub(super) fn evaluate(
        &self,
        dataset: &Dataset,
        mut chosen: impl FnMut(usize) -> bool,
        mut visit: impl FnMut(Evaluated) -> Result<()>,
    ) -> Result<Evaluation> {
        let format = self.model.architecture().pixel_format();
        self.judges.check(format)?;
        let (mut shard, mut plan) = self.shard(dataset)?;
        let (mut skipped, mut metrics, mut loss) = (Vec::new(), ImageMetrics::default(), 0.0);
        let (mut of_originals, mut of_drawn) = (self.judges.moments(), self.judges.moments());
        while let Some(Round { images, unreadable, done }) = shard.next().transpose()? {
            let (mut records, mut pixels) = (Vec::new(), Vec::new());
            let score = |batch: &[&_], pixels: &[u8], noise: &[Noise]| self.score(batch, pixels, noise);
            for (results, [originals, drawn]) in self.in_batches(&images, &mut plan, &self.ranks, score)? {
                of_originals.add(&originals);
                of_drawn.add(&drawn);
                for result in &results {
                    records.push(Record::of(result, chosen(result.index).then_some(&mut pixels)));
                }
            }
            let (parts, pixels) = self.ranks.all_with((records, unreadable), pixels)?;
            for (rank, (records, unreadable)) in parts.into_iter().enumerate() {
                self.note_skipped(unreadable, &mut skipped);
                let mut pixels = pixels.get(rank).map(Vec::as_slice);
                for record in records {
                    metrics.add(&record.scores);
                    loss += record.loss;
                    if let Some(pixels) = &mut pixels {
                        record.with_pictures(pixels, format)?.map_or(Ok(()), &mut visit)?;
                    }
                }
            }
            (self.on_progress)(done)?;
        }
        let Summary { images, psnr, ssim, mse, mae, r2, lpips } =
            metrics.summary().ok_or_else(|| none_readable(&skipped))?;
        self.warn_if_many(&skipped, images);
        let SetDistances { frechet_dinov2, fid } = of_originals.distances(of_drawn, images, &self.ranks)?;
        Ok(Evaluation {
            images,
            skipped,
            batch: plan.batch().min(shard.batch()).min(images),
            bound_by: plan.bound_by(),
            exceeded: plan.exceeded(),
            loss: loss / images as f64,
            psnr,
            ssim,
            mse,
            mae,
            r2,
            lpips,
            frechet_dinov2,
            fid,
        })
    }
}
