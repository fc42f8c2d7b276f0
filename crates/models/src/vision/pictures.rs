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
    /// RGB, clamped and truncated to 8 bits as RAE does. ViT-MAE's has the original's visible patches pasted in.
    pub pixels: Vec<u8>,
    /// What ViT-MAE saw: the original with its hidden patches grey.
    pub masked: Option<Vec<u8>>,
    /// The task's loss on this image.
    pub loss: f64,
}

impl Autoencoder {
    /// Reconstructs RGB images of [`Self::image_size`], one for each `noise`, in one guarded batch.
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
        let images = values.par_chunks(each).zip(pixels.par_chunks(each)).zip(losses).enumerate();
        let picture = |(index, ((values, original), loss))| {
            draw(architecture, values, original, input.hidden.get(index * count..(index + 1) * count), loss)
        };
        Ok(images.map(picture).collect())
    }

    /// The packed RGB images that an RAE draws from `latents` of `[batch, patches, width]`, as [`Self::encode`] gives them.
    pub fn decode(&self, latents: &Tensor) -> Result<Vec<u8>> {
        let (architecture, each) = (self.architecture(), 3 * self.image_size().pow(2));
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
        let pictures =
            values.par_chunks(each).map(|values| draw(architecture, values, &blank[..each], None, 0.0).pixels);
        Ok(pictures.collect::<Vec<_>>().concat())
    }

    /// The reconstruction from `patches` and the originals as `[batch, 3, side, side]` on a scale of 0 to 1, by candle's
    /// own differentiable ops. For ViT-MAE, also `[batch, 1, side, side]` with 1 where a pixel was hidden.
    #[doc(hidden)]
    pub fn as_images(
        &self,
        input: &Input,
        patches: &Tensor,
        prediction: &Prediction,
    ) -> Result<(Tensor, Tensor, Option<Tensor>)> {
        let architecture = self.architecture();
        let (grid, patch, side, device) =
            (architecture.grid(), architecture.decoder_patch(), self.image_size(), patches.device());
        let unpatchify = |rows: &Tensor, channels: usize| {
            let blocks = rows.reshape(&[input.batch, grid, grid, patch, patch, channels][..])?;
            blocks.permute(&[0, 5, 1, 3, 2, 4][..])?.reshape((input.batch, channels, side, side))
        };
        let mut patches = patches.clone();
        if let Task::Mae { normalised_targets: true, .. } = architecture.task {
            let deviation = (prediction.target.var_keepdim(D::Minus1)? + 1e-6)?.sqrt()?;
            patches = patches.broadcast_mul(&deviation)?.broadcast_add(&prediction.target.mean_keepdim(D::Minus1)?)?;
        }
        let (mean, std) = (
            Tensor::from_slice(&architecture.encoder.mean, (3, 1, 1), device)?,
            Tensor::from_slice(&architecture.encoder.std, (3, 1, 1), device)?,
        );
        let to_pixels = |rows: &Tensor| unpatchify(rows, 3)?.broadcast_mul(&std)?.broadcast_add(&mean);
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
    const GREY: u8 = 128;
    let (grid, patch, side) = (architecture.grid(), architecture.decoder_patch(), architecture.image_size());
    let (mean, std) = (architecture.encoder.mean, architecture.encoder.std);
    let (mut pixels, mut masked) = (original.to_vec(), hidden.map(|_| original.to_vec()));
    for (index, values) in
        values.chunks(3 * patch * patch).enumerate().filter(|(index, _)| hidden.is_none_or(|hidden| hidden[*index]))
    {
        let start = |line: usize| 3 * ((index / grid * patch + line) * side + index % grid * patch);
        let lines = (0..patch).map(|line| start(line)..start(line) + 3 * patch);
        // A model with normalised targets predicts only a patch's pattern. Its level and contrast come from the original.
        let (level, contrast) = if let Task::Mae { normalised_targets: true, .. } = architecture.task {
            let target: Vec<f32> = lines
                .clone()
                .flatten()
                .map(|at| (f32::from(original[at]) / 255.0 - mean[at % 3]) / std[at % 3])
                .collect();
            let level = target.iter().sum::<f32>() / target.len() as f32;
            (
                level,
                (target.iter().map(|value| (value - level).powi(2)).sum::<f32>() / (target.len() - 1) as f32 + 1e-6)
                    .sqrt(),
            )
        } else {
            (0.0, 1.0)
        };
        for (line, values) in lines.zip(values.chunks(3 * patch)) {
            for (pixel, values) in pixels[line.clone()].as_chunks_mut::<3>().0.iter_mut().zip(values.as_chunks::<3>().0)
            {
                *pixel = std::array::from_fn(|channel| {
                    (((values[channel] * contrast + level) * std[channel] + mean[channel]) * 255.0) as u8
                });
            }
            masked.iter_mut().for_each(|masked| masked[line.clone()].fill(GREY));
        }
    }
    Reconstruction { pixels, masked, loss }
}
