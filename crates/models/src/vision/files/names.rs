//! What other programs call our parameters.

use crate::vision::{Architecture, Family, Task};

/// Our name, or the start of it, and the names of the tensors that are stacked to make it.
type Table = &'static [(&'static str, &'static [&'static str])];

/// One way of naming an encoder's or a decoder's tensors. A name that no table lists is the same as ours.
#[derive(Clone, Copy)]
pub(super) struct Naming {
    outer: Table,
    /// What comes before a block's number.
    pub(super) blocks: &'static str,
    inner: [Table; 2],
}

const ATTENTION_4: Table = &[
    ("attn.qkv", &["attention.attention.query", "attention.attention.key", "attention.attention.value"]),
    ("attn.proj", &["attention.output.dense"]),
];
const ATTENTION_5: Table = &[
    ("attn.qkv", &["attention.q_proj", "attention.k_proj", "attention.v_proj"]),
    ("attn.proj", &["attention.o_proj"]),
];
const VIT_4: Table = &[
    ("norm1", &["layernorm_before"]),
    ("norm2", &["layernorm_after"]),
    ("mlp.fc1", &["intermediate.dense"]),
    ("mlp.fc2", &["output.dense"]),
];
const VIT_5: Table = &[("norm1", &["layernorm_before"]), ("norm2", &["layernorm_after"])];
const DINO: Table = &[("scale1", &["layer_scale1.lambda1"]), ("scale2", &["layer_scale2.lambda1"])];
const SIGLIP: Table = &[
    ("attn.qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attn.proj", &["self_attn.out_proj"]),
    ("norm1", &["layer_norm1"]),
    ("norm2", &["layer_norm2"]),
];

const ENCODER: Table = &[
    ("patch_embed", &["embeddings.patch_embeddings.projection"]),
    ("tokens", &["embeddings.cls_token", "embeddings.register_tokens"]),
    ("positions", &["embeddings.position_embeddings"]),
    ("norm", &["layernorm"]),
];
const SIGLIP_ENCODER: Table = &[
    ("patch_embed", &["embeddings.patch_embedding"]),
    ("positions", &["embeddings.position_embedding.weight"]),
    ("norm", &["post_layernorm"]),
];
const ORIGINAL_ENCODER: Table =
    &[("patch_embed", &["patch_embed.proj"]), ("tokens", &["cls_token"]), ("positions", &["pos_embed"])];
const MAE_DECODER: Table = &[
    ("embed", &["decoder_embed"]),
    ("token", &["mask_token"]),
    ("positions", &["decoder_pos_embed"]),
    ("norm", &["decoder_norm"]),
    ("head", &["decoder_pred"]),
];

impl Naming {
    /// Our own checkpoints.
    pub(super) const OURS: Self = Self { outer: &[], blocks: "blocks.", inner: [&[], &[]] };
    pub(super) const ORIGINAL_ENCODER: Self = Self { outer: ORIGINAL_ENCODER, ..Self::OURS };
    pub(super) const ORIGINAL_DECODER: Self = Self { outer: MAE_DECODER, blocks: "decoder_blocks.", ..Self::OURS };

    /// The Hub's layout, which every release of transformers reads, then the others.
    pub(super) fn of_encoders(family: Family) -> Vec<Self> {
        let naming = |blocks, inner| Self { outer: ENCODER, blocks, inner };
        match family {
            Family::Mae => vec![
                naming("encoder.layer.", [ATTENTION_4, VIT_4]),
                naming("layers.", [ATTENTION_5, VIT_5]),
                Self::ORIGINAL_ENCODER,
                Self::OURS,
            ],
            Family::Siglip => {
                vec![Self { outer: SIGLIP_ENCODER, blocks: "encoder.layers.", inner: [SIGLIP, &[]] }, Self::OURS]
            }
            Family::Dinov2 | Family::Dinov2WithRegisters => vec![
                naming("encoder.layer.", [ATTENTION_4, DINO]),
                naming("encoder.layer.", [ATTENTION_5, DINO]),
                Self::OURS,
            ],
        }
    }

    /// The layout of the Hub and of RAE, then transformers 5's in memory and as it saves it, then the others.
    pub(super) fn of_decoders() -> Vec<Self> {
        let naming = |blocks, inner| Self { outer: MAE_DECODER, blocks, inner };
        vec![
            naming("decoder_layers.", [ATTENTION_4, VIT_4]),
            naming("decoder_layers.", [ATTENTION_5, VIT_5]),
            naming("decoder_encoder.layer.", [ATTENTION_4, VIT_4]),
            Self::ORIGINAL_DECODER,
            Self::OURS,
        ]
    }

    pub(super) fn is_ours(&self) -> bool {
        self.outer.is_empty()
    }

    pub(super) fn is_original(&self) -> bool {
        !self.is_ours() && self.inner[0].is_empty()
    }

    /// The names and shapes of the tensors that are stacked to make our parameter `name` of `shape`.
    pub(super) fn tensors(
        &self,
        name: &str,
        shape: &[usize],
        architecture: &Architecture,
    ) -> Vec<(String, Vec<usize>)> {
        let local = name.split_once('.').map_or(name, |(_, local)| local);
        if self.is_ours() {
            return vec![(local.into(), shape.to_vec())];
        }
        let names = match local.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')) {
            Some((index, inner)) => {
                translate(&self.inner, inner).iter().map(|name| format!("{}{index}.{name}", self.blocks)).collect()
            }
            None if local == "token" && matches!(architecture.task, Task::Rae { .. }) => {
                vec!["trainable_cls_token".into()]
            }
            None => translate(&[self.outer], local),
        };
        let (patch, parts) = (architecture.encoder.patch, names.len());
        let shapes = match local {
            "patch_embed.weight" => vec![vec![shape[0], 3, patch, patch]],
            "tokens" => {
                [1, shape[0] - 1].into_iter().filter(|rows| *rows > 0).map(|rows| vec![1, rows, shape[1]]).collect()
            }
            "positions" if self.outer == SIGLIP_ENCODER => vec![shape.to_vec()],
            "token" | "positions" => vec![[&[1], shape].concat()],
            _ => vec![[&[shape[0] / parts], &shape[1..]].concat(); parts],
        };
        names.into_iter().zip(shapes).collect()
    }
}

fn translate(tables: &[Table], name: &str) -> Vec<String> {
    let listed = tables.iter().copied().flatten().find_map(|(ours, theirs)| {
        let rest = name.strip_prefix(ours).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        Some(theirs.iter().map(|theirs| format!("{theirs}{rest}")).collect())
    });
    listed.unwrap_or_else(|| vec![name.into()])
}
