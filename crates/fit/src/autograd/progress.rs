//! What a fit reports, on its way and at its end.

use std::path::{Path, PathBuf};

use sconce_runtime::Report;
use serde::Serialize;

use crate::{Event, StepFigures, checkpoint};

/// What one step did.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub step: u64,
    /// The mean loss of its samples, before the update.
    pub loss: f64,
    /// The learning rate.
    pub lr: f64,
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
}

impl StepFigures for Step {
    fn loss(&self) -> f64 {
        self.loss
    }
}

/// The figures of one validation. Only a regression has the last three.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Validation {
    /// The steps taken before it.
    pub step: u64,
    /// What decides the best weights. For a regression it is the mean squared error.
    pub loss: f64,
    /// The mean squared error.
    pub mse: Option<f64>,
    /// The mean absolute error.
    pub mae: Option<f64>,
    /// The mean of each output's R², as scikit-learn's `r2_score`. It needs two samples.
    pub r2: Option<f64>,
}

impl Validation {
    pub(super) fn of(validation: &checkpoint::Validation) -> Self {
        let [mse, mae, r2] = ["mse", "mae", "r2"].map(|name| validation.metrics.get(name).copied());
        Self { step: validation.step, loss: validation.loss, mse, mae, r2 }
    }
}

/// What a fit tells its observer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A step was taken. After a rollback, steps come again.
    Stepped(Step),
    /// A validation ended. Only rank 0 is told.
    Validated(Validation),
    /// A checkpoint was written to this folder. Only rank 0 is told.
    Saved(&'a Path),
}

impl<'a> Progress<'a> {
    pub(super) fn of(event: Event<'a, Step>) -> Self {
        match event {
            Event::Stepped { step, .. } => Self::Stepped(*step),
            Event::Validated { validation, .. } => Self::Validated(Validation::of(validation)),
            Event::Saved { checkpoint } => Self::Saved(checkpoint),
        }
    }
}

/// How a fit ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The steps taken, those before a resume included.
    pub steps: u64,
    /// The last step's loss.
    pub loss: f64,
    /// The figures of the weights that the variables now hold. An interrupted fit has none.
    pub validation: Option<Validation>,
    /// The validation with the lowest loss.
    pub best: Option<Validation>,
    /// Whether validation stopped improving.
    pub stopped_early: bool,
    /// Whether it was asked to stop. It then has a checkpoint to resume from, and no `final` folder.
    pub interrupted: bool,
    /// The `final` folder, on rank 0.
    pub model: Option<PathBuf>,
    /// The device, fallbacks and pins.
    pub runtime: Report,
}
