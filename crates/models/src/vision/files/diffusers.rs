//! diffusers' `AutoencoderRAE` folders, both ways.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use sconce_runtime::weights::{WeightFile, write_safetensors};
use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use super::export::{Parameters, write_folder, write_text};
use super::names::Naming;
use super::settings::Settings;
use super::statistics::{Stored, by_channel, by_patch};
use super::{Blueprint, preprocessor};
use crate::source::ModelSource;
use crate::vision::{Architecture, Autoencoder, EncoderConfig, Family, Stack, Task, latents, positions};

const CLASS: &str = "AutoencoderRAE";
const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";
/// The encoder's last norm has no parameters there, and the decoder's position table is computed.
const ABSENT: &[&str] = &["layernorm.weight", "layernorm.bias", "decoder_pos_embed"];
const HEAD_WIDTH: usize = 64;
const DECODER_EPSILON: f64 = 1e-12;
/// What diffusers adds to the latents' deviation.
const DEVIATION_EPSILON: f64 = 1e-5;

/// diffusers stretches the decoder's coordinates over 16 patches. It agrees with RAE's code only on a grid of that side.
fn decoder_positions(shape: &[usize]) -> Vec<f32> {
    positions::sin_cos_table_spanning(shape, 16)
}

/// The encoder that diffusers builds from these sizes: all else is transformers' default.
fn encoder_of(family: Family, width: usize, layers: usize, patch: usize) -> Option<EncoderConfig> {
    let (spec, stored) = (family.spec().diffusers.as_ref()?, &family.spec().transformers);
    let mlp = if stored.mlp_as_ratio { width.saturating_mul(4) } else { stored.sizes[2] };
    let mut encoder =
        EncoderConfig::mae(Stack { width, layers, heads: width / HEAD_WIDTH, mlp, epsilon: stored.epsilon });
    encoder.family = family;
    encoder.patch = patch;
    encoder.size = spec.size;
    encoder.registers = stored.registers.unwrap_or(0);
    Some(encoder)
}

fn read_architecture(config: &Settings) -> Result<Architecture> {
    config.only("_class_name", json!(CLASS))?;
    config.only("num_channels", json!(3))?;
    let encoder_type = config.get("encoder_type", "dinov2".to_owned())?;
    let is_named =
        |family: &Family| family.spec().diffusers.as_ref().is_some_and(|spec| spec.encoder_type == encoder_type);
    let width = config.get("encoder_hidden_size", 768)?;
    let (layers, patch) = (config.get("encoder_num_hidden_layers", 12)?, config.get("encoder_patch_size", 14)?);
    let encoder = Family::ALL.into_iter().find(is_named).and_then(|family| encoder_of(family, width, layers, patch));
    let encoder = encoder.ok_or_else(|| config.refuse("encoder_type", "must be dinov2, siglip2 or mae"))?;
    let decoder = Stack {
        width: config.get("decoder_hidden_size", 512)?,
        layers: config.get("decoder_num_hidden_layers", 8)?,
        heads: config.get("decoder_num_attention_heads", 16)?,
        mlp: config.get("decoder_intermediate_size", 2048)?,
        epsilon: DECODER_EPSILON,
    };
    let mut architecture = Architecture::rae(encoder, decoder);
    if let Task::Rae { encoder_input, patch, noise, .. } = &mut architecture.task {
        *encoder_input = config.get("encoder_input_size", 224)?;
        *patch = config.get("patch_size", 16)?;
        *noise = config.get("noise_tau", 0.0)?;
    }
    architecture.check().map_err(|error| error.within(&config.place))?;
    config.only("image_size", json!(architecture.image_size()))?;
    Ok(architecture)
}

/// `None` unless `source` is a model of diffusers.
pub(super) fn open(source: &ModelSource) -> Result<Option<Blueprint>> {
    let config = Settings::new(source.json("config.json")?, format!("{source}/config.json"))?;
    if !config.has("_class_name") {
        return Ok(None);
    }
    let mut architecture = read_architecture(&config)?;
    let file = open_weights(source)?;
    // The tensors replace what the config says, as they do in diffusers.
    let load = |name: &str| Ok::<_, Error>(file.load(name, &Device::Cpu)?.to_dtype(DType::F32)?);
    for (name, values) in ["encoder_mean", "encoder_std"].into_iter().zip(architecture.encoder.statistics_mut()) {
        match load(name)?.flatten_all()?.to_vec1()? {
            stored if stored.len() == values.len() => values.copy_from_slice(&stored),
            _ => return Err(Error::reading(file.path(), format!("{name} must have three values"))),
        }
    }
    let scale: f64 = config.get("scaling_factor", 1.0)?;
    if !(scale.is_normal() && scale > 0.0) {
        return Err(config.refuse("scaling_factor", "must be above 0"));
    }
    let statistics = read_statistics([load("_latents_mean")?, load("_latents_std")?], scale, &architecture)
        .map_err(|error| Error::reading(file.path(), error))?;
    if let Task::Rae { latent_epsilon, .. } = &mut architecture.task {
        *latent_epsilon = statistics.as_ref().map(|_| 0.0);
    }
    Ok(Some(Blueprint {
        absent: ABSENT,
        decoder_positions: Some(decoder_positions),
        latent_statistics: statistics,
        ..Blueprint::with_weights(architecture, file)
    }))
}

fn open_weights(source: &ModelSource) -> Result<WeightFile> {
    if let Some(whole) = source.optional_file(WEIGHTS)? {
        return WeightFile::open(whole);
    }
    let index = format!("{WEIGHTS}.index.json");
    let Some(shards) = source.optional_json(&index)? else { return WeightFile::open(source.file(WEIGHTS)?) };
    for shard in shards["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str()) {
        source.file(shard)?;
    }
    WeightFile::open(source.file(&index)?)
}

/// The mean, and a variance that has the epsilon and the `scale` in it. `None` if they change nothing.
fn read_statistics([mean, deviation]: [Tensor; 2], scale: f64, architecture: &Architecture) -> Result<Option<Stored>> {
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
    if values(&mean)? == [0.0] && values(&deviation)? == [1.0] && scale == 1.0 {
        return Ok(None);
    }
    let is_usable = |deviation: &f32| deviation.is_finite() && f64::from(*deviation) + DEVIATION_EPSILON > 0.0;
    if !values(&mean)?.iter().all(|mean| mean.is_finite()) || !values(&deviation)?.iter().all(is_usable) {
        return Err(Error::input(
            "`_latents_mean` or `_latents_std` holds a value that no latent can be normalised by",
        ));
    }
    let width = architecture.encoder.stack.width;
    let spread = |name: &str, stored: Tensor| {
        let is_flat = [1, width].contains(&stored.elem_count());
        let stored = if is_flat { stored.reshape(((), 1, 1))?.broadcast_as((width, 1, 1))? } else { stored };
        by_patch(&stored, architecture).map_err(|error| Error::input(format!("`{name}` {error}")))
    };
    let variance = ((deviation + DEVIATION_EPSILON)? / scale)?.sqr()?;
    Ok(Some(Stored::Read([spread("_latents_mean", mean)?, spread("_latents_std", variance)?])))
}

/// Why diffusers could not build this model.
fn obstacle(model: &Autoencoder) -> Result<Option<String>> {
    let architecture = model.architecture();
    let Task::Rae { encoder_affine, readout, raw_pixels, .. } = &architecture.task else {
        return Ok(Some("it is an RAE, and this model is a ViT-MAE".into()));
    };
    let EncoderConfig { family, stack, patch, .. } = architecture.encoder;
    let Some(theirs) = encoder_of(family, stack.width, stack.layers, patch) else {
        return Ok(Some(format!(
            "its encoder is DINOv2 with registers, ViT-MAE or SigLIP2, and this one is {family:?}"
        )));
    };
    let shape = |encoder: &EncoderConfig| {
        (encoder.stack, encoder.size, encoder.registers, encoder.activation(), encoder.channels())
    };
    let (size, table) = (architecture.size(), model.weights().site().download(&model.decoder_positions)?);
    let is_computed = || {
        let computed = decoder_positions(model.decoder_positions.dims());
        table.iter().zip(computed).all(|(ours, theirs)| (ours - theirs).abs() <= 1e-5)
    };
    let reasons = [
        (shape(&theirs) != shape(&architecture.encoder), "it builds only the released shape of this encoder"),
        (*encoder_affine || !readout.is_default(), "its latents are the last block's, without the norm's gain"),
        (*raw_pixels || architecture.window.is_some(), "it draws 8-bit pixels on the encoder's scale"),
        (architecture.decoder.epsilon != DECODER_EPSILON, "its decoder's norms have an epsilon of 1e-12"),
        (
            size.height != size.width || !is_computed(),
            "it computes the decoder's sin-cos positions, which are this model's only at 16 by 16 patches",
        ),
    ];
    let reason = reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason);
    Ok(family.spec().diffusers.as_ref().and_then(|spec| spec.obstacle).or(reason).map(String::from))
}

impl Autoencoder {
    /// Writes an RAE to the new folder `out` as diffusers' `AutoencoderRAE`, or says why that cannot hold it.
    pub fn export_for_diffusers(&self, out: impl AsRef<Path>) -> Result<()> {
        if let Some(reason) = obstacle(self)? {
            return Err(Error::input(format!("diffusers' {CLASS} cannot hold this model: {reason}")));
        }
        write_folder(out.as_ref(), |folder| self.write_for_diffusers(folder))
    }

    fn write_for_diffusers(&self, folder: &Path) -> Result<()> {
        let (architecture, parameters) = (self.architecture(), Parameters::of(self)?);
        let encoder = &architecture.encoder;
        let mut tensors = BTreeMap::new();
        // diffusers renames nothing, and transformers 5 has changed the names, so both sets are written.
        for naming in &encoder.family.spec().namings[..2] {
            tensors.extend(parameters.encoder(*naming, "encoder.")?);
        }
        tensors.extend(parameters.named("decoder.", Naming::DIFFUSERS_DECODER, "decoder.")?);
        tensors.retain(|name, _| !ABSENT.iter().any(|end| name.ends_with(end)));
        for (name, values) in ["encoder_mean", "encoder_std"].into_iter().zip(encoder.statistics()) {
            tensors.insert(name.into(), Tensor::from_slice(values, (1, 3, 1, 1), &Device::Cpu)?);
        }
        let mut config = config(architecture);
        let mut statistics = [Tensor::new(&[0f32], &Device::Cpu)?, Tensor::new(&[1f32], &Device::Cpu)?];
        if let [Some(mean), Some(variance)] = latents::NAMES.map(|name| parameters.get(name)) {
            let deviation =
                ((variance + architecture.latent_epsilon().unwrap_or_default())?.sqrt()? - DEVIATION_EPSILON)?;
            statistics = [by_channel(mean, architecture)?, by_channel(&deviation, architecture)?];
            config["latents_mean"] = json!(statistics[0].to_vec3::<f32>()?);
            config["latents_std"] = json!(statistics[1].to_vec3::<f32>()?);
        }
        tensors.extend(["_latents_mean", "_latents_std"].map(String::from).into_iter().zip(statistics));
        write_text(&folder.join("config.json"), format!("{config}\n"))?;
        write_safetensors(folder.join(WEIGHTS), &Vec::from_iter(tensors), &[("format", "pt")])
    }
}

fn config(architecture: &Architecture) -> Value {
    let (encoder, decoder) = (&architecture.encoder, architecture.decoder);
    let noise = if let Task::Rae { noise, .. } = architecture.task { noise } else { 0.0 };
    let [mean, std] = preprocessor::statistics(encoder);
    json!({
        "_class_name": CLASS,
        "encoder_type": encoder.family.spec().diffusers.as_ref().map(|spec| spec.encoder_type),
        "encoder_hidden_size": encoder.stack.width,
        "encoder_num_hidden_layers": encoder.stack.layers,
        "encoder_patch_size": encoder.patch,
        "encoder_input_size": architecture.grid()[0] * encoder.patch,
        "encoder_norm_mean": mean,
        "encoder_norm_std": std,
        "decoder_hidden_size": decoder.width,
        "decoder_num_hidden_layers": decoder.layers,
        "decoder_num_attention_heads": decoder.heads,
        "decoder_intermediate_size": decoder.mlp,
        "patch_size": architecture.decoder_patch(),
        "image_size": architecture.image_size(),
        "noise_tau": noise,
    })
}
