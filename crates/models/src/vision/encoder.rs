//! An image encoder of any family.

use candle_core::Tensor;
use sconce_runtime::ops::{Patchify, Site};
use sconce_runtime::{Precision, Result, Runtime};

use super::block::Style;
use super::input::Input;
use super::layers::{Arrangement, Embedding, Linear, Scheme, pick};
use super::transformer::{Keep, Transformer, TransformerSaved};
use super::{EncoderConfig, positions};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

pub(super) struct Encoder {
    pub(super) config: EncoderConfig,
    pub(super) input_size: usize,
    pub(super) embedding: Embedding,
    positions: Parameter,
    pub(super) transformer: Transformer,
}

pub(super) struct EncoderSaved {
    patches: Tensor,
    transformer: TransformerSaved,
}

impl Encoder {
    /// For images with sides of `input_size`. Its modules and parameters are named after `path`.
    pub(super) fn new(
        runtime: &Runtime,
        path: &str,
        layout: &mut Layout,
        config: &EncoderConfig,
        input_size: usize,
    ) -> Self {
        let EncoderConfig { family, stack, patch, size, .. } = *config;
        let site = runtime.site(&format!("{path}.patch_embed")).pinned_under_f16();
        let tokens = config.learned_tokens();
        let embedding = Embedding {
            projection: Linear::new(site, layout, 3 * patch * patch, stack.width, Scheme::Xavier),
            tokens: (tokens > 0)
                .then(|| layout.add(format!("{path}.tokens"), &[tokens, stack.width], Init::Normal(0.02))),
        };
        let (class_rows, table) =
            if tokens > 0 { (1, Init::Fixed(positions::sin_cos_table)) } else { (0, Init::Normal(0.02)) };
        let positions =
            layout.add(format!("{path}.positions"), &[class_rows + (size / patch).pow(2), stack.width], table);
        let style = Style { scheme: Scheme::Xavier, layer_scale: family.spec().layer_scale, gelu: family.spec().gelu };
        let transformer = Transformer::new(runtime, path, layout, stack, style);
        Self { config: config.clone(), input_size, embedding, positions, transformer }
    }

    /// The module that takes the pictures.
    pub(super) fn site(&self) -> &Site {
        self.embedding.projection.site()
    }

    /// The patches in an image.
    pub(super) fn patches(&self) -> usize {
        (self.input_size / self.config.patch).pow(2)
    }

    /// The learned tokens and then every patch, for each of `batch` images.
    pub(super) fn whole_images(&self, batch: usize) -> Result<Arrangement> {
        let tokens = self.config.learned_tokens();
        Arrangement::of_whole_images(batch, tokens, self.patches(), self.site().runtime().device())
    }

    /// A row for each patch of u8 `images`, as the embedding takes them.
    pub(super) fn patchify(&self, images: &Tensor) -> Result<Tensor> {
        let EncoderConfig { patch, mean, std, .. } = self.config;
        let output = self.site().precision();
        self.site().patchify(images, Patchify { size: self.input_size, patch, mean, std, channels_first: true, output })
    }

    /// The position table for the input size. It is frozen, so this is done once.
    pub(super) fn resized_positions(&self, weights: &Weights) -> Result<Tensor> {
        let site = self.site();
        let width = self.config.stack.width;
        let grid = self.input_size / self.config.patch;
        // Without a class token, its row is never picked.
        let mut table = vec![0.0; if self.embedding.tokens.is_none() { width } else { 0 }];
        table.extend(site.download(weights.get(self.positions, Precision::F32))?);
        let resized = positions::resize(&table, width, grid, self.config.family.spec().antialias_positions);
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
        let mut patches = self.patchify(&input.images)?;
        if let Some(visible) = &input.visible {
            patches = pick(self.site(), &patches, visible, self.site().precision())?;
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
        let grad = self.transformer.backward(weights, gradients, gradient, saved.transformer)?;
        self.embedding.backward(gradients, &grad, &saved.patches, &input.encoder).map(drop)
    }
}
