//! Builds a model from a checkpoint.

use std::cell::RefCell;
use std::collections::BTreeSet;

use candle_core::Tensor;
use sconce_runtime::ops::Site;
use sconce_runtime::stream::Limits;
use sconce_runtime::{Error, ErrorKind, Result, Runtime};

use super::{Attention, Block, FeedForward, Mlp, Qwen3};
use crate::qwen3::checkpoint::{Tensors, Unread};
use crate::qwen3::experts::Experts;
use crate::qwen3::linear::Linear;
use crate::qwen3::{Checkpoint, Quantisation, Qwen3Config};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// Finds a model's parts in a checkpoint.
struct Builder<'a> {
    runtime: &'a Runtime,
    checkpoint: &'a Checkpoint,
    config: &'a Qwen3Config,
    quantisation: Option<Quantisation>,
    /// The checkpoint's modules that have been asked for.
    modules: RefCell<Vec<String>>,
    /// Those that an adapter may update, and those that it may replace.
    layers: RefCell<Vec<String>>,
    replaceable: RefCell<Vec<String>>,
    notices: RefCell<BTreeSet<&'static str>>,
}

impl Builder<'_> {
    /// The adapter's tensors and the name in them, if it has weights of its own for `module`.
    fn replacement(&self, module: &str) -> Option<(&Tensors, String)> {
        self.replaceable.borrow_mut().push(module.into());
        self.checkpoint.adapter.as_ref()?.replacement(module)
    }

    fn gains(&self, module: &str, len: usize) -> Result<Tensor> {
        self.modules.borrow_mut().push(module.into());
        let gains = match self.replacement(module) {
            Some((tensors, name)) => tensors.shaped(&name, &[len]).and_then(|_| tensors.floats(&name))?,
            None => self.checkpoint.gains(module, len)?,
        };
        Ok(Tensor::new(gains, self.runtime.device())?)
    }

    fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Unread> {
        self.modules.borrow_mut().push(module.into());
        self.checkpoint.matrix(module, shape).inspect(|unread| self.notices.borrow_mut().extend(unread.notice))
    }

    /// A matrix with a row for each token or expert, which the checkpoint has as `stored`. As in transformers, these are
    /// never quantised.
    fn table(&self, site: Site, module: &str, stored: &str, rows: usize) -> Result<Linear> {
        let shape = [rows, self.config.hidden_size];
        let own = self.matrix(stored, shape)?;
        let weights = match self.replacement(module) {
            Some((tensors, name)) => tensors.matrix(&name, &shape)?.into(),
            None => own,
        };
        Linear::new(site, vec![weights], None)
    }

    /// `layer`, with the adapter's update of its `modules`.
    fn adapted(&self, mut layer: Linear, modules: &[(String, usize)], columns: usize) -> Result<Linear> {
        if let Some(adapter) = &self.checkpoint.adapter {
            self.layers.borrow_mut().extend(modules.iter().map(|(module, _)| module.clone()));
            layer.update = adapter.update(self.config, modules, columns)?;
        }
        Ok(layer)
    }

    /// A [`Self::table`] that is multiplied.
    fn classifier(&self, module: &str, stored: &str, rows: usize) -> Result<Linear> {
        let table = self.table(self.runtime.site(module), module, stored, rows)?;
        self.adapted(table, &[(module.into(), rows)], self.config.hidden_size)
    }

    fn linear(&self, path: String, inside: &str, parts: &[(&str, usize)], columns: usize) -> Result<Linear> {
        let modules: Vec<_> = parts.iter().map(|(name, rows)| (format!("{inside}.{name}"), *rows)).collect();
        let unread = modules.iter().map(|(module, rows)| self.matrix(module, [*rows, columns]));
        let layer = Linear::new(self.runtime.site(&path), unread.collect::<Result<_>>()?, self.quantisation)?;
        self.adapted(layer, &modules, columns)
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
                let router = self.classifier(&gate, &gate, moe.num_experts)?;
                FeedForward::Sparse(Experts::new(router, experts, moe.clone()))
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
    fn bytes(&self) -> usize {
        let mlp = match &self.mlp {
            FeedForward::Dense(mlp) => mlp.gate_up.bytes() + mlp.down.bytes(),
            FeedForward::Sparse(experts) => experts.bytes(),
        };
        self.attention.qkv.bytes() + self.attention.out.bytes() + mlp
    }

    fn load(&mut self) -> Result<()> {
        self.attention.qkv.load()?;
        self.attention.out.load()?;
        match &mut self.mlp {
            FeedForward::Dense(mlp) => mlp.gate_up.load().and_then(|()| mlp.down.load()),
            FeedForward::Sparse(experts) => experts.load(),
        }
    }
}

impl Qwen3 {
    /// Loads `checkpoint`. Every shape, and the memory that is needed, is checked before any matrix is read.
    ///
    /// Settings and tensors that are not used are named to the runtime's handler of notices.
    pub fn load(runtime: &Runtime, checkpoint: &Checkpoint, quantisation: Option<Quantisation>) -> Result<Self> {
        let config = checkpoint.config();
        let (modules, layers, replaceable, notices) = Default::default();
        let builder = Builder { runtime, checkpoint, config, quantisation, modules, layers, replaceable, notices };
        let mut embedding = builder.table(runtime.unlisted_site(EMBEDDING), EMBEDDING, EMBEDDING, config.vocab_size)?;
        let stored_head = if config.tie_word_embeddings { EMBEDDING } else { HEAD };
        let mut head = builder.classifier(HEAD, stored_head, config.vocab_size)?;
        let is_replaced = |module| builder.replacement(module).is_some();
        let is_tied = config.tie_word_embeddings && !is_replaced(EMBEDDING) && !is_replaced(HEAD);
        let mut blocks = (0..config.num_hidden_layers).map(|layer| builder.block(layer)).collect::<Result<Vec<_>>>()?;
        let norm = builder.gains("model.norm", config.hidden_size)?;
        runtime.check_pins()?;
        let mut notices = checkpoint.check_unused(&builder.modules.borrow())?;
        notices.extend(builder.notices.take().into_iter().map(String::from));
        if let Some(adapter) = &checkpoint.adapter {
            adapter.check_unused(&builder.layers.borrow(), &builder.replaceable.borrow())?;
            notices.extend_from_slice(&adapter.notices);
        }
        for notice in checkpoint.notices.iter().chain(&notices) {
            runtime.notify(notice);
        }

        let tables = head.bytes() + if is_tied { 0 } else { embedding.bytes() };
        let weight_bytes = tables + blocks.iter().map(Block::bytes).sum::<usize>();
        let expert_bytes: usize = blocks.iter().map(|block| block.mlp.expert_bytes()).sum();
        let dense_bytes = head.bytes() + weight_bytes - tables - expert_bytes;
        require_memory(runtime, "the model's weights", weight_bytes)
            .map_err(|error| error.advise("Quantise it to nf4 or int8, or use a smaller model or another device"))?;
        blocks.iter_mut().try_for_each(Block::load)?;
        head.load()?;
        if is_tied {
            embedding.load_as(head.parts.clone())?;
        } else {
            embedding.load()?;
        }

        let frequencies = Tensor::new(config.rope.inverse_frequencies(config.head_dim), runtime.device())?;
        Ok(Self {
            config: config.clone(),
            embedding,
            frequencies,
            blocks,
            norm,
            head,
            weight_bytes,
            dense_bytes,
            expert_bytes,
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
