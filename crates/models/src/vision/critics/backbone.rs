//! The frozen DINO whose features the discriminator's heads look at.

use candle_core::Tensor;
use sconce_runtime::ops::{Gather, Gelu, Site, Tiling};
use sconce_runtime::{Error, Precision, Result, Runtime};

use crate::vision::EncoderConfig;
use crate::vision::block::{Block, BlockSaved, Style};
use crate::vision::layers::{Arrangement, Embedding, Linear, Norm, Scheme, Stream, StreamGradient, pick};
use crate::vision::parameters::{Gradients, Init, Layout, Parameter, Weights};

pub(super) struct Backbone {
    pub(super) config: EncoderConfig,
    embedding: Embedding,
    positions: Parameter,
    blocks: Vec<Block>,
    /// It only adds the last branch to the stream: the heads take features that are not normalised.
    norm: Norm,
    weights: Weights,
}

/// One pass through the backbone.
pub(super) struct Features {
    /// The f32 stream after each block, if it is wanted.
    streams: Vec<Option<Tensor>>,
    saved: Vec<BlockSaved>,
    arrangement: Arrangement,
    /// The number of every row of the stream.
    all_rows: Tensor,
}

impl Features {
    /// The patches' rows of the stream after block `depth`, for the module `reader`.
    pub(super) fn after(&self, depth: usize, reader: &Site) -> Result<Tensor> {
        let stream = self.streams[depth].as_ref().ok_or_else(|| Error::failed("a block's output was not kept"))?;
        pick(reader, stream, &self.arrangement.embedded_at, reader.precision())
    }
}

impl Backbone {
    /// `fill` gives the parameters their values.
    pub(super) fn new(
        runtime: &Runtime,
        config: EncoderConfig,
        fill: impl FnOnce(Layout) -> Result<Weights>,
    ) -> Result<Self> {
        let (EncoderConfig { stack, patch, size, .. }, mut layout) = (config.clone(), Layout::default());
        let site = runtime.site("dino.patch_embed").pinned_under_f16();
        let embedding = Embedding {
            projection: Linear::new(site, &mut layout, 3 * patch * patch, stack.width, Scheme::Xavier),
            tokens: Some(layout.add("dino.tokens".into(), &[1, stack.width], Init::Constant(0.0))),
        };
        let positions = layout.add("dino.positions".into(), &[1 + (size / patch).pow(2), stack.width], Init::SinCos);
        // DINO was trained with the exact GELU, and RAE's discriminator runs it with the tanh form.
        let style = Style { gelu: Gelu::Tanh, ..Style::plain(Scheme::Xavier) };
        let block =
            |index| Block::new(|name| runtime.site(&format!("dino.blocks.{index}.{name}")), &mut layout, stack, style);
        let blocks = (0..stack.layers).map(block).collect();
        let norm = Norm::new(runtime.site("dino.norm"), &mut layout, stack.width, stack.epsilon);
        Ok(Self { weights: fill(layout)?, config, embedding, positions, blocks, norm })
    }

    /// The module that takes the pictures.
    pub(super) fn site(&self) -> &Site {
        self.embedding.projection.site()
    }

    /// The order that it takes them in.
    pub(super) fn tiling(&self) -> Tiling {
        Tiling::patches(self.config.size, self.config.patch, true)
    }

    pub(super) fn patches(&self) -> usize {
        (self.config.size / self.config.patch).pow(2)
    }

    /// A class token and then the patches, for each of `batch` pictures.
    fn arrangement(&self, batch: usize) -> Result<(Arrangement, Tensor)> {
        let (batch, patches, device) = (batch as u32, self.patches() as u32, self.site().runtime().device());
        let stream = 0..batch * (1 + patches);
        let source =
            |row: u32| if row.is_multiple_of(1 + patches) { batch * patches } else { row - 1 - row / (1 + patches) };
        let arrangement = Arrangement {
            rows: Tensor::from_iter(stream.clone().map(source), device)?,
            positions: Tensor::from_iter(stream.clone().map(|row| row % (1 + patches)), device)?,
            embedded_at: Tensor::from_iter((0..batch * patches).map(|row| row + 1 + row / patches), device)?,
            token_at: Tensor::from_iter((0..batch).map(|picture| picture * (1 + patches)), device)?,
        };
        Ok((arrangement, Tensor::from_iter(stream, device)?))
    }

    /// Keeps the stream after the blocks in `depths`, and with `for_backward` all that [`Self::backward`] needs.
    pub(super) fn forward(&self, patches: &Tensor, depths: &[usize], for_backward: bool) -> Result<Features> {
        let (weights, batch) = (&self.weights, patches.dim(0)? / self.patches());
        let (arrangement, all_rows) = self.arrangement(batch)?;
        let sum =
            self.embedding.forward(weights, patches, weights.get(self.positions, Precision::F32), &arrangement)?;
        let (mut stream, mut streams, mut saved) =
            (Stream { sum, branch: None, branch_scale: None }, Vec::new(), Vec::new());
        for (index, block) in self.blocks.iter().enumerate() {
            let (next, activations) = block.forward(weights, &stream, batch)?;
            streams
                .extend(index.checked_sub(1).map(|depth| depths.contains(&depth).then(|| activations.input().clone())));
            saved.extend(for_backward.then_some(activations));
            stream = next;
        }
        streams.push(Some(self.norm.forward(weights, &stream, weights.site().precision())?.1.stream));
        Ok(Features { streams, saved, arrangement, all_rows })
    }

    /// The gradient of the patches, from those of [`Features::after`] at some depths. No weight gets one.
    pub(super) fn backward(&self, features: Features, slopes: &[(usize, Tensor)]) -> Result<Tensor> {
        let (site, mut frozen, mut slope) = (self.site(), Gradients::new(&self.weights)?, None::<StreamGradient>);
        for (depth, (block, saved)) in self.blocks.iter().zip(features.saved).enumerate().rev() {
            for (_, source) in slopes.iter().filter(|(at, _)| *at == depth) {
                // The class token's row is past the end of `source`, so it adds nothing.
                let positions = slope.as_ref().map(|slope| (&slope.sum, &features.all_rows));
                let rows = &features.arrangement.rows;
                let sum = site.gather(Gather { source, rows, tokens: None, positions, output: Precision::F32 })?;
                slope = Some(StreamGradient { branch: site.cast(&sum, block.fc2.precision())?, sum });
            }
            let previous = self.blocks[..depth].last();
            slope =
                slope.map(|slope| block.backward(&self.weights, &mut frozen, slope, saved, previous)).transpose()?;
        }
        let slope = slope.ok_or_else(|| Error::failed("no head gave the backbone a gradient"))?;
        let projected = pick(site, &slope.sum, &features.arrangement.embedded_at, site.precision())?;
        self.embedding.projection.input_gradient(&self.weights, &projected, Precision::F32)
    }
}
