//! From predicted patches back to images.

use candle_core::{D, DType, Tensor};
use rayon::prelude::*;
use sconce_runtime::{Error, ErrorKind, Result, Rng};

use super::autoencoder::{Autoencoder, Prediction};
use super::input::{Input, Noise};
use super::transformer::Keep;
use super::{Architecture, Task};

/// What a model made of one image.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reconstruction {
    /// In the model's [`PixelFormat`](super::PixelFormat): clamped, and if of 8 bits truncated as RAE does. ViT-MAE's has
    /// the original's visible patches pasted in.
    pub pixels: Vec<u8>,
    /// What ViT-MAE saw: the original with its hidden patches grey.
    pub masked: Option<Vec<u8>>,
    /// The task's loss on this image.
    pub loss: f64,
}

impl Autoencoder {
    /// Reconstructs packed images of its [size](Architecture::size), one for each `noise`, in one guarded batch.
    pub fn reconstruct(&self, pixels: &[u8], noise: &[Noise]) -> Result<Vec<Reconstruction>> {
        let input = self.prepare(self.upload(pixels)?, noise, false)?;
        let (patches, losses) = self.runtime().guard().run(|| {
            let (prediction, _) = self.forward(&input, Keep::Nothing)?;
            let losses = self.image_losses(&self.loss(&input, &prediction, None)?.0)?;
            match losses.iter().all(|loss| loss.is_finite()) {
                true => Ok((prediction.patches, losses)),
                false => Err(Error::new(ErrorKind::NonFinite, "the reconstruction is not finite")),
            }
        })?;
        let (architecture, values) = (self.architecture(), self.head().download(&patches)?);
        let (each, count) = (pixels.len() / noise.len(), architecture.patches());
        let images = values.par_chunks(values.len() / noise.len()).zip(pixels.par_chunks(each)).zip(losses).enumerate();
        let picture = |(index, ((values, original), loss))| {
            draw(architecture, values, original, input.hidden.get(index * count..(index + 1) * count), loss)
        };
        Ok(images.map(picture).collect())
    }

    /// The packed images that an RAE draws from `latents` of `[batch, patches, width]`, as [`Self::encode`] gives them.
    pub fn decode(&self, latents: &Tensor) -> Result<Vec<u8>> {
        let architecture = self.architecture();
        let each = architecture.size().area() * architecture.pixel_format().bytes();
        let shape = [architecture.patches(), architecture.encoder.stack.width];
        let batch = match (&architecture.task, latents.dims()) {
            (Task::Mae { .. }, _) => {
                return Err(Error::input("only an RAE decodes latents, and this model is a ViT-MAE"));
            }
            (_, [batch @ (1..), rest @ ..]) if *rest == shape => *batch,
            (_, found) => {
                return Err(Error::input(format!(
                    "expected latents of [batch, {}, {}], not {found:?}",
                    shape[0], shape[1]
                )));
            }
        };
        let latents = latents.to_dtype(DType::F32)?.to_device(self.runtime().device())?;
        self.runtime().require_finite("a latent", &latents)?;
        let blank = vec![0; batch * each];
        let input = self.prepare(self.upload(&blank)?, &vec![Noise::Seeded(Rng::new(0)); batch], false)?;
        let values = self.head().download(&self.decode_patches(&latents, &input)?)?;
        let pictures = values
            .par_chunks(values.len() / batch)
            .map(|values| draw(architecture, values, &blank[..each], None, 0.0).pixels);
        Ok(pictures.collect::<Vec<_>>().concat())
    }

    /// The reconstruction from `patches` and the originals as `[batch, channels, height, width]` on a scale of 0 to 1, by candle's
    /// own differentiable ops. For ViT-MAE, also `[batch, 1, height, width]` with 1 where a pixel was hidden.
    #[doc(hidden)]
    pub fn as_images(
        &self,
        input: &Input,
        patches: &Tensor,
        prediction: &Prediction,
    ) -> Result<(Tensor, Tensor, Option<Tensor>)> {
        let architecture = self.architecture();
        let ([down, across], patch, size, device) =
            (architecture.grid(), architecture.decoder_patch(), architecture.size(), patches.device());
        let unpatchify = |rows: &Tensor, channels: usize| {
            let blocks = rows.reshape(&[input.batch, down, across, patch, patch, channels][..])?;
            blocks.permute(&[0, 5, 1, 3, 2, 4][..])?.reshape((input.batch, channels, size.height, size.width))
        };
        let mut patches = patches.clone();
        if let Task::Mae { normalised_targets: true, .. } = architecture.task {
            let deviation = (prediction.target.var_keepdim(D::Minus1)? + 1e-6)?.sqrt()?;
            patches = patches.broadcast_mul(&deviation)?.broadcast_add(&prediction.target.mean_keepdim(D::Minus1)?)?;
        }
        let (channels, [mean, std]) = (architecture.encoder.channels(), architecture.output_statistics());
        let mean = Tensor::from_vec(mean, (channels, 1, 1), device)?;
        let std = Tensor::from_vec(std, (channels, 1, 1), device)?;
        let to_pixels = |rows: &Tensor| unpatchify(rows, channels)?.broadcast_mul(&std)?.broadcast_add(&mean);
        let hidden = |weights: &Tensor| unpatchify(&weights.sign()?.unsqueeze(1)?.repeat((1, patch * patch))?, 1);
        Ok((to_pixels(&patches)?, to_pixels(&prediction.target)?, input.loss_weights.as_ref().map(hidden).transpose()?))
    }
}

fn draw(
    architecture: &Architecture,
    values: &[f32],
    original: &[u8],
    hidden: Option<&[bool]>,
    loss: f64,
) -> Reconstruction {
    let (format, patch, [_, across]) = (architecture.pixel_format(), architecture.decoder_patch(), architecture.grid());
    let (channels, white, [mean, std]) = (format.channels(), format.white(), architecture.output_statistics());
    let original = format.unpack(original);
    let (mut pixels, mut masked) = (original.clone(), hidden.map(|_| original.clone()));
    let patches = values.chunks(channels * patch * patch).enumerate();
    for (index, values) in patches.filter(|(index, _)| hidden.is_none_or(|hidden| hidden[*index])) {
        let start = |line: usize| channels * patch * ((index / across * patch + line) * across + index % across);
        let lines = (0..patch).map(|line| start(line)..start(line) + channels * patch);
        // A model with normalised targets predicts only a patch's pattern. Its level and contrast come from the original.
        let (level, contrast) = if let Task::Mae { normalised_targets: true, .. } = architecture.task {
            let normalised = |at: usize| (original[at] / white - mean[at % channels]) / std[at % channels];
            level_and_contrast(&lines.clone().flatten().map(normalised).collect::<Vec<_>>())
        } else {
            (0.0, 1.0)
        };
        for (line, values) in lines.zip(values.chunks(channels * patch)) {
            let statistics = mean.iter().zip(&std).cycle();
            for ((pixel, value), (mean, std)) in pixels[line.clone()].iter_mut().zip(values).zip(statistics) {
                *pixel = ((value * contrast + level) * std + mean) * white;
            }
            if let Some(masked) = &mut masked {
                masked[line].fill(white * 128.0 / 255.0);
            }
        }
    }
    Reconstruction { pixels: format.pack(&pixels), masked: masked.map(|masked| format.pack(&masked)), loss }
}

fn level_and_contrast(patch: &[f32]) -> (f32, f32) {
    let level = patch.iter().sum::<f32>() / patch.len() as f32;
    let variance = patch.iter().map(|value| (value - level).powi(2)).sum::<f32>() / (patch.len().max(2) - 1) as f32;
    (level, (variance + 1e-6).sqrt())
}
