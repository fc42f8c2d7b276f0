//! Streams a data set through a model, in batches that are safe to launch.

use rayon::prelude::*;
use sconce_models::vision::{Architecture, Autoencoder, Keep, Noise, Reconstruction, Task};
use sconce_runtime::stream::{BatchPlan, Bound, Limits};
use sconce_runtime::{Error, Result, Rng};
use serde::Serialize;

use crate::config::worker_count;
use crate::data::{Dataset, Filter, Image, Sample, Samples, Skipped, Transform};
use crate::metrics::{ImageMetrics, ImageScores};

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

/// Evaluates a model. Memory does not grow with the data, and no result depends on the batch size.
#[must_use]
pub struct Evaluator<'a> {
    model: &'a Autoencoder,
    batch: Option<usize>,
    seed: u64,
    mask_noise: Option<Vec<f32>>,
    workers: usize,
    limits: Option<Limits>,
}

impl<'a> Evaluator<'a> {
    /// With an automatic batch size and seed 0.
    pub fn new(model: &'a Autoencoder) -> Self {
        Self { model, batch: None, seed: 0, mask_noise: None, workers: 0, limits: None }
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

    /// Evaluates `dataset`.
    pub fn run(&self, dataset: &Dataset) -> Result<Evaluation> {
        self.for_each(dataset, |_| Ok(()))
    }

    /// Evaluates `dataset`, and hands each result to `visit` once, in order. An error from `visit` stops it.
    pub fn for_each(&self, dataset: &Dataset, mut visit: impl FnMut(Evaluated) -> Result<()>) -> Result<Evaluation> {
        let (model, runtime, patches) = (self.model, self.model.runtime(), self.model.architecture().patches());
        if let Some(rows) =
            self.mask_noise.as_ref().map(|noise| noise.len() / patches).filter(|rows| *rows < dataset.len())
        {
            return Err(Error::input(format!(
                "the mask noise has {rows} rows, and there are {} images",
                dataset.len()
            )));
        }
        let limits = self.limits.clone().map_or_else(|| Limits::of(runtime.device()), Ok)?;
        // Larger batches than these are no faster.
        let ceiling = if runtime.device().is_cpu() { 8 } else { 128 };
        let mut plan = BatchPlan::new(self.batch, &model.footprint(Keep::Nothing), &limits)?.at_most(ceiling);

        let (mut skipped, mut metrics, mut loss) = (Vec::new(), ImageMetrics::default(), 0.0);
        let samples = Samples::new(
            dataset.clone(),
            evaluation_transform(model.architecture())?,
            worker_count(self.workers),
            runtime.is_strict(),
        );
        let images = samples.filter_map(|sample| match sample {
            Ok(Sample::Image { index, image }) => Some(Ok((index, image))),
            Ok(Sample::Skipped(file)) => {
                runtime.notify(format!("skipped {}: {}", file.path, file.reason));
                skipped.push(file);
                None
            }
            Err(error) => Some(Err(error)),
        });
        let rng = Rng::new(self.seed).named("evaluation noise");
        let noise = |index: usize| match &self.mask_noise {
            Some(noise) => Noise::Mask(noise[index * patches..][..patches].to_vec()),
            None => Noise::Seeded(rng.fork(index as u64)),
        };
        plan.for_each_batch(images, |batch| {
            let pixels = batch.iter().map(|(_, image)| image.pixels()).collect::<Vec<_>>().concat();
            let results =
                model.reconstruct(&pixels, &batch.iter().map(|(index, _)| noise(*index)).collect::<Vec<_>>())?;
            let scored = batch
                .par_iter()
                .zip(results)
                .map(|((index, original), result)| Evaluated::new(*index, original, result));
            scored.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|evaluated| {
                metrics.add(&evaluated.scores);
                loss += evaluated.loss;
                visit(evaluated)
            })
        })?;
        let Some(summary) = metrics.summary() else {
            let first =
                skipped.first().map_or(String::new(), |file| format!(", such as {}: {}", file.path, file.reason));
            return Err(Error::input(format!("none of the {} images could be read{first}", dataset.len())));
        };
        let (images, psnr, ssim, mse, mae, r2) =
            (summary.images, summary.psnr, summary.ssim, summary.mse, summary.mae, summary.r2);
        let (batch, bound_by, exceeded) = (plan.batch().min(images), plan.bound_by(), plan.exceeded());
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
