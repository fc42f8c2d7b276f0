//! The frozen DINO whose features the discriminator's heads look at.

use candle_core::Tensor;
use sconce_runtime::ops::{Gather, Site, Tiling};
use sconce_runtime::parameters::{Layout, Weights};
use sconce_runtime::{Precision, Result, Runtime};

use crate::vision::encoder::{Encoder, Positions};
use crate::vision::layers::{Arrangement, pick};
use crate::vision::transformer::TransformerSaved;
use crate::vision::{Activation, EncoderConfig, Keep};

/// An encoder with its weights, tapped after some of its blocks.
pub(super) struct Backbone {
    encoder: Encoder,
    weights: Weights,
    positions: Positions,
}

/// One pass through the backbone.
pub(super) struct Features {
    saved: TransformerSaved,
    arrangement: Arrangement,
}

impl Features {
    /// The patches' rows of the stream after block `depth`, for the module `reader`.
    pub(super) fn after(&self, depth: usize, reader: &Site) -> Result<Tensor> {
        pick(reader, self.saved.tap(depth)?, &self.arrangement.embedded_at, reader.precision())
    }
}

impl Backbone {
    /// `fill` gives the parameters their values.
    pub(super) fn new(
        runtime: &Runtime,
        mut config: EncoderConfig,
        fill: impl FnOnce(Layout) -> Result<Weights>,
    ) -> Result<Self> {
        let mut layout = Layout::default();
        // DINO was trained with the exact GELU, and RAE's discriminator runs it with the tanh form.
        config.activation = Some(Activation::GeluTanh);
        let encoder = Encoder::new(runtime, "dino", &mut layout, &config);
        let weights = fill(layout)?;
        Ok(Self { positions: encoder.positions(&weights, [config.size / config.patch; 2])?, encoder, weights })
    }

    pub(super) fn config(&self) -> &EncoderConfig {
        &self.encoder.config
    }

    /// The module that takes the pictures.
    pub(super) fn site(&self) -> &Site {
        self.encoder.site()
    }

    /// The order that it takes them in.
    pub(super) fn tiling(&self) -> Tiling {
        Tiling::patches([self.config().size; 2], self.config().patch, true)
    }

    pub(super) fn patches(&self) -> usize {
        self.positions.patches()
    }

    /// Keeps the stream after the blocks in `depths`, and with `for_backward` all that [`Self::backward`] needs.
    pub(super) fn forward(&self, patches: &Tensor, depths: &[usize], for_backward: bool) -> Result<Features> {
        let Self { encoder, weights, positions } = self;
        let batch = patches.dim(0)? / self.patches();
        let arrangement = encoder.whole_images(positions, batch)?;
        let x = encoder.embed(weights, positions, patches, &arrangement)?;
        let keep = if for_backward { Keep::Activations } else { Keep::Nothing };
        let precision = weights.site().precision();
        let (_, saved) =
            encoder.transformer.forward_with_taps(weights, x, positions.sequences(batch), precision, keep, depths)?;
        Ok(Features { saved, arrangement })
    }

    /// The gradient of the patches, from those of [`Features::after`] at some depths. No weight gets one.
    pub(super) fn backward(&self, features: Features, grads: &[(usize, Tensor)]) -> Result<Tensor> {
        let Features { saved, arrangement } = features;
        let site = self.site();
        let rows = &arrangement.rows;
        let all_rows = Tensor::from_iter(0..rows.elem_count() as u32, site.runtime().device())?;
        let add = |source: &Tensor, above: Option<&Tensor>| {
            // The class token's row is past the end of `source`, so it adds nothing.
            let positions = above.map(|above| (above, &all_rows));
            site.gather(Gather { source, rows, tokens: None, positions, output: Precision::F32 })
        };
        let grad = self.encoder.transformer.backward_from_taps(&self.weights, saved, grads, add)?;
        let projected = pick(site, &grad, &arrangement.embedded_at, site.precision())?;
        self.encoder.embedding.projection.input_gradient(&self.weights, &projected, Precision::F32)
    }
}
