//! Sconce's training checkpoints.
//!
//! A checkpoint is a folder of safetensors files and a manifest with their checksums. It holds the frozen encoder too, so
//! its model opens on any machine with no other file.

mod record;

use std::path::{Path, PathBuf};

pub(crate) use record::{Checkpoint, Plan, Record, State, blueprint, contents, snapshot};
use sconce_fit::checkpoint::{Manifest, Store, WEIGHTS, is_checkpoint};
use sconce_formats::text::expand_home;
use sconce_models::source::Hub;
use sconce_models::vision::{Blueprint, EncoderOnly};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};

/// Opens anything that [`Blueprint::open`] does, a checkpoint, or a run's folder, which stands for its final model.
pub fn open_model(name: &str, hub: &Hub) -> Result<Blueprint> {
    let path = expand_home(Path::new(name));
    if is_checkpoint(&path) {
        return blueprint(&Checkpoint::open(&path)?);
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

/// Opens the encoder of anything that [`open_model`] does, or an encoder that has no decoder, [only to
/// encode](Blueprint::encoder_only).
pub fn open_encoder(name: &str, hub: &Hub) -> Result<Blueprint> {
    match open_model(name, hub) {
        Err(error) if error.is_caused_by::<EncoderOnly>() => Blueprint::open_encoder(name, hub),
        opened => opened.map(Blueprint::encoder_only),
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
        let manifest = Manifest::<Record>::read(&checkpoint).ok()?.ok()?;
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
        // Of any task, so its record is not read.
        sconce_fit::checkpoint::Checkpoint::<serde_json::Value>::open(&path)?;
    }
    let exported_decoder = path.join("model.pt");
    WeightFile::open(if exported_decoder.is_file() { exported_decoder } else { path })
}

/// The newest checkpoint of the run in `folder`. Its contents are not read.
pub fn newest(folder: &Path) -> Option<PathBuf> {
    Store::of_run(folder).list().pop().map(|(_, path)| path)
}
