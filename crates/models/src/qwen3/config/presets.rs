//! The shapes of the released models.

use sconce_runtime::{Error, Result};

use super::{MoeConfig, Qwen3Config};
use crate::qwen3::Rope;

/// A size's name, its width, its MLP's, its query and key heads, its layers, and its experts' width if it has any.
#[rustfmt::skip]
const SIZES: [(&str, [usize; 5], Option<usize>); 8] = [
    ("0.6B",      [1024,  3072, 16, 8, 28], None),
    ("1.7B",      [2048,  6144, 16, 8, 28], None),
    ("4B",        [2560,  9728, 32, 8, 36], None),
    ("8B",        [4096, 12288, 32, 8, 36], None),
    ("14B",       [5120, 17408, 40, 8, 40], None),
    ("32B",       [5120, 25600, 64, 8, 64], None),
    ("30B-A3B",   [2048,  6144, 32, 4, 48], Some(768)),
    ("235B-A22B", [4096, 12288, 64, 4, 94], Some(1536)),
];

impl Qwen3Config {
    /// The shape of a released Qwen3, for a `size` such as `"4B"` or `"30B-A3B"`.
    #[doc(hidden)]
    pub fn preset(size: &str) -> Result<Self> {
        let Some((_, shape, experts)) = SIZES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(size)) else {
            let known = SIZES.map(|(name, ..)| name).join(", ");
            return Err(Error::input(format!("unknown Qwen3 size {size:?}")).advise(format!("Use one of {known}")));
        };
        let [hidden_size, intermediate_size, num_attention_heads, num_key_value_heads, num_hidden_layers] = shape;
        let moe = experts.map(|moe_intermediate_size| MoeConfig {
            num_experts: 128,
            num_experts_per_tok: 8,
            moe_intermediate_size,
            norm_topk_prob: true,
            decoder_sparse_step: 1,
            mlp_only_layers: Vec::new(),
        });
        Ok(Self {
            vocab_size: 151_936,
            hidden_size,
            intermediate_size,
            num_hidden_layers,
            num_attention_heads,
            num_key_value_heads,
            head_dim: 128,
            max_position_embeddings: 40_960,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: moe.is_none() && hidden_size < 4096,
            qk_norm: true,
            rope: Rope { theta: 1e6, yarn: None },
            interleaved_qk: false,
            moe,
            quantised_by: None,
        })
    }
}
