//! Reads the `config.json` of transformers 4 and 5.
//!
//! Sizes must be given. Other settings have transformers' defaults, and `null` counts as absent.

use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Method, MoeConfig, Qwen3Config, unsupported};
use crate::qwen3::adapter::misplaced;
use crate::qwen3::rope::{Rope, Yarn};
use crate::source::ModelSource;

impl Qwen3Config {
    /// Reads a model's `config.json`.
    pub fn from_source(source: &ModelSource) -> Result<Self> {
        if source.optional_file("config.json")?.is_none() {
            misplaced::refuse_files(source)?;
        }
        Self::from_json(&source.json("config.json")?).map_err(|error| error.within("config.json").within(source))
    }

    /// Reads a parsed `config.json` whose `model_type` is `qwen3`, `qwen3_moe` or `llama`.
    pub fn from_json(config: &Value) -> Result<Self> {
        let model_type: String = required(config, "model_type")?;
        if !matches!(model_type.as_str(), "qwen3" | "qwen3_moe" | "llama") {
            return Err(unsupported("model_type", &config["model_type"], "qwen3, qwen3_moe or llama"));
        }
        refuse_unimplemented(config)?;
        let is_llama = model_type == "llama";
        let hidden_size: usize = required(config, "hidden_size")?;
        let num_attention_heads: usize = required(config, "num_attention_heads")?;
        let default_head_dim = if model_type == "qwen3" { 128 } else { hidden_size / num_attention_heads.max(1) };
        let positions = optional(config, "max_position_embeddings")?.unwrap_or(if is_llama { 2048 } else { 32_768 });
        let rope = rope(config, positions)?;
        Self {
            vocab_size: required(config, "vocab_size")?,
            hidden_size,
            intermediate_size: required(config, "intermediate_size")?,
            num_hidden_layers: required(config, "num_hidden_layers")?,
            num_attention_heads,
            num_key_value_heads: optional(config, "num_key_value_heads")?.unwrap_or(num_attention_heads),
            head_dim: optional(config, "head_dim")?.unwrap_or(default_head_dim),
            max_position_embeddings: rope.positions(positions),
            rms_norm_eps: optional(config, "rms_norm_eps")?.unwrap_or(1e-6),
            tie_word_embeddings: optional(config, "tie_word_embeddings")?.unwrap_or(false),
            qk_norm: !is_llama,
            rope,
            interleaved_qk: false,
            moe: if model_type == "qwen3_moe" { moe(config)? } else { None },
            quantised_by: Method::of(config)?,
        }
        .validated()
    }
}

pub(super) fn optional<T: DeserializeOwned>(object: &Value, key: &str) -> Result<Option<T>> {
    serde::Deserialize::deserialize(&object[key]).map_err(|cause| Error::input(cause).within(key))
}

fn required<T: DeserializeOwned>(object: &Value, key: &str) -> Result<T> {
    optional(object, key)?.ok_or_else(|| Error::input(format!("{key} is missing")))
}

fn refuse_unimplemented(config: &Value) -> Result<()> {
    for (key, supported) in [
        ("attention_bias", json!(false)),
        ("mlp_bias", json!(false)),
        ("rope_interleaved", json!(false)),
        ("is_causal", json!(true)),
    ] {
        if !config[key].is_null() && config[key] != supported {
            return Err(unsupported(key, &config[key], format!("{key} = {supported}")));
        }
    }
    if optional::<String>(config, "hidden_act")?.is_some_and(|name| name != "silu" && name != "swish") {
        return Err(unsupported("hidden_act", &config["hidden_act"], "silu"));
    }
    let classes: Vec<String> = optional(config, "architectures")?.unwrap_or_default();
    if let Some(class) = classes.iter().find(|class| class.contains("For") && !class.ends_with("ForCausalLM")) {
        return Err(unsupported("architectures", class, "a language-model head"));
    }
    if is_set(&config["per_layer_config"]) {
        return Err(unsupported("per_layer_config", &config["per_layer_config"], "the same settings in every layer"));
    }
    optional::<String>(config, "transformers_weights")?;
    refuse_sliding_windows(config)
}

fn is_set(settings: &Value) -> bool {
    !settings.is_null() && *settings != json!({})
}

/// Many configs name a window that no layer uses.
fn refuse_sliding_windows(config: &Value) -> Result<()> {
    const CURE: &str = "full attention in every layer";
    let layer_types: Option<Vec<String>> = optional(config, "layer_types")?;
    if let Some(other) = layer_types.iter().flatten().find(|name| *name != "full_attention") {
        return Err(unsupported("layer_types", other, CURE));
    }
    let has_window =
        optional(config, "use_sliding_window")? == Some(true) && config.get("sliding_window") != Some(&Value::Null);
    let first_windowed_layer = match config["model_type"].as_str() {
        Some("qwen3") if layer_types.is_none() => optional(config, "max_window_layers")?.unwrap_or(28),
        Some("qwen3_moe") => 0,
        _ => usize::MAX,
    };
    if has_window && first_windowed_layer < required(config, "num_hidden_layers")? {
        return Err(unsupported("use_sliding_window", true, CURE));
    }
    Ok(())
}

/// As in transformers 5, a `rope_scaling` that was added by hand replaces `rope_parameters`.
pub(super) fn rope_key(config: &Value) -> &'static str {
    if is_set(&config["rope_scaling"]) { "rope_scaling" } else { "rope_parameters" }
}

fn rope(config: &Value, positions: usize) -> Result<Rope> {
    let key = rope_key(config);
    let parameters = &config[key];
    if is_set(parameters) && parameters.as_object().is_none_or(|map| map.values().any(Value::is_object)) {
        return Err(unsupported(key, parameters, "one set of rotary settings for all layers"));
    }
    // Dropping the theta of the replaced `rope_parameters` would silently give nonsense, so it comes last.
    let number = |name: &str| {
        let places = [parameters, config, &config["rope_parameters"]];
        places.into_iter().find_map(|place| optional::<f64>(place, name).transpose()).transpose()
    };
    if let Some(share) = number("partial_rotary_factor")?.filter(|&share| share != 1.0) {
        return Err(unsupported("partial_rotary_factor", share, "whole heads rotated"));
    }
    let rope_type: Option<String> = optional(parameters, "rope_type")?.or(optional(parameters, "type")?);
    let yarn = match rope_type.as_deref() {
        None if optional::<f64>(parameters, "factor")?.is_some_and(|factor| factor != 1.0) => {
            let error = Error::input(format!("{key} has a factor and no rope_type"));
            return Err(error.advise(r#"Add "rope_type": "yarn", or remove the factor"#));
        }
        None | Some("default") => None,
        Some("yarn") => Some(yarn(config, parameters, positions).map_err(|error| error.within(key))?),
        Some(other) => return Err(unsupported("rope_type", other, "default or yarn")),
    };
    Ok(Rope { theta: number("rope_theta")?.unwrap_or(10_000.0), yarn })
}

fn yarn(config: &Value, parameters: &Value, positions: usize) -> Result<Yarn> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let original = optional(config, ORIGINAL)?.or(optional(parameters, ORIGINAL)?).unwrap_or(positions);
    let factor = optional(parameters, "factor")?.unwrap_or(positions as f64 / original as f64);
    let non_zero = |key: &str| optional::<f64>(parameters, key).map(|value| value.filter(|&value| value != 0.0));
    let usual = Yarn::new(factor, original);
    let implied_attention_factor = match (non_zero("mscale")?, non_zero("mscale_all_dim")?) {
        (Some(above), Some(below)) => Yarn::magnitude(factor, above) / Yarn::magnitude(factor, below),
        _ => usual.attention_factor,
    };
    Ok(Yarn {
        attention_factor: optional(parameters, "attention_factor")?.unwrap_or(implied_attention_factor),
        beta_fast: non_zero("beta_fast")?.unwrap_or(usual.beta_fast),
        beta_slow: non_zero("beta_slow")?.unwrap_or(usual.beta_slow),
        truncate: optional(parameters, "truncate")?.unwrap_or(usual.truncate),
        ..usual
    })
}

fn moe(config: &Value) -> Result<Option<MoeConfig>> {
    let num_experts = optional(config, "num_local_experts")?.map_or_else(|| required(config, "num_experts"), Ok)?;
    if num_experts == 0 {
        return Ok(None);
    }
    Ok(Some(MoeConfig {
        num_experts,
        num_experts_per_tok: required(config, "num_experts_per_tok")?,
        moe_intermediate_size: required(config, "moe_intermediate_size")?,
        norm_topk_prob: optional(config, "norm_topk_prob")?.unwrap_or(false),
        decoder_sparse_step: optional(config, "decoder_sparse_step")?.unwrap_or(1),
        mlp_only_layers: optional(config, "mlp_only_layers")?.unwrap_or_default(),
    }))
}
