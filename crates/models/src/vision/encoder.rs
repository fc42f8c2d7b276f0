//! The ViT-MAE, DINOv2 and SigLIP encoders.

use candle_core::Tensor;
use sconce_runtime::ops::{Gelu, Patchify};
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
    /// Its modules and parameters are named after `path`.
    pub(super) fn new(runtime: &Runtime, path: &str, layout: &mut Layout, architecture: &Architecture) -> Self {
        let config @ EncoderConfig { family, stack, patch, size, .. } = architecture.encoder.clone();
        let (site, tokens) = (runtime.site(&format!("{path}.patch_embed")).pinned_under_f16(), config.learned_tokens());
        let embedding = Embedding {
            projection: Linear::new(site, layout, 3 * patch * patch, stack.width, Scheme::Xavier),
            tokens: (tokens > 0)
                .then(|| layout.add(format!("{path}.tokens"), &[tokens, stack.width], Init::Normal(0.02))),
        };
        let (class_rows, table) = if tokens > 0 { (1, Init::SinCos) } else { (0, Init::Normal(0.02)) };
        let positions =
            layout.add(format!("{path}.positions"), &[class_rows + (size / patch).pow(2), stack.width], table);
        let gelu = if family == Family::Siglip { Gelu::Tanh } else { Gelu::Erf };
        let style = Style { layer_scale: family.is_dinov2(), gelu, ..Style::plain(Scheme::Xavier) };
        let mut transformer = Transformer::new(runtime, path, layout, stack, style);
        transformer.norm.affine = !matches!(architecture.task, Task::Rae { encoder_affine: false, .. });
        Self { config, input_size: architecture.encoder_input(), embedding, positions, transformer }
    }

    /// The position table for the input size. It is frozen, so this is done once.
    pub(super) fn resized_positions(&self, weights: &Weights) -> Result<Tensor> {
        let (site, width, grid) =
            (self.embedding.projection.site(), self.config.stack.width, self.input_size / self.config.patch);
        // Without a class token, its row is never picked.
        let mut table = vec![0.0; if self.embedding.tokens.is_none() { width } else { 0 }];
        table.extend(site.download(weights.get(self.positions, Precision::F32))?);
        let resized = positions::resize(&table, width, grid, self.config.family == Family::Dinov2WithRegisters);
        site.upload(resized, (1 + grid * grid, width), Precision::F32)
    }

    /// Returns a row for each learned token and each visible patch of every image.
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
