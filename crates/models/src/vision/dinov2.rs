//! DINOv2 on its own, as a judge of pictures.

use candle_core::Tensor;
use sconce_runtime::{Error, Precision, Result, Rng, Runtime};

use super::encoder::Encoder;
use super::parameters::{Layout, Weights};
use super::{Architecture, Blueprint, Input, Keep, Noise, Task};
use crate::source::Hub;

/// Images in one pass, so that its memory is small beside that of the model being judged.
const BATCH: usize = 32;

/// Describes a whole image by DINOv2's class token after the last norm, which is transformers' `pooler_output`.
/// Its module paths begin `dinov2.`.
pub struct Dinov2 {
    architecture: Architecture,
    encoder: Encoder,
    weights: Weights,
    positions: Tensor,
}

impl std::fmt::Debug for Dinov2 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.architecture.encoder.fmt(f)
    }
}

impl Dinov2 {
    /// The Hub id of ViT-L/14, which Fréchet distances are usually reported with.
    pub const LARGE: &str = "facebook/dinov2-large";

    /// Loads a Hub id or a transformers folder, with or without registers.
    pub fn open(runtime: &Runtime, name: &str, hub: &Hub) -> Result<Self> {
        let blueprint = Blueprint::on_encoder(name, hub, |encoder| {
            let (patch, encoder_input) = (encoder.patch, encoder.patch.saturating_mul(16));
            let task = Task::Rae { encoder_input, patch, noise: 0.0, encoder_affine: true, latent_epsilon: None };
            Architecture { decoder: encoder.stack, encoder, task }
        })?;
        let (architecture, mut layout) = (blueprint.architecture.clone(), Layout::default());
        if !architecture.encoder.family.is_dinov2() {
            return Err(Error::input(format!("{name} is {:?}, not DINOv2", architecture.encoder.family)));
        }
        architecture.check()?;
        let encoder = Encoder::new(runtime, "dinov2", &mut layout, &architecture);
        let weights = blueprint.encoder_weights(runtime, layout)?;
        Ok(Self { positions: encoder.resized_positions(&weights)?, architecture, encoder, weights })
    }

    /// The side of the images that it takes: 16 patches, which is 224 pixels for the released models.
    pub fn image_size(&self) -> usize {
        self.architecture.image_size()
    }

    /// The features of one image.
    pub fn width(&self) -> usize {
        self.architecture.encoder.stack.width
    }

    /// The features of packed RGB images, one image after another, computed under the guard.
    pub fn features(&self, pixels: &[u8]) -> Result<Vec<f32>> {
        let (site, side) = (self.weights.site(), self.image_size());
        let (runtime, each) = (site.runtime(), 3 * side * side);
        if !pixels.len().is_multiple_of(each) {
            return Err(Error::input(format!("{} bytes are not RGB images of {side} by {side} pixels", pixels.len())));
        }
        let describe = |pixels: &[u8]| {
            let batch = pixels.len() / each;
            let images = Tensor::from_slice(pixels, (batch, side, side, 3), runtime.device())?;
            let input = Input::new(&self.architecture, images, &vec![Noise::Seeded(Rng::new(0)); batch], false)?;
            runtime.guard().run(|| {
                let (rows, _) =
                    self.encoder.forward(&self.weights, &self.positions, &input, Precision::F32, Keep::Nothing)?;
                let class = rows.reshape((batch, ()))?.narrow(1, 0, self.width())?.contiguous()?;
                runtime.require_finite("DINOv2's output", &class).and_then(|()| site.download(&class))
            })
        };
        Ok(pixels.chunks(BATCH * each).map(describe).collect::<Result<Vec<_>>>()?.concat())
    }
}
