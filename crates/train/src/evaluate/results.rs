//! What an evaluation finds, for one image and for all.

use sconce_models::vision::{PixelFormat, Reconstruction, Resolution};
use sconce_runtime::Result;
use sconce_runtime::stream::Bound;
use serde::{Deserialize, Serialize};

use crate::data::{Image, Skipped};
use crate::metrics::{ImageScores, WholeScores};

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
    /// The mean LPIPS, if it was [asked for](super::Evaluator::lpips).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lpips: Option<f64>,
    /// The Fréchet distance between DINOv2's features of the originals and of the reconstructions, if it was
    /// [asked for](super::Evaluator::frechet). It is not FID, and not on FID's scale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frechet_dinov2: Option<f64>,
    /// FID between the originals and the reconstructions, which papers call rFID, if it was
    /// [asked for](super::Evaluator::fid).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fid: Option<f64>,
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
    pub(super) fn new(index: usize, original: &Image, result: Reconstruction) -> Result<Self> {
        let image = |pixels| Image::with_format(original.size(), original.format(), pixels);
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
pub(super) struct Record {
    index: usize,
    pub(super) loss: f64,
    #[serde(with = "WholeScores")]
    pub(super) scores: ImageScores,
    /// How many of its [pictures](Evaluated::pictures) are sent to rank 0.
    pictures: usize,
    size: Resolution,
}

impl Record {
    /// Adds the pictures of `result` to `pixels`, if they are wanted.
    pub(super) fn of(result: &Evaluated, pixels: Option<&mut Vec<u8>>) -> Self {
        let pictures = pixels.map_or(0, |pixels| {
            let pictures = result.pictures();
            pictures.iter().for_each(|picture| pixels.extend_from_slice(picture.pixels()));
            pictures.len()
        });
        Self { index: result.index, loss: result.loss, scores: result.scores, pictures, size: result.original.size() }
    }

    /// Takes its pictures from the front of `pixels`, if it has any.
    pub(super) fn with_pictures(&self, pixels: &mut &[u8], format: PixelFormat) -> Result<Option<Evaluated>> {
        let bytes = self.size.area() * format.bytes();
        let mut next = || Image::with_format(self.size, format, pixels.split_off(..bytes).unwrap_or_default().into());
        let Self { index, loss, scores, pictures: pictures @ 1.., .. } = *self else { return Ok(None) };
        let (original, masked) = (next()?, (pictures > 2).then(&mut next).transpose()?);
        Ok(Some(Evaluated { index, original, masked, reconstruction: next()?, loss, scores }))
    }
}
