//! Sconce's training checkpoints.
//!
//! A checkpoint is a folder of safetensors files and a manifest with their checksums. It holds the frozen encoder too, so
//! its model opens on any machine with no other file. It is written under a hidden name and renamed once it is on the disk.

mod manifest;
mod store;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_core::{Device, Tensor};
pub(crate) use manifest::{History, Manifest, Plan, State};
use sconce_formats::sha256;
use sconce_formats::text::expand_home;
use sconce_models::source::Hub;
use sconce_models::vision::{Blueprint, Weights};
use sconce_runtime::weights::{WeightFile, write_safetensors};
use sconce_runtime::{Error, Result};
pub(crate) use store::Store;

use crate::trainer::{DiscriminatorState, NetworkState, Snapshot, Trainer};

const WEIGHTS: &str = "model.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

/// Opens anything that [`Blueprint::open`] does, a checkpoint, or a run's folder, which stands for its final model.
pub fn open_model(name: &str, hub: &Hub) -> Result<Blueprint> {
    let path = expand_home(Path::new(name));
    if is_checkpoint(&path) {
        return Checkpoint::open(&path)?.blueprint();
    }
    let final_model = path.join("final");
    match newest(&path) {
        Some(_) if final_model.is_dir() => open_exported(&final_model.to_string_lossy(), hub),
        Some(checkpoint) => Err(Error::input(format!(
            "the run in {name} has not finished. Its newest checkpoint is {}",
            checkpoint.display()
        ))),
        None if final_model.is_dir() && path.join("run.toml").is_file() => {
            open_exported(&final_model.to_string_lossy(), hub)
        }
        None => open_exported(name, hub),
    }
}

/// A model that lies in a run's folder is tied to the checkpoint that it was written from, if that is still there.
///
/// It is found by its weights, since early stopping, a longer run or a deleted checkpoint make it another than the newest.
fn open_exported(name: &str, hub: &Hub) -> Result<Blueprint> {
    let blueprint = Blueprint::open(name, hub)?;
    let Ok(path) = expand_home(Path::new(name)).canonicalize() else { return Ok(blueprint) };
    let Some(run) = path.ancestors().nth(if path.is_file() { 2 } else { 1 }) else { return Ok(blueprint) };
    let tied = Store::of_run(run).list().into_iter().rev().find_map(|(_, checkpoint)| {
        let manifest = Manifest::read(&checkpoint).ok()?.ok()?;
        let file = WeightFile::open(checkpoint.join(WEIGHTS)).ok()?;
        blueprint.exported_from(file, manifest.sha256.get(WEIGHTS)?, manifest.state.step)
    });
    Ok(tied.unwrap_or(blueprint))
}

/// Opens the tensors of a weight file, a model folder, a checkpoint, or a run's newest checkpoint.
pub fn open_weights(path: impl AsRef<Path>) -> Result<WeightFile> {
    let path = expand_home(path.as_ref());
    let path = newest(&path).unwrap_or(path);
    if is_checkpoint(&path) {
        Checkpoint::open(&path)?;
    }
    let exported_decoder = path.join("model.pt");
    WeightFile::open(if exported_decoder.is_file() { exported_decoder } else { path })
}

fn is_checkpoint(path: &Path) -> bool {
    path.join(manifest::CHECKSUM).exists() || path.join(OPTIMIZER).exists()
}

/// The newest checkpoint of the run in `folder`. Its contents are not read.
pub fn newest(folder: &Path) -> Option<PathBuf> {
    Store::of_run(folder).list().pop().map(|(_, path)| path)
}

/// A checkpoint whose files match their checksums.
pub(crate) struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(crate) state: State,
}

impl Checkpoint {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::verify(path, Manifest::read(path)??)
    }

    fn verify(path: &Path, manifest: Manifest) -> Result<Self> {
        for name in [WEIGHTS, OPTIMIZER] {
            if manifest.sha256.get(name) != Some(&sha256(path.join(name))?) {
                return Err(Error::reading(&path.join(name), "it is damaged: its checksum is not the manifest's"));
            }
        }
        Ok(Self { path: path.into(), state: manifest.state })
    }

    pub(crate) fn blueprint(&self) -> Result<Blueprint> {
        let file = WeightFile::open(self.path.join(WEIGHTS))?;
        Ok(Blueprint::with_weights(self.state.architecture.clone(), file).at_step(self.state.step))
    }

    /// What training had changed, laid out for `trainer`.
    pub(crate) fn snapshot(&self, trainer: &Trainer) -> Result<Snapshot> {
        let (model, optimizer) =
            (WeightFile::open(self.path.join(WEIGHTS))?, WeightFile::open(self.path.join(OPTIMIZER))?);
        let network = |weights: &Weights, file: &WeightFile, averaged: bool| {
            let read = |file, group| gather(file, group, weights.trained(), |flat| weights.split(flat));
            Ok::<_, Error>(NetworkState {
                weights: read(file, "model")?,
                moments: [read(&optimizer, MOMENTS[0])?, read(&optimizer, MOMENTS[1])?],
                average: averaged.then(|| read(file, "ema")).transpose()?,
            })
        };
        let discriminator = self.state.discriminator_updates.zip(trainer.head_weights()).map(|(updates, weights)| {
            let vectors = gather(&optimizer, "model", weights.frozen(), |flat| weights.split_frozen(flat))?;
            Ok::<_, Error>(DiscriminatorState { updates, heads: network(weights, &optimizer, false)?, vectors })
        });
        Ok(Snapshot {
            step: self.state.step,
            loss_scale: self.state.loss_scale,
            model: network(trainer.model().weights(), &model, self.state.config.optimizer.ema > 0.0)?,
            discriminator: discriminator.transpose()?,
            cost: Duration::ZERO,
        })
    }
}

type Named = Vec<(String, Tensor)>;

/// A host buffer shaped `like` another, with the parts that `split` names read from `group` in `file`.
fn gather(file: &WeightFile, group: &str, like: &Tensor, split: impl Fn(&Tensor) -> Result<Named>) -> Result<Tensor> {
    let flat = Tensor::zeros(like.shape(), candle_core::DType::F32, &Device::Cpu)?;
    for (name, part) in split(&flat)? {
        let stored = file.load(&format!("{group}.{name}"), &Device::Cpu)?;
        if stored.dims() != part.dims() {
            return Err(Error::reading(
                file.path(),
                format!("{name} has shape {:?}, not {:?}", stored.dims(), part.dims()),
            ));
        }
        part.slice_set(&stored, 0, 0)?;
    }
    Ok(flat)
}

fn grouped(group: &str, tensors: Named) -> Named {
    tensors.into_iter().map(|(name, tensor)| (format!("{group}.{name}"), tensor)).collect()
}

/// A network's weights with their average, and its moments.
fn name_tensors(state: &NetworkState, weights: &Weights, frozen: Named) -> Result<[Named; 2]> {
    let split = |group: &str, flat: &Tensor| weights.split(flat).map(|tensors| grouped(group, tensors));
    let average = state.average.as_ref().map_or(Ok(Vec::new()), |average| split("ema", average))?;
    Ok([
        [split("model", &state.weights)?, grouped("model", frozen), average].concat(),
        [split(MOMENTS[0], &state.moments[0])?, split(MOMENTS[1], &state.moments[1])?].concat(),
    ])
}

fn write(folder: &Path, state: State, snapshot: &Snapshot, trainer: &Trainer) -> Result<()> {
    let weights = trainer.model().weights();
    let [model, mut optimizer] = name_tensors(&snapshot.model, weights, weights.frozen_on_host()?)?;
    // Only training needs the discriminator, so all of it lies with the optimiser.
    if let Some((DiscriminatorState { heads, vectors, .. }, weights)) =
        snapshot.discriminator.as_ref().zip(trainer.head_weights())
    {
        optimizer.extend(name_tensors(heads, weights, weights.split_frozen(vectors)?)?.concat());
    }
    fs::create_dir_all(folder).map_err(|cause| Error::writing(folder, cause))?;
    let mut checksums = BTreeMap::new();
    for (name, tensors) in [(WEIGHTS, model), (OPTIMIZER, optimizer)] {
        write_safetensors(folder.join(name), &tensors, &[("saved_on", &state.runtime.device.to_string())])?;
        checksums.insert(name.to_string(), sha256(folder.join(name))?);
    }
    Manifest::new(checksums, state).write(folder)
}
