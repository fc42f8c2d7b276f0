//! The families of encoders. Each is one [`FamilySpec`], and no other code asks which family it has.
//!
//! A new family is a file here with its description, and a variant of [`Family`].

mod dinov2;
mod mae;
mod siglip;

use sconce_runtime::ops::Gelu;
use serde::{Deserialize, Serialize};

use super::files::names::Naming;
use super::files::preprocessor::Class;

/// Whose encoder it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Family {
    /// ViT-MAE.
    Mae,
    /// DINOv2.
    Dinov2,
    /// DINOv2 with register tokens.
    Dinov2WithRegisters,
    /// The image tower of SigLIP, or of SigLIP2 at a fixed resolution. It has no class token.
    Siglip,
}

impl Family {
    pub(super) const ALL: [Self; 4] = [Self::Mae, Self::Dinov2, Self::Dinov2WithRegisters, Self::Siglip];

    pub(super) fn spec(self) -> &'static FamilySpec {
        match self {
            Self::Mae => &mae::MAE,
            Self::Dinov2 => &dinov2::DINOV2,
            Self::Dinov2WithRegisters => &dinov2::DINOV2_WITH_REGISTERS,
            Self::Siglip => &siglip::SIGLIP,
        }
    }
}

/// All that sets a family apart from other pre-norm ViTs.
pub(super) struct FamilySpec {
    /// Whether a class token, and any registers, come before the patches.
    pub(super) class_token: bool,
    /// Whether each branch of a block has a learned factor.
    pub(super) layer_scale: bool,
    pub(super) gelu: Gelu,
    /// Whether its position table is resized with antialiasing.
    pub(super) antialias_positions: bool,
    /// Whether it is trained on some of an image's patches, with a decoder for the others.
    pub(super) masks_patches: bool,
    /// The names of its tensors. The first is the Hub's, which is exported.
    pub(super) namings: &'static [Naming],
    pub(super) transformers: InTransformers,
    pub(super) rae: InRae,
}

/// How transformers stores a family, and what it takes for a key that is left out.
pub(super) struct InTransformers {
    pub(super) model_type: &'static str,
    /// The class that an exported config names.
    pub(super) class: &'static str,
    /// For a model of images and text, the `model_type` of its `vision_config`.
    pub(super) tower_type: Option<&'static str>,
    /// What stands before the names of its tensors.
    pub(super) prefix: &'static str,
    /// Whether transformers looks for a mask token, which only pre-training uses.
    pub(super) mask_token: bool,
    /// Whether the config has `mlp_ratio` in place of `intermediate_size`.
    pub(super) mlp_as_ratio: bool,
    pub(super) epsilon: f64,
    pub(super) patch: usize,
    /// `None` if the config has no `num_register_tokens`.
    pub(super) registers: Option<usize>,
    /// Each channel's mean and deviation, for a model without a preprocessor.
    pub(super) statistics: [[f32; 3]; 2],
    /// For a preprocessor that names no class.
    pub(super) preprocessor: &'static Class,
}

/// How RAE's own code takes a family.
pub(super) struct InRae {
    /// Its `encoder_cls`.
    pub(super) class: &'static str,
    /// The key of `encoder_params` that names the model.
    pub(super) path_key: &'static str,
    /// Whether the class takes `normalize`.
    pub(super) takes_normalize: bool,
    /// The registers that the class drops from the output, whatever the model has.
    pub(super) assumed_registers: usize,
}
