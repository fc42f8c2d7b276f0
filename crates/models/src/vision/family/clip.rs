//! The image tower of CLIP. Its last norm, which CLIP gives the class token alone, is applied to every token.

use super::siglip::BLOCK;
use super::vit::VIT;
use super::{FamilySpec, InRae, InTransformers};
use crate::vision::Activation;
use crate::vision::files::names::{Naming, Table};
use crate::vision::files::preprocessor;

const OUTER: Table = &[
    ("patch_embed", &["embeddings.patch_embedding"]),
    ("tokens", &["embeddings.class_embedding"]),
    ("positions", &["embeddings.position_embedding.weight"]),
    ("pre_norm", &["pre_layrnorm"]),
    ("norm", &["post_layernorm"]),
];

pub(super) const CLIP: FamilySpec = FamilySpec {
    pre_norm: true,
    namings: &[Naming::new(OUTER, "encoder.layers.", [BLOCK, &[]])],
    transformers: InTransformers {
        model_type: "clip",
        class: "CLIPModel",
        tower_type: Some("clip_vision_model"),
        prefix: "vision_model.",
        activations: &[("quick_gelu", Activation::QuickGelu), ("gelu", Activation::Gelu)],
        never_stored: &["patch_embedding.bias"],
        epsilon: 1e-5,
        patch: 32,
        statistics: preprocessor::CLIP_STATISTICS,
        preprocessor: &preprocessor::BIT,
        ..VIT.transformers
    },
    rae: InRae::ours("CLIP"),
    ..VIT
};
