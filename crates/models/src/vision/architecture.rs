//! The sizes and settings of a model, without its weights. Checkpoints store these types, so their fields only grow.

use std::collections::BTreeMap;

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{EncoderConfig, Framing, PixelFormat, Readout, Resolution, Window};

/// Each channel's mean and deviation. LPIPS writes the same figures as a shift and a scale of values from -1 to 1.
pub(super) const IMAGENET: [[f32; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

/// No real model comes near these, and they keep every size computation far from overflow.
const MAX_WIDTH: usize = 1 << 16;
pub(super) const MAX_LAYERS: usize = 1 << 10;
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

    pub(super) fn check(&self, part: &str) -> Result<()> {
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
        /// Which of the encoder's blocks make the latents.
        #[serde(default, skip_serializing_if = "Readout::is_default")]
        readout: Readout,
        /// Whether the decoder draws pixels from 0 to 1, as in RAEv2, and not on the scale of the encoder's input.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        raw_pixels: bool,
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
    /// The size of the images, if it is not the square that the decoder's position table was made for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) resolution: Option<Resolution>,
    /// With it, images are read at their own depth and stay floats. Without it they have 8 bits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
}

pub(super) fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::input(otherwise())) }
}

pub(super) fn require_sides(sides: &[usize]) -> Result<()> {
    require(sides.iter().all(|side| (1..=MAX_SIDE).contains(side)), || {
        format!("image and patch sizes must be 1 to {MAX_SIDE} pixels, not {sides:?}")
    })
}

impl Architecture {
    /// ViT-MAE with the paper's mask ratio and plain pixel targets.
    pub fn mae(encoder: EncoderConfig, decoder: Stack) -> Self {
        let task = Task::Mae { mask_ratio: 0.75, normalised_targets: false, resample: 2, framing: None };
        Self { encoder, decoder, task, resolution: None, window: None }
    }

    /// An RAE decoder with the paper's settings: 16 by 16 patches of 16 pixels, and noise up to 0.8.
    pub fn rae(encoder: EncoderConfig, decoder: Stack) -> Self {
        let task = Task::Rae {
            encoder_input: encoder.patch.saturating_mul(16),
            patch: 16,
            noise: 0.8,
            encoder_affine: false,
            latent_epsilon: None,
            readout: Readout::default(),
            raw_pixels: false,
        };
        Self { encoder, decoder, task, resolution: None, window: None }
    }

    /// The side of the images that the model reconstructs, or their height if they are not square.
    pub fn image_size(&self) -> usize {
        self.size().height
    }

    /// The size of those images.
    pub fn size(&self) -> Resolution {
        self.resolution.unwrap_or(self.native_size())
    }

    /// Makes the model take images of `size`, with its position tables interpolated.
    pub fn set_size(&mut self, size: Resolution) -> Result<()> {
        self.check_size(size)?;
        let before = self.size();
        if let Task::Mae { framing, .. } = &mut self.task {
            *framing = framing.and_then(|framing| framing.scaled(before, size));
        }
        self.resolution = (size != self.native_size()).then_some(size);
        Ok(())
    }

    /// Makes the position table of an RAE decoder that has no weights yet one for the longer side of its images.
    #[doc(hidden)]
    pub fn fit_decoder_positions(&mut self) {
        let (size, [down, across]) = (self.size(), self.grid());
        if let Task::Rae { encoder_input, .. } = &mut self.task {
            *encoder_input = down.max(across).saturating_mul(self.encoder.patch);
            self.resolution = (down != across).then_some(size);
        }
    }

    /// The size that has the aspect of `picture`, and about as many patches as the model's own.
    pub fn size_shaped_like(&self, picture: Resolution) -> Resolution {
        let (patches, patch) = (self.patches() as f64, self.decoder_patch());
        let aspect = (picture.height as f64 / picture.width as f64).clamp(1.0 / patches, patches);
        let grid = [patches * aspect, patches / aspect].map(|squared| squared.sqrt().round() as usize);
        grid.map(|count| count.min(MAX_SIDE / patch).max(1) * patch).into()
    }

    /// What the pixels of those images hold.
    pub fn pixel_format(&self) -> PixelFormat {
        PixelFormat::unchecked(self.encoder.channels(), self.window)
    }

    /// The patches down an image, and across it.
    pub fn grid(&self) -> [usize; 2] {
        self.size().sides().map(|side| side / self.decoder_patch().max(1))
    }

    /// The patches in an image.
    pub fn patches(&self) -> usize {
        self.grid().iter().product()
    }

    /// The side of the grid that the decoder's position table was made for.
    pub(super) fn native_grid(&self) -> usize {
        self.native_input() / self.encoder.patch.max(1)
    }

    fn native_size(&self) -> Resolution {
        Resolution::square(self.native_grid().saturating_mul(self.decoder_patch()))
    }

    /// The side of the encoder's input at that grid.
    pub(super) fn native_input(&self) -> usize {
        match self.task {
            Task::Mae { .. } => self.encoder.size,
            Task::Rae { encoder_input, .. } => encoder_input,
        }
    }

    /// The side of the patch that the decoder draws for each token.
    pub fn decoder_patch(&self) -> usize {
        match self.task {
            Task::Mae { .. } => self.encoder.patch,
            Task::Rae { patch, .. } => patch,
        }
    }

    /// Each channel's mean and deviation, which take pixels of 0 to 1 to what the decoder draws.
    pub(super) fn output_statistics(&self) -> [Vec<f32>; 2] {
        match self.task {
            Task::Rae { raw_pixels: true, .. } => [0.0, 1.0].map(|value| vec![value; self.encoder.channels()]),
            _ => self.encoder.statistics().map(<[f32]>::to_vec),
        }
    }

    pub(crate) fn latent_epsilon(&self) -> Option<f64> {
        match self.task {
            Task::Mae { .. } => None,
            Task::Rae { latent_epsilon, .. } => latent_epsilon,
        }
    }

    /// Whether its pictures take each patch's level and contrast from the original, which flatters their metrics.
    pub fn has_normalised_targets(&self) -> bool {
        matches!(self.task, Task::Mae { normalised_targets: true, .. })
    }

    /// The patches that the encoder sees, rounded as transformers does.
    pub fn visible_patches(&self) -> usize {
        match self.task {
            Task::Mae { mask_ratio, .. } => (self.patches() as f64 * (1.0 - mask_ratio)) as usize,
            Task::Rae { .. } => self.patches(),
        }
    }

    fn check_size(&self, size: Resolution) -> Result<()> {
        let patch = self.decoder_patch();
        require_sides(&size.sides())?;
        require(size.sides().iter().all(|side| side.is_multiple_of(patch)), || {
            format!("images of {size} do not divide into patches of {patch}")
        })
    }

    /// What a model needs in order to reconstruct. One that only encodes may hide nothing.
    pub(super) fn check_masking(&self) -> Result<()> {
        let Task::Mae { mask_ratio, .. } = self.task else { return Ok(()) };
        require(self.encoder.family.spec().masks_patches, || "masked reconstruction needs a ViT-MAE encoder".into())?;
        require((1..self.patches()).contains(&self.visible_patches()), || {
            format!("a mask ratio of {mask_ratio} must hide some of the {} patches and leave some", self.patches())
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.encoder.check(self.native_input())?;
        self.decoder.check("decoder")?;
        require_sides(&[self.decoder_patch()])?;
        self.check_size(self.size())?;
        match self.task {
            Task::Mae { mask_ratio: 0.0, .. } => Ok(()),
            Task::Mae { .. } => self.check_masking(),
            Task::Rae { noise, latent_epsilon, ref readout, .. } => {
                readout.check(self.encoder.stack.layers)?;
                let epsilon = latent_epsilon.unwrap_or_default();
                require((0.0..1.0).contains(&epsilon), || {
                    format!("the latent statistics' epsilon {epsilon} must be at least 0 and below 1")
                })?;
                require(noise.is_finite() && noise >= 0.0, || format!("the latent noise {noise} must be 0 or more"))
            }
        }
    }
}
