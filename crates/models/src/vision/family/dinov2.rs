//! DINOv2, with and without registers.

use sconce_runtime::ops::Gelu;

use super::{FamilySpec, InRae, InTransformers};
use crate::vision::architecture::IMAGENET;
use crate::vision::files::names::{ATTENTION_4, ATTENTION_5, ENCODER, Naming, Table};
use crate::vision::files::preprocessor;

const LAYER_SCALES: Table = &[("scale1", &["layer_scale1.lambda1"]), ("scale2", &["layer_scale2.lambda1"])];

pub(super) const DINOV2: FamilySpec = FamilySpec {
    class_token: true,
    layer_scale: true,
    gelu: Gelu::Erf,
    antialias_positions: false,
    masks_patches: false,
    namings: &[
        Naming::new(ENCODER, "encoder.layer.", [ATTENTION_4, LAYER_SCALES]),
        Naming::new(ENCODER, "encoder.layer.", [ATTENTION_5, LAYER_SCALES]),
    ],
    transformers: InTransformers {
        model_type: "dinov2",
        class: "Dinov2Model",
        tower_type: None,
        prefix: "",
        mask_token: true,
        mlp_as_ratio: true,
        epsilon: 1e-6,
        patch: 14,
        registers: None,
        statistics: IMAGENET,
        preprocessor: &preprocessor::BIT,
    },
    rae: InRae { class: "Dinov2withNorm", path_key: "dinov2_path", takes_normalize: true, assumed_registers: 4 },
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
    ..DINOV2
};
