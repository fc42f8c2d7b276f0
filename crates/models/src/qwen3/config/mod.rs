//! The shape of a model, whichever file it was read from.

mod gguf;
mod json;
mod presets;
mod quantisation;
#[cfg(test)]
mod tests;
mod unread;

use std::fmt::Display;

use sconce_runtime::{Error, Result};

pub(super) use self::quantisation::{FP8_COLUMNS, Method, Packing};
pub(super) use self::unread::{gguf_notices, json_notices};
use super::Rope;

// Far above any real model, and low enough that the parameter count fits 64 bits.
const MAX_WIDTH: usize = 1 << 18;
const MAX_VOCAB: usize = 1 << 24;
const MAX_COUNT: usize = 1 << 12;

/// A Qwen3, Qwen3-MoE or Llama architecture. Fields have the names that `config.json` gives them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Qwen3Config {
    /// The number of logits, which may be more than the number of tokens.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The inner width of a dense MLP.
    pub intermediate_size: usize,
    /// The number of blocks.
    pub num_hidden_layers: usize,
    /// The number of query heads.
    pub num_attention_heads: usize,
    /// The number of key and value heads, which divides the number of query heads.
    pub num_key_value_heads: usize,
    /// The width of one head, which need not be `hidden_size / num_attention_heads`.
    pub head_dim: usize,
    /// The longest sequence, counting YaRN's stretch.
    pub max_position_embeddings: usize,
    /// What every RMSNorm adds to the mean square.
    pub rms_norm_eps: f64,
    /// Whether the output head is the embedding matrix.
    pub tie_word_embeddings: bool,
    /// Whether each query and key head has an RMSNorm. Llama's have none.
    pub qk_norm: bool,
    /// The rotary embedding.
    pub(super) rope: Rope,
    /// Whether a head's stored query and key rows pair up as `(2i, 2i + 1)`, as in a Llama GGUF file.
    /// Otherwise they pair up as `(i, i + head_dim / 2)`.
    pub(super) interleaved_qk: bool,
    /// The experts, if the model has any.
    pub moe: Option<MoeConfig>,
    /// What quantised a transformers checkpoint.
    pub(super) quantised_by: Option<Method>,
}

/// The mixture-of-experts MLPs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MoeConfig {
    /// The number of experts in a layer.
    pub num_experts: usize,
    /// How many of them each token goes to.
    pub num_experts_per_tok: usize,
    /// The inner width of an expert.
    pub moe_intermediate_size: usize,
    /// Whether the chosen experts' probabilities are rescaled to add up to 1.
    pub norm_topk_prob: bool,
    decoder_sparse_step: usize,
    mlp_only_layers: Vec<usize>,
}

impl Qwen3Config {
    /// Where the checkpoint keeps the row that transformers has as number `row` of `module`.
    pub(super) fn stored_row(&self, module: &str, row: usize) -> usize {
        if !self.interleaved_qk || !(module.ends_with("q_proj") || module.ends_with("k_proj")) {
            return row;
        }
        let (within, half) = (row % self.head_dim, self.head_dim / 2);
        row - within + 2 * (within % half) + within / half
    }

    /// The experts of block `layer`, or `None` if its MLP is dense.
    pub(crate) fn experts_in(&self, layer: usize) -> Option<&MoeConfig> {
        let sparse = |moe: &&MoeConfig| {
            (layer + 1).is_multiple_of(moe.decoder_sparse_step) && !moe.mlp_only_layers.contains(&layer)
        };
        self.moe.as_ref().filter(sparse)
    }

    /// The number of weights, counting a tied head once.
    pub fn parameter_count(&self) -> u64 {
        let [width, head] = [self.hidden_size as u64, self.head_dim as u64];
        let attention = 2 * width * head * (self.num_attention_heads + self.num_key_value_heads) as u64;
        let norms = 2 * width + if self.qk_norm { 2 * head } else { 0 };
        let mlp = |layer| match self.experts_in(layer) {
            Some(moe) => moe.num_experts as u64 * width * (3 * moe.moe_intermediate_size as u64 + 1),
            None => 3 * width * self.intermediate_size as u64,
        };
        let blocks: u64 = (0..self.num_hidden_layers).map(|layer| attention + norms + mlp(layer)).sum();
        let embeddings = self.vocab_size as u64 * width * if self.tie_word_embeddings { 1 } else { 2 };
        embeddings + blocks + width
    }

    /// Fails unless `tokens` can follow `earlier` others: there are some, they exist, and all fit the context.
    #[doc(hidden)]
    pub fn check_tokens(&self, earlier: usize, tokens: &[u32]) -> Result<()> {
        let (total, Self { vocab_size, max_position_embeddings: context, .. }) = (earlier + tokens.len(), self);
        if tokens.is_empty() {
            Err(Error::input("the prompt is empty"))
        } else if total > *context {
            Err(Error::input(format!("{total} tokens do not fit the model's context of {context}"))
                .advise("Shorten the text"))
        } else if let Some(token) = tokens.iter().find(|token| **token as usize >= *vocab_size) {
            Err(Error::input(format!("token {token} is outside the model's vocabulary of {vocab_size}")))
        } else {
            Ok(())
        }
    }

    fn validated(self) -> Result<Self> {
        self.rope.validate()?;
        let mut sizes = vec![
            ("vocab_size", self.vocab_size, MAX_VOCAB),
            ("hidden_size", self.hidden_size, MAX_WIDTH),
            ("intermediate_size", self.intermediate_size, MAX_WIDTH),
            ("num_hidden_layers", self.num_hidden_layers, MAX_COUNT),
            ("num_attention_heads", self.num_attention_heads, MAX_COUNT),
            ("num_key_value_heads", self.num_key_value_heads, self.num_attention_heads),
            ("head_dim", self.head_dim, MAX_COUNT),
            ("max_position_embeddings", self.max_position_embeddings, u32::MAX as usize),
        ];
        if let Some(moe) = &self.moe {
            sizes.extend([
                ("num_experts", moe.num_experts, MAX_COUNT),
                ("num_experts_per_tok", moe.num_experts_per_tok, moe.num_experts),
                ("moe_intermediate_size", moe.moe_intermediate_size, MAX_WIDTH / 4),
                ("decoder_sparse_step", moe.decoder_sparse_step, MAX_COUNT),
            ]);
        }
        let problem = if let Some((name, size, max)) = sizes.into_iter().find(|&(_, size, max)| size == 0 || size > max)
        {
            format!("{name} is {size}, and must be from 1 to {max}")
        } else if !self.num_attention_heads.is_multiple_of(self.num_key_value_heads) {
            let (queries, keys) = (self.num_attention_heads, self.num_key_value_heads);
            format!("num_key_value_heads is {keys}, and must divide num_attention_heads, which is {queries}")
        } else if !self.head_dim.is_multiple_of(2) {
            format!("head_dim is {}, and must be even", self.head_dim)
        } else if !(0.0..1.0).contains(&self.rms_norm_eps) {
            format!("rms_norm_eps is {}, and must be at least 0 and below 1", self.rms_norm_eps)
        } else {
            return Ok(self);
        };
        Err(Error::input(problem))
    }
}

/// The first few of `names`, quoted, and how many more there are.
pub(super) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 6;
    let quoted: Vec<String> = names.iter().take(SHOWN).map(|name| format!("{:?}", name.as_ref())).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => quoted.join(", "),
        more => format!("{} and {more} more", quoted.join(", ")),
    }
}

fn unsupported(setting: &str, value: impl Display, supported: impl Display) -> Error {
    Error::input(format!("{setting} = {value} is not supported")).advise(format!("Use a model with {supported}"))
}
