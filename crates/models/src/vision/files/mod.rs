//! Reading and writing models in other programs' formats.

pub(super) mod critics;
mod diffusers;
mod export;
mod lone_encoder;
pub(super) mod names;
mod origin;
mod original;
pub(super) mod preprocessor;
pub(super) mod published;
mod rae;
mod rae_v2;
mod settings;
mod source;
mod statistics;
mod transformers;

use std::path::Path;

use candle_core::{Device, Tensor};
use sconce_runtime::stream::Limits;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, ErrorKind, Result, Runtime};

pub(super) use self::lone_encoder::EncoderFile;
use self::origin::RunCheckpoint;
pub use self::origin::{Origin, WeightSet};
pub use self::source::EncoderOnly;
use self::source::{Choice, Part, Source};
use self::statistics::Stored;
use super::autoencoder::{Autoencoder, Network, Trainable};
use super::{Architecture, EncoderConfig, Resolution, Stack, Task, latents};
use crate::source::{Hub, ModelSource};
use sconce_formats::text::{expand_home, is_yaml};
use sconce_runtime::parameters::Spec;

/// The least that a decoder can be.
const NO_DECODER: Stack = Stack { width: 4, layers: 0, heads: 1, mlp: 1, epsilon: 1e-6 };

/// Computes the values of a table from its shape.
type Table = fn(&[usize]) -> Vec<f32>;

/// A model's architecture and where its weights are, before any device is opened.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// The sizes and settings. They may be changed, as long as the weights still fit.
    pub architecture: Architecture,
    encoder: Option<WeightFile>,
    /// An RAE checkpoint's copy of the encoder, which replaces what it has of `encoder`.
    saved_encoder: Option<WeightFile>,
    decoder: Option<WeightFile>,
    /// Without it, those that the architecture calls for are beside the encoder, as in a checkpoint.
    latent_statistics: Option<Stored>,
    /// The ends of the names of tensors that the files' format leaves out.
    absent: &'static [&'static str],
    /// The decoder's position table, where the format computes one of its own.
    decoder_positions: Option<Table>,
    average: bool,
    step: Option<u64>,
    /// For a run's final model: where its other set of weights is.
    checkpoint: Option<RunCheckpoint>,
    /// What the files left open or stated to no effect. It is said when the model is built.
    notes: Vec<String>,
}

impl Blueprint {
    /// A model with no weights yet.
    pub fn fresh(architecture: Architecture) -> Self {
        Self {
            architecture,
            encoder: None,
            saved_encoder: None,
            decoder: None,
            latent_statistics: None,
            absent: &[],
            decoder_positions: None,
            average: true,
            step: None,
            checkpoint: None,
            notes: Vec::new(),
        }
    }

    /// Opens a Hub id, a transformers or diffusers folder, a run's `final` folder, a YAML file of RAE or RAEv2, or a
    /// checkpoint of the original MAE release.
    pub fn open(name: &str, hub: &Hub) -> Result<Self> {
        let path = expand_home(Path::new(name));
        if path.join(rae::FILE).is_file() {
            return rae::open(&path.join(rae::FILE), hub);
        } else if is_yaml(&path) {
            return rae::open(&path, hub);
        }
        let mut notes = Vec::new();
        let (architecture, file) = if path.is_file() {
            let file = WeightFile::open(&path)?;
            (original::architecture(&file, &mut notes)?, file)
        } else {
            let source = ModelSource::resolve(name, hub)?;
            if let Some(blueprint) = diffusers::open(&source)? {
                return Ok(blueprint);
            }
            let architecture = transformers::read_mae(&source, &mut notes)?;
            let file = source.weights()?;
            original::note_overruled(&file, &architecture.task, &mut notes)?;
            (architecture, file)
        };
        Ok(Self { notes, ..Self::with_weights(architecture, file) })
    }

    /// The encoder of the model `name`, with the architecture that `complete` builds around it and a fresh decoder.
    pub fn on_encoder(name: &str, hub: &Hub, complete: impl FnOnce(EncoderConfig) -> Architecture) -> Result<Self> {
        let path = expand_home(Path::new(name));
        let mut notes = Vec::new();
        if path.is_file() {
            let file = WeightFile::open(&path)?;
            let architecture = complete(original::encoder(&file, &mut notes)?);
            return Ok(Self { encoder: Some(file), notes, ..Self::fresh(architecture) });
        }
        let source = ModelSource::resolve(name, hub)?;
        let (config, preprocessor) = transformers::read_encoder(&source)?;
        let mut architecture = complete(config);
        if let Task::Mae { mask_ratio, .. } = architecture.task {
            if mask_ratio > 0.0 {
                transformers::note_dropout(&source, &mut notes)?;
            }
            if let Some(preprocessor) = preprocessor {
                preprocessor.set_framing(&mut architecture, &mut notes)?;
            }
        }
        Ok(Self { encoder: Some(source.weights()?), notes, ..Self::fresh(architecture) })
    }

    /// The encoder of any family `name`, with its own preprocessor, as [`Self::encoder_only`] leaves a model.
    pub fn open_encoder(name: &str, hub: &Hub) -> Result<Self> {
        Self::on_encoder(name, hub, |encoder| {
            Self::fresh(Architecture::mae(encoder, NO_DECODER)).encoder_only().architecture
        })
    }

    /// Drops the decoder and any masking. What [`Self::build`] then makes can encode, and not reconstruct.
    #[must_use]
    pub fn encoder_only(mut self) -> Self {
        self.architecture.decoder = NO_DECODER;
        if let Task::Mae { mask_ratio, .. } = &mut self.architecture.task {
            *mask_ratio = 0.0;
        }
        self.with_fresh_decoder()
    }

    /// The model for images of `size`, with its position tables interpolated. Latent statistics belong to one size, so
    /// at another they are left out.
    pub fn at_size(mut self, size: Resolution) -> Result<Self> {
        let before = self.architecture.size();
        self.architecture.set_size(size)?;
        if size == before || self.architecture.latent_epsilon().is_none() {
            return Ok(self);
        }
        self.notes.push(format!("the model's own latent statistics are for images of {before}, so they are left out"));
        self.with_latent_statistics(None)
    }

    /// Whether the decoder has weights to load.
    pub fn has_decoder(&self) -> bool {
        self.decoder.is_some()
    }

    /// `architecture` with all its weights from `file`, in any of the layouts that Sconce knows.
    pub fn with_weights(architecture: Architecture, file: WeightFile) -> Self {
        Self { encoder: Some(file.clone()), decoder: Some(file), ..Self::fresh(architecture) }
    }

    /// Says how many steps the weights were trained for.
    #[doc(hidden)]
    #[must_use]
    pub fn at_step(self, step: u64) -> Self {
        Self { step: Some(step), ..self }
    }

    /// This model with the step and both sets of weights of the checkpoint `file`, if it was exported from that.
    #[doc(hidden)]
    pub fn exported_from(&self, file: WeightFile, sha256: &str, step: u64) -> Option<Self> {
        let checkpoint = RunCheckpoint::matching(self.decoder.as_ref()?, file, sha256)?;
        Some(Self { checkpoint: Some(checkpoint), ..self.clone().at_step(step) })
    }

    /// Whether to take the moving average from a training checkpoint that has one, as is the default. Other files have
    /// only one set of weights: [`Autoencoder::origin`] says which was taken.
    #[must_use]
    pub fn use_average(self, average: bool) -> Self {
        Self { average, ..self }
    }

    /// Drops the decoder's weights, so that a new one is trained.
    #[must_use]
    pub fn with_fresh_decoder(self) -> Self {
        Self { decoder: None, decoder_positions: None, step: None, checkpoint: None, ..self }
    }

    /// Gives an RAE the latent statistics in `file`, which is RAE's `stat.pt`, or with `None` takes its own away.
    pub fn with_latent_statistics(mut self, file: Option<&Path>) -> Result<Self> {
        let Task::Rae { latent_epsilon, .. } = &mut self.architecture.task else {
            return Err(Error::input("only an RAE has latent statistics, and this model is a ViT-MAE"));
        };
        let stated = latent_epsilon.filter(|_| !matches!(self.latent_statistics, Some(Stored::Read(_))));
        *latent_epsilon = file.map(|_| stated.unwrap_or(latents::EPSILON));
        Ok(Self { latent_statistics: file.map(|file| Stored::File(expand_home(file))), ..self })
    }

    /// The accelerator that the weights were saved on, if they say. Most files say `cpu` wherever they were trained.
    pub fn saved_on(&self) -> Option<&str> {
        [&self.decoder, &self.encoder].into_iter().flatten().find_map(WeightFile::saved_on)
    }

    /// Loads the model for inference.
    pub fn load(&self, runtime: &Runtime) -> Result<Autoencoder> {
        if self.encoder.is_none() || self.decoder.is_none() {
            return Err(Error::input(
                "the model has no trained decoder: an RAE config names one in `pretrained_decoder_path` or `stage_1.ckpt`",
            ));
        }
        self.architecture.check()?;
        self.architecture.check_masking()?;
        self.build(runtime, Trainable::Nothing, 0)
    }

    /// Loads the weights that there are, and draws the others from `seed`. Every tensor is checked before any is read.
    pub fn build(&self, runtime: &Runtime, trainable: Trainable, seed: u64) -> Result<Autoencoder> {
        self.notes.iter().for_each(|note| runtime.notify(note));
        let (network, layout) = Network::new(runtime, &self.architecture, trainable)?;
        let specs = layout.specs();
        let [encoder, decoder] = self.files()?;
        let (config, choice) = (&self.architecture.encoder, Choice { average: self.average, absent: self.absent });
        let encoder = encoder.map(|file| Source::encoder(file, config, specs, choice)).transpose()?;
        let decoder = decoder.map(|file| Source::decoder(file, &self.architecture, specs, choice)).transpose()?;
        // RAE deletes the last norm's gain and offset where it does not use them, so its checkpoints lack them.
        let has_plain_norm = matches!(self.architecture.task, Task::Rae { encoder_affine: false, .. });
        let is_saved = |spec: &Spec| !(has_plain_norm && spec.name.starts_with("encoder.norm."));
        let saved_encoder = self.saved_encoder.as_ref().map(|file| {
            let specs = specs.iter().filter(|spec| is_saved(spec));
            Source::encoder(file, config, specs, choice)
        });
        let saved_encoder = saved_encoder.transpose()?;

        let sources = || [&encoder, &saved_encoder, &decoder].into_iter().flatten();
        sources().for_each(|source| source.announce(runtime));
        if sources().any(Source::is_original_release) && self.architecture.encoder.stack.epsilon != original::EPSILON {
            runtime.notify("these weights are in the original MAE layout, whose models use a `layer_norm_eps` of 1e-6; the config has another");
        }
        require_room(runtime, specs, trainable)?;
        let statistics = statistics::read(self)?;
        Autoencoder::new(&self.architecture, network, layout, self.origin(decoder.as_ref())?, |spec| {
            if let Some((_, values)) = statistics.iter().find(|(name, _)| *name == spec.name) {
                return Ok(values.clone());
            }
            if let Some(table) = self.decoder_positions.filter(|_| spec.name == "decoder.positions") {
                return Ok(Tensor::new(table(&spec.shape), &Device::Cpu)?);
            }
            let source = match Part::of(spec) {
                Part::Encoder => saved_encoder.as_ref().filter(|_| is_saved(spec)).or(encoder.as_ref()),
                Part::Decoder => decoder.as_ref(),
            };
            match source {
                Some(source) => source.load(spec),
                None => Ok(Tensor::new(spec.initial_values(seed), &Device::Cpu)?),
            }
        })
    }

    /// The files of the encoder and of the decoder.
    fn files(&self) -> Result<[Option<&WeightFile>; 2]> {
        match &self.checkpoint {
            Some(checkpoint) if !self.average && checkpoint.exported == WeightSet::Ema => {
                let trained = Some(checkpoint.verified()?);
                let is_frozen = matches!(self.architecture.task, Task::Rae { .. });
                Ok([if is_frozen { self.encoder.as_ref() } else { trained }, trained])
            }
            _ => Ok([self.encoder.as_ref(), self.decoder.as_ref()]),
        }
    }

    fn origin(&self, decoder: Option<&Source>) -> Result<Origin> {
        let Some(decoder) = decoder else { return Ok(Origin::default()) };
        let mut origin = Origin::of(decoder, self.step)?;
        origin.weights = origin.weights.or(self.checkpoint.as_ref().map(|checkpoint| checkpoint.exported));
        Ok(origin)
    }
}

/// The host kills a process that overcommits, so a model that cannot fit is refused before it is allocated.
fn require_room(runtime: &Runtime, specs: &[Spec], trainable: Trainable) -> Result<()> {
    // A trained parameter also has a gradient and two moments.
    let copies = |spec: &Spec| {
        if trainable == Trainable::Everything || (trainable == Trainable::Decoder && Part::of(spec) == Part::Decoder) {
            4
        } else {
            1
        }
    };
    let needed: u64 = specs.iter().map(|spec| 4 * copies(spec) * spec.elem_count() as u64).sum();
    let free = Limits::of(runtime.device())?.free_bytes();
    if needed <= free {
        return Ok(());
    }
    let [needed, free] = [needed, free].map(|bytes| bytes as f64 / f64::from(1 << 30));
    Err(Error::new(
        ErrorKind::OutOfMemory,
        format!("the model needs {needed:.1} GiB, and {} has {free:.1} GiB free", runtime.device_id()),
    ))
}
