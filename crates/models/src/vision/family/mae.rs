//! ViT-MAE.

use super::vit::VIT;
use super::{FamilySpec, InDiffusers, InRae, InTransformers};
use crate::vision::architecture::IMAGENET;

pub(super) const MAE: FamilySpec = FamilySpec {
    masks_patches: true,
    transformers: InTransformers {
        model_type: "vit_mae",
        class: "ViTMAEForPreTraining",
        prefix: "vit.",
        statistics: IMAGENET,
        ..VIT.transformers
    },
    rae: InRae {
        class: "MAEwNorm",
        path_key: "model_name",
        takes_normalize: false,
        assumed_registers: 0,
        exists: true,
    },
    diffusers: Some(InDiffusers { encoder_type: "mae", size: 224, obstacle: None }),
    ..VIT
};
