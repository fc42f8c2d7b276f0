//! DINOv3's ViTs, from S to 7B.

use super::vit::VIT;
use super::{Bias, FamilySpec, InRae, InTransformers};
use crate::vision::architecture::IMAGENET;
use crate::vision::files::names::{ATTENTION_5, Naming, Table};
use crate::vision::files::preprocessor;

const OUTER: Table = &[
    ("patch_embed", &["embeddings.patch_embeddings"]),
    ("tokens", &["embeddings.cls_token", "embeddings.register_tokens"]),
];
const BLOCK: Table = &[
    ("scale1", &["layer_scale1.lambda1"]),
    ("scale2", &["layer_scale2.lambda1"]),
    ("mlp.fc1", &["mlp.up_proj"]),
    ("mlp.fc2", &["mlp.down_proj"]),
    ("mlp.gate_up", &["mlp.gate_proj", "mlp.up_proj"]),
    ("mlp.down", &["mlp.down_proj"]),
];

pub(super) const DINOV3: FamilySpec = FamilySpec {
    layer_scale: true,
    namings: &[
        Naming::new(OUTER, "layer.", [ATTENTION_5, BLOCK]),
        Naming::new(OUTER, "model.layer.", [ATTENTION_5, BLOCK]),
    ],
    transformers: InTransformers {
        model_type: "dinov3_vit",
        class: "DINOv3ViTModel",
        mask_token: Some(3),
        gated: Some(["use_gated_mlp", "silu"]),
        biases: &[
            Bias { key: "query_bias", default: true, tensors: &["q_proj.bias"] },
            Bias { key: "key_bias", default: false, tensors: &["k_proj.bias"] },
            Bias { key: "value_bias", default: true, tensors: &["v_proj.bias"] },
            Bias { key: "proj_bias", default: true, tensors: &["o_proj.bias"] },
            Bias { key: "mlp_bias", default: true, tensors: &["gate_proj.bias", "up_proj.bias", "down_proj.bias"] },
        ],
        rope_theta: Some(100.0),
        sizes: [384, 6, 1536],
        epsilon: 1e-5,
        registers: Some(0),
        statistics: IMAGENET,
        preprocessor: &preprocessor::DINOV3,
        ..VIT.transformers
    },
    rae: InRae::ours("DINOv3"),
    ..VIT
};
