//! What the image trainer keeps in a checkpoint.

use sconce_fit::checkpoint::{Contents, OPTIMIZER, WEIGHTS};
use sconce_fit::{NetworkState, Snapshot};
use sconce_models::vision::{Architecture, Blueprint};
use sconce_runtime::Result;
use sconce_runtime::weights::WeightFile;
use serde::{Deserialize, Serialize};

use crate::Trainer;
use crate::config::Config;
use crate::run::Fingerprints;

pub(crate) type Checkpoint = sconce_fit::checkpoint::Checkpoint<Record>;
pub(crate) type State = sconce_fit::checkpoint::State<Record>;

/// The image trainer's part of the manifest.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) architecture: Architecture,
    pub(crate) frozen_encoder: bool,
    pub(crate) config: Config,
    /// Of the training images' names.
    pub(crate) data_fingerprint: String,
    /// Not every checkpoint of version 1 has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) contents: Option<Fingerprints>,
    /// If the checkpoint holds a discriminator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) discriminator_updates: Option<u64>,
    pub(crate) plan: Plan,
}

/// The choices that decide the order of sums, and so the last bits of a result.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) micro_batch: usize,
    pub(crate) threads: usize,
    #[serde(default = "one")]
    pub(crate) ranks: usize,
}

fn one() -> usize {
    1
}

pub(crate) fn blueprint(checkpoint: &Checkpoint) -> Result<Blueprint> {
    let file = WeightFile::open(checkpoint.path.join(WEIGHTS))?;
    Ok(Blueprint::with_weights(checkpoint.state.task.architecture.clone(), file).at_step(checkpoint.state.step))
}

/// What training had changed, laid out for `trainer`.
pub(crate) fn snapshot(checkpoint: &Checkpoint, trainer: &Trainer) -> Result<Snapshot> {
    let State { step, loss_scale, task, .. } = &checkpoint.state;
    let weights = WeightFile::open(checkpoint.path.join(WEIGHTS))?;
    let optimizer = WeightFile::open(checkpoint.path.join(OPTIMIZER))?;
    let like = trainer.model().weights();
    let mut model = NetworkState::read(&like, &weights, &optimizer, *step)?;
    if task.config.optimizer.ema > 0.0 {
        model = model.read_average(&like, &weights)?;
    }
    let mut networks = vec![model];
    if let Some((updates, heads)) = task.discriminator_updates.zip(trainer.head_weights()) {
        networks.push(NetworkState::read(heads, &optimizer, &optimizer, updates)?.read_buffers(heads, &optimizer)?);
    }
    Ok(Snapshot { step: *step, loss_scale: *loss_scale, networks })
}

/// The checkpoint of a `snapshot` of `trainer`.
pub(crate) fn contents(record: Record, snapshot: &Snapshot, trainer: &Trainer) -> Result<Contents<Record>> {
    let like = trainer.model().weights();
    let model = &snapshot.networks[0];
    let mut contents =
        Contents { record, weights: model.named_weights(&like)?, optimizer: model.named_moments(&like)? };
    // Only training needs the discriminator, so all of it lies with the optimiser.
    if let Some((state, heads)) = snapshot.networks.get(1).zip(trainer.head_weights()) {
        contents.record.discriminator_updates = Some(state.updates);
        contents.optimizer.extend(state.named_weights(heads)?);
        contents.optimizer.extend(state.named_moments(heads)?);
    }
    Ok(contents)
}
