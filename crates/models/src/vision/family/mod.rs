//! The families of encoders. Each is one [`FamilySpec`], and no other code asks which family it has.
//!
//! A new family is a file here with its description, and a variant of [`Family`].

mod clip;
mod dinov2;
mod dinov3;
mod mae;
mod siglip;
mod vit;

use serde::{Deserialize, Serialize};

use super::Activation;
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
    /// DINOv3's ViT, whose positions are rotary.
    Dinov3,
    /// The image tower of CLIP.
    Clip,
    /// The plain ViT, as trained on labels or by DINO.
    Vit,
}

impl Family {
    pub(super) const ALL: [Self; 7] =
        [Self::Mae, Self::Dinov2, Self::Dinov2WithRegisters, Self::Siglip, Self::Dinov3, Self::Clip, Self::Vit];

    pub(super) fn spec(self) -> &'static FamilySpec {
        match self {
            Self::Mae => &mae::MAE,
            Self::Dinov2 => &dinov2::DINOV2,
            Self::Dinov2WithRegisters => &dinov2::DINOV2_WITH_REGISTERS,
            Self::Siglip => &siglip::SIGLIP,
            Self::Dinov3 => &dinov3::DINOV3,
            Self::Clip => &clip::CLIP,
            Self::Vit => &vit::VIT,
        }
    }
}

/// All that sets a family apart from other pre-norm ViTs.
pub(super) struct FamilySpec {
    /// Whether a class token, and any registers, come before the patches.
    pub(super) class_token: bool,
    /// Whether each branch of a block has a learned factor.
    pub(super) layer_scale: bool,
    /// Whether a norm comes before the first block.
    pub(super) pre_norm: bool,
    /// Whether its position table is resized with antialiasing.
    pub(super) antialias_positions: bool,
    /// Whether it is trained on some of an image's patches, with a decoder for the others.
    pub(super) masks_patches: bool,
    /// The names of its tensors. The first is the Hub's, which is exported.
    pub(super) namings: &'static [Naming],
    pub(super) transformers: InTransformers,
    pub(super) rae: InRae,
    pub(super) diffusers: Option<InDiffusers>,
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
    /// The axes of the mask token, if transformers looks for one. Only pre-training uses it.
    pub(super) mask_token: Option<usize>,
    /// The values of `hidden_act` that are implemented. The first is the default.
    pub(super) activations: &'static [(&'static str, Activation)],
    /// The key that makes the MLP a SwiGLU, and the `hidden_act` that goes with it.
    pub(super) gated: Option<[&'static str; 2]>,
    /// The biases that a config can turn off.
    pub(super) biases: &'static [Bias],
    /// The ends of the names of the tensors that no model of the family has.
    pub(super) never_stored: &'static [&'static str],
    /// `None` if the positions are a table.
    pub(super) rope_theta: Option<f64>,
    /// The width, the heads and the MLP's width.
    pub(super) sizes: [usize; 3],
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

/// A key that says whether some layers have a bias.
pub(super) struct Bias {
    pub(super) key: &'static str,
    pub(super) default: bool,
    /// The ends of the names of those biases.
    pub(super) tensors: &'static [&'static str],
}

/// The one encoder of a family that diffusers' `AutoencoderRAE` builds. Its heads are 64 wide.
pub(super) struct InDiffusers {
    pub(super) encoder_type: &'static str,
    /// The side of the images that its position table is for.
    pub(super) size: usize,
    /// Why Sconce cannot write one, if it cannot.
    pub(super) obstacle: Option<&'static str>,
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
    /// Whether RAE has the class. If not, the name is Sconce's.
    pub(super) exists: bool,
}

impl InRae {
    /// For a family that RAE's code lacks.
    const fn ours(class: &'static str) -> Self {
        Self { class, path_key: "model_name", takes_normalize: true, assumed_registers: 0, exists: false }
    }
}
