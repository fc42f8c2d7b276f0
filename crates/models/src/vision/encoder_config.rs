//! An encoder's sizes and settings. Checkpoints store them, so their fields only grow.

use sconce_runtime::Result;
use serde::{Deserialize, Serialize};

use super::architecture::{IMAGENET, MAX_LAYERS, require, require_sides};
use super::{Family, PixelFormat, Stack};

/// What stands between the two layers of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// The exact GELU.
    Gelu,
    /// Its approximation by tanh.
    GeluTanh,
    /// CLIP's `x * sigmoid(1.702 x)`.
    QuickGelu,
    /// `silu(gate) * up`, from a first layer of twice the width.
    Swiglu,
}

/// An image encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderConfig {
    /// Whose encoder it is.
    pub family: Family,
    /// Its blocks.
    pub stack: Stack,
    /// The side of a patch.
    pub patch: usize,
    /// The side of the images that its position table was made for.
    pub size: usize,
    /// Register tokens.
    pub registers: usize,
    /// Taken off each of three channels, on a scale of 0 to 1. [`Self::statistics`] has those of any number.
    pub mean: [f32; 3],
    /// Then divides each channel.
    pub std: [f32; 3],
    /// The mean and the deviation, if there are not three channels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bands: Option<[Vec<f32>; 2]>,
    /// If it is not the family's usual one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) activation: Option<Activation>,
    /// The base of the wavelengths, if its positions are rotary and it has no table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rope_theta: Option<f64>,
    /// The family's keys for biases that this encoder lacks. It has zeros in their place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) absent_biases: Vec<String>,
}

impl EncoderConfig {
    /// A ViT-MAE encoder with patches of 16, images of 224 and ImageNet's statistics.
    pub fn mae(stack: Stack) -> Self {
        let [mean, std] = IMAGENET;
        Self {
            family: Family::Mae,
            stack,
            patch: 16,
            size: 224,
            registers: 0,
            mean,
            std,
            bands: None,
            activation: None,
            rope_theta: None,
            absent_biases: Vec::new(),
        }
    }

    /// The channels of its images.
    pub fn channels(&self) -> usize {
        self.statistics()[0].len()
    }

    /// Makes it take 1 to 16 channels. Any other number than it has gets a mean of 0.5 and a deviation of 0.25.
    pub fn set_channels(&mut self, channels: usize) -> Result<()> {
        PixelFormat::new(channels, None)?;
        if channels != self.channels() {
            self.bands = (channels != 3).then(|| [0.5, 0.25].map(|value| vec![value; channels]));
        }
        Ok(())
    }

    /// The mean and the deviation of each channel, on a scale of 0 to 1.
    pub fn statistics(&self) -> [&[f32]; 2] {
        match &self.bands {
            Some([mean, std]) => [mean, std],
            None => [&self.mean, &self.std],
        }
    }

    /// The same, to change.
    pub fn statistics_mut(&mut self) -> [&mut [f32]; 2] {
        match &mut self.bands {
            Some([mean, std]) => [mean, std],
            None => [&mut self.mean, &mut self.std],
        }
    }

    /// The activation of its MLPs.
    pub fn activation(&self) -> Activation {
        self.activation.unwrap_or(self.family.spec().transformers.activations[0].1)
    }

    /// The class token and the registers, which come before an image's patches.
    pub(crate) fn learned_tokens(&self) -> usize {
        if self.family.spec().class_token { 1 + self.registers } else { 0 }
    }

    /// The ends of the names of tensors that its files do not have.
    pub(super) fn absent_tensors(&self) -> Vec<&'static str> {
        let stored = &self.family.spec().transformers;
        let absent = stored.biases.iter().filter(|bias| self.absent_biases.iter().any(|key| key == bias.key));
        absent.flat_map(|bias| bias.tensors).chain(stored.never_stored).copied().collect()
    }

    /// Whether it can be built for images with sides of `input` pixels.
    pub(crate) fn check(&self, input: usize) -> Result<()> {
        let Self { patch, size, registers, stack, .. } = *self;
        stack.check("encoder")?;
        require_sides(&[patch, size, input])?;
        require(input.is_multiple_of(patch) && size >= patch, || {
            format!("the encoder's input of {input} pixels does not divide into patches of {patch}")
        })?;
        require(registers <= MAX_LAYERS, || format!("an encoder cannot have {registers} registers"))?;
        if let Some(theta) = self.rope_theta {
            require(theta.is_finite() && theta > 0.0, || format!("`rope_theta` must be above 0, not {theta}"))?;
            let head = stack.width / stack.heads;
            require(head.is_multiple_of(4), || format!("rotary heads of {head} must be a multiple of 4"))?;
        }
        let [mean, std] = self.statistics();
        require(mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal()), || {
            format!("the image mean {mean:?} or deviation {std:?} is unusable")
        })
    }
}
