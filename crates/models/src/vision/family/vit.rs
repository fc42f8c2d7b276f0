//! The plain ViT, which the other families are described as changes to.

use super::{FamilySpec, InRae, InTransformers};
use crate::vision::Activation;
use crate::vision::files::names::{ATTENTION_4, ATTENTION_5, ENCODER, Naming, VIT_4, VIT_5};
use crate::vision::files::preprocessor;

pub(super) const VIT: FamilySpec = FamilySpec {
    class_token: true,
    layer_scale: false,
    pre_norm: false,
    antialias_positions: false,
    masks_patches: false,
    namings: &[
        Naming::new(ENCODER, "encoder.layer.", [ATTENTION_4, VIT_4]),
        Naming::new(ENCODER, "layers.", [ATTENTION_5, VIT_5]),
        Naming::ORIGINAL_ENCODER,
    ],
    transformers: InTransformers {
        model_type: "vit",
        class: "ViTModel",
        tower_type: None,
        prefix: "",
        mask_token: None,
        activations: &[("gelu", Activation::Gelu)],
        gated: None,
        biases: &[],
        never_stored: &[],
        rope_theta: None,
        sizes: [768, 12, 3072],
        mlp_as_ratio: false,
        epsilon: 1e-12,
        patch: 16,
        registers: None,
        statistics: [[0.5; 3]; 2],
        preprocessor: &preprocessor::VIT,
    },
    rae: InRae::ours("ViT"),
    diffusers: None,
};
