//! RAE's model YAML, both ways, and RAEv2's.
//!
//! What only Sconce can run has keys of its own in `params`. RAE's code fails on those, and so draws no wrong picture.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Blueprint;
use super::preprocessor::Preprocessor;
use super::rae_v2::NamedEncoder;
use super::source::unwrapped;
use super::statistics::Stored;
use super::transformers::{read_decoder, read_encoder};
use crate::source::{Hub, ModelSource};
use crate::spelling::suggest;
use crate::vision::family::InRae;
use crate::vision::{Architecture, EncoderConfig, Family, Readout, Task, Window, latents};
use sconce_formats::text::{expand_home, read_text};

const DEFAULT_ENCODER_CLASS: &str = "Dinov2withNorm";
/// The name of the YAML file in a run's `final` folder.
pub(super) const FILE: &str = "rae.yaml";
/// The name of the latent statistics there.
pub(super) const STATISTICS: &str = "stat.pt";

/// The other sections describe training and later stages.
#[derive(Deserialize)]
struct Document<P> {
    stage_1: Stage<P>,
}

#[derive(Deserialize)]
struct Stage<P = Params> {
    target: Option<String>,
    params: P,
    ckpt: Option<String>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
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
    normalization_stat_path: Option<String>,
    eps: Option<f64>,
    // RAEv2's.
    encoder_name: Option<String>,
    resolution: Option<usize>,
    // Sconce's.
    image_size: Option<[usize; 2]>,
    readout: Option<Readout>,
    raw_pixels: Option<bool>,
    window: Option<Window>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// It only orders the axes of RAE's latents, and a file of statistics shows that order by its shape.
const RESHAPE: &str = "reshape_to_2d";
const KEYS: [&str; 17] = [
    "encoder_cls",
    "encoder_config_path",
    "encoder_input_size",
    "encoder_params",
    "decoder_config_path",
    "decoder_patch_size",
    "pretrained_decoder_path",
    "noise_tau",
    "normalization_stat_path",
    "eps",
    "encoder_name",
    "resolution",
    "image_size",
    "readout",
    "raw_pixels",
    "window",
    RESHAPE,
];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct EncoderParams {
    #[serde(alias = "dinov2_path")]
    model_name: Option<String>,
    normalize: Option<bool>,
    /// RAE's SigLIP2 takes it, and does nothing with it.
    #[serde(rename = "num_tokens")]
    _num_tokens: Option<usize>,
}

/// A relative path is tried against the config's folder, then the working folder.
fn locate(config: &Path, name: &str) -> PathBuf {
    let path = expand_home(Path::new(name));
    Some(config.with_file_name("").join(&path)).filter(|beside| beside.exists()).unwrap_or(path)
}

fn read_stage(path: &Path) -> Result<Stage> {
    let (text, unreadable) = (read_text(path)?, |cause| Error::reading(path, cause));
    let refuse = |problem: String| Err(Error::reading(path, problem));
    // Another class has other parameters, so it is named before they are read.
    let outline: Document<IgnoredAny> = serde_saphyr::from_str(&text).map_err(unreadable)?;
    if let Some(target) = outline.stage_1.target.filter(|target| target.rsplit('.').next() != Some("RAE")) {
        return refuse(format!("`stage_1.target` is {target}, and only stage1.RAE is implemented"));
    }
    let Document::<Params> { stage_1: stage } = serde_saphyr::from_str(&text).map_err(unreadable)?;
    if let Some(key) = stage.others.keys().next() {
        return refuse(format!("unknown key `stage_1.{key}`. {}", suggest(key, &["target", "params", "ckpt"])));
    }
    if stage.params.others.contains_key("ckpt") {
        return refuse("`ckpt` belongs beside `params`, not inside it".into());
    }
    if let Some(key) = stage.params.others.keys().find(|key| *key != RESHAPE) {
        return refuse(format!("unknown key `stage_1.params.{key}`. {}", suggest(key, &KEYS)));
    }
    Ok(stage)
}

/// Whether a checkpoint has RAE's `encoder` module, as those of its training script do.
fn holds_encoder(checkpoint: &WeightFile) -> bool {
    unwrapped(checkpoint).keys().any(|name| name.split('.').take(2).any(|segment| segment == "encoder"))
}

fn source(path: &Path, key: &str, name: &str, hub: &Hub) -> Result<ModelSource> {
    ModelSource::resolve(&locate(path, name).to_string_lossy(), hub)
        .map_err(|error| error.within(format!("{}: `{key}`", path.display())))
}

/// The encoder of the first version's keys.
fn open_encoder(path: &Path, params: &Params, hub: &Hub) -> Result<(EncoderConfig, ModelSource)> {
    let mut classes = Family::ALL.map(|family| family.spec().rae.class).to_vec();
    classes.sort_unstable();
    classes.dedup();
    let class = params.encoder_cls.as_deref().unwrap_or(DEFAULT_ENCODER_CLASS);
    if !classes.contains(&class) {
        return Err(Error::reading(
            path,
            format!("`encoder_cls` is {class}, and must be one of {}", classes.join(", ")),
        ));
    }
    if params.resolution.is_some() {
        return Err(Error::reading(path, "`resolution` is RAEv2's, and goes with `encoder_name`"));
    }
    let name = params.encoder_params.model_name.as_ref().or(params.encoder_config_path.as_ref());
    let name = name.ok_or_else(|| Error::reading(path, "it names no encoder in `encoder_params`"))?;
    let files = source(path, "encoder_params", name, hub)?;
    let (mut encoder, mut preprocessor) = read_encoder(&files)?;
    if let Some(other) = params.encoder_config_path.as_ref().filter(|other| *other != name) {
        preprocessor =
            Preprocessor::open(&source(path, "encoder_config_path", other, hub)?, encoder.family)?.or(preprocessor);
    }
    if let Some(preprocessor) = preprocessor {
        preprocessor.require_as_in_rae()?;
        preprocessor.set_statistics(&mut encoder)?;
    }
    if class != encoder.family.spec().rae.class {
        return Err(Error::reading(path, format!("`encoder_cls` does not fit {files}, which is {:?}", encoder.family)));
    }
    Ok((encoder, files))
}

/// The model that `params` describe, and the files of its encoder.
fn read_architecture(path: &Path, params: &Params, hub: &Hub) -> Result<(Architecture, ModelSource)> {
    let in_file = |error: Error| error.within(path.display());
    let named = params.encoder_name.as_deref().map(NamedEncoder::parse).transpose().map_err(in_file)?;
    let decoder_files = source(path, "decoder_config_path", &params.decoder_config_path, hub)?;
    let (encoder, files) = match &named {
        None => open_encoder(path, params, hub)?,
        Some(_)
            if params.encoder_cls.is_some()
                || params.encoder_config_path.is_some()
                || params.encoder_input_size.is_some() =>
        {
            let keys = "`encoder_cls`, `encoder_config_path` and `encoder_input_size`";
            return Err(Error::reading(path, format!("RAEv2's `encoder_name` replaces {keys}")));
        }
        Some(named) => {
            let name = params.encoder_params.model_name.as_ref().unwrap_or(&named.hub_id);
            let files = source(path, "encoder_name", name, hub)?;
            (read_encoder(&files)?.0, files)
        }
    };
    let decoder = read_decoder(&decoder_files, encoder.channels())?;
    let mut architecture = Architecture::rae(encoder, decoder);
    architecture.window = params.window;
    architecture.task = Task::Rae {
        encoder_input: params.encoder_input_size.unwrap_or(224),
        patch: params.decoder_patch_size.unwrap_or(16),
        noise: params.noise_tau.unwrap_or(0.8),
        encoder_affine: params.encoder_params.normalize == Some(false),
        latent_epsilon: params.normalization_stat_path.as_ref().map(|_| params.eps.unwrap_or(latents::EPSILON)),
        readout: params.readout.clone().unwrap_or_default(),
        raw_pixels: params.raw_pixels.unwrap_or(named.is_some()),
    };
    if let Some(named) = named {
        named.apply(&mut architecture, params.resolution.unwrap_or(256)).map_err(in_file)?;
    }
    if let Some(size) = params.image_size {
        architecture.set_size(size.into()).map_err(in_file)?;
    }
    Ok((architecture, files))
}

pub(super) fn open(path: &Path, hub: &Hub) -> Result<Blueprint> {
    let Stage { params, ckpt, .. } = read_stage(path)?;
    let weights = |key: &str, name: &str| {
        WeightFile::open(locate(path, name)).map_err(|error| error.within(format!("{}: `{key}`", path.display())))
    };
    let checkpoint = ckpt.map(|name| weights("stage_1.ckpt", &name)).transpose()?;
    let mut notes = Vec::new();
    let decoder_file = match (&checkpoint, &params.pretrained_decoder_path) {
        (None, Some(name)) => Some(weights("pretrained_decoder_path", name)?),
        (Some(_), Some(_)) => {
            notes.push(format!("{}: `stage_1.ckpt` replaces `pretrained_decoder_path`, as in RAE", path.display()));
            checkpoint.clone()
        }
        (_, None) => checkpoint.clone(),
    };
    let (architecture, encoder_files) = read_architecture(path, &params, hub)?;
    Ok(Blueprint {
        encoder: Some(encoder_files.weights()?),
        // RAEv2's copy is frozen too, and under the names of another release.
        saved_encoder: checkpoint.filter(|checkpoint| params.encoder_name.is_none() && holds_encoder(checkpoint)),
        decoder: decoder_file,
        latent_statistics: params.normalization_stat_path.map(|name| Stored::File(locate(path, &name))),
        notes,
        ..Blueprint::fresh(architecture)
    })
}

/// The lines of `params` that RAE's own code does not take.
fn own_keys(architecture: &Architecture) -> Vec<(&'static str, Value)> {
    let Task::Rae { readout, raw_pixels, .. } = &architecture.task else { return Vec::new() };
    let size = architecture.size();
    let keys = [
        ("image_size", (size.height != size.width).then(|| json!(size.sides()))),
        ("readout", (!readout.is_default()).then(|| json!(readout))),
        ("raw_pixels", raw_pixels.then_some(json!(true))),
        ("window", architecture.window.map(|window| json!(window))),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// Why RAE's own code would not reproduce this model's pictures.
pub(super) fn caveat(architecture: &Architecture) -> Option<String> {
    let encoder = &architecture.encoder;
    let InRae { class, takes_normalize, assumed_registers, exists, .. } = encoder.family.spec().rae;
    let reason = if !exists {
        format!("it has no class for {class}")
    } else if let Some((key, _)) = own_keys(architecture).first() {
        format!("it takes no `{key}`")
    } else if encoder.channels() != 3 {
        format!("it takes three channels, not {}", encoder.channels())
    } else if !takes_normalize && matches!(architecture.task, Task::Rae { encoder_affine: true, .. }) {
        format!("it takes no `normalize` for {class}")
    } else if encoder.registers != assumed_registers {
        format!("it assumes {assumed_registers} registers, and this encoder has {}", encoder.registers)
    } else {
        return None;
    };
    Some(format!("RAE's own code will not draw this model's pictures: {reason}"))
}

/// The YAML for a folder that holds `encoder/`, `decoder/config.json` and `model.pt`, whose position table is for a
/// square of `grid` patches.
pub(super) fn document(architecture: &Architecture, grid: usize, encoder_affine: bool, noise: f64) -> String {
    let InRae { class, path_key, takes_normalize, .. } = architecture.encoder.family.spec().rae;
    let params = if takes_normalize || encoder_affine {
        format!("{{{path_key}: encoder, normalize: {}}}", !encoder_affine)
    } else {
        format!("{{{path_key}: encoder}}")
    };
    let statistics = |epsilon| format!("    normalization_stat_path: {STATISTICS}\n    eps: {epsilon}\n");
    let statistics = architecture.latent_epsilon().map_or(String::new(), statistics);
    let own: String = own_keys(architecture).iter().map(|(key, value)| format!("    {key}: {value}\n")).collect();
    let (input, patch) = (grid * architecture.encoder.patch, architecture.decoder_patch());
    let warning = caveat(architecture).map_or(String::new(), |caveat| format!("# {caveat}.\n"));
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
{statistics}{own}"
    )
}
