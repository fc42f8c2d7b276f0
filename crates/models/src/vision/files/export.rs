//! Writes a model in the form that its home program loads.

use std::fs;
use std::io::Write;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use sconce_formats::staged::{StagedFile, StagedFolder};
use sconce_runtime::weights::{write_safetensors, write_torch};
use sconce_runtime::{Error, Result};
use serde_json::Value;

use super::names::Naming;
use super::preprocessor::{self, BICUBIC};
use super::{rae, transformers};
use crate::vision::{Autoencoder, EncoderConfig, Task, latents};

/// A model's parameters on the host, under our names.
pub(super) struct Parameters<'a> {
    values: Vec<(String, Tensor)>,
    encoder: &'a EncoderConfig,
}

impl<'a> Parameters<'a> {
    pub(super) fn of(model: &'a Autoencoder) -> Result<Self> {
        Ok(Self { values: model.weights().all_on_host()?, encoder: &model.architecture().encoder })
    }

    pub(super) fn get(&self, name: &str) -> Option<&Tensor> {
        self.values.iter().find(|(known, _)| known == name).map(|(_, values)| values)
    }

    /// Those whose names begin with `part`, under `naming` and after `prefix`.
    pub(super) fn named(&self, part: &str, naming: Naming, prefix: &str) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        for (name, values) in self.values.iter().filter(|(name, _)| name.starts_with(part)) {
            let mut start = 0;
            for (name, shape) in naming.tensors(name, values.dims(), self.encoder.patch) {
                let len = shape.iter().product();
                tensors.push((format!("{prefix}{name}"), values.flatten_all()?.narrow(0, start, len)?.reshape(shape)?));
                start += len;
            }
        }
        Ok(tensors)
    }

    /// All that transformers looks for in the encoder, and nothing else.
    pub(super) fn encoder(&self, naming: Naming, prefix: &str) -> Result<Vec<(String, Tensor)>> {
        let (mut tensors, absent) = (self.named("encoder.", naming, prefix)?, self.encoder.absent_tensors());
        tensors.retain(|(name, _)| !absent.iter().any(|end| name.ends_with(end)));
        if let Some(axes) = self.encoder.family.spec().transformers.mask_token {
            let shape = [vec![1; axes - 1], vec![self.encoder.stack.width]].concat();
            tensors.push((format!("{prefix}embeddings.mask_token"), Tensor::zeros(shape, DType::F32, &Device::Cpu)?));
        }
        Ok(tensors)
    }
}

impl Autoencoder {
    /// Writes the model to the new folder `out`, which appears only once it is whole.
    ///
    /// ViT-MAE becomes a transformers folder. RAE becomes `rae.yaml`, the flat `model.pt` and `decoder/config.json` that
    /// RAE's own code loads, any latent statistics as `stat.pt`, and a copy of the encoder, so that the folder opens anywhere.
    pub fn export(&self, out: impl AsRef<Path>) -> Result<()> {
        write_folder(out.as_ref(), |folder| self.write_files(folder))
    }

    /// A sentence, if the program that [`Self::export`] writes for would not simply draw the same pictures.
    pub fn export_caveat(&self) -> Option<String> {
        let architecture = self.architecture();
        match architecture.task {
            Task::Rae { .. } => rae::caveat(architecture),
            _ if architecture.window.is_some() => Some(
                "transformers' image processor does not apply the window: scale the values to 0 to 255 first".into(),
            ),
            _ if architecture.resolution.is_some() => {
                Some(format!("at {}, transformers needs `interpolate_pos_encoding=True`", architecture.size()))
            }
            _ => None,
        }
    }

    fn write_files(&self, folder: &Path) -> Result<()> {
        let (architecture, mut parameters) = (self.architecture(), Parameters::of(self)?);
        let spec = architecture.encoder.family.spec();
        let encoder = parameters.encoder(spec.namings[0], spec.transformers.prefix)?;
        let decoder_naming = Naming::of_decoders(&architecture.task)[0];
        match architecture.task {
            Task::Mae { mask_ratio, normalised_targets, resample, framing } => {
                let config = transformers::mae_config(architecture, mask_ratio, normalised_targets);
                let tensors = [encoder, parameters.named("decoder.", decoder_naming, "decoder.")?].concat();
                write_model(folder, config, preprocessor::config(architecture, resample, framing), &tensors)
            }
            Task::Rae { encoder_affine, noise, .. } => {
                let config = transformers::encoder_config(&architecture.encoder);
                write_model(
                    &folder.join("encoder"),
                    config,
                    preprocessor::config(architecture, BICUBIC, None),
                    &encoder,
                )?;
                let config = transformers::decoder_config(architecture.decoder);
                write_text(&folder.join("decoder/config.json"), format!("{config:#}\n"))?;
                if let [Some(mean), Some(variance)] = latents::NAMES.map(|name| parameters.get(name)) {
                    self.write_latent_statistics(&folder.join(rae::STATISTICS), [mean, variance])?;
                }
                // RAE's code runs any square for which it is given the position table.
                let mut grid = architecture.native_grid();
                if let [down, across] = architecture.grid()
                    && down == across
                    && let Some((_, table)) = parameters.values.iter_mut().find(|(name, _)| name == "decoder.positions")
                {
                    *table = self.weights().site().to_host(&self.decoder_positions)?;
                    grid = down;
                }
                write_text(&folder.join(rae::FILE), rae::document(architecture, grid, encoder_affine, noise))?;
                write_torch(folder.join("model.pt"), &parameters.named("decoder.", decoder_naming, "")?)
            }
        }
    }
}

/// Has `write` fill a folder, which appears as `out` once it is whole.
pub(super) fn write_folder(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_free = fs::read_dir(out).map_or(!out.exists(), |mut entries| entries.next().is_none());
    let Some(name) = out.file_name().filter(|_| is_free) else {
        return Err(Error::input(format!("{} already exists: choose another folder", out.display())));
    };
    let staging = StagedFolder::create(&out.with_file_name(format!(".{}.partial", name.display())))?;
    write(staging.path())?;
    staging.publish(out)
}

fn write_model(folder: &Path, config: Value, preprocessor: Value, tensors: &[(String, Tensor)]) -> Result<()> {
    write_text(&folder.join("config.json"), format!("{config:#}\n"))?;
    write_text(&folder.join("preprocessor_config.json"), format!("{preprocessor:#}\n"))?;
    write_safetensors(folder.join("model.safetensors"), tensors, &[("format", "pt")])
}

pub(super) fn write_text(path: &Path, text: String) -> Result<()> {
    StagedFile::replace(path, |file| file.write_all(text.as_bytes()))
}
