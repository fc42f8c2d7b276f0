//! Writes a model in the form that its home program loads.

use std::fs;
use std::io::Write;
use std::path::Path;

use candle_core::Tensor;
use sconce_formats::staged::{StagedFile, StagedFolder};
use sconce_runtime::weights::{write_safetensors, write_torch};
use sconce_runtime::{Error, Result};
use serde_json::Value;

use super::names::Naming;
use super::preprocessor::{self, BICUBIC};
use super::{rae, transformers};
use crate::vision::{Autoencoder, Task, latents};

impl Autoencoder {
    /// Writes the model to the new folder `out`, which appears only once it is whole.
    ///
    /// ViT-MAE becomes a transformers folder. RAE becomes `rae.yaml`, the flat `model.pt` and `decoder/config.json` that
    /// RAE's own code loads, any latent statistics as `stat.pt`, and a copy of the encoder, so that the folder opens anywhere.
    pub fn export(&self, out: impl AsRef<Path>) -> Result<()> {
        let out = out.as_ref();
        let is_free = fs::read_dir(out).map_or(!out.exists(), |mut entries| entries.next().is_none());
        let Some(name) = out.file_name().filter(|_| is_free) else {
            return Err(Error::input(format!("{} already exists: choose another folder", out.display())));
        };
        let staging = StagedFolder::create(&out.with_file_name(format!(".{}.partial", name.display())))?;
        self.write_files(staging.path())?;
        staging.publish(out)
    }

    fn write_files(&self, folder: &Path) -> Result<()> {
        let (architecture, parameters) = (self.architecture(), self.weights().all_on_host()?);
        let rename = |part: &str, naming: Naming, prefix: &str| {
            let mut tensors = Vec::new();
            for (name, values) in parameters.iter().filter(|(name, _)| name.starts_with(part)) {
                let mut start = 0;
                for (name, shape) in naming.tensors(name, values.dims(), architecture.encoder.patch) {
                    let len = shape.iter().product();
                    tensors.push((
                        format!("{prefix}{name}"),
                        values.flatten_all()?.narrow(0, start, len)?.reshape(shape)?,
                    ));
                    start += len;
                }
            }
            Ok::<_, Error>(tensors)
        };
        let config = &architecture.encoder;
        let spec = config.family.spec();
        let mut encoder = rename("encoder.", spec.namings[0], spec.transformers.prefix)?;
        let decoder = |prefix| rename("decoder.", Naming::of_decoders(&architecture.task)[0], prefix);
        let write_model = |folder: &Path, config: Value, preprocessor: Value, tensors: &[(String, Tensor)]| {
            write_text(&folder.join("config.json"), format!("{config:#}\n"))?;
            write_text(&folder.join("preprocessor_config.json"), format!("{preprocessor:#}\n"))?;
            write_safetensors(folder.join("model.safetensors"), tensors, &[("format", "pt")])
        };
        match architecture.task {
            Task::Mae { mask_ratio, normalised_targets, resample, framing } => {
                let config = transformers::mae_config(architecture, mask_ratio, normalised_targets);
                let preprocessor = preprocessor::config(architecture, resample, framing);
                write_model(folder, config, preprocessor, &[encoder, decoder("decoder.")?].concat())
            }
            Task::Rae { encoder_affine, noise, .. } => {
                if spec.transformers.mask_token {
                    let unused =
                        Tensor::zeros((1, config.stack.width), candle_core::DType::F32, &candle_core::Device::Cpu)?;
                    encoder.push(("embeddings.mask_token".into(), unused));
                }
                let preprocessor = preprocessor::config(architecture, BICUBIC, None);
                write_model(&folder.join("encoder"), transformers::encoder_config(config), preprocessor, &encoder)?;
                write_text(
                    &folder.join("decoder/config.json"),
                    format!("{:#}\n", transformers::decoder_config(architecture.decoder)),
                )?;
                write_text(&folder.join(rae::FILE), rae::document(architecture, encoder_affine, noise))?;
                let find = |name: &str| parameters.iter().find(|(known, _)| known == name).map(|(_, values)| values);
                if let [Some(mean), Some(variance)] = latents::NAMES.map(find) {
                    self.write_latent_statistics(&folder.join(rae::STATISTICS), [mean, variance])?;
                }
                write_torch(folder.join("model.pt"), &decoder("")?)
            }
        }
    }
}

fn write_text(path: &Path, text: String) -> Result<()> {
    StagedFile::replace(path, |file| file.write_all(text.as_bytes()))
}
