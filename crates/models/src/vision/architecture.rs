//! The sizes and settings of a model, without its weights. Checkpoints store these types, so their fields only grow.

use std::collections::BTreeMap;

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{Family, Framing};

/// Each channel's mean and deviation. LPIPS writes the same figures as a shift and a scale of values from -1 to 1.
pub(super) const IMAGENET: [[f32; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

/// No real model comes near these, and they keep every size computation far from overflow.
const MAX_WIDTH: usize = 1 << 16;
const MAX_LAYERS: usize = 1 << 10;
pub(super) const MAX_SIDE: usize = 1 << 13;

/// A stack of pre-norm transformer blocks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stack {
    /// The width of the residual stream.
    pub width: usize,
    /// Blocks.
    pub layers: usize,
    /// Attention heads.
    pub heads: usize,
    /// The width inside the MLP.
    pub mlp: usize,
    /// The layer norms' epsilon.
    pub epsilon: f64,
}

impl Stack {
    /// One of the sizes `S`, `B`, `L` and `XL`, to use or to change.
    pub fn preset(name: &str) -> Result<Self> {
        let presets: BTreeMap<String, Self> =
            serde_json::from_str(include_str!("../../presets/vit-sizes.json")).map_err(Error::failed)?;
        presets
            .get(&name.to_uppercase())
            .copied()
            .ok_or_else(|| Error::input(format!("unknown size `{name}`: use S, B, L or XL")))
    }

    fn check(&self, part: &str) -> Result<()> {
        let Self { width, layers, heads, mlp, epsilon } = *self;
        require([width, mlp].iter().all(|size| (1..=MAX_WIDTH).contains(size)), || {
            format!("the {part}'s widths {width} and {mlp} must be 1 to {MAX_WIDTH}")
        })?;
        require(layers <= MAX_LAYERS, || format!("the {part} cannot have {layers} layers"))?;
        require(width.is_multiple_of(heads), || {
            format!("the {part}'s width {width} does not divide into {heads} heads")
        })?;
        require(width.is_multiple_of(4), || {
            format!("the {part}'s width {width} must be a multiple of 4, for its position table")
        })?;
        require(epsilon > 0.0 && epsilon < 1.0, || {
            format!("the {part}'s layer norm epsilon {epsilon} must be between 0 and 1")
        })
    }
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
    /// Taken off each channel of an input, on a scale of 0 to 1.
    pub mean: [f32; 3],
    /// Then divides each channel.
    pub std: [f32; 3],
}

impl EncoderConfig {
    /// A ViT-MAE encoder with patches of 16, images of 224 and ImageNet's statistics.
    pub fn mae(stack: Stack) -> Self {
        let [mean, std] = IMAGENET;
        Self { family: Family::Mae, stack, patch: 16, size: 224, registers: 0, mean, std }
    }

    /// The class token and the registers, which come before an image's patches.
    pub(crate) fn learned_tokens(&self) -> usize {
        if self.family.spec().class_token { 1 + self.registers } else { 0 }
    }

    /// Whether it can be built for images with sides of `input` pixels.
    pub(crate) fn check(&self, input: usize) -> Result<()> {
        let Self { patch, size, registers, mean, std, .. } = *self;
        self.stack.check("encoder")?;
        require_sides(&[patch, size, input])?;
        require(input.is_multiple_of(patch) && size >= patch, || {
            format!("the encoder's input of {input} pixels does not divide into patches of {patch}")
        })?;
        require(registers <= MAX_LAYERS, || format!("an encoder cannot have {registers} registers"))?;
        require(mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal()), || {
            format!("the image mean {mean:?} or deviation {std:?} is unusable")
        })
    }
}

/// What the decoder is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Task {
    /// Predicts the patches that the encoder did not see, with a squared loss.
    #[non_exhaustive]
    Mae {
        /// The share of patches that is hidden.
        mask_ratio: f64,
        /// Whether each target patch is standardised.
        normalised_targets: bool,
        /// Pillow's number for the filter that evaluation resizes with.
        resample: u32,
        /// How evaluation resizes and crops, if it does not squash the whole picture to the model's size.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        framing: Option<Framing>,
    },
    /// Rebuilds the whole image from a frozen encoder's patch features, with an L1 loss.
    #[non_exhaustive]
    Rae {
        /// The side that images are resized to for the encoder.
        encoder_input: usize,
        /// The side of the patch that the decoder draws for each feature.
        patch: usize,
        /// Training adds noise to the features, with a deviation drawn from 0 to this for each image.
        noise: f64,
        /// Whether the encoder's last norm keeps its gain and offset.
        encoder_affine: bool,
        /// If the model has latent statistics, what is added to their variance.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        latent_epsilon: Option<f64>,
    },
}

/// An encoder, a decoder and their task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Architecture {
    /// The encoder.
    pub encoder: EncoderConfig,
    /// The decoder's blocks.
    pub decoder: Stack,
    /// What the decoder is for.
    pub task: Task,
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::input(otherwise())) }
}

fn require_sides(sides: &[usize]) -> Result<()> {
    require(sides.iter().all(|side| (1..=MAX_SIDE).contains(side)), || {
        format!("image and patch sizes must be 1 to {MAX_SIDE} pixels, not {sides:?}")
    })
}

impl Architecture {
    /// ViT-MAE with the paper's mask ratio and plain pixel targets.
    pub fn mae(encoder: EncoderConfig, decoder: Stack) -> Self {
        let task = Task::Mae { mask_ratio: 0.75, normalised_targets: false, resample: 2, framing: None };
        Self { encoder, decoder, task }
    }

    /// An RAE decoder with the paper's settings: 16 by 16 patches of 16 pixels, and noise up to 0.8.
    pub fn rae(encoder: EncoderConfig, decoder: Stack) -> Self {
        let task = Task::Rae {
            encoder_input: encoder.patch.saturating_mul(16),
            patch: 16,
            noise: 0.8,
            encoder_affine: false,
            latent_epsilon: None,
        };
        Self { encoder, decoder, task }
    }

    /// The side of the images that the model reconstructs.
    pub fn image_size(&self) -> usize {
        self.grid() * self.decoder_patch()
    }

    /// The patches in an image.
    pub fn patches(&self) -> usize {
        self.grid() * self.grid()
    }

    pub(crate) fn encoder_input(&self) -> usize {
        match self.task {
            Task::Mae { .. } => self.encoder.size,
            Task::Rae { encoder_input, .. } => encoder_input,
        }
    }

    pub(crate) fn decoder_patch(&self) -> usize {
        match self.task {
            Task::Mae { .. } => self.encoder.patch,
            Task::Rae { patch, .. } => patch,
        }
    }

    pub(crate) fn grid(&self) -> usize {
        self.encoder_input() / self.encoder.patch.max(1)
    }

    pub(crate) fn latent_epsilon(&self) -> Option<f64> {
        match self.task {
            Task::Mae { .. } => None,
            Task::Rae { latent_epsilon, .. } => latent_epsilon,
        }
    }

    /// The patches that the encoder sees, rounded as transformers does.
    pub fn visible_patches(&self) -> usize {
        match self.task {
            Task::Mae { mask_ratio, .. } => (self.patches() as f64 * (1.0 - mask_ratio)) as usize,
            Task::Rae { .. } => self.patches(),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.encoder.check(self.encoder_input())?;
        self.decoder.check("decoder")?;
        require_sides(&[self.decoder_patch()])?;
        require_sides(&[self.image_size()])?;
        match self.task {
            Task::Mae { mask_ratio, .. } => {
                require(self.encoder.family.spec().masks_patches, || {
                    "masked reconstruction needs a ViT-MAE encoder".into()
                })?;
                require((1..self.patches()).contains(&self.visible_patches()), || {
                    format!(
                        "a mask ratio of {mask_ratio} must hide some of the {} patches and leave some",
                        self.patches()
                    )
                })
            }
            Task::Rae { noise, latent_epsilon, .. } => {
                let epsilon = latent_epsilon.unwrap_or_default();
                require((0.0..1.0).contains(&epsilon), || {
                    format!("the latent statistics' epsilon {epsilon} must be at least 0 and below 1")
                })?;
                require(noise.is_finite() && noise >= 0.0, || format!("the latent noise {noise} must be 0 or more"))
            }
        }
    }
}
