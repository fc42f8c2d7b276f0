//! DINOv2 on its own, as a judge of pictures.

use candle_core::Tensor;
use sconce_runtime::{Error, Precision, Result, Runtime};

use super::Keep;
use super::encoder::{Encoder, Positions};
use super::files::EncoderFile;
use crate::source::Hub;
use sconce_runtime::parameters::{Layout, Weights};

/// Images in one pass, so that its memory is small beside that of the model being judged.
const BATCH: usize = 32;
/// The patches along each side of an image.
const GRID: usize = 16;

/// Describes a whole image by DINOv2's class token after the last norm, which is transformers' `pooler_output`.
/// Its module paths begin `dinov2.`.
pub struct Dinov2 {
    encoder: Encoder,
    weights: Weights,
    positions: Positions,
}

impl std::fmt::Debug for Dinov2 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.encoder.config.fmt(f)
    }
}

impl Dinov2 {
    /// The Hub id of ViT-L/14, which Fréchet distances are usually reported with.
    pub const LARGE: &str = "facebook/dinov2-large";

    /// Loads a Hub id or a transformers folder, with or without registers.
    pub fn open(runtime: &Runtime, name: &str, hub: &Hub) -> Result<Self> {
        let file = EncoderFile::dinov2(name, hub)?;
        file.config.check(file.config.patch.saturating_mul(GRID))?;
        let mut layout = Layout::default();
        let encoder = Encoder::new(runtime, "dinov2", &mut layout, &file.config);
        let weights = file.load(runtime, layout)?;
        Ok(Self { positions: encoder.positions(&weights, [GRID; 2])?, encoder, weights })
    }

    /// The side of the images that it takes: 16 patches, which is 224 pixels for the released models.
    pub fn image_size(&self) -> usize {
        GRID * self.encoder.config.patch
    }

    /// The features of one image.
    pub fn width(&self) -> usize {
        self.encoder.config.stack.width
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
            let arrangement = self.encoder.whole_images(&self.positions, batch)?;
            let Self { encoder, weights, positions } = self;
            runtime.guard().run(|| {
                let x = encoder.embed(weights, positions, &encoder.patchify(positions, &images)?, &arrangement)?;
                let (rows, _) = encoder.transformer.forward(
                    weights,
                    x,
                    positions.sequences(batch),
                    Precision::F32,
                    Keep::Nothing,
                )?;
                let class = site.duplicate(&rows.reshape((batch, ()))?.narrow(1, 0, self.width())?)?;
                runtime.require_finite("DINOv2's output", &class).and_then(|()| site.download(&class))
            })
        };
        Ok(pixels.chunks(BATCH * each).map(describe).collect::<Result<Vec<_>>>()?.concat())
    }
}
