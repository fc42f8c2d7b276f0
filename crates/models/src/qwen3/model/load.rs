//! Builds a model from a checkpoint.

use std::cell::RefCell;

use candle_core::Tensor;
use sconce_runtime::ops::Site;
use sconce_runtime::stream::Limits;
use sconce_runtime::{Error, ErrorKind, Result, Runtime};

use super::{Attention, Block, FeedForward, Mlp, Qwen3};
use crate::qwen3::experts::Experts;
use crate::qwen3::linear::Linear;
use crate::qwen3::{Checkpoint, Quantisation, Qwen3Config};

/// Finds a model's parts in a checkpoint.
struct Builder<'a> {
    runtime: &'a Runtime,
    checkpoint: &'a Checkpoint,
    config: &'a Qwen3Config,
    quantisation: Option<Quantisation>,
    /// The checkpoint's modules that have been asked for.
    modules: RefCell<Vec<String>>,
}

impl Builder<'_> {
    fn gains(&self, module: &str, len: usize) -> Result<Tensor> {
        self.modules.borrow_mut().push(module.into());
        Ok(Tensor::new(self.checkpoint.gains(module, len)?, self.runtime.device())?)
    }

    /// A matrix with a row for each token or expert. As in transformers, these are never quantised.
    fn table(&self, site: Site, module: &str, rows: usize) -> Result<Linear> {
        self.modules.borrow_mut().push(module.into());
        Linear::open(site, self.checkpoint, &[(module.into(), rows)], self.config.hidden_size, None)
    }

    fn linear(&self, path: String, inside: &str, parts: &[(&str, usize)], columns: usize) -> Result<Linear> {
        let modules: Vec<_> = parts.iter().map(|(name, rows)| (format!("{inside}.{name}"), *rows)).collect();
        self.modules.borrow_mut().extend(modules.iter().map(|(module, _)| module.clone()));
        Linear::open(self.runtime.site(&path), self.checkpoint, &modules, columns, self.quantisation)
    }

    /// The MLP stored under `module`. All experts of a layer have one `path`.
    fn mlp(&self, path: &str, module: &str, inner: usize) -> Result<Mlp> {
        let width = self.config.hidden_size;
        Ok(Mlp {
            gate_up: self.linear(
                format!("{path}.gate_up_proj"),
                module,
                &[("gate_proj", inner), ("up_proj", inner)],
                width,
            )?,
            down: self.linear(format!("{path}.down_proj"), module, &[("down_proj", width)], inner)?,
        })
    }

    fn attention(&self, path: &str) -> Result<Attention> {
        let Qwen3Config { hidden_size: width, head_dim, .. } = *self.config;
        let [queries, keys] =
            [self.config.num_attention_heads, self.config.num_key_value_heads].map(|heads| heads * head_dim);
        let head_norm = |name: &str| self.gains(&format!("{path}.{name}"), head_dim);
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        Ok(Attention {
            qkv: self.linear(format!("{path}.qkv_proj"), path, &parts, width)?,
            head_norms: if self.config.qk_norm { Some([head_norm("q_norm")?, head_norm("k_norm")?]) } else { None },
            core: self.runtime.site(&format!("{path}.attn")),
            out: self.linear(format!("{path}.o_proj"), path, &[("o_proj", width)], queries)?,
        })
    }

    fn block(&self, layer: usize) -> Result<Block> {
        let inside = |name: &str| format!("model.layers.{layer}.{name}");
        let attention = self.attention(&inside("self_attn"))?;
        let mlp = match self.config.experts_in(layer) {
            None => FeedForward::Dense(self.mlp(&inside("mlp"), &inside("mlp"), self.config.intermediate_size)?),
            Some(moe) => {
                let path = inside("mlp.experts");
                let expert = |index| self.mlp(&path, &format!("{path}.{index}"), moe.moe_intermediate_size);
                let experts = (0..moe.num_experts).map(expert).collect::<Result<_>>()?;
                let gate = inside("mlp.gate");
                let router = self.table(self.runtime.site(&gate), &gate, moe.num_experts)?;
                FeedForward::Sparse(Experts { router, experts, config: moe.clone() })
            }
        };
        let norm = |name| self.gains(&inside(name), self.config.hidden_size);
        Ok(Block {
            attention_norm: norm("input_layernorm")?,
            attention,
            mlp_norm: norm("post_attention_layernorm")?,
            mlp,
        })
    }
}

impl Block {
    fn linears(&mut self) -> Vec<&mut Linear> {
        let (router, mlps) = match &mut self.mlp {
            FeedForward::Dense(mlp) => (None, std::slice::from_mut(mlp)),
            FeedForward::Sparse(Experts { router, experts, .. }) => (Some(router), &mut experts[..]),
        };
        let mlps = mlps.iter_mut().flat_map(|mlp| [&mut mlp.gate_up, &mut mlp.down]);
        [&mut self.attention.qkv, &mut self.attention.out].into_iter().chain(router).chain(mlps).collect()
    }
}

impl Qwen3 {
    /// Loads `checkpoint`. Every shape, and the memory that is needed, is checked before any matrix is read.
    ///
    /// Settings and tensors that are not used are named to the runtime's handler of notices.
    pub fn load(runtime: &Runtime, checkpoint: &Checkpoint, quantisation: Option<Quantisation>) -> Result<Self> {
        let config = checkpoint.config();
        let builder = Builder { runtime, checkpoint, config, quantisation, modules: RefCell::default() };
        let name = "model.embed_tokens";
        let mut embedding = builder.table(runtime.unlisted_site(name), name, config.vocab_size)?;
        let mut head = None;
        if !config.tie_word_embeddings {
            head = Some(builder.table(runtime.site("lm_head"), "lm_head", config.vocab_size)?);
        }
        let mut blocks = (0..config.num_hidden_layers).map(|layer| builder.block(layer)).collect::<Result<Vec<_>>>()?;
        let (norm, head_site) = (builder.gains("model.norm", config.hidden_size)?, runtime.site("lm_head"));
        runtime.check_pins()?;
        let unused = checkpoint.check_unused(&builder.modules.borrow())?;
        for notice in checkpoint.notices.iter().chain(&unused) {
            runtime.notify(notice);
        }

        let linears: Vec<_> =
            blocks.iter_mut().flat_map(Block::linears).chain([&mut embedding]).chain(&mut head).collect();
        let weight_bytes = linears.iter().map(|linear| linear.bytes()).sum();
        require_memory(runtime, "the model's weights", weight_bytes)
            .map_err(|error| error.advise("Quantise it to nf4 or int8, or use a smaller model or another device"))?;
        linears.into_iter().try_for_each(Linear::load)?;

        let mut head = head.unwrap_or_else(|| embedding.clone());
        head.site = head_site;
        let frequencies = Tensor::new(config.rope.inverse_frequencies(config.head_dim), runtime.device())?;
        Ok(Self {
            config: config.clone(),
            embedding,
            frequencies,
            blocks,
            norm,
            head,
            weight_bytes,
            idle_decoding: Default::default(),
        })
    }
}

pub(super) fn require_memory(runtime: &Runtime, what: &str, bytes: usize) -> Result<()> {
    let free = Limits::of(runtime.device())?.free_bytes();
    if bytes as u64 <= free {
        return Ok(());
    }
    let ([needed, free], device) =
        ([bytes as u64, free].map(|bytes| bytes as f64 / f64::from(1 << 30)), runtime.device_id());
    Err(Error::new(
        ErrorKind::OutOfMemory,
        format!("{what} need {needed:.1} GiB of memory, and {device} has {free:.1} GiB free"),
    ))
}
