//! A model's two halves, each on its own: from images to latents or features, and from latents to patches.

use candle_core::Tensor;
use sconce_runtime::parameters::Weights;
use sconce_runtime::{Error, Precision, Result, Rng};

use super::autoencoder::{Autoencoder, Network};
use super::input::{Input, Noise};
use super::layers::{mean_of_runs, pick};
use super::transformer::Keep;
use super::{Readout, Task};

/// How an encoder's tokens become one vector for an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The class token.
    Class,
    /// The mean of the patches.
    Mean,
}

impl Autoencoder {
    /// The encoder's f32 features of packed images as `[batch, patches, width]`, without class and register tokens.
    /// ViT-MAE gives those of the visible patches, in the order of their noise. An RAE with latent statistics
    /// standardises them.
    pub fn encode(&self, pixels: &[u8], noise: &[Noise]) -> Result<Tensor> {
        let features = self.features(pixels, noise)?;
        match &self.network.statistics {
            Some(statistics) => statistics.standardise(&self.weights(), &features, self.architecture().grid()),
            None => Ok(features),
        }
    }

    /// What [`Self::encode`] gives before any latent statistics.
    #[doc(hidden)]
    pub fn features(&self, pixels: &[u8], noise: &[Noise]) -> Result<Tensor> {
        let input = self.prepare(self.upload(pixels)?, noise, false)?;
        let features = self.guarded_output(|| self.patch_features(&self.weights(), &input))?;
        Ok(features.reshape((input.batch, (), self.architecture().encoder.stack.width))?)
    }

    /// Which patches of an image [`Self::encode`] gives, in its order.
    #[doc(hidden)]
    pub fn encoded_patches(&self, noise: &Noise) -> Result<Vec<usize>> {
        noise.choose_visible(self.architecture().patches(), self.architecture().visible_patches())
    }

    /// The class token, where the encoder has one and is not an RAE's, whose latents are its patches.
    pub fn usual_pooling(&self) -> Pooling {
        let architecture = self.architecture();
        let is_rae = matches!(architecture.task, Task::Rae { .. });
        if is_rae || architecture.encoder.learned_tokens() == 0 { Pooling::Mean } else { Pooling::Class }
    }

    /// One f32 vector for each of the packed images, as `[batch, width]`. A ViT-MAE's mask is drawn from seed 0.
    pub fn pooled_features(&self, pixels: &[u8], pooling: Pooling) -> Result<Tensor> {
        let architecture = self.architecture();
        if pooling == Pooling::Class && architecture.encoder.learned_tokens() == 0 {
            return Err(Error::input("this encoder has no class token: take the mean of its patches"));
        }
        let images = self.upload(pixels)?;
        let noise = vec![Noise::Seeded(Rng::new(0)); images.dim(0)?];
        let (input, weights) = (self.prepare(images, &noise, false)?, self.weights());
        self.guarded_output(|| match pooling {
            Pooling::Mean => {
                mean_of_runs(weights.site(), &self.patch_features(&weights, &input)?, architecture.visible_patches())
            }
            Pooling::Class => {
                let by_image = self.token_features(&weights, &input)?.reshape((input.batch, ()))?;
                weights.site().duplicate(&by_image.narrow(1, 0, architecture.encoder.stack.width)?)
            }
        })
    }

    fn guarded_output(&self, pass: impl Fn() -> Result<Tensor>) -> Result<Tensor> {
        self.runtime().guard().run(|| {
            let features = pass()?;
            self.runtime().require_finite("the encoder's output", &features).map(|()| features)
        })
    }

    /// The patches that an RAE predicts from `latents` as [`Self::encode`] gives them. Of `input`, only the order is used.
    pub(super) fn decode_patches(&self, latents: &Tensor, input: &Input) -> Result<Tensor> {
        let Network { decoder, statistics, .. } = &*self.network;
        let weights = self.weights();
        let features = match statistics {
            Some(statistics) => statistics.restore(&weights, latents, self.architecture().grid())?,
            None => weights.site().duplicate(latents)?,
        };
        let (embed, features) = (decoder.embedding.projection.site(), features.flatten_to(1)?);
        self.runtime().guard().run(|| {
            let features = embed.cast(&features, embed.precision())?;
            let (patches, _) = decoder.forward(&weights, &self.decoder_positions, features, input, Keep::Nothing)?;
            self.runtime().require_finite("the reconstruction", &patches).map(|()| patches)
        })
    }

    fn token_features(&self, weights: &Weights, input: &Input) -> Result<Tensor> {
        let readout = match &self.architecture().task {
            Task::Rae { readout, .. } => readout,
            Task::Mae { .. } => &Readout::default(),
        };
        self.network.encoder.read_out(weights, &self.encoder_positions, input, readout)
    }

    /// The encoder's f32 output for the patches of `input`, as `[batch, patches, width]`. It is not guarded by itself.
    #[doc(hidden)]
    pub fn frozen_features(&self, input: &Input) -> Result<Tensor> {
        let width = self.architecture().encoder.stack.width;
        Ok(self.patch_features(&self.weights(), input)?.reshape((input.batch, (), width))?)
    }

    pub(super) fn patch_features(&self, weights: &Weights, input: &Input) -> Result<Tensor> {
        if let Some(features) = &input.features {
            return Ok(features.flatten_to(1)?);
        }
        let site = self.network.decoder.embedding.projection.site();
        pick(site, &self.token_features(weights, input)?, &input.encoder_patches, Precision::F32)
    }
}
