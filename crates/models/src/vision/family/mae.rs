//! ViT-MAE.

use sconce_runtime::ops::Gelu;

use super::{FamilySpec, InRae, InTransformers};
use crate::vision::architecture::IMAGENET;
use crate::vision::files::names::{ATTENTION_4, ATTENTION_5, ENCODER, Naming, VIT_4, VIT_5};
use crate::vision::files::preprocessor;

pub(super) const MAE: FamilySpec = FamilySpec {
    class_token: true,
    layer_scale: false,
    gelu: Gelu::Erf,
    antialias_positions: false,
    masks_patches: true,
    namings: &[
        Naming::new(ENCODER, "encoder.layer.", [ATTENTION_4, VIT_4]),
        Naming::new(ENCODER, "layers.", [ATTENTION_5, VIT_5]),
        Naming::ORIGINAL_ENCODER,
    ],
    transformers: InTransformers {
        model_type: "vit_mae",
        class: "ViTMAEForPreTraining",
        tower_type: None,
        prefix: "vit.",
        mask_token: false,
        mlp_as_ratio: false,
        epsilon: 1e-12,
        patch: 16,
        registers: None,
        statistics: IMAGENET,
        preprocessor: &preprocessor::VIT,
    },
    rae: InRae { class: "MAEwNorm", path_key: "model_name", takes_normalize: false, assumed_registers: 0 },
};
