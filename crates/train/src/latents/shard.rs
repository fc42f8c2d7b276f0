//! One shard: its tensors, and what its metadata says of them.

use std::path::Path;

use candle_core::{Device, Tensor};
use sconce_runtime::weights::{WeightFile, write_safetensors};
use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::data::Skipped;

pub(super) const LATENTS: &str = "latents";
/// The latents of the mirrored images, under LightningDiT's name for them.
pub(super) const FLIPPED: &str = "latents_flip";
const METADATA: &str = "sconce";

/// One image of a shard.
#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<usize>,
}

/// What a shard says of itself, so that it is of use alone and an interrupted job needs no other record.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub rows: Vec<Row>,
    pub skipped: Vec<Skipped>,
    /// Whether latent statistics were applied.
    pub standardised: bool,
}

impl Contents {
    /// `None` for a shard that another program wrote.
    pub(super) fn of(file: &WeightFile) -> Result<Option<Self>> {
        let contents = file.metadata().get(METADATA).map(|text| serde_json::from_str(text)).transpose();
        contents.map_err(|cause| Error::reading(file.path(), cause))
    }
}

/// The values of a shard's images, one after another.
#[derive(Default)]
pub(crate) struct Rows {
    /// `[channels, height, width]` for each.
    pub latents: Vec<f32>,
    pub flipped: Option<Vec<f32>>,
    /// `[height, width]` for each, with 1 where a patch was hidden.
    pub masks: Option<Vec<u8>>,
}

impl Rows {
    pub fn write(
        self,
        path: &Path,
        [channels, height, width]: [usize; 3],
        contents: &Contents,
        labelled: bool,
    ) -> Result<()> {
        let (count, device) = (contents.rows.len(), &Device::Cpu);
        let shape = (count, channels, height, width);
        let mut tensors = vec![(LATENTS.into(), Tensor::from_vec(self.latents, shape, device)?)];
        if let Some(flipped) = self.flipped {
            tensors.push((FLIPPED.into(), Tensor::from_vec(flipped, shape, device)?));
        }
        if let Some(masks) = self.masks {
            tensors.push(("mask".into(), Tensor::from_vec(masks, (count, height, width), device)?));
        }
        if labelled {
            let labels = contents.rows.iter().filter_map(|row| row.label).map(|label| label as i64);
            tensors.push(("labels".into(), Tensor::from_iter(labels, device)?));
        }
        let contents = serde_json::to_string(contents).map_err(Error::failed)?;
        write_safetensors(path, &tensors, &[("format", "pt"), (METADATA, &contents)])
    }
}
