//! Scores one set of images against another, without a model.

mod pairing;

use std::sync::Arc;

use rayon::prelude::*;
use sconce_models::vision::{Dinov2, Inception, Lpips, PixelFormat, Resolution};
use sconce_runtime::{Error, Result, Runtime};
use serde::Serialize;

use self::pairing::Pairing;
use crate::Ranks;
use crate::config::worker_count;
use crate::data::{Dataset, Image, Prepare, Sample, Samples, Skipped, Transform};
use crate::evaluate::{Judges, none_readable};
use crate::metrics::{ImageMetrics, ImageScores};

/// The images of each set that are held at a time.
const BATCH: usize = 32;

/// The figures of two sets. Those of pairs are absent if the sets do not pair up, and the others unless asked for.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Compared {
    /// The images read of the first set.
    pub images: usize,
    /// Those of the second.
    pub other_images: usize,
    /// Images that could not be read.
    pub skipped: Vec<Skipped>,
    /// The mean peak signal-to-noise ratio of the pairs, in dB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub psnr: Option<f64>,
    /// Their mean structural similarity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssim: Option<f64>,
    /// Their mean squared error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mse: Option<f64>,
    /// Their mean absolute error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mae: Option<f64>,
    /// Their mean LPIPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lpips: Option<f64>,
    /// The Fréchet distance between the sets on DINOv2's features.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frechet_dinov2: Option<f64>,
    /// That on Inception's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fid: Option<f64>,
}

/// Compares two sets of images. Memory does not grow with them.
#[must_use]
pub struct Comparison<'a> {
    runtime: &'a Runtime,
    judges: Judges<'a>,
    crop: Option<Resolution>,
    format: PixelFormat,
    on_progress: Box<dyn Fn(usize) -> Result<()> + 'a>,
}

impl<'a> Comparison<'a> {
    /// By PSNR, SSIM and pixel errors, of 8-bit RGB images at their own sizes. Any network must be on `runtime`.
    pub fn new(runtime: &'a Runtime) -> Self {
        Self {
            runtime,
            judges: Judges::default(),
            crop: None,
            format: PixelFormat::RGB,
            on_progress: Box::new(|_| Ok(())),
        }
    }

    /// Also scores each pair by `lpips`.
    pub fn lpips(mut self, lpips: &'a Lpips) -> Self {
        self.judges.lpips = Some(lpips);
        self
    }

    /// Also takes the Fréchet distance on the features of `dinov2`.
    pub fn frechet(mut self, dinov2: &'a Dinov2) -> Self {
        self.judges.dinov2 = Some(dinov2);
        self
    }

    /// Also takes FID.
    pub fn fid(mut self, inception: &'a Inception) -> Self {
        self.judges.inception = Some(inception);
        self
    }

    /// First brings every image to `size` by ADM's centre crop, as an RAE's evaluation does.
    pub fn crop(self, size: impl Into<Option<Resolution>>) -> Self {
        Self { crop: size.into(), ..self }
    }

    /// Reads the images in another `format`.
    pub fn format(self, format: PixelFormat) -> Self {
        Self { format, ..self }
    }

    /// Tells `observer` how many images of the larger set are done. An error from it stops the work.
    pub fn on_progress(self, observer: impl Fn(usize) -> Result<()> + 'a) -> Self {
        Self { on_progress: Box::new(observer), ..self }
    }

    /// Pairs the images by name, or else by order. Sets that do not pair up have only Fréchet distances.
    pub fn run(&self, first: &Dataset, second: &Dataset) -> Result<Compared> {
        self.judges.check(self.format)?;
        let Pairing { sets, mut obstacle, notes } =
            Pairing::of(&first.read_as(self.format)?, &second.read_as(self.format)?);
        notes.iter().for_each(|note| self.runtime.notify(note));
        self.allow_unpaired(obstacle.as_deref())?;
        let prepare: Prepare = match self.crop {
            Some(size) => Transform::AdmCentreCrop { size: size.height }.preparing(size),
            None => Arc::new(Ok),
        };
        let read =
            |set: &Dataset| Samples::new(set.clone(), prepare.clone(), worker_count(0), self.runtime.is_strict());
        let (mut samples, len) = (sets.each_ref().map(read), sets[0].len().max(sets[1].len()));
        let mut moments = [self.judges.moments(), self.judges.moments()];
        let (mut counts, mut skipped, mut metrics) = ([0; 2], Vec::new(), ImageMetrics::default());
        for start in (0..len).step_by(BATCH) {
            let batches =
                [self.next_batch(&mut samples[0], &mut skipped)?, self.next_batch(&mut samples[1], &mut skipped)?];
            for ((batch, moments), count) in batches.iter().zip(&mut moments).zip(&mut counts) {
                let images: Vec<&Image> = batch.iter().flatten().collect();
                moments.add(&self.judges.features(&images)?);
                *count += images.len();
            }
            let pairs = (start..).zip(batches[0].iter().zip(&batches[1]));
            let pairs: Vec<_> = pairs.filter_map(|(at, (a, b))| Some((at, a.as_ref()?, b.as_ref()?))).collect();
            if obstacle.is_none()
                && let Some((at, a, b)) = pairs.iter().find(|(_, a, b)| a.size() != b.size())
            {
                obstacle =
                    Some(format!("{} is {} and {} is {}", sets[0].name(*at), a.size(), sets[1].name(*at), b.size()));
                self.allow_unpaired(obstacle.as_deref())?;
            }
            if obstacle.is_none() {
                self.score(&pairs)?.iter().for_each(|scores| metrics.add(scores));
            }
            (self.on_progress)(len.min(start + BATCH))?;
        }
        let paired = metrics.summary().filter(|_| obstacle.is_none());
        if counts.contains(&0) || (obstacle.is_none() && paired.is_none()) {
            return Err(none_readable(&skipped));
        }
        let [first, second] = moments;
        let distances = first.distances(second, counts[0].min(counts[1]), &Ranks::default())?;
        Ok(Compared {
            images: counts[0],
            other_images: counts[1],
            skipped,
            psnr: paired.map(|paired| paired.psnr),
            ssim: paired.map(|paired| paired.ssim),
            mse: paired.map(|paired| paired.mse),
            mae: paired.map(|paired| paired.mae),
            lpips: paired.and_then(|paired| paired.lpips),
            frechet_dinov2: distances.frechet_dinov2,
            fid: distances.fid,
        })
    }

    /// Sets that do not pair up, for this `reason`, are of use only if nothing that was asked for needs pairs.
    fn allow_unpaired(&self, reason: Option<&str>) -> Result<()> {
        let Some(reason) = reason else { return Ok(()) };
        if self.judges.lpips.is_some() || self.judges.widths() == [None; 2] {
            return Err(Error::input(format!("{reason}, so they cannot be compared in pairs"))
                .advise("`--image-size` crops both to one size, and `--fid` alone needs no pairs"));
        }
        self.runtime.notify(format!("{reason}, so there are no figures for pairs"));
        Ok(())
    }

    /// With `None` for an image that is unreadable.
    fn next_batch(&self, samples: &mut Samples, skipped: &mut Vec<Skipped>) -> Result<Vec<Option<Image>>> {
        let keep = |sample: Result<Sample>| match sample? {
            Sample::Image { image, .. } => Ok(Some(image)),
            Sample::Skipped(file) => {
                self.runtime.notify(format!("skipped {}: {}", file.path, file.reason));
                skipped.push(file);
                Ok(None)
            }
        };
        samples.take(BATCH).map(keep).collect()
    }

    fn score(&self, pairs: &[(usize, &Image, &Image)]) -> Result<Vec<ImageScores>> {
        let mut scores: Vec<ImageScores> =
            pairs.par_iter().map(|(_, a, b)| ImageScores::of(a, b)).collect::<Result<_>>()?;
        let mut unscored = scores.iter_mut();
        for alike in pairs.chunk_by(|one, next| one.1.size() == next.1.size()) {
            let (first, second): (Vec<&Image>, Vec<&Image>) = alike.iter().map(|(_, a, b)| (*a, *b)).unzip();
            let distances = self.judges.lpips(&first, &second)?.unwrap_or_default();
            distances.into_iter().zip(unscored.by_ref()).for_each(|(distance, scores)| scores.lpips = Some(distance));
        }
        Ok(scores)
    }
}
