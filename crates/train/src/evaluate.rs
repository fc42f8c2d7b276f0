//! Streams a data set through a model, in batches that are safe to launch.
//!
//! Ranks take turns at consecutive batches, and pool their scores after each round. Scores are then added in the order
//! of the images, so the figures are those of one rank.

use rayon::prelude::*;
use sconce_models::vision::{Architecture, Autoencoder, Keep, Noise, Reconstruction, Task};
use sconce_runtime::stream::{BatchPlan, Bound, Limits};
use sconce_runtime::{Error, Result, Rng};
use serde::{Deserialize, Serialize};

use crate::Ranks;
use crate::data::{Dataset, Filter, Image, Skipped, Transform};
use crate::metrics::{ImageMetrics, ImageScores, WholeScores};
use crate::ranks::{Round, Shard};

/// How a model's own paper prepares an image for evaluation.
pub(crate) fn evaluation_transform(architecture: &Architecture) -> Result<Transform> {
    let size = architecture.image_size();
    Ok(match architecture.task {
        Task::Mae { resample, .. } => Transform::Resize { size, filter: Filter::from_pillow(resample)? },
        _ => Transform::AdmCentreCrop { size },
    })
}

/// The means over a data set, weighted by image. Pixel errors are on a scale of 0 to 1.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// Images evaluated.
    pub images: usize,
    /// Images that could not be read.
    pub skipped: Vec<Skipped>,
    /// The most images in one pass.
    pub batch: usize,
    /// The limit that set `batch`.
    pub bound_by: Bound,
    /// Every limit that the batch asked for was past.
    pub exceeded: Vec<Bound>,
    /// The model's own loss.
    pub loss: f64,
    /// Peak signal-to-noise ratio in dB.
    pub psnr: f64,
    /// Structural similarity.
    pub ssim: f64,
    /// Mean squared error.
    pub mse: f64,
    /// Mean absolute error.
    pub mae: f64,
    /// The coefficient of determination over all pixel values.
    pub r2: f64,
}

/// One image's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluated {
    /// Its index in the data set.
    pub index: usize,
    /// The image as the model got it.
    pub original: Image,
    /// For ViT-MAE, the original with its hidden patches grey.
    pub masked: Option<Image>,
    /// What the model made of it.
    pub reconstruction: Image,
    /// The model's own loss.
    pub loss: f64,
    /// The reconstruction against the original.
    pub scores: ImageScores,
}

impl Evaluated {
    fn new(index: usize, original: &Image, result: Reconstruction) -> Result<Self> {
        let image = |pixels| Image::new(original.width(), original.height(), pixels);
        let (reconstruction, masked) = (image(result.pixels)?, result.masked.map(image).transpose()?);
        let scores = ImageScores::of(original, &reconstruction)?;
        Ok(Self { index, original: original.clone(), masked, reconstruction, loss: result.loss, scores })
    }

    /// The pictures to show side by side on a [`sheet`](crate::output::sheet).
    pub fn pictures(&self) -> Vec<Image> {
        [Some(&self.original), self.masked.as_ref(), Some(&self.reconstruction)]
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }
}

/// What the other ranks are told of one image.
#[derive(Serialize, Deserialize)]
struct Record {
    index: usize,
    loss: f64,
    #[serde(with = "WholeScores")]
    scores: ImageScores,
    /// How many of its [pictures](Evaluated::pictures) are sent to rank 0.
    pictures: usize,
}

impl Record {
    /// Takes its pictures from the front of `pixels`, if it has any.
    fn with_pictures(&self, pixels: &mut &[u8], side: usize) -> Result<Option<Evaluated>> {
        let mut next = || Image::new(side, side, pixels.split_off(..3 * side * side).unwrap_or_default().into());
        let Self { index, loss, scores, pictures: pictures @ 1.. } = *self else { return Ok(None) };
        let (original, masked) = (next()?, (pictures > 2).then(&mut next).transpose()?);
        Ok(Some(Evaluated { index, original, masked, reconstruction: next()?, loss, scores }))
    }
}

/// Evaluates a model. Memory does not grow with the data, and no result depends on the batch size.
#[must_use]
pub struct Evaluator<'a> {
    model: &'a Autoencoder,
    batch: Option<usize>,
    seed: u64,
    mask_noise: Option<Vec<f32>>,
    workers: usize,
    limits: Option<Limits>,
    ranks: Ranks,
    on_progress: Box<dyn Fn(usize) + 'a>,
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
            ranks: Ranks::default(),
            on_progress: Box::new(drop),
        }
    }

    /// Asks for a batch size. One that the device cannot take is split.
    pub fn batch(self, batch: Option<usize>) -> Self {
        Self { batch, ..self }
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

    /// Shares the images among `ranks`. Each must make the same call, and each gets the figures of all.
    pub fn ranks(self, ranks: &Ranks) -> Self {
        Self { ranks: ranks.clone(), ..self }
    }

    /// Tells `observer` how many images are done, after each batch.
    pub fn on_progress(self, observer: impl Fn(usize) + 'a) -> Self {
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

    fn plan(&self, dataset: &Dataset) -> Result<BatchPlan> {
        let (model, runtime, patches) = (self.model, self.model.runtime(), self.model.architecture().patches());
        if let Some(rows) =
            self.mask_noise.as_ref().map(|noise| noise.len() / patches).filter(|rows| *rows < dataset.len())
        {
            return Err(Error::input(format!(
                "the mask noise has {rows} rows, and there are {} images",
                dataset.len()
            )));
        }
        if let Some(rank) =
            self.ranks.odd_one_out(|| Ok((dataset.fingerprint(), self.seed, model.architecture().clone())))?
        {
            return Err(Error::input(format!(
                "rank {rank} has other images, another seed or another model than rank 0"
            )));
        }
        let limits = self.limits.clone().map_or_else(|| self.ranks.limits(runtime), Ok)?;
        // Larger batches than these are no faster.
        let ceiling = if runtime.device().is_cpu() { 8 } else { 128 };
        Ok(BatchPlan::new(self.batch, &model.footprint(Keep::Nothing), &limits)?.at_most(ceiling))
    }

    /// This rank's part of a round.
    fn score(&self, images: &[(usize, Image)], plan: &mut BatchPlan) -> Result<Vec<Evaluated>> {
        let (rng, patches) = (Rng::new(self.seed).named("evaluation noise"), self.model.architecture().patches());
        let noise = |index: usize| match &self.mask_noise {
            Some(noise) => Noise::Mask(noise[index * patches..][..patches].to_vec()),
            None => Noise::Seeded(rng.fork(index as u64)),
        };
        let results = self.ranks.guarded(self.model.runtime().guard(), || {
            let mut results = Vec::new();
            plan.for_each_batch(images.iter().map(Ok), |batch| {
                let pixels = batch.iter().map(|(_, image)| image.pixels()).collect::<Vec<_>>().concat();
                let noise: Vec<Noise> = batch.iter().map(|(index, _)| noise(*index)).collect();
                self.model.reconstruct(&pixels, &noise).map(|batch| results.extend(batch))
            })?;
            Ok(results)
        })?;
        images
            .par_iter()
            .zip(results)
            .map(|((index, original), result)| Evaluated::new(*index, original, result))
            .collect()
    }

    fn evaluate(
        &self,
        dataset: &Dataset,
        mut chosen: impl FnMut(usize) -> bool,
        mut visit: impl FnMut(Evaluated) -> Result<()>,
    ) -> Result<Evaluation> {
        let (ranks, runtime, mut plan) = (&self.ranks, self.model.runtime(), self.plan(dataset)?);
        let transform = evaluation_transform(self.model.architecture())?;
        let mut shard = Shard::new(dataset, transform, ranks, plan.batch(), self.workers, runtime.is_strict())?;
        let (mut skipped, mut metrics, mut loss) = (Vec::new(), ImageMetrics::default(), 0.0);
        while let Some(Round { images, unreadable, done }) = shard.next().transpose()? {
            let mut pixels = Vec::new();
            let record = |evaluated: Evaluated| {
                let Evaluated { index, loss, scores, .. } = evaluated;
                let pictures = if chosen(index) { evaluated.pictures() } else { Vec::new() };
                pictures.iter().for_each(|picture| pixels.extend_from_slice(picture.pixels()));
                Record { index, loss, scores, pictures: pictures.len() }
            };
            let records: Vec<Record> = self.score(&images, &mut plan)?.into_iter().map(record).collect();
            let (parts, pixels) = ranks.all_with((records, unreadable), pixels)?;
            for (rank, (records, unreadable)) in parts.into_iter().enumerate() {
                unreadable
                    .iter()
                    .for_each(|file| ranks.notify(runtime, format!("skipped {}: {}", file.path, file.reason)));
                skipped.extend(unreadable);
                let mut pixels = pixels.get(rank).map(Vec::as_slice);
                for record in records {
                    metrics.add(&record.scores);
                    loss += record.loss;
                    if let Some(pixels) = &mut pixels {
                        record.with_pictures(pixels, self.model.image_size())?.map_or(Ok(()), &mut visit)?;
                    }
                }
            }
            (self.on_progress)(done);
        }
        let Some(summary) = metrics.summary() else {
            let first =
                skipped.first().map_or(String::new(), |file| format!(", such as {}: {}", file.path, file.reason));
            return Err(Error::input(format!("none of the {} images could be read{first}", dataset.len())));
        };
        let (images, psnr, ssim, mse, mae, r2) =
            (summary.images, summary.psnr, summary.ssim, summary.mse, summary.mae, summary.r2);
        let (batch, bound_by, exceeded) =
            (plan.batch().min(shard.batch()).min(images), plan.bound_by(), plan.exceeded());
        Ok(Evaluation {
            images,
            skipped,
            batch,
            bound_by,
            exceeded,
            loss: loss / images as f64,
            psnr,
            ssim,
            mse,
            mae,
            r2,
        })
    }
}
