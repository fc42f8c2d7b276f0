//! The transformer. Its input is the tokens of all sequences in a row, so prompts and single tokens mix freely.
//!
//! The residual stream, the norms and the rotation are f32 whatever the compute type.

mod load;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{Tensor, TensorId};
use sconce_runtime::ops::{Epilogue, ForwardBatch, Gather, Heads, RmsNorm, Rotation, Site};
use sconce_runtime::{Precision, Result, Runtime};

use super::Qwen3Config;
use super::experts::Experts;
use super::linear::Linear;
use super::session::Decoding;

/// Qwen3, dense or mixture-of-experts, on a runtime's device.
pub struct Qwen3 {
    config: Qwen3Config,
    embedding: Linear,
    frequencies: Tensor,
    blocks: Vec<Block>,
    norm: Tensor,
    head: Linear,
    weight_bytes: usize,
    /// Those of them that every pass reads, and those that a token chooses among.
    dense_bytes: usize,
    expert_bytes: usize,
    idle_decoding: Mutex<Decoding>,
}

impl std::fmt::Debug for Qwen3 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Qwen3").field("config", &self.config).field("runtime", self.runtime()).finish_non_exhaustive()
    }
}

struct Block {
    attention_norm: Tensor,
    attention: Attention,
    mlp_norm: Tensor,
    mlp: FeedForward,
}

struct Attention {
    qkv: Linear,
    head_norms: Option<[Tensor; 2]>,
    core: Site,
    out: Linear,
}

enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

pub(super) struct Mlp {
    pub(super) gate_up: Linear,
    pub(super) down: Linear,
}

impl Qwen3 {
    /// The logits of every token of `batch`, or of the `chosen` ones. It writes their keys and values to the caches.
    pub(super) fn forward(&self, batch: &ForwardBatch, chosen: Option<&Tensor>) -> Result<Tensor> {
        let norm = |gain| RmsNorm { gain, eps: self.config.rms_norm_eps as f32 };
        let mut x = self.site().unpack(&self.embedding.parts[0], Some(&batch.tokens()?), Precision::F32)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            x = self.attend(&block.attention, &x, norm(&block.attention_norm), batch, layer)?;
            // No other token's result is read after the last attention.
            if let Some(rows) = chosen.filter(|_| layer + 1 == self.blocks.len()) {
                x = pick_rows(self.site(), &x, rows)?;
            }
            x = match &block.mlp {
                FeedForward::Dense(mlp) => mlp.forward(&x, norm(&block.mlp_norm), Epilogue::AddedTo(&x))?,
                FeedForward::Sparse(experts) => experts.forward(&x, norm(&block.mlp_norm))?,
            };
        }
        self.head.forward(&x, Some(norm(&self.norm)), Epilogue::For(Precision::F32))
    }

    fn attend(
        &self,
        attention: &Attention,
        x: &Tensor,
        norm: RmsNorm,
        batch: &ForwardBatch,
        layer: usize,
    ) -> Result<Tensor> {
        let Attention { qkv, head_norms, core, out } = attention;
        let rotation = Rotation {
            gains: head_norms.as_ref().map(|gains| gains.each_ref()),
            eps: norm.eps,
            frequencies: &self.frequencies,
            magnitude: self.config.rope.attention_factor(),
            interleaved: self.config.interleaved_qk,
        };
        let heads = qkv.forward(x, Some(norm), Epilogue::For(core.precision()))?;
        let queries = core.rotate(&heads, rotation, batch, layer)?;
        let context = core.causal_attention(&queries, batch, layer, out.precision())?;
        out.forward(&context, None, Epilogue::AddedTo(x))
    }
}

impl FeedForward {
    fn expert_bytes(&self) -> usize {
        match self {
            Self::Dense(_) => 0,
            Self::Sparse(experts) => experts.expert_bytes(),
        }
    }
}

impl Mlp {
    pub(super) fn forward(&self, x: &Tensor, norm: RmsNorm, epilogue: Epilogue) -> Result<Tensor> {
        let hidden = self.gate_up.forward(x, Some(norm), Epilogue::GatedFor(self.down.precision()))?;
        self.down.forward(&hidden, None, epilogue)
    }
}

pub(super) fn pick_rows(site: &Site, source: &Tensor, rows: &Tensor) -> Result<Tensor> {
    site.gather(Gather { source, rows, tokens: None, positions: None, output: Precision::F32 })
}

impl Qwen3 {
    /// Its shape.
    pub fn config(&self) -> &Qwen3Config {
        &self.config
    }

    /// The runtime that it was loaded on.
    pub fn runtime(&self) -> &Runtime {
        self.site().runtime()
    }

    /// The memory that its matrices take.
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// The weights that a pass over so many `tokens` reads, if they choose their experts at random.
    #[doc(hidden)]
    pub fn bytes_read(&self, tokens: usize) -> f64 {
        let spared =
            self.config.moe.as_ref().map_or(1.0, |moe| 1.0 - moe.num_experts_per_tok as f64 / moe.num_experts as f64);
        self.dense_bytes as f64 + self.expert_bytes as f64 * (1.0 - spared.powf(tokens as f64))
    }

    /// The memory that each token takes in a [`Cache`](super::Cache).
    pub fn cache_bytes_per_token(&self) -> usize {
        let Heads { keys, dim, .. } = self.heads();
        self.cache_precisions().map(|precision| 2 * keys * dim * precision.dtype().size_in_bytes()).sum()
    }

    /// Fails with [`OutOfMemory`](sconce_runtime::ErrorKind::OutOfMemory) if caches for this many more tokens do not fit the device.
    #[doc(hidden)]
    pub fn require_cache_memory(&self, tokens: usize) -> Result<()> {
        load::require_memory(
            self.runtime(),
            &format!("the keys and values of {tokens} tokens"),
            tokens.saturating_mul(self.cache_bytes_per_token()),
        )
    }

    /// For work that belongs to no layer.
    pub(super) fn site(&self) -> &Site {
        &self.embedding.site
    }

    /// No other model in the process has it.
    pub(super) fn identity(&self) -> TensorId {
        self.frequencies.id()
    }

    pub(super) fn idle_decoding(&self) -> MutexGuard<'_, Decoding> {
        self.idle_decoding.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn heads(&self) -> Heads {
        Heads {
            queries: self.config.num_attention_heads,
            keys: self.config.num_key_value_heads,
            dim: self.config.head_dim,
        }
    }

    pub(super) fn cache_precisions(&self) -> impl Iterator<Item = Precision> {
        self.blocks.iter().map(|block| block.attention.core.precision())
    }
}
