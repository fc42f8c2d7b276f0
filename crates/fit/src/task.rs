//! What the loop needs of a model and its data.

use std::collections::BTreeMap;
use std::path::Path;

use sconce_runtime::{Result, Runtime};
use serde::Serialize;

use crate::Snapshot;
use crate::checkpoint::Contents;

/// A model, its data and its optimiser.
///
/// Every rank makes the same calls in the same order, so a task may talk to the other ranks in any of them. The
/// exceptions are [`Self::contents`], [`Self::export`] and the [`Self::model`] for it, which are rank 0's alone.
pub trait Task {
    /// What the samples are called in messages and logs, such as `images`.
    const SAMPLES: &'static str;
    /// The validation figures of which more is better.
    const MAXIMISED: &'static [&'static str] = &[];

    /// This rank's samples for one step.
    type Batch;
    /// What a step reports. Each number in it is logged.
    type Step: StepFigures;
    /// A model to validate or export.
    type Model;
    /// What the task keeps in a checkpoint's manifest.
    type Record: Serialize;

    /// The runtime that it computes on.
    fn runtime(&self) -> &Runtime;

    /// The samples of the next step. They must follow from the number of that step, so that a rollback repeats them.
    fn next_batch(&mut self) -> Result<Self::Batch>;

    /// Takes a step. With `spot_check`, its products are checked.
    fn step(&mut self, batch: &Self::Batch, spot_check: bool) -> Result<Self::Step>;

    /// Copies all that training changes to the host.
    fn snapshot(&self) -> Result<Snapshot>;

    /// Goes back to `snapshot`, in its data too.
    fn restore(&mut self, snapshot: &Snapshot) -> Result<()>;

    /// What a checkpoint of `snapshot` holds.
    fn contents(&self, snapshot: &Snapshot) -> Result<Contents<Self::Record>>;

    /// The model in the folder of a `checkpoint`, or else the present one, which is dropped before the next step.
    fn model(&self, checkpoint: Option<&Path>) -> Result<Self::Model>;

    /// Scores `model` on the validation samples.
    fn validate(&mut self, model: &Self::Model) -> Result<Scores>;

    /// Writes `model` to a new folder, as the run's result.
    fn export(&self, model: &Self::Model, folder: &Path) -> Result<()>;
}

/// The figures of one step, which serialise to an object of numbers.
pub trait StepFigures: Serialize {
    /// The loss that the step lowered.
    fn loss(&self) -> f64;
}

/// What a validation found.
pub struct Scores {
    /// The loss, which decides which weights are the best unless `train.monitor` names another figure.
    pub loss: f64,
    /// Other figures to log, by name.
    pub metrics: BTreeMap<String, f64>,
    /// Something to look at. Only rank 0's is used.
    pub picture: Option<Picture>,
}

/// An RGB picture for the run's folder and for TensorBoard.
pub struct Picture {
    /// Its name in TensorBoard.
    pub tag: &'static str,
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// The bytes of its PNG file.
    pub png: Vec<u8>,
}
