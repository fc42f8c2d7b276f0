//! RAE's model YAML, both ways.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Blueprint;
use super::preprocessor::Preprocessor;
use super::source::unwrapped;
use super::transformers::{read_decoder, read_encoder};
use crate::source::{Hub, ModelSource};
use crate::spelling::suggest;
use crate::vision::family::InRae;
use crate::vision::{Architecture, Family, Task, latents};
use sconce_formats::text::{expand_home, read_text};

const DEFAULT_ENCODER_CLASS: &str = "Dinov2withNorm";
/// The name of the YAML file in a run's `final` folder.
pub(super) const FILE: &str = "rae.yaml";
/// The name of the latent statistics there.
pub(super) const STATISTICS: &str = "stat.pt";

/// The other sections describe training and later stages.
#[derive(Deserialize)]
struct Document {
    stage_1: Stage,
}

#[derive(Deserialize)]
struct Stage {
    target: Option<String>,
    params: Params,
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
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// It only orders the axes of RAE's latents, and a file of statistics shows that order by its shape.
const RESHAPE: &str = "reshape_to_2d";
const KEYS: [&str; 11] = [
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
    let Document { stage_1: stage } =
        serde_saphyr::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))?;
    let refuse = |problem: String| Err(Error::reading(path, problem));
    if let Some(key) = stage.others.keys().next() {
        return refuse(format!("unknown key `stage_1.{key}`. {}", suggest(key, &["target", "params", "ckpt"])));
    }
    if stage.params.others.contains_key("ckpt") {
        return refuse("`ckpt` belongs beside `params`, not inside it".into());
    }
    if let Some(key) = stage.params.others.keys().find(|key| *key != RESHAPE) {
        return refuse(format!("unknown key `stage_1.params.{key}`. {}", suggest(key, &KEYS)));
    }
    if let Some(target) = stage.target.as_ref().filter(|target| target.rsplit('.').next() != Some("RAE")) {
        return refuse(format!("`stage_1.target` is {target}, and only stage1.RAE is implemented"));
    }
    Ok(stage)
}

/// Whether a checkpoint has RAE's `encoder` module, as those of its training script do.
fn holds_encoder(checkpoint: &WeightFile) -> bool {
    unwrapped(checkpoint).keys().any(|name| name.split('.').take(2).any(|segment| segment == "encoder"))
}

pub(super) fn open(path: &Path, hub: &Hub) -> Result<Blueprint> {
    let Stage { params, ckpt, .. } = read_stage(path)?;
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
    let source = |key: &str, name: &str| {
        ModelSource::resolve(&locate(path, name).to_string_lossy(), hub)
            .map_err(|error| error.within(format!("{}: `{key}`", path.display())))
    };
    let weights = |key: &str, name: &str| {
        WeightFile::open(locate(path, name)).map_err(|error| error.within(format!("{}: `{key}`", path.display())))
    };
    let decoder = read_decoder(&source("decoder_config_path", &params.decoder_config_path)?)?;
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

    let name = params.encoder_params.model_name.as_ref().or(params.encoder_config_path.as_ref());
    let encoder_source =
        source("encoder_params", name.ok_or_else(|| Error::reading(path, "it names no encoder in `encoder_params`"))?)?;
    let (mut encoder, mut preprocessor) = read_encoder(&encoder_source)?;
    if let Some(other) = params.encoder_config_path.as_ref().filter(|other| Some(*other) != name) {
        preprocessor = Preprocessor::open(&source("encoder_config_path", other)?, encoder.family)?.or(preprocessor);
    }
    if let Some(preprocessor) = preprocessor {
        preprocessor.require_as_in_rae()?;
        preprocessor.set_statistics(&mut encoder)?;
    }
    if class != encoder.family.spec().rae.class {
        return Err(Error::reading(
            path,
            format!("`encoder_cls` does not fit {encoder_source}, which is {:?}", encoder.family),
        ));
    }
    let latent_statistics = params.normalization_stat_path.map(|name| locate(path, &name));
    let task = Task::Rae {
        encoder_input: params.encoder_input_size.unwrap_or(224),
        patch: params.decoder_patch_size.unwrap_or(16),
        noise: params.noise_tau.unwrap_or(0.8),
        encoder_affine: params.encoder_params.normalize == Some(false),
        latent_epsilon: latent_statistics.as_ref().map(|_| params.eps.unwrap_or(latents::EPSILON)),
    };
    let blueprint = Blueprint::fresh(Architecture { encoder, decoder, task });
    Ok(Blueprint {
        encoder: Some(encoder_source.weights()?),
        saved_encoder: checkpoint.filter(holds_encoder),
        decoder: decoder_file,
        latent_statistics,
        notes,
        ..blueprint
    })
}

/// Why RAE's own code would not reproduce this model's pictures.
pub(super) fn caveat(architecture: &Architecture) -> Option<String> {
    let InRae { class, takes_normalize, assumed_registers, .. } = architecture.encoder.family.spec().rae;
    if !takes_normalize && matches!(architecture.task, Task::Rae { encoder_affine: true, .. }) {
        return Some(format!("RAE's own code takes no `normalize` for {class}"));
    }
    let registers = architecture.encoder.registers;
    (registers != assumed_registers).then(|| {
        format!(
            "this encoder has {registers} registers and RAE's own code assumes {assumed_registers}, so there only the \
             decoder loads correctly"
        )
    })
}

/// The YAML for a folder that holds `encoder/`, `decoder/config.json` and `model.pt`.
pub(super) fn document(architecture: &Architecture, encoder_affine: bool, noise: f64) -> String {
    let InRae { class, path_key, takes_normalize, .. } = architecture.encoder.family.spec().rae;
    let params = if takes_normalize || encoder_affine {
        format!("{{{path_key}: encoder, normalize: {}}}", !encoder_affine)
    } else {
        format!("{{{path_key}: encoder}}")
    };
    let statistics = |epsilon| format!("    normalization_stat_path: {STATISTICS}\n    eps: {epsilon}\n");
    let statistics = architecture.latent_epsilon().map_or(String::new(), statistics);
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
{statistics}"
    )
}
