//! An encoder, a decoder and their weights on a runtime.

use std::sync::Arc;

use candle_core::Tensor;
use sconce_runtime::ops::{Distance, PatchLoss, Patchify, Site};
use sconce_runtime::stream::Footprint;
use sconce_runtime::{Error, Precision, Result, Runtime};

use super::decoder::{Decoder, DecoderSaved};
use super::encoder::{Encoder, EncoderSaved, Positions};
use super::input::{Input, Noise};
use super::latents::Statistics;
use super::transformer::Keep;
use super::{Activation, Architecture, Origin, Resolution, Stack, Task};
use sconce_runtime::parameters::{Gradients, Layout, SharedWeights, Spec, Weights};

/// Which parameters get gradients. Position tables never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trainable {
    /// None: the model is for inference.
    Nothing,
    /// The decoder's, on a frozen encoder.
    Decoder,
    /// The encoder's too. ViT-MAE only.
    Everything,
}

/// The layers of a model, before they have weights.
pub(super) struct Network {
    trainable: Trainable,
    pub(super) encoder: Encoder,
    pub(super) decoder: Decoder,
    pub(super) statistics: Option<Statistics>,
}

impl Network {
    pub(super) fn new(runtime: &Runtime, architecture: &Architecture, trainable: Trainable) -> Result<(Self, Layout)> {
        architecture.check()?;
        if trainable != Trainable::Nothing {
            architecture.check_masking()?;
        }
        if trainable == Trainable::Everything && matches!(architecture.task, Task::Rae { .. }) {
            return Err(Error::input("an RAE decoder trains on a frozen encoder only"));
        }
        let mut layout = Layout::default();
        layout.trainable = trainable == Trainable::Everything;
        let mut encoder = Encoder::new(runtime, "encoder", &mut layout, &architecture.encoder);
        if let Task::Rae { encoder_affine, readout, .. } = &architecture.task {
            let norm = &mut encoder.transformer.norm;
            norm.affine = *encoder_affine;
            norm.epsilon = readout.epsilon.map_or(norm.epsilon, |epsilon| epsilon as f32);
        }
        layout.trainable = trainable != Trainable::Nothing;
        let decoder = Decoder::new(runtime, &mut layout, architecture);
        let statistics = Statistics::new(&mut layout, architecture);
        Ok((Self { trainable, encoder, decoder, statistics }, layout))
    }
}

/// A ViT-MAE or an RAE on a runtime, made by a [`Blueprint`](super::Blueprint).
///
/// Clones share their weights. One may be used on another thread while a trainer steps the model: each call then sees the
/// weights after some whole step. For as long as a clone lives, every step copies the trained weights.
#[derive(Clone)]
pub struct Autoencoder {
    architecture: Arc<Architecture>,
    pub(super) network: Arc<Network>,
    weights: SharedWeights,
    pub(super) encoder_positions: Positions,
    pub(super) decoder_positions: Tensor,
    origin: Origin,
}

impl std::fmt::Debug for Autoencoder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Autoencoder").field("architecture", self.architecture()).finish_non_exhaustive()
    }
}

/// What a forward pass made.
pub struct Prediction {
    /// f32 `[batch * patches, patch * patch * channels]`, on the scale that the decoder draws on.
    pub patches: Tensor,
    /// The images in the same form.
    pub target: Tensor,
}

/// What a forward pass kept for [`Autoencoder::backward`].
pub struct Tape {
    encoder: Option<EncoderSaved>,
    pub(super) decoder: DecoderSaved,
}

impl Autoencoder {
    pub(super) fn new(
        architecture: &Architecture,
        network: Network,
        layout: Layout,
        origin: Origin,
        values: impl FnMut(&Spec) -> Result<Tensor>,
    ) -> Result<Self> {
        let weights = Weights::new(network.decoder.head.site().runtime().unlisted_site("weights"), layout, values)?;
        Ok(Self {
            architecture: Arc::new(architecture.clone()),
            encoder_positions: network.encoder.positions(&weights, architecture.grid())?,
            decoder_positions: network.decoder.positions(&weights, architecture)?,
            network: Arc::new(network),
            weights: SharedWeights::new(weights),
            origin,
        })
    }

    /// The runtime that it computes on.
    pub fn runtime(&self) -> &Runtime {
        self.head().runtime()
    }

    /// Its sizes and settings.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The step and the set of weights that it was loaded from, where its files say.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The side of the images that it takes and gives, or their height if they are not square.
    pub fn image_size(&self) -> usize {
        self.architecture().image_size()
    }

    /// The same model for images of `size`, with its position tables interpolated. The two share their weights.
    pub fn at_size(&self, size: Resolution) -> Result<Self> {
        if size == self.architecture.size() {
            return Ok(self.clone());
        }
        let (mut architecture, weights) = (self.architecture().clone(), self.weights());
        architecture.set_size(size)?;
        architecture.check()?;
        Ok(Self {
            encoder_positions: self.network.encoder.positions(&weights, architecture.grid())?,
            decoder_positions: self.network.decoder.positions(&weights, &architecture)?,
            architecture: Arc::new(architecture),
            ..self.clone()
        })
    }

    pub(super) fn head(&self) -> &Site {
        self.network.decoder.head.site()
    }
}

/// What `sconce-train` builds on. None of it is guarded by itself.
#[doc(hidden)]
impl Autoencoder {
    pub fn weights(&self) -> Weights {
        self.weights.current()
    }

    /// Lets `write` change the trained weights, of this model and of its clones.
    pub fn update_weights(&mut self, write: impl FnOnce(&Weights) -> Result<()>) -> Result<()> {
        self.weights.update(write)
    }

    /// The same model, with weights that later updates of this one leave alone.
    pub fn detached(&self) -> Result<Self> {
        Ok(Self { weights: SharedWeights::new(self.weights().detached()?), ..self.clone() })
    }

    /// The same model with other values for its trained parameters.
    pub fn with_trained(&self, values: Tensor) -> Result<Self> {
        Ok(Self { weights: SharedWeights::new(self.weights().with_trained(values)?), ..self.clone() })
    }

    /// Packed pixels on the device, as `[batch, height, width, channels]`.
    pub fn upload(&self, pixels: &[u8]) -> Result<Tensor> {
        let (size, format, device) =
            (self.architecture.size(), self.architecture.pixel_format(), self.runtime().device());
        let each = size.area() * format.bytes();
        if pixels.is_empty() || !pixels.len().is_multiple_of(each) {
            return Err(Error::input(format!("{} bytes are not {format} images of {size} pixels", pixels.len())));
        }
        let shape = (pixels.len() / each, size.height, size.width, format.channels());
        Ok(match format.window() {
            Some(_) => Tensor::from_vec(format.unpack(pixels), shape, device)?,
            None => Tensor::from_slice(pixels, shape, device)?,
        })
    }

    /// Draws the masks or the noise for `images` from [`Self::upload`].
    pub fn prepare(&self, images: Tensor, noise: &[Noise], training: bool) -> Result<Input> {
        Input::new(self.architecture(), images, noise, training)
    }

    pub fn forward(&self, input: &Input, keep: Keep) -> Result<(Prediction, Tape)> {
        let Network { trainable, encoder, decoder, .. } = &*self.network;
        let (architecture, weights) = (self.architecture(), self.weights());
        architecture.check_masking()?;
        let embed = decoder.embedding.projection.site();
        let (latents, encoder_saved) = match (&architecture.task, &input.latent_noise) {
            (Task::Mae { .. }, _) => {
                let keep = if *trainable == Trainable::Everything { keep } else { Keep::Nothing };
                let (latents, saved) =
                    encoder.forward(&weights, &self.encoder_positions, input, embed.precision(), keep)?;
                (latents, (keep != Keep::Nothing).then_some(saved))
            }
            (_, Some((deviations, seeds))) => {
                (embed.add_noise(&self.patch_features(&weights, input)?, deviations, seeds, embed.precision())?, None)
            }
            (_, None) => (embed.cast(&self.patch_features(&weights, input)?, embed.precision())?, None),
        };
        let (patches, decoder_saved) = decoder.forward(&weights, &self.decoder_positions, latents, input, keep)?;
        let (size, patch, [mean, std]) =
            (architecture.size().sides(), architecture.decoder_patch(), &architecture.output_statistics());
        let settings = Patchify { size, patch, mean, std, channels_first: false, output: Precision::F32 };
        let target = self.head().patchify(&input.images, settings)?;
        Ok((Prediction { patches, target }, Tape { encoder: encoder_saved, decoder: decoder_saved }))
    }

    /// The task's own loss for each patch: an image's loss is the mean over its patches. With `scale`, also the
    /// gradient of `scale` times the sum of the images' losses.
    pub(super) fn loss(
        &self,
        input: &Input,
        prediction: &Prediction,
        scale: Option<f64>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let architecture = self.architecture();
        let [_, deviations] = architecture.output_statistics();
        let (distance, standardise, channel_scales) = match architecture.task {
            Task::Mae { normalised_targets, .. } => {
                (Distance::Squared, normalised_targets, vec![1.0; deviations.len()])
            }
            // RAE takes its loss on the scale of 0 to 1.
            Task::Rae { .. } => (Distance::Absolute, false, deviations),
        };
        self.head().patch_loss(PatchLoss {
            prediction: &prediction.patches,
            target: &prediction.target,
            standardise,
            distance,
            channel_scales: &channel_scales,
            row_weights: input.loss_weights.as_ref(),
            gradient: scale.map(|scale| ((scale / architecture.patches() as f64) as f32, self.head().precision())),
        })
    }

    /// Each patch's loss, and the gradient of `scale` times the sum of the images' losses.
    pub fn loss_and_gradient(&self, input: &Input, prediction: &Prediction, scale: f64) -> Result<(Tensor, Tensor)> {
        let (losses, gradient) = self.loss(input, prediction, Some(scale))?;
        Ok((losses, gradient.ok_or_else(|| Error::failed("the loss gave no gradient"))?))
    }

    /// Each image's loss from those of its patches. It waits for the device.
    pub(super) fn image_losses(&self, patch_losses: &Tensor) -> Result<Vec<f64>> {
        let (losses, patches) = (self.head().download(patch_losses)?, self.architecture().patches());
        Ok(losses
            .chunks(patches)
            .map(|image| image.iter().copied().map(f64::from).sum::<f64>() / patches as f64)
            .collect())
    }

    /// Writes or adds to `gradients`, from the `gradient` of the predicted patches.
    pub fn backward(&self, input: &Input, tape: Tape, gradient: &Tensor, gradients: &mut Gradients) -> Result<()> {
        let Network { encoder, decoder, .. } = &*self.network;
        let weights = self.weights();
        let grad = decoder.backward(&weights, gradients, gradient, input, tape.decoder)?;
        let Some(saved) = tape.encoder else { return Ok(()) };
        let embed = &decoder.embedding.projection;
        encoder.backward(&weights, gradients, &embed.input_gradient(&weights, &grad, embed.precision())?, input, saved)
    }

    /// What one image costs on the device, with room for a pin or eager attention in one module at a time.
    pub fn footprint(&self, keep: Keep) -> Footprint {
        let (architecture, bytes) = (self.architecture(), self.runtime().precision().dtype().size_in_bytes());
        let cost = |stack: Stack, tokens: usize, keep: Keep| {
            let Stack { width, layers, mlp, heads, .. } = stack;
            let kept = match keep {
                Keep::Nothing => 0,
                Keep::Inputs => (4 + bytes) * width,
                Keep::Activations => 8 * width + bytes * (6 * width + mlp) + 4 * heads + 16,
            };
            let working = 4 * (12 * width + if keep == Keep::Nothing { 2 } else { 4 } * mlp);
            (tokens * layers * kept, tokens * working, tokens * (3 * width).max(mlp))
        };
        let encoder_keeps = if self.network.trainable == Trainable::Everything { keep } else { Keep::Nothing };
        let mut stack = architecture.encoder.stack;
        if matches!(architecture.encoder.activation(), Activation::Swiglu | Activation::QuickGelu) {
            stack.mlp *= 2;
        }
        let encoder =
            cost(stack, architecture.encoder.learned_tokens() + architecture.visible_patches(), encoder_keeps);
        let decoder = cost(architecture.decoder, 1 + architecture.patches(), keep);
        let patch = architecture.decoder_patch().max(architecture.encoder.patch);
        let values = architecture.encoder.channels() * architecture.patches() * patch * patch;
        let total = encoder.0 + decoder.0 + encoder.1.max(decoder.1) + 20 * values;
        Footprint::new(total as u64, encoder.2.max(decoder.2).max(values) as u64)
    }
}
