//! DINOv2, with and without registers.

use super::vit::VIT;
use super::{FamilySpec, InDiffusers, InRae, InTransformers};
use crate::vision::architecture::IMAGENET;
use crate::vision::files::names::{ATTENTION_4, ATTENTION_5, ENCODER, Naming, Table};
use crate::vision::files::preprocessor;

const BLOCK_4: Table = &[
    ("scale1", &["layer_scale1.lambda1"]),
    ("scale2", &["layer_scale2.lambda1"]),
    ("mlp.gate_up", &["mlp.weights_in"]),
    ("mlp.down", &["mlp.weights_out"]),
];
const BLOCK_5: Table = &[
    ("scale1", &["layer_scale1.lambda1"]),
    ("scale2", &["layer_scale2.lambda1"]),
    ("mlp.gate_up", &["mlp.gate_proj", "mlp.up_proj"]),
    ("mlp.down", &["mlp.down_proj"]),
];

pub(super) const DINOV2: FamilySpec = FamilySpec {
    layer_scale: true,
    namings: &[
        Naming::new(ENCODER, "encoder.layer.", [ATTENTION_4, BLOCK_4]),
        Naming::new(ENCODER, "encoder.layer.", [ATTENTION_5, BLOCK_5]),
    ],
    transformers: InTransformers {
        model_type: "dinov2",
        class: "Dinov2Model",
        mask_token: Some(2),
        gated: Some(["use_swiglu_ffn", "gelu"]),
        mlp_as_ratio: true,
        epsilon: 1e-6,
        patch: 14,
        statistics: IMAGENET,
        preprocessor: &preprocessor::BIT,
        ..VIT.transformers
    },
    rae: InRae {
        class: "Dinov2withNorm",
        path_key: "dinov2_path",
        takes_normalize: true,
        assumed_registers: 4,
        exists: true,
    },
    ..VIT
};

pub(super) const DINOV2_WITH_REGISTERS: FamilySpec = FamilySpec {
    antialias_positions: true,
    transformers: InTransformers {
        model_type: "dinov2_with_registers",
        class: "Dinov2WithRegistersModel",
        patch: 16,
        registers: Some(4),
        ..DINOV2.transformers
    },
    diffusers: Some(InDiffusers { encoder_type: "dinov2", size: 518, obstacle: None }),
    ..DINOV2
};
