//! What a run reports, on its way and at its end.

use std::path::{Path, PathBuf};

use sconce_fit::{Event, checkpoint};
use sconce_runtime::Report;
use serde::{Deserialize, Serialize};

use crate::Step;
use crate::data::Skipped;

/// The figures of one validation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// The steps taken before it.
    pub step: u64,
    /// The model's own loss, and any weighted LPIPS that is trained on.
    pub loss: f64,
    /// Peak signal-to-noise ratio in dB.
    pub psnr: f64,
    /// Structural similarity.
    pub ssim: f64,
    /// The model's own loss alone, if LPIPS is trained on too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pixel_loss: Option<f64>,
    /// LPIPS, if it is trained on or monitored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lpips: Option<f64>,
    /// rFID, if it is asked for or monitored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fid: Option<f64>,
}

impl Validation {
    pub(super) fn of(validation: &checkpoint::Validation) -> Self {
        let metric = |name: &str| validation.metrics.get(name).copied();
        Self {
            step: validation.step,
            loss: validation.loss,
            psnr: metric("psnr").unwrap_or(f64::NAN),
            ssim: metric("ssim").unwrap_or(f64::NAN),
            pixel_loss: metric("pixel_loss"),
            lpips: metric("lpips"),
            fid: metric("fid"),
        }
    }
}

/// What a run tells its observer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The model is loaded.
    #[non_exhaustive]
    Started {
        /// The steps already taken.
        step: u64,
        /// All steps.
        steps: u64,
        /// The number of trained parameters.
        parameters: usize,
        /// Training images.
        images: usize,
        /// Whether the pixel metrics flatter the model, as they do a ViT-MAE with normalised targets.
        has_normalised_targets: bool,
        /// The device and type.
        runtime: &'a Report,
    },
    /// A step was taken.
    #[non_exhaustive]
    Stepped {
        /// Its figures.
        step: &'a Step,
        /// Its speed.
        images_per_s: f64,
    },
    /// A validation ended. Only rank 0 is told.
    #[non_exhaustive]
    Validated {
        /// Its figures.
        validation: &'a Validation,
        /// The sheet of pictures that it left.
        sheet: &'a Path,
    },
    /// A checkpoint was written. Only rank 0 is told.
    #[non_exhaustive]
    Saved {
        /// Its folder.
        checkpoint: &'a Path,
    },
}

/// Tells `observer` of an event of the loop.
pub(super) fn relay(event: Event<Step>, observer: &mut dyn FnMut(Progress)) {
    match event {
        Event::Stepped { step, samples_per_s } => observer(Progress::Stepped { step, images_per_s: samples_per_s }),
        Event::Validated { validation, picture } => {
            if let Some(sheet) = picture {
                observer(Progress::Validated { validation: &Validation::of(validation), sheet });
            }
        }
        Event::Saved { checkpoint } => observer(Progress::Saved { checkpoint }),
    }
}

/// How a run ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// The steps taken, those before a resume included.
    pub steps: u64,
    /// The training images, counting any that are unreadable.
    pub images: usize,
    /// The validation images, likewise. It is 0 if progress is shown on training images.
    pub val_images: usize,
    /// The last step's loss.
    pub loss: f64,
    /// The validation before the first step, unless the validation images have changed since.
    pub initial: Option<Validation>,
    /// The validation with the best monitored figure.
    pub best: Option<Validation>,
    /// The name of that figure.
    pub monitor: String,
    /// Whether validation stopped improving.
    pub stopped_early: bool,
    /// Whether it was asked to stop. It then has a checkpoint to resume from, and no model.
    pub interrupted: bool,
    /// The `final` folder, on rank 0.
    #[serde(serialize_with = "lossy")]
    pub model: Option<PathBuf>,
    /// Images that could not be read, since the run was last started.
    pub skipped: Vec<Skipped>,
    /// The device, fallbacks and pins.
    pub runtime: Report,
}

fn lossy<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}
