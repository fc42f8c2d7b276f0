//! What other programs call our parameters.

use crate::vision::Task;

/// Our name, or the start of it, and the names of the tensors that are stacked to make it.
pub(in crate::vision) type Table = &'static [(&'static str, &'static [&'static str])];

/// One way of naming an encoder's or a decoder's tensors. A name that no table lists is the same as ours.
#[derive(Clone, Copy)]
pub(in crate::vision) struct Naming {
    outer: Table,
    /// What comes before a block's number.
    pub(super) blocks: &'static str,
    inner: [Table; 2],
}

pub(in crate::vision) const ATTENTION_4: Table = &[
    ("attn.qkv", &["attention.attention.query", "attention.attention.key", "attention.attention.value"]),
    ("attn.proj", &["attention.output.dense"]),
];
pub(in crate::vision) const ATTENTION_5: Table = &[
    ("attn.qkv", &["attention.q_proj", "attention.k_proj", "attention.v_proj"]),
    ("attn.proj", &["attention.o_proj"]),
];
const ATTENTION_IN_DIFFUSERS: Table =
    &[("attn.qkv", &["attention.to_q", "attention.to_k", "attention.to_v"]), ("attn.proj", &["attention.to_out.0"])];
pub(in crate::vision) const VIT_4: Table = &[
    ("norm1", &["layernorm_before"]),
    ("norm2", &["layernorm_after"]),
    ("mlp.fc1", &["intermediate.dense"]),
    ("mlp.fc2", &["output.dense"]),
];
pub(in crate::vision) const VIT_5: Table = &[("norm1", &["layernorm_before"]), ("norm2", &["layernorm_after"])];

pub(in crate::vision) const ENCODER: Table = &[
    ("patch_embed", &["embeddings.patch_embeddings.projection"]),
    ("tokens", &["embeddings.cls_token", "embeddings.register_tokens"]),
    ("positions", &["embeddings.position_embeddings"]),
    ("norm", &["layernorm"]),
];
const ORIGINAL_ENCODER: Table =
    &[("patch_embed", &["patch_embed.proj"]), ("tokens", &["cls_token"]), ("positions", &["pos_embed"])];

const fn decoder(token: &'static [&'static str]) -> [(&'static str, &'static [&'static str]); 5] {
    [
        ("embed", &["decoder_embed"]),
        ("token", token),
        ("positions", &["decoder_pos_embed"]),
        ("norm", &["decoder_norm"]),
        ("head", &["decoder_pred"]),
    ]
}

const MAE_DECODER: Table = &decoder(&["mask_token"]);
const RAE_DECODER: Table = &decoder(&["trainable_cls_token"]);

impl Naming {
    /// Our own checkpoints.
    pub(super) const OURS: Self = Self { outer: &[], blocks: "blocks.", inner: [&[], &[]] };
    pub(in crate::vision) const ORIGINAL_ENCODER: Self = Self { outer: ORIGINAL_ENCODER, ..Self::OURS };
    pub(super) const ORIGINAL_DECODER: Self = Self { outer: MAE_DECODER, blocks: "decoder_blocks.", ..Self::OURS };
    pub(super) const DIFFUSERS_DECODER: Self =
        Self::new(RAE_DECODER, "decoder_layers.", [ATTENTION_IN_DIFFUSERS, VIT_4]);

    pub(in crate::vision) const fn new(outer: Table, blocks: &'static str, inner: [Table; 2]) -> Self {
        Self { outer, blocks, inner }
    }

    /// The layout of the Hub and of RAE, then transformers 5's in memory and as it saves it, the original's and diffusers'.
    pub(super) fn of_decoders(task: &Task) -> [Self; 5] {
        let outer = if matches!(task, Task::Rae { .. }) { RAE_DECODER } else { MAE_DECODER };
        [
            Self::new(outer, "decoder_layers.", [ATTENTION_4, VIT_4]),
            Self::new(outer, "decoder_layers.", [ATTENTION_5, VIT_5]),
            Self::new(outer, "decoder_encoder.layer.", [ATTENTION_4, VIT_4]),
            Self { outer, ..Self::ORIGINAL_DECODER },
            Self { outer, ..Self::DIFFUSERS_DECODER },
        ]
    }

    pub(super) fn is_ours(&self) -> bool {
        self.outer.is_empty()
    }

    pub(super) fn is_original(&self) -> bool {
        !self.is_ours() && self.inner[0].is_empty()
    }

    /// The names and shapes of the tensors that are stacked to make our parameter `name` of `shape`, in a model
    /// whose encoder has patches of this side.
    pub(super) fn tensors(&self, name: &str, shape: &[usize], patch: usize) -> Vec<(String, Vec<usize>)> {
        let local = name.split_once('.').map_or(name, |(_, local)| local);
        if self.is_ours() {
            return vec![(local.into(), shape.to_vec())];
        }
        let names = match local.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')) {
            Some((index, inner)) => {
                translate(&self.inner, inner).iter().map(|name| format!("{}{index}.{name}", self.blocks)).collect()
            }
            None => translate(&[self.outer], local),
        };
        let parts = names.len();
        let shapes = match local {
            "patch_embed.weight" => vec![vec![shape[0], shape[1] / (patch * patch), patch, patch]],
            "tokens" if names[0].ends_with("class_embedding") => vec![vec![shape[1]]],
            "tokens" => {
                [1, shape[0] - 1].into_iter().filter(|rows| *rows > 0).map(|rows| vec![1, rows, shape[1]]).collect()
            }
            // An `nn.Embedding` has no batch dimension, unlike a bare parameter.
            "positions" if names[0].ends_with(".weight") => vec![shape.to_vec()],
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
