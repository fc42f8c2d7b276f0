//! The decoder. MAE's and RAE's differ only in their one learned token: a stand-in for hidden patches, or a class token.

use candle_core::Tensor;
use sconce_runtime::{Precision, Result, Runtime};

use super::block::{Sequences, Style};
use super::input::Input;
use super::layers::{Embedding, Linear, Scheme, pick};
use super::positions;
use super::transformer::{Keep, Transformer, TransformerSaved};
use super::{Architecture, Task};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

pub(super) struct Decoder {
    pub(super) embedding: Embedding,
    positions: Parameter,
    transformer: Transformer,
    pub(super) head: Linear,
}

pub(super) struct DecoderSaved {
    latents: Tensor,
    transformer: TransformerSaved,
    pub(super) head_input: Tensor,
}

impl Decoder {
    pub(super) fn new(runtime: &Runtime, layout: &mut Layout, architecture: &Architecture) -> Self {
        let (stack, patch) = (architecture.decoder, architecture.decoder_patch());
        let (scheme, token) = match architecture.task {
            Task::Mae { .. } => (Scheme::Xavier, Init::Normal(0.02)),
            Task::Rae { .. } => (Scheme::FanIn, Init::Constant(0.0)),
        };
        Self {
            embedding: Embedding {
                projection: Linear::new(
                    runtime.site("decoder.embed"),
                    layout,
                    architecture.encoder.stack.width,
                    stack.width,
                    scheme,
                ),
                tokens: Some(layout.add("decoder.token".into(), &[1, stack.width], token)),
            },
            positions: layout.add(
                "decoder.positions".into(),
                &[1 + architecture.native_grid().pow(2), stack.width],
                Init::Fixed(positions::sin_cos_table),
            ),
            transformer: Transformer::new(runtime, "decoder", layout, stack, Style::plain(scheme)),
            // The loss's gradient enters here, at its smallest.
            head: Linear::new(
                runtime.site("decoder.head").pinned_under_f16(),
                layout,
                stack.width,
                architecture.encoder.channels() * patch * patch,
                scheme,
            ),
        }
    }

    /// The position table for the size that `architecture` runs at. It is frozen, so this is done once.
    pub(super) fn positions(&self, weights: &Weights, architecture: &Architecture) -> Result<Tensor> {
        let (site, stored) = (weights.site(), weights.get(self.positions, Precision::F32));
        if architecture.grid() == [architecture.native_grid(); 2] {
            return Ok(stored.clone());
        }
        let (table, width, patches) = (site.download(stored)?, architecture.decoder.width, architecture.patches());
        let resized = match architecture.task {
            Task::Mae { .. } => positions::resize_flat(&table, width, patches),
            Task::Rae { .. } => positions::resize(&table, width, architecture.grid(), false),
        };
        site.upload(resized, (1 + patches, width), Precision::F32)
    }

    /// Returns an f32 row of `[y, x, channel]` for every patch.
    pub(super) fn forward(
        &self,
        weights: &Weights,
        positions: &Tensor,
        latents: Tensor,
        input: &Input,
        keep: Keep,
    ) -> Result<(Tensor, DecoderSaved)> {
        let x = self.embedding.forward(weights, &latents, Some(positions), &input.decoder)?;
        let sequences = Sequences { count: input.batch, turns: None };
        let (y, transformer) = self.transformer.forward(weights, x, sequences, self.head.precision(), keep)?;
        let head_input = pick(self.head.site(), &y, &input.decoder_patches, self.head.precision())?;
        Ok((
            self.head.forward(weights, &head_input, Precision::F32)?,
            DecoderSaved { latents, transformer, head_input },
        ))
    }

    /// Returns the gradient of the embedding's projection.
    pub(super) fn backward(
        &self,
        weights: &Weights,
        gradients: &mut Gradients,
        gradient: &Tensor,
        input: &Input,
        saved: DecoderSaved,
    ) -> Result<Tensor> {
        let precision = self.head.precision();
        self.head.parameter_gradients(gradients, gradient, &saved.head_input)?;
        let grad = self.head.input_gradient(weights, gradient, precision)?;
        let grad = pick(self.head.site(), &grad, &input.decoder_patches_at, precision)?;
        let grad = self.transformer.backward(weights, gradients, &grad, saved.transformer)?;
        self.embedding.backward(gradients, &grad, &saved.latents, &input.decoder)
    }
}
