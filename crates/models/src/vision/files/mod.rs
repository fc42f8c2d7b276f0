//! Reading and writing models in other programs' formats.

pub(super) mod critics;
mod export;
mod names;
mod rae;
mod source;
mod statistics;
mod transformers;

use std::path::{Path, PathBuf};

use candle_core::{Device, Tensor};
use sconce_runtime::stream::Limits;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, ErrorKind, Result, Runtime};

use self::source::{Part, Source};
use super::autoencoder::{Autoencoder, Network, Trainable};
use super::parameters::{Layout, Spec, Weights};
use super::{Architecture, EncoderConfig, Task, latents};
use crate::source::{Hub, ModelSource, expand_home, is_yaml};

/// A model's architecture and where its weights are, before any device is opened.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// The sizes and settings. They may be changed, as long as the weights still fit.
    pub architecture: Architecture,
    encoder: Option<WeightFile>,
    decoder: Option<WeightFile>,
    /// Without it, those that the architecture calls for are beside the encoder, as in a checkpoint.
    latent_statistics: Option<PathBuf>,
    average: bool,
}

impl Blueprint {
    /// A model with no weights yet.
    pub fn fresh(architecture: Architecture) -> Self {
        Self { architecture, encoder: None, decoder: None, latent_statistics: None, average: true }
    }

    /// Opens a Hub id, a transformers folder, a run's `final` folder, an RAE YAML file, or a checkpoint of the original
    /// MAE release.
    pub fn open(name: &str, hub: &Hub) -> Result<Self> {
        let path = expand_home(Path::new(name));
        if path.join(rae::FILE).is_file() {
            return rae::open(&path.join(rae::FILE), hub);
        } else if is_yaml(&path) {
            return rae::open(&path, hub);
        }
        let (architecture, file) = if path.is_file() {
            let file = WeightFile::open(&path)?;
            (source::original_architecture(&file)?, file)
        } else {
            let source = ModelSource::resolve(name, hub)?;
            (transformers::read_mae(&source)?, source.weights()?)
        };
        Ok(Self::with_weights(architecture, file))
    }

    /// The encoder of the model `name`, with the architecture that `complete` builds around it and a fresh decoder.
    pub fn on_encoder(name: &str, hub: &Hub, complete: impl FnOnce(EncoderConfig) -> Architecture) -> Result<Self> {
        let path = expand_home(Path::new(name));
        let (config, file) = if path.is_file() {
            let file = WeightFile::open(&path)?;
            (source::original_encoder(&file)?, file)
        } else {
            let source = ModelSource::resolve(name, hub)?;
            (transformers::read_encoder(&source)?, source.weights()?)
        };
        Ok(Self { encoder: Some(file), ..Self::fresh(complete(config)) })
    }

    /// `architecture` with all its weights from `file`, in any of the layouts that Sconce knows.
    pub fn with_weights(architecture: Architecture, file: WeightFile) -> Self {
        Self { encoder: Some(file.clone()), decoder: Some(file), ..Self::fresh(architecture) }
    }

    /// Whether to take the moving average from a training checkpoint that has one, as is the default.
    #[must_use]
    pub fn use_average(self, average: bool) -> Self {
        Self { average, ..self }
    }

    /// Drops the decoder's weights, so that a new one is trained.
    #[must_use]
    pub fn with_fresh_decoder(self) -> Self {
        Self { decoder: None, ..self }
    }

    /// Gives an RAE the latent statistics in `file`, which is RAE's `stat.pt`, or with `None` takes its own away.
    pub fn with_latent_statistics(mut self, file: Option<&Path>) -> Result<Self> {
        let Task::Rae { latent_epsilon, .. } = &mut self.architecture.task else {
            return Err(Error::input("only an RAE has latent statistics, and this model is a ViT-MAE"));
        };
        *latent_epsilon = file.map(|_| latent_epsilon.unwrap_or(latents::EPSILON));
        Ok(Self { latent_statistics: file.map(expand_home), ..self })
    }

    /// The accelerator that the weights were saved on, if they say. Most files say `cpu` wherever they were trained.
    pub fn saved_on(&self) -> Option<&str> {
        [&self.decoder, &self.encoder].into_iter().flatten().find_map(WeightFile::saved_on)
    }

    /// Loads the model for inference.
    pub fn load(&self, runtime: &Runtime) -> Result<Autoencoder> {
        if self.encoder.is_none() || self.decoder.is_none() {
            return Err(Error::input(
                "the model has no trained decoder: an RAE config names one in `pretrained_decoder_path`",
            ));
        }
        self.build(runtime, Trainable::Nothing, 0)
    }

    /// Loads the weights that there are, and draws the others from `seed`. Every tensor is checked before any is read.
    pub fn build(&self, runtime: &Runtime, trainable: Trainable, seed: u64) -> Result<Autoencoder> {
        let (network, layout) = Network::new(runtime, &self.architecture, trainable)?;
        let [encoder, decoder] =
            [(Part::Encoder, &self.encoder), (Part::Decoder, &self.decoder)].map(|(part, file)| {
                file.as_ref()
                    .map(|file| Source::find(file, part, &self.architecture, layout.specs(), self.average))
                    .transpose()
            });
        let sources = [encoder?, decoder?];
        if sources.iter().flatten().any(Source::is_original_release)
            && self.architecture.encoder.stack.epsilon != source::ORIGINAL_EPSILON
        {
            runtime.notify("these weights are in the original MAE layout, whose models use a `layer_norm_eps` of 1e-6; the config has another");
        }
        require_room(runtime, layout.specs(), trainable)?;
        let statistics = statistics::read(self)?;
        Autoencoder::new(network, layout, |spec| {
            match (statistics.iter().find(|(name, _)| *name == spec.name), &sources[Part::of(spec) as usize]) {
                (Some((_, values)), _) => Ok(values.clone()),
                (None, Some(source)) => source.load(spec),
                (None, None) => Ok(Tensor::new(spec.initial_values(seed), &Device::Cpu)?),
            }
        })
    }

    /// The weights of an encoder that is used on its own.
    pub(super) fn encoder_weights(&self, runtime: &Runtime, layout: Layout) -> Result<Weights> {
        let file = self.encoder.as_ref().ok_or_else(|| Error::input("the encoder has no weights"))?;
        let source = Source::find(file, Part::Encoder, &self.architecture, layout.specs(), self.average)?;
        require_room(runtime, layout.specs(), Trainable::Nothing)?;
        Weights::new(runtime.unlisted_site("weights"), layout, |spec| source.load(spec))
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
    let needed: u64 = specs.iter().map(|spec| 4 * copies(spec) * spec.len() as u64).sum();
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
