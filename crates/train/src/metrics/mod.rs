//! How close reconstructions are to their originals, on the `[0, 1]` scale.
//!
//! Pixels are whole levels, of 8 bits or of an f32's 24, so their sums are kept as exact integers. R² then loses nothing to cancellation, however many
//! images there are, and no score depends on how the images were batched.

mod frechet;
mod ssim;

pub(crate) use frechet::Moments;
use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::data::Image;

/// The level of white in a picture of floats.
const FLOAT_WHITE: u32 = 1 << 24;

/// A picture's values as whole numbers, and the one that is white.
fn levels(image: &Image) -> (Vec<u32>, f64) {
    if image.format().window().is_none() {
        return (image.pixels().iter().copied().map(u32::from).collect(), 255.0);
    }
    let level = |value: f32| (value.min(1.0) * FLOAT_WHITE as f32).round() as u32;
    (image.format().unpack(image.pixels()).into_iter().map(level).collect(), FLOAT_WHITE.into())
}

/// Sums over channel values, in levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Sums {
    count: u128,
    original: u128,
    original_squared: u128,
    error_squared: u128,
}

impl Sums {
    fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.original += other.original;
        self.original_squared += other.original_squared;
        self.error_squared += other.error_squared;
    }

    /// As in scikit-learn, a constant original scores 1 if it is matched exactly and 0 otherwise.
    fn r2(&self) -> f64 {
        let (residual, spread) =
            (self.count * self.error_squared, self.count * self.original_squared - self.original.pow(2));
        match (residual, spread) {
            (0, _) => 1.0,
            (_, 0) => 0.0,
            _ => 1.0 - residual as f64 / spread as f64,
        }
    }
}

/// The scores of one reconstruction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ImageScores {
    /// Peak signal-to-noise ratio in decibels, at most [`ImageScores::MAX_PSNR`].
    pub psnr: f64,
    /// Structural similarity, as torchmetrics' default with a data range of 1.
    pub ssim: f64,
    /// Mean squared error.
    pub mse: f64,
    /// Mean absolute error.
    pub mae: f64,
    /// LPIPS, if an [`Evaluator`](crate::Evaluator) was asked for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lpips: Option<f64>,
    #[serde(skip)]
    sums: Sums,
}

/// [`ImageScores`] whole, as one rank sends them to another.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ImageScores")]
pub(crate) struct WholeScores {
    lpips: Option<f64>,
    psnr: f64,
    ssim: f64,
    mse: f64,
    mae: f64,
    sums: Sums,
}

impl ImageScores {
    /// The PSNR of identical images, which would otherwise make every mean infinite.
    pub const MAX_PSNR: f64 = 100.0;

    /// Compares two images of the same size and format.
    pub fn of(original: &Image, reconstruction: &Image) -> Result<Self> {
        if (original.width(), original.height()) != (reconstruction.width(), reconstruction.height()) {
            return Err(Error::input(format!("cannot compare {original:?} with {reconstruction:?}: the sizes differ")));
        }
        if original.format() != reconstruction.format() {
            let (first, second) = (original.format(), reconstruction.format());
            return Err(Error::input(format!("cannot compare {first} with {second} pixels")));
        }
        let ((first, white), (second, _)) = (levels(original), levels(reconstruction));
        let [mut total, mut squares, mut errors, mut error_squares] = [0u128; 4];
        for (&value, &guess) in first.iter().zip(&second) {
            let (value, error) = (u128::from(value), u128::from(value.abs_diff(guess)));
            total += value;
            squares += value * value;
            errors += error;
            error_squares += error * error;
        }
        let count = first.len();
        let mse = error_squares as f64 / (count as f64 * white * white);
        Ok(Self {
            psnr: (10.0 * mse.recip().log10()).min(Self::MAX_PSNR),
            ssim: ssim::mean([&first, &second], original.size(), white),
            mse,
            mae: errors as f64 / (count as f64 * white),
            lpips: None,
            sums: Sums {
                count: count as u128,
                original: total,
                original_squared: squares,
                error_squared: error_squares,
            },
        })
    }
}

/// Running totals of [`ImageScores`], in constant memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct ImageMetrics {
    images: usize,
    psnr: f64,
    ssim: f64,
    mse: f64,
    mae: f64,
    lpips: Option<f64>,
    sums: Sums,
}

/// The scores of a set of images. Every image weighs the same in the means.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// How many images were scored.
    pub images: usize,
    /// The mean of the images' PSNR, in decibels.
    pub psnr: f64,
    /// The mean SSIM.
    pub ssim: f64,
    /// The mean squared error.
    pub mse: f64,
    /// The mean absolute error.
    pub mae: f64,
    /// The coefficient of determination over all values, as scikit-learn's `r2_score` of the flattened arrays.
    pub r2: f64,
    /// The mean LPIPS, if the images have it.
    pub lpips: Option<f64>,
}

impl ImageMetrics {
    /// Counts one more image.
    pub fn add(&mut self, scores: &ImageScores) {
        self.images += 1;
        self.psnr += scores.psnr;
        self.ssim += scores.ssim;
        self.mse += scores.mse;
        self.mae += scores.mae;
        self.lpips = scores.lpips.map(|lpips| self.lpips.unwrap_or_default() + lpips);
        self.sums.add(&scores.sums);
    }

    /// The scores so far, or `None` before the first image.
    pub fn summary(&self) -> Option<Summary> {
        let mean = |total: f64| total / self.images as f64;
        (self.images > 0).then(|| Summary {
            images: self.images,
            psnr: mean(self.psnr),
            ssim: mean(self.ssim),
            mse: mean(self.mse),
            mae: mean(self.mae),
            r2: self.sums.r2(),
            lpips: self.lpips.map(mean),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{fixture, input_error, noise, reference};

    fn assert_close<const N: usize>(ours: [f64; N], expected: [f64; N]) {
        assert!(ours.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-10), "{ours:?} for {expected:?}");
    }

    fn flat(side: usize, level: u8) -> Image {
        Image::new(side, side, vec![level; side * side * 3]).unwrap()
    }

    fn summary_of(original: &Image, reconstruction: &Image) -> Summary {
        let mut metrics = ImageMetrics::default();
        metrics.add(&ImageScores::of(original, reconstruction).unwrap());
        metrics.summary().unwrap()
    }

    #[test]
    fn scores_match_torchmetrics_and_scikit_learn() {
        let (each, all): (Vec<[f64; 4]>, [f64; 5]) = reference("metrics");
        let mut metrics = ImageMetrics::default();
        for (index, expected) in each.into_iter().enumerate() {
            let [a, b] = ["a", "b"].map(|side| Image::open(fixture(&format!("metrics/{index}{side}.png"))).unwrap());
            let scores = ImageScores::of(&a, &b).unwrap();
            assert_close([scores.psnr, scores.ssim, scores.mse, scores.mae], expected);
            metrics.add(&scores);
        }
        let Summary { psnr, ssim, mse, mae, r2, .. } = metrics.summary().unwrap();
        assert_close([psnr, ssim, mse, mae, r2], all);
    }

    #[test]
    fn identical_images_of_any_size_score_perfectly() {
        for image in [noise(1, 1, 0), noise(2, 30, 0), noise(30, 5, 0), flat(12, 9)] {
            let Summary { psnr, ssim, mse, mae, r2, .. } = summary_of(&image, &image);
            assert_close([psnr, ssim, mse, mae, r2], [ImageScores::MAX_PSNR, 1.0, 0.0, 0.0, 1.0]);
        }
    }

    #[test]
    fn flat_images_smaller_than_the_window_score_their_luminance_term() {
        let summary = summary_of(&flat(3, 51), &flat(3, 102));
        assert_close([summary.ssim, summary.r2], [(2.0 * 0.2 * 0.4 + 1e-4) / (0.04 + 0.16 + 1e-4), 0.0]);
    }

    #[test]
    fn nothing_is_made_up_for_missing_or_mismatched_images() {
        assert_eq!(ImageMetrics::default().summary(), None);
        assert!(input_error(ImageScores::of(&noise(2, 3, 0), &noise(3, 2, 0))).contains("2x3"));
    }
}
