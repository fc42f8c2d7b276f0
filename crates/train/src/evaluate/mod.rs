//! Streams a data set through a model, in batches that are safe to launch.
//!
//! Ranks take turns at consecutive batches, and pool their scores after each round. Scores are then added in the order
//! of the images, so the figures are those of one rank.

mod latents;
mod results;
mod shard;

pub use latents::LatentSummary;
use rayon::prelude::*;
use results::Record;
pub use results::{Evaluated, Evaluation};
use sconce_models::vision::{Architecture, Autoencoder, Dinov2, Keep, Lpips, Noise, Task};
use sconce_runtime::stream::{BatchPlan, Limits};
use sconce_runtime::{Error, Result, Rng};

use self::shard::{Round, Shard};
use crate::Ranks;
use crate::data::{Dataset, Filter, Image, Skipped, Transform};
use crate::metrics::{ImageMetrics, Moments, Summary};

/// Past this share of unreadable images, the figures no longer stand for the data set.
const MANY_SKIPPED: f64 = 0.05;

/// How a model's own preprocessor or paper prepares an image for evaluation.
pub(crate) fn evaluation_transform(architecture: &Architecture) -> Result<Transform> {
    let size = architecture.image_size();
    Ok(match architecture.task {
        Task::Mae { resample, framing: Some(framing), .. } => {
            Transform::Framed { size, filter: Filter::from_pillow(resample)?, framing }
        }
        Task::Mae { resample, .. } => Transform::Resize { size, filter: Filter::from_pillow(resample)? },
        _ => Transform::AdmCentreCrop { size },
    })
}

/// Evaluates a model. Memory does not grow with the data, and no result depends on the batch size.
///
/// ```
/// use sconce_models::source::Hub;
/// use sconce_train::{Evaluator, checkpoint::open_model, data::Dataset};
///
/// # let (name, images) = ("../../tests/fixtures/vision/mae", "../../tests/fixtures/vision/images");
/// let model = open_model(name, &Hub::from_env())?.load(&sconce_runtime::Runtime::options().open()?)?;
/// let images = Dataset::open(images)?;
/// let result = Evaluator::new(&model).batch(1_000_000).run(&images)?;
/// assert!(result.images == images.len() && result.psnr > 0.0);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[must_use]
pub struct Evaluator<'a> {
    model: &'a Autoencoder,
    batch: Option<usize>,
    seed: u64,
    mask_noise: Option<Vec<f32>>,
    workers: usize,
    limits: Option<Limits>,
    lpips: Option<&'a Lpips>,
    dinov2: Option<&'a Dinov2>,
    ranks: Ranks,
    on_progress: Box<dyn Fn(usize) -> Result<()> + 'a>,
}

impl<'a> Evaluator<'a> {
    /// With an automatic batch size and seed 0.
    pub fn new(model: &'a Autoencoder) -> Self {
        Self {
            model,
            batch: None,
            seed: 0,
            mask_noise: None,
            workers: 0,
            limits: None,
            lpips: None,
            dinov2: None,
            ranks: Ranks::default(),
            on_progress: Box::new(|_| Ok(())),
        }
    }

    /// Asks for a batch size. One that the device cannot take is split.
    pub fn batch(self, batch: impl Into<Option<usize>>) -> Self {
        Self { batch: batch.into(), ..self }
    }

    /// Decides ViT-MAE's masks, together with each image's index.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Fixes ViT-MAE's masks: row `i` of a `[images, patches]` array is image `i`'s noise.
    pub fn mask_noise(self, shape: &[usize], values: Vec<f32>) -> Result<Self> {
        let patches = self.model.architecture().patches();
        if !matches!(shape, [rows, columns] if *columns == patches && rows.checked_mul(patches) == Some(values.len())) {
            return Err(Error::input(format!(
                "the mask noise has shape {shape:?}, and this model needs [images, {patches}]"
            )));
        }
        if values.iter().any(|value| value.is_nan()) {
            return Err(Error::input("the mask noise holds NaN"));
        }
        Ok(Self { mask_noise: Some(values), ..self })
    }

    /// Threads that decode images. 0 is one for each core.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Plans batches within `limits` in place of the device's own.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits: Some(limits), ..self }
    }

    /// Also scores each image by `lpips`, which must be on the model's runtime.
    pub fn lpips(self, lpips: &'a Lpips) -> Self {
        Self { lpips: Some(lpips), ..self }
    }

    /// Also takes the Fréchet distance on the features of `dinov2`, which must be on the model's runtime.
    pub fn frechet(self, dinov2: &'a Dinov2) -> Self {
        Self { dinov2: Some(dinov2), ..self }
    }

    /// Shares the images among `ranks`. Each must make the same call, and each gets the figures of all.
    pub fn ranks(self, ranks: &Ranks) -> Self {
        Self { ranks: ranks.clone(), ..self }
    }

    /// Tells `observer` how many images are done, after each batch. An error from it stops the work.
    pub fn on_progress(self, observer: impl Fn(usize) -> Result<()> + 'a) -> Self {
        Self { on_progress: Box::new(observer), ..self }
    }

    /// Evaluates `dataset`.
    pub fn run(&self, dataset: &Dataset) -> Result<Evaluation> {
        self.for_some(dataset, |_| false, |_| Ok(()))
    }

    /// Evaluates `dataset`, and hands each result to `visit` once, in order, on rank 0. An error from `visit` stops it.
    pub fn for_each(&self, dataset: &Dataset, visit: impl FnMut(Evaluated) -> Result<()>) -> Result<Evaluation> {
        self.for_some(dataset, |_| true, visit)
    }

    /// Like [`Self::for_each`], for the indices that are `chosen` by the rank that evaluates them.
    pub(crate) fn for_some(
        &self,
        dataset: &Dataset,
        chosen: impl FnMut(usize) -> bool,
        visit: impl FnMut(Evaluated) -> Result<()>,
    ) -> Result<Evaluation> {
        self.ranks.together(|| self.evaluate(dataset, chosen, visit))
    }

    /// This rank's images, and the batches that it can take them in.
    fn shard(&self, dataset: &Dataset) -> Result<(Shard, BatchPlan)> {
        let (model, runtime, patches) = (self.model, self.model.runtime(), self.model.architecture().patches());
        let rows = self.mask_noise.as_ref().map_or(dataset.len(), |noise| noise.len() / patches);
        let mismatch = format!("the mask noise has {rows} rows, and there are {} images", dataset.len());
        if rows < dataset.len() {
            return Err(Error::input(mismatch));
        }
        if rows > dataset.len() {
            self.ranks.notify(runtime, format!("{mismatch}, so the last rows are not used"));
        }
        let models = (model.architecture().clone(), self.lpips.is_some(), self.dinov2.map(Dinov2::width));
        if let Some(rank) = self.ranks.odd_one_out(|| Ok((dataset.fingerprint(), self.seed, models)))? {
            return Err(Error::input(format!(
                "rank {rank} has other images, another seed or another model than rank 0"
            )));
        }
        let limits = self.limits.clone().map_or_else(|| self.ranks.limits(runtime), Ok)?;
        // Larger batches than these are no faster.
        let ceiling = if runtime.device().is_cpu() { 8 } else { 128 };
        let plan = BatchPlan::new(self.batch, &model.footprint(Keep::Nothing), &limits)?.at_most(ceiling);
        let transform = evaluation_transform(model.architecture())?;
        Ok((Shard::new(dataset, transform, &self.ranks, plan.batch(), self.workers, runtime.is_strict())?, plan))
    }

    /// What `work` makes of each batch of this rank's part of a round, once every rank has a result to be trusted.
    fn in_batches<T>(
        &self,
        images: &[(usize, Image)],
        plan: &mut BatchPlan,
        work: impl Fn(&[&(usize, Image)], &[u8], &[Noise]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (rng, patches) = (Rng::new(self.seed).named("evaluation noise"), self.model.architecture().patches());
        let noise = |index: usize| match &self.mask_noise {
            Some(noise) => Noise::Mask(noise[index * patches..][..patches].to_vec()),
            None => Noise::Seeded(rng.fork(index as u64)),
        };
        self.ranks.guarded(self.model.runtime().guard(), || {
            let mut results = Vec::new();
            plan.for_each_batch(images.iter().map(Ok), |batch| {
                let pixels = batch.iter().map(|(_, image)| image.pixels()).collect::<Vec<_>>().concat();
                let noise: Vec<Noise> = batch.iter().map(|(index, _)| noise(*index)).collect();
                work(batch, &pixels, &noise).map(|result| results.push(result))
            })?;
            Ok(results)
        })
    }

    /// Each image's result, and any DINOv2 features of the originals and of the reconstructions.
    fn score(
        &self,
        batch: &[&(usize, Image)],
        pixels: &[u8],
        noise: &[Noise],
    ) -> Result<(Vec<Evaluated>, [Vec<f32>; 2])> {
        let results = batch.par_iter().zip(self.model.reconstruct(pixels, noise)?);
        let mut results: Vec<Evaluated> = results
            .map(|((index, original), result)| Evaluated::new(*index, original, result))
            .collect::<Result<_>>()?;
        if let Some(lpips) = self.lpips {
            let drawn = results.iter().map(|result| result.reconstruction.pixels()).collect::<Vec<_>>().concat();
            let distances = lpips.distances(&drawn, pixels, self.model.image_size())?;
            results.iter_mut().zip(distances).for_each(|(result, distance)| result.scores.lpips = Some(distance));
        }
        let describe = |picture: fn(&Evaluated) -> &Image| {
            let Some((dinov2, side)) = self.dinov2.map(|dinov2| (dinov2, dinov2.image_size())) else {
                return Ok(Vec::new());
            };
            let resized: Vec<Image> = results
                .par_iter()
                .map(|result| picture(result).resize(side, side, Filter::Bicubic))
                .collect::<Result<_>>()?;
            dinov2.features(&resized.iter().map(Image::pixels).collect::<Vec<_>>().concat())
        };
        let features = [describe(|result| &result.original)?, describe(|result| &result.reconstruction)?];
        Ok((results, features))
    }

    fn note_skipped(&self, files: Vec<Skipped>, known: &mut Vec<Skipped>) {
        for file in files {
            self.ranks.notify(self.model.runtime(), format!("skipped {}: {}", file.path, file.reason));
            known.push(file);
        }
    }

    /// Said last, where the lines for single files cannot bury it.
    fn warn_if_many(&self, skipped: &[Skipped], read: usize) {
        let all = read + skipped.len();
        if skipped.len() as f64 > MANY_SKIPPED * all as f64 {
            let count = format!("{} of the {all} images could not be read", skipped.len());
            self.ranks.notify(self.model.runtime(), format!("{count}, so the figures stand for only {read} of them"));
        }
    }

    fn evaluate(
        &self,
        dataset: &Dataset,
        mut chosen: impl FnMut(usize) -> bool,
        mut visit: impl FnMut(Evaluated) -> Result<()>,
    ) -> Result<Evaluation> {
        let (mut shard, mut plan) = self.shard(dataset)?;
        let (mut skipped, mut metrics, mut loss, mut lpips) = (Vec::new(), ImageMetrics::default(), 0.0, 0.0);
        let mut moments = self.dinov2.map(|dinov2| [dinov2.width(); 2].map(Moments::new));
        while let Some(Round { images, unreadable, done }) = shard.next().transpose()? {
            let (mut records, mut pixels) = (Vec::new(), Vec::new());
            for (results, features) in
                self.in_batches(&images, &mut plan, |batch, pixels, noise| self.score(batch, pixels, noise))?
            {
                moments.iter_mut().flatten().zip(features).for_each(|(moments, features)| moments.add(&features));
                records.extend(
                    results.iter().map(|result| Record::of(result, chosen(result.index).then_some(&mut pixels))),
                );
            }
            let (parts, pixels) = self.ranks.all_with((records, unreadable), pixels)?;
            for (rank, (records, unreadable)) in parts.into_iter().enumerate() {
                self.note_skipped(unreadable, &mut skipped);
                let mut pixels = pixels.get(rank).map(Vec::as_slice);
                for record in records {
                    metrics.add(&record.scores);
                    (loss, lpips) = (loss + record.loss, lpips + record.scores.lpips.unwrap_or_default());
                    if let Some(pixels) = &mut pixels {
                        record.with_pictures(pixels, self.model.image_size())?.map_or(Ok(()), &mut visit)?;
                    }
                }
            }
            (self.on_progress)(done)?;
        }
        let Summary { images, psnr, ssim, mse, mae, r2 } = metrics.summary().ok_or_else(|| none_readable(&skipped))?;
        self.warn_if_many(&skipped, images);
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
            lpips: self.lpips.map(|_| lpips / images as f64),
            frechet_dinov2: moments.map(|moments| self.distance(moments, images)).transpose()?,
        })
    }

    /// The Fréchet distance of all ranks' `images`, from this rank's `moments`.
    fn distance(&self, mut moments: [Moments; 2], images: usize) -> Result<f64> {
        if images < 2 {
            return Err(Error::input("a Fréchet distance needs at least two images"));
        }
        moments.iter_mut().try_for_each(|moments| self.ranks.sum_on_first(&mut moments.sums))?;
        self.ranks.first(if self.ranks.is_first() { moments[0].distance(&moments[1]) } else { 0.0 })
    }
}

fn none_readable(skipped: &[Skipped]) -> Error {
    let first = skipped.first().map_or(String::new(), |file| format!(", such as {}: {}", file.path, file.reason));
    Error::input(format!("none of the {} images could be read{first}", skipped.len()))
}
