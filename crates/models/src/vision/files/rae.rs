//! RAE's model YAML, both ways.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Blueprint;
use super::transformers::{Settings, read_encoder, read_statistics};
use crate::source::{Hub, ModelSource, expand_home, read_text};
use crate::spelling::suggest;
use crate::vision::{Architecture, Family, Task};

/// The name of the YAML file in a run's `final` folder.
pub(super) const FILE: &str = "rae.yaml";

/// The other sections describe training and later stages.
#[derive(Deserialize)]
struct Document {
    stage_1: Stage,
}

#[derive(Deserialize)]
struct Stage {
    params: Params,
}

#[derive(Deserialize)]
struct Params {
    encoder_cls: Option<String>,
    encoder_config_path: Option<String>,
    encoder_input_size: Option<usize>,
    #[serde(default)]
    encoder_params: EncoderParams,
    decoder_config_path: String,
    decoder_patch_size: Option<usize>,
    pretrained_decoder_path: Option<String>,
    noise_tau: Option<f64>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// These shape the latents between the encoder and the decoder, which undoes them, so no reconstruction depends on them.
const LATENT_KEYS: [&str; 3] = ["reshape_to_2d", "normalization_stat_path", "eps"];
const KEYS: [&str; 8] = [
    "encoder_cls",
    "encoder_config_path",
    "encoder_input_size",
    "encoder_params",
    "decoder_config_path",
    "decoder_patch_size",
    "pretrained_decoder_path",
    "noise_tau",
];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct EncoderParams {
    #[serde(alias = "dinov2_path")]
    model_name: Option<String>,
    normalize: Option<bool>,
}

/// A relative path is tried against the config's folder, then the working folder.
fn locate(config: &Path, name: &str) -> PathBuf {
    let path = expand_home(Path::new(name));
    Some(config.with_file_name("").join(&path)).filter(|beside| beside.exists()).unwrap_or(path)
}

pub(super) fn open(path: &Path, hub: &Hub) -> Result<Blueprint> {
    let Document { stage_1: Stage { params } } =
        serde_saphyr::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))?;
    if let Some(key) = params.others.keys().find(|key| !LATENT_KEYS.contains(&key.as_str())) {
        return Err(Error::reading(
            path,
            format!("unknown key `stage_1.params.{key}`. {}", suggest(key, &[&KEYS[..], &LATENT_KEYS].concat())),
        ));
    }
    let wants_mae = match params.encoder_cls.as_deref() {
        Some("MAEwNorm") => true,
        Some("Dinov2withNorm") | None => false,
        Some(other) => {
            return Err(Error::reading(
                path,
                format!("`encoder_cls` is {other}, and only MAEwNorm and Dinov2withNorm are implemented"),
            ));
        }
    };
    let source = |key: &str, name: &str| {
        ModelSource::resolve(&locate(path, name).to_string_lossy(), hub)
            .map_err(|error| error.within(format!("{}: `{key}`", path.display())))
    };
    let decoder = Settings::config(&source("decoder_config_path", &params.decoder_config_path)?)?.decoder()?;
    let decoder_file = params.pretrained_decoder_path.map(|name| WeightFile::open(locate(path, &name))).transpose()?;

    let name = params.encoder_params.model_name.as_ref().or(params.encoder_config_path.as_ref());
    let encoder_source =
        source("encoder_params", name.ok_or_else(|| Error::reading(path, "it names no encoder in `encoder_params`"))?)?;
    let mut encoder = read_encoder(&encoder_source)?;
    if let Some(other) = params.encoder_config_path.as_ref().filter(|other| Some(*other) != name) {
        encoder = read_statistics(&source("encoder_config_path", other)?, encoder)?;
    }
    if wants_mae != (encoder.family == Family::Mae) {
        return Err(Error::reading(
            path,
            format!("`encoder_cls` does not fit {encoder_source}, which is {:?}", encoder.family),
        ));
    }
    let task = Task::Rae {
        encoder_input: params.encoder_input_size.unwrap_or(224),
        patch: params.decoder_patch_size.unwrap_or(16),
        noise: params.noise_tau.unwrap_or(0.8),
        encoder_affine: params.encoder_params.normalize == Some(false),
    };
    let blueprint = Blueprint::fresh(Architecture { encoder, decoder, task });
    Ok(Blueprint { encoder: Some(encoder_source.weights()?), decoder: decoder_file, ..blueprint })
}

/// Why RAE's own code would not reproduce this model's pictures.
pub(super) fn caveat(architecture: &Architecture) -> Option<String> {
    let registers = architecture.encoder.registers;
    (architecture.encoder.family != Family::Mae && registers != 4).then(|| format!("this encoder has {registers} registers and RAE's own code assumes 4, so there only the decoder loads correctly"))
}

/// The YAML for a folder that holds `encoder/`, `decoder/config.json` and `model.pt`.
pub(super) fn document(architecture: &Architecture, encoder_affine: bool, noise: f64) -> String {
    let (class, params) = match architecture.encoder.family {
        Family::Mae => ("MAEwNorm", "{model_name: encoder}".into()),
        _ => ("Dinov2withNorm", format!("{{dinov2_path: encoder, normalize: {}}}", !encoder_affine)),
    };
    let (input, patch) = (architecture.encoder_input(), architecture.decoder_patch());
    let warning = caveat(architecture).map_or(String::new(), |caveat| format!("# Note: {caveat}.\n"));
    format!(
        "{warning}stage_1:
  target: stage1.RAE
  params:
    encoder_cls: {class}
    encoder_config_path: encoder
    encoder_input_size: {input}
    encoder_params: {params}
    decoder_config_path: decoder
    decoder_patch_size: {patch}
    pretrained_decoder_path: model.pt
    noise_tau: {noise:?} # RAE adds it in training mode only
    reshape_to_2d: true
"
    )
}
