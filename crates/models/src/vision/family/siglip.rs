//! The image tower of SigLIP, and of SigLIP2 at a fixed resolution.

use sconce_runtime::ops::Gelu;

use super::{FamilySpec, InRae, InTransformers};
use crate::vision::files::names::{Naming, Table};
use crate::vision::files::preprocessor;

const OUTER: Table = &[
    ("patch_embed", &["embeddings.patch_embedding"]),
    ("positions", &["embeddings.position_embedding.weight"]),
    ("norm", &["post_layernorm"]),
];
const BLOCK: Table = &[
    ("attn.qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attn.proj", &["self_attn.out_proj"]),
    ("norm1", &["layer_norm1"]),
    ("norm2", &["layer_norm2"]),
];

pub(super) const SIGLIP: FamilySpec = FamilySpec {
    class_token: false,
    layer_scale: false,
    gelu: Gelu::Tanh,
    antialias_positions: false,
    masks_patches: false,
    namings: &[Naming::new(OUTER, "encoder.layers.", [BLOCK, &[]])],
    transformers: InTransformers {
        model_type: "siglip",
        class: "SiglipModel",
        tower_type: Some("siglip_vision_model"),
        prefix: "vision_model.",
        mask_token: false,
        mlp_as_ratio: false,
        epsilon: 1e-6,
        patch: 16,
        registers: None,
        statistics: [[0.5; 3]; 2],
        preprocessor: &preprocessor::SIGLIP,
    },
    rae: InRae { class: "SigLIP2wNorm", path_key: "model_name", takes_normalize: false, assumed_registers: 0 },
};
