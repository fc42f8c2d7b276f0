//! Reads a model's shape from a GGUF file's metadata and tensor names.

use sconce_runtime::gguf::{Gguf, Value};
use sconce_runtime::{Error, Result};

use super::{MoeConfig, Qwen3Config, unsupported};
use crate::qwen3::rope::{Rope, Yarn};

/// Settings that change the result, each with the one value that is implemented.
pub(super) const FIXED: [(&str, f64); 18] = [
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.sliding_window", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("expert_gating_func", 1.0),
    ("expert_shared_count", 0.0),
    ("final_logit_softcapping", 0.0),
    ("leading_dense_block_count", 0.0),
    ("logit_scale", 1.0),
    ("residual_scale", 1.0),
    ("rope.scale_linear", 1.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
    ("router_logit_softcapping", 0.0),
];

impl Qwen3Config {
    /// Reads a GGUF file whose architecture is `qwen3`, `qwen3moe` or `llama`.
    #[doc(hidden)]
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let architecture = gguf.required("general.architecture", Value::string)?;
        let keys = Keys { gguf, architecture };
        if !matches!(architecture, "qwen3" | "qwen3moe" | "llama") {
            return Err(keys.in_file(unsupported("general.architecture", architecture, "qwen3, qwen3moe or llama")));
        }
        if gguf.optional("general.type", Value::string)? == Some("adapter") {
            let error = Error::input("it is a LoRA adapter (general.type), which is not supported");
            return Err(
                keys.in_file(error.advise("Give PEFT's own files to --adapter, or merge it with `llama-export-lora`"))
            );
        }
        let hidden_size = keys.size("embedding_length")?;
        let num_attention_heads = keys.size("attention.head_count")?;
        let head_dim = keys.optional("attention.key_length", Value::integer)?;
        let head_dim = head_dim.unwrap_or(hidden_size / num_attention_heads.max(1));
        keys.refuse_unimplemented(head_dim)?;
        let Some(&[vocab_size, _]) = gguf.tensor("token_embd.weight").map(|tensor| tensor.shape) else {
            return Err(Error::reading(gguf.path(), "no matrix called token_embd.weight"));
        };
        let positions = keys.size("context_length")?;
        let rope = keys.rope(positions)?;
        Self {
            vocab_size,
            hidden_size,
            intermediate_size: keys.size("feed_forward_length")?,
            num_hidden_layers: keys.size("block_count")?,
            num_attention_heads,
            num_key_value_heads: keys
                .optional("attention.head_count_kv", Value::integer)?
                .unwrap_or(num_attention_heads),
            head_dim,
            max_position_embeddings: rope.positions(positions),
            rms_norm_eps: gguf.required(&keys.full("attention.layer_norm_rms_epsilon"), Value::float)?,
            tie_word_embeddings: gguf.tensor("output.weight").is_none(),
            qk_norm: architecture != "llama",
            rope,
            interleaved_qk: architecture == "llama",
            moe: (architecture == "qwen3moe").then(|| keys.moe()).transpose()?,
            quantised_by: None,
        }
        .validated()
        .map_err(|error| keys.in_file(error))
    }
}

/// The metadata keys that begin with the architecture's name.
struct Keys<'a> {
    gguf: &'a Gguf,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn optional<T>(&self, key: &str, convert: fn(Value<'a>) -> Option<T>) -> Result<Option<T>> {
        self.gguf.optional(&self.full(key), convert)
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.gguf.required(&self.full(key), Value::integer)
    }

    fn in_file(&self, error: Error) -> Error {
        error.within(self.gguf.path().display())
    }

    fn refuse_unimplemented(&self, head_dim: usize) -> Result<()> {
        if self.optional("attention.causal", Value::bool)? == Some(false) {
            return Err(self.in_file(unsupported(&self.full("attention.causal"), false, "causal attention")));
        }
        // For these, 0 means the usual value too.
        for (key, usual) in [("attention.scale", (head_dim as f64).sqrt().recip()), ("expert_weights_scale", 1.0)] {
            let is_usual = |scale: f64| scale == 0.0 || (scale / usual - 1.0).abs() < 1e-6;
            if let Some(scale) = self.optional(key, Value::float)?.filter(|&scale| !is_usual(scale)) {
                return Err(self.in_file(unsupported(&self.full(key), scale, format!("{key} = {usual}"))));
            }
        }
        let mut fixed = vec![("attention.value_length", head_dim as f64), ("rope.dimension_count", head_dim as f64)];
        fixed.extend(FIXED);
        if self.architecture != "qwen3moe" {
            fixed.push(("expert_count", 0.0));
        }
        for (key, supported) in fixed {
            if let Some(value) = self.optional(key, Value::float)?.filter(|&value| value != supported) {
                return Err(self.in_file(unsupported(&self.full(key), value, format!("{key} = {supported}"))));
            }
        }
        let is_extra = |name: &&str| name.ends_with(".bias") || name.starts_with("rope_") || name.starts_with("cls.");
        match self.gguf.tensors().map(|tensor| tensor.name).find(is_extra) {
            Some(name) => Err(self.in_file(unsupported("tensor", name, "no biases, rotary tables or classifier"))),
            None => Ok(()),
        }
    }

    fn rope(&self, positions: usize) -> Result<Rope> {
        let factor = self.optional("rope.scaling.factor", Value::float)?.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        // A factor with no type means linear scaling.
        let yarn = match self.optional("rope.scaling.type", Value::string)?.unwrap_or("linear") {
            "none" => None,
            "linear" if factor == 1.0 => None,
            "yarn" => {
                let original = self.optional("rope.scaling.original_context_length", Value::integer)?;
                let usual = Yarn::new(factor, original.unwrap_or(positions));
                Some(Yarn {
                    beta_fast: self.optional("rope.scaling.yarn_beta_fast", Value::float)?.unwrap_or(usual.beta_fast),
                    beta_slow: self.optional("rope.scaling.yarn_beta_slow", Value::float)?.unwrap_or(usual.beta_slow),
                    ..usual
                })
            }
            other => return Err(self.in_file(unsupported(&self.full("rope.scaling.type"), other, "none or yarn"))),
        };
        Ok(Rope { theta: self.optional("rope.freq_base", Value::float)?.unwrap_or(10_000.0), yarn })
    }

    /// GGUF's `qwen3moe` has experts in every layer, and records no `norm_topk_prob` because every release sets it.
    fn moe(&self) -> Result<MoeConfig> {
        Ok(MoeConfig {
            num_experts: self.size("expert_count")?,
            num_experts_per_tok: self.size("expert_used_count")?,
            moe_intermediate_size: self.size("expert_feed_forward_length")?,
            norm_topk_prob: self.optional("expert_weights_norm", Value::bool)?.unwrap_or(true),
            decoder_sparse_step: 1,
            mlp_only_layers: Vec::new(),
        })
    }
}
