//! An image encoder of any family.

use candle_core::Tensor;
use sconce_runtime::ops::{Arithmetic, Patchify, Site};
use sconce_runtime::{Precision, Result, Runtime};

use super::block::{Sequences, Style};
use super::input::Input;
use super::layers::{Arrangement, Embedding, Linear, Norm, Scheme, Stream, mean_of_runs, pick};
use super::transformer::{Keep, Transformer, TransformerSaved};
use super::{EncoderConfig, Readout, positions};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

pub(super) struct Encoder {
    pub(super) config: EncoderConfig,
    pub(super) embedding: Embedding,
    table: Option<Parameter>,
    pre_norm: Option<Norm>,
    pub(super) transformer: Transformer,
}

/// An encoder's positions for one size of image. They are frozen, so they are made once.
#[derive(Clone)]
pub(super) struct Positions {
    /// The patches down an image, and across it.
    grid: [usize; 2],
    table: Option<Tensor>,
    turns: Option<Tensor>,
}

impl Positions {
    pub(super) fn patches(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    pub(super) fn sequences(&self, count: usize) -> Sequences {
        Sequences { count, turns: self.turns.clone() }
    }
}

pub(super) struct EncoderSaved {
    patches: Tensor,
    transformer: TransformerSaved,
}

impl Encoder {
    /// Its modules and parameters are named after `path`.
    pub(super) fn new(runtime: &Runtime, path: &str, layout: &mut Layout, config: &EncoderConfig) -> Self {
        let EncoderConfig { family, stack, patch, size, .. } = *config;
        let site = runtime.site(&format!("{path}.patch_embed")).pinned_under_f16();
        let tokens = config.learned_tokens();
        let embedding = Embedding {
            projection: Linear::new(site, layout, config.channels() * patch * patch, stack.width, Scheme::Xavier),
            tokens: (tokens > 0)
                .then(|| layout.add(format!("{path}.tokens"), &[tokens, stack.width], Init::Normal(0.02))),
        };
        let (class_rows, init) =
            if tokens > 0 { (1, Init::Fixed(positions::sin_cos_table)) } else { (0, Init::Normal(0.02)) };
        let shape = [class_rows + (size / patch).pow(2), stack.width];
        let table = config.rope_theta.is_none().then(|| layout.add(format!("{path}.positions"), &shape, init));
        let pre_norm = (family.spec().pre_norm)
            .then(|| Norm::new(runtime.site(&format!("{path}.pre_norm")), layout, stack.width, stack.epsilon));
        let style =
            Style { scheme: Scheme::Xavier, layer_scale: family.spec().layer_scale, activation: config.activation() };
        let transformer = Transformer::new(runtime, path, layout, stack, style);
        Self { config: config.clone(), embedding, table, pre_norm, transformer }
    }

    /// The module that takes the pictures.
    pub(super) fn site(&self) -> &Site {
        self.embedding.projection.site()
    }

    /// The learned tokens and then every patch, for each of `batch` images.
    pub(super) fn whole_images(&self, positions: &Positions, batch: usize) -> Result<Arrangement> {
        let tokens = self.config.learned_tokens();
        Arrangement::of_whole_images(batch, tokens, positions.patches(), self.site().runtime().device())
    }

    /// A row for each patch of `images`, as the embedding takes them.
    pub(super) fn patchify(&self, positions: &Positions, images: &Tensor) -> Result<Tensor> {
        let (patch, [mean, std]) = (self.config.patch, self.config.statistics());
        let (size, output) = (positions.grid.map(|count| count * patch), self.site().precision());
        self.site().patchify(images, Patchify { size, patch, mean, std, channels_first: true, output })
    }

    pub(super) fn positions(&self, weights: &Weights, grid: [usize; 2]) -> Result<Positions> {
        let (site, stack) = (self.site(), self.config.stack);
        let resized = |table: Parameter| {
            // Without a class token, its row is never picked.
            let mut values = vec![0.0; if self.embedding.tokens.is_none() { stack.width } else { 0 }];
            values.extend(site.download(weights.get(table, Precision::F32))?);
            let resized = positions::resize(&values, stack.width, grid, self.config.family.spec().antialias_positions);
            site.upload(resized, (1 + grid[0] * grid[1], stack.width), Precision::F32)
        };
        let turns = |theta: f64| {
            let (learned, head) = (self.config.learned_tokens(), stack.width / stack.heads);
            let table = positions::rotary_table(learned, grid, head, theta);
            site.upload(table, (learned + grid[0] * grid[1], head), Precision::F32)
        };
        Ok(Positions {
            grid,
            table: self.table.map(resized).transpose()?,
            turns: self.config.rope_theta.map(turns).transpose()?,
        })
    }

    /// The f32 stream before the first block.
    pub(super) fn embed(
        &self,
        weights: &Weights,
        positions: &Positions,
        patches: &Tensor,
        arrangement: &Arrangement,
    ) -> Result<Tensor> {
        let x = self.embedding.forward(weights, patches, positions.table.as_ref(), arrangement)?;
        match &self.pre_norm {
            Some(norm) => {
                Ok(norm.forward(weights, &Stream { sum: x, branch: None, branch_scale: None }, Precision::F32)?.0)
            }
            None => Ok(x),
        }
    }

    fn visible_patches(&self, positions: &Positions, input: &Input) -> Result<Tensor> {
        let patches = self.patchify(positions, &input.images)?;
        match &input.visible {
            Some(visible) => pick(self.site(), &patches, visible, self.site().precision()),
            None => Ok(patches),
        }
    }

    /// Returns a row for each learned token and each visible patch of every image.
    pub(super) fn forward(
        &self,
        weights: &Weights,
        positions: &Positions,
        input: &Input,
        consumer: Precision,
        keep: Keep,
    ) -> Result<(Tensor, EncoderSaved)> {
        let patches = self.visible_patches(positions, input)?;
        let x = self.embed(weights, positions, &patches, &input.encoder)?;
        let (features, transformer) =
            self.transformer.forward(weights, x, positions.sequences(input.batch), consumer, keep)?;
        Ok((features, EncoderSaved { patches, transformer }))
    }

    /// The rows of [`Self::forward`] in f32, as `readout` makes them.
    pub(super) fn read_out(
        &self,
        weights: &Weights,
        positions: &Positions,
        input: &Input,
        readout: &Readout,
    ) -> Result<Tensor> {
        let [rows, deepest] = if readout.layers_used.is_empty() {
            let (rows, _) = self.forward(weights, positions, input, Precision::F32, Keep::Nothing)?;
            [rows.clone(), rows]
        } else {
            let x = self.embed(weights, positions, &self.visible_patches(positions, input)?, &input.encoder)?;
            self.transformer.mean_of_blocks(weights, x, &positions.sequences(input.batch), &readout.layers_used)?
        };
        if !readout.add_spatial_mean {
            return Ok(rows);
        }
        let site = weights.site();
        let mean =
            mean_of_runs(site, &pick(site, &deepest, &input.encoder_patches, Precision::F32)?, positions.patches())?;
        let by_image = rows.reshape((input.batch, (), self.config.stack.width))?;
        Ok(site.combine(&by_image, Arithmetic::Add, &mean.unsqueeze(1)?)?.flatten_to(1)?)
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
