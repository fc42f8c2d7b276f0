//! The weights of an encoder that is used on its own.

use sconce_runtime::parameters::{Layout, Weights};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result, Runtime};

use super::source::{Choice, Source};
use super::{critics, original, require_room, transformers};
use crate::source::{Hub, ModelSource};
use crate::vision::{EncoderConfig, Family, Trainable};

/// An encoder's settings and its weights.
pub(in crate::vision) struct EncoderFile {
    pub(in crate::vision) config: EncoderConfig,
    file: WeightFile,
    /// Whether to take a moving average, if the file has one.
    average: bool,
}

impl EncoderFile {
    /// A DINOv2 from a Hub id or a transformers folder, with or without registers.
    pub(in crate::vision) fn dinov2(name: &str, hub: &Hub) -> Result<Self> {
        let source = ModelSource::resolve(name, hub)?;
        let (config, _) = transformers::read_encoder(&source)?;
        if !matches!(config.family, Family::Dinov2 | Family::Dinov2WithRegisters) {
            return Err(Error::input(format!("{name} is {:?}, not DINOv2", config.family)));
        }
        if config.channels() != 3 {
            return Err(Error::input(format!("{name} takes {} channels, not RGB", config.channels())));
        }
        Ok(Self { config, file: source.weights()?, average: true })
    }

    /// A DINO ViT under the names of its own release, which timm keeps and the original MAE shares.
    pub(in crate::vision) fn dino(name: &str, hub: &Hub) -> Result<Self> {
        let file = critics::open(name, hub)?;
        let config = original::encoder_sizes(&file).map_err(|_| {
            Error::reading(file.path(), "it holds no ViT under DINO's or timm's names, such as blocks.0.mlp.fc1.weight")
        })?;
        config.check(config.size).map_err(|cause| Error::reading(file.path(), cause))?;
        Ok(Self { config, file, average: false })
    }

    pub(in crate::vision) fn load(&self, runtime: &Runtime, layout: Layout) -> Result<Weights> {
        let source =
            Source::encoder(&self.file, &self.config, layout.specs(), Choice { average: self.average, absent: &[] })?;
        source.announce(runtime);
        require_room(runtime, layout.specs(), Trainable::Nothing)?;
        Weights::new(runtime.unlisted_site("weights"), layout, |spec| source.load(spec))
    }
}
