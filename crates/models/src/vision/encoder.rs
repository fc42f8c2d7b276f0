//! The ViT-MAE and DINOv2 encoders.

use candle_core::Tensor;
use sconce_runtime::ops::Patchify;
use sconce_runtime::{Precision, Result, Runtime};

use super::block::Style;
use super::input::Input;
use super::layers::{Embedding, Linear, Scheme, pick};
use super::parameters::{Gradients, Init, Layout, Parameter, Weights};
use super::transformer::{Keep, Transformer, TransformerSaved};
use super::{Architecture, EncoderConfig, Family, Task, positions};

pub(super) struct Encoder {
    config: EncoderConfig,
    input_size: usize,
    embedding: Embedding,
    positions: Parameter,
    transformer: Transformer,
}

pub(super) struct EncoderSaved {
    patches: Tensor,
    transformer: TransformerSaved,
}

impl Encoder {
    pub(super) fn new(runtime: &Runtime, layout: &mut Layout, architecture: &Architecture) -> Self {
        let config @ EncoderConfig { family, stack, patch, size, registers, .. } = architecture.encoder.clone();
        let site = runtime.site("encoder.patch_embed").pinned_under_f16();
        let embedding = Embedding {
            projection: Linear::new(site, layout, 3 * patch * patch, stack.width, Scheme::Xavier),
            tokens: layout.add("encoder.tokens".into(), &[1 + registers, stack.width], Init::Normal(0.02)),
        };
        let positions = layout.add("encoder.positions".into(), &[1 + (size / patch).pow(2), stack.width], Init::SinCos);
        let style = Style { layer_scale: family != Family::Mae, ..Style::plain(Scheme::Xavier) };
        let mut transformer = Transformer::new(runtime, "encoder", layout, stack, style);
        transformer.norm.affine = !matches!(architecture.task, Task::Rae { encoder_affine: false, .. });
        Self { config, input_size: architecture.encoder_input(), embedding, positions, transformer }
    }

    /// The position table for the input size. It is frozen, so this is done once.
    pub(super) fn resized_positions(&self, weights: &Weights) -> Result<Tensor> {
        let (site, width, grid) =
            (self.embedding.projection.site(), self.config.stack.width, self.input_size / self.config.patch);
        let table = site.download(weights.get(self.positions, Precision::F32))?;
        let resized = positions::resize(&table, width, grid, self.config.family == Family::Dinov2WithRegisters);
        site.upload(resized, (1 + grid * grid, width), Precision::F32)
    }

    /// Returns a row for the class token, each register and each visible patch of every image.
    pub(super) fn forward(
        &self,
        weights: &Weights,
        positions: &Tensor,
        input: &Input,
        consumer: Precision,
        keep: Keep,
    ) -> Result<(Tensor, EncoderSaved)> {
        let (site, EncoderConfig { patch, mean, std, .. }) = (self.embedding.projection.site(), self.config.clone());
        let output = site.precision();
        let mut patches = site.patchify(
            &input.images,
            Patchify { size: self.input_size, patch, mean, std, channels_first: true, output },
        )?;
        if let Some(visible) = &input.visible {
            patches = pick(site, &patches, visible, output)?;
        }
        let x = self.embedding.forward(weights, &patches, positions, &input.encoder)?;
        let (features, transformer) = self.transformer.forward(weights, x, input.batch, consumer, keep)?;
        Ok((features, EncoderSaved { patches, transformer }))
    }

    pub(super) fn backward(
        &self,
        weights: &Weights,
        gradients: &mut Gradients,
        gradient: &Tensor,
        input: &Input,
        saved: EncoderSaved,
    ) -> Result<()> {
        let slope = self.transformer.backward(weights, gradients, gradient, saved.transformer)?;
        self.embedding.backward(gradients, &slope, &saved.patches, &input.encoder).map(drop)
    }
}
