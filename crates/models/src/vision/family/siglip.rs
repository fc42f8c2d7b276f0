//! The image tower of SigLIP, and of SigLIP2 at a fixed resolution.

use super::vit::VIT;
use super::{FamilySpec, InDiffusers, InRae, InTransformers};
use crate::vision::Activation;
use crate::vision::files::names::{Naming, Table};
use crate::vision::files::preprocessor;

const OUTER: Table = &[
    ("patch_embed", &["embeddings.patch_embedding"]),
    ("positions", &["embeddings.position_embedding.weight"]),
    ("norm", &["post_layernorm"]),
];
pub(super) const BLOCK: Table = &[
    ("attn.qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attn.proj", &["self_attn.out_proj"]),
    ("norm1", &["layer_norm1"]),
    ("norm2", &["layer_norm2"]),
];

pub(super) const SIGLIP: FamilySpec = FamilySpec {
    class_token: false,
    namings: &[Naming::new(OUTER, "encoder.layers.", [BLOCK, &[]])],
    transformers: InTransformers {
        model_type: "siglip",
        class: "SiglipModel",
        tower_type: Some("siglip_vision_model"),
        prefix: "vision_model.",
        activations: &[("gelu_pytorch_tanh", Activation::GeluTanh)],
        epsilon: 1e-6,
        preprocessor: &preprocessor::SIGLIP,
        ..VIT.transformers
    },
    rae: InRae {
        class: "SigLIP2wNorm",
        path_key: "model_name",
        takes_normalize: false,
        assumed_registers: 0,
        exists: true,
    },
    diffusers: Some(InDiffusers {
        encoder_type: "siglip2",
        size: 256,
        obstacle: Some("it needs SigLIP's pooling head, which Sconce does not keep"),
    }),
    ..VIT
};
