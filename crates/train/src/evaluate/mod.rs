//! Streams a data set through a model, in batches that are safe to launch.
//!
//! Ranks take turns at consecutive batches, and pool their scores after each round. Scores are then added in the order
//! of the images, so the figures are those of one rank.

mod decode;
mod encode;
mod judges;
mod probe;
mod results;
mod scores;
mod shard;
mod statistics;

use std::ops::Range;
use std::sync::Arc;

pub use decode::Decoded;
pub use encode::{EncodeOptions, Encoded};
pub(crate) use judges::Judges;
pub use probe::{ProbeData, ProbeOptions, Probed};
pub use results::{Evaluated, Evaluation};
use sconce_models::vision::{Architecture, Autoencoder, Dinov2, Inception, Keep, Lpips, Noise, Task};
use sconce_runtime::stream::{BatchPlan, Limits};
use sconce_runtime::{Error, Result, Rng};
pub use statistics::LatentSummary;

use self::shard::Shard;
use crate::Ranks;
use crate::data::{Dataset, Filter, Image, Prepare, Skipped, Transform};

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
    judges: Judges<'a>,
    keep_aspect: bool,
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
            judges: Judges::default(),
            keep_aspect: false,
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
        Self { judges: Judges { lpips: Some(lpips), ..self.judges }, ..self }
    }

    /// Also takes the Fréchet distance on the features of `dinov2`, which must be on the model's runtime.
    pub fn frechet(self, dinov2: &'a Dinov2) -> Self {
        Self { judges: Judges { dinov2: Some(dinov2), ..self.judges }, ..self }
    }

    /// Also takes FID between the originals and the reconstructions. `inception` must be on the model's runtime.
    pub fn fid(self, inception: &'a Inception) -> Self {
        Self { judges: Judges { inception: Some(inception), ..self.judges }, ..self }
    }

    /// Reconstructs each picture whole, at [its own aspect](Architecture::size_shaped_like), one at a time.
    pub fn keep_aspect(self, keep_aspect: bool) -> Self {
        Self { keep_aspect, ..self }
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
        if self.keep_aspect && self.mask_noise.is_some() {
            return Err(Error::input("mask noise is for one size of image, so it cannot go with keeping the aspect"));
        }
        let plan = self.plan(dataset)?;
        let dataset = dataset.read_as(model.architecture().pixel_format())?;
        Ok((self.rounds(&dataset, 0..dataset.len(), &self.ranks, &plan)?, plan))
    }

    /// The batches that this rank can take, once all are known to have the same job.
    fn plan(&self, dataset: &Dataset) -> Result<BatchPlan> {
        let models = (self.model.architecture().clone(), self.judges.lpips.is_some(), self.judges.widths());
        if let Some(rank) = self.ranks.odd_one_out(|| Ok((dataset.fingerprint(), self.seed, models)))? {
            return Err(Error::input(format!(
                "rank {rank} has other images, another seed or another model than rank 0"
            )));
        }
        self.batches(self.model)
    }

    fn batches(&self, model: &Autoencoder) -> Result<BatchPlan> {
        let runtime = model.runtime();
        let limits = self.limits.clone().map_or_else(|| self.ranks.limits(runtime), Ok)?;
        // Larger batches than these are no faster.
        let ceiling = if runtime.device().is_cpu() { 8 } else { 128 };
        let plan = BatchPlan::new(self.batch, &model.footprint(Keep::Nothing), &limits)?;
        Ok(plan.at_most(if self.keep_aspect { 1 } else { ceiling }))
    }

    /// This rank's part of the images at `indices`, as `ranks` share them.
    fn rounds(&self, dataset: &Dataset, indices: Range<usize>, ranks: &Ranks, plan: &BatchPlan) -> Result<Shard> {
        let architecture = self.model.architecture().clone();
        let prepare: Prepare = match self.keep_aspect {
            false => evaluation_transform(&architecture)?.preparing(architecture.size()),
            true => Arc::new(move |image| {
                let size = architecture.size_shaped_like(image.size());
                image.resize(size.width, size.height, Filter::Bicubic)
            }),
        };
        Shard::new(dataset, indices, prepare, ranks, plan.batch(), self.workers, self.model.runtime().is_strict())
    }

    fn noise(&self, index: usize) -> Noise {
        let patches = self.model.architecture().patches();
        match &self.mask_noise {
            Some(noise) => Noise::Mask(noise[index * patches..][..patches].to_vec()),
            None => Noise::Seeded(Rng::new(self.seed).named("evaluation noise").fork(index as u64)),
        }
    }

    /// What `work` makes of each batch of this rank's part of a round, once all `ranks` have a result to be trusted.
    fn in_batches<T>(
        &self,
        images: &[(usize, Image)],
        plan: &mut BatchPlan,
        ranks: &Ranks,
        work: impl Fn(&[&(usize, Image)], &[u8], &[Noise]) -> Result<T>,
    ) -> Result<Vec<T>> {
        ranks.guarded(self.model.runtime().guard(), || {
            let mut results = Vec::new();
            plan.for_each_batch(images.iter().map(Ok), |batch| {
                let pixels = batch.iter().map(|(_, image)| image.pixels()).collect::<Vec<_>>().concat();
                let noise: Vec<Noise> = batch.iter().map(|(index, _)| self.noise(*index)).collect();
                work(batch, &pixels, &noise).map(|result| results.push(result))
            })?;
            Ok(results)
        })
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
}

pub(crate) fn none_readable(skipped: &[Skipped]) -> Error {
    let first = skipped.first().map_or(String::new(), |file| format!(", such as {}: {}", file.path, file.reason));
    Error::input(format!("none of the {} images could be read{first}", skipped.len()))
}
