//! Reads PEFT's `adapter_config.json`.

use sconce_runtime::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::qwen3::config::some_of;

/// Settings that change what an adapter computes, or the weights under it, unless they are off.
const VARIANTS: &str = "alora_invocation_tokens arrow_config fan_in_fan_out kasa_config layer_replication lora_bias \
    monteclora_config target_parameters trainable_token_indices use_bdlora use_dora use_qalora";
/// Settings that are read, that the stored tensors bear out, or that only training reads.
const KNOWN: &str = "alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config \
    ensure_weight_tying eva_config exclude_modules inference_mode init_lora_weights layers_pattern \
    layers_to_transform loftq_config lora_alpha lora_dropout lora_ga_config megatron_config megatron_core \
    modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision runtime_config target_modules \
    task_type use_rslora velora_config";
/// The ways to begin training that leave the base model's weights as they are.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const MERGE: &str = "Merge the adapter with PEFT's `merge_and_unload()`, and run the result";

#[derive(Clone, Debug, Deserialize)]
pub(super) struct LoraConfig {
    r: usize,
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    rank_pattern: Option<Map<String, Value>>,
    #[serde(default)]
    alpha_pattern: Option<Map<String, Value>>,
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

impl LoraConfig {
    /// The config, and a notice if it has settings that are not known.
    pub fn from_json(json: &Value) -> Result<(Self, Option<String>)> {
        let refuse = |key: &str| Err(Error::input(format!("{key} = {} is not supported", json[key])).advise(MERGE));
        if json["peft_type"] != "LORA" {
            return refuse("peft_type");
        }
        if let Some(key) = VARIANTS.split(' ').find(|key| is_on(&json[key])) {
            return refuse(key);
        }
        if json["init_lora_weights"].as_str().is_some_and(|start| !PLAIN_STARTS.contains(&&*start.to_lowercase())) {
            return refuse("init_lora_weights");
        }
        let config = Self::deserialize(json).map_err(Error::input)?;
        for (pattern, value) in [&config.rank_pattern, &config.alpha_pattern].into_iter().flatten().flatten() {
            let is_plain = module_name(pattern).chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
            if !is_plain || !value.is_number() {
                let cause = format!(
                    "{pattern:?}: {value} in rank_pattern or alpha_pattern is not a module's name and a number"
                );
                return Err(Error::input(cause).advise("List the modules by name, without regular expressions"));
            }
        }
        let stated = json.as_object().into_iter().flatten().filter(|(_, value)| is_on(value));
        let unknown: Vec<_> =
            stated.map(|(key, _)| key).filter(|key| !KNOWN.split(' ').any(|known| known == *key)).collect();
        let notice = format!("adapter_config.json has settings that are not used: {}", some_of(&unknown));
        Ok((config, (!unknown.is_empty()).then_some(notice)))
    }

    /// The rank of `module`'s update, and the factor on it.
    pub fn rank_and_scale(&self, module: &str) -> (usize, f32) {
        let of_module = |patterns: &Option<Map<String, Value>>| {
            patterns
                .iter()
                .flatten()
                .find(|(pattern, _)| matches(pattern, module))
                .and_then(|(_, value)| value.as_f64())
        };
        let rank = of_module(&self.rank_pattern).unwrap_or(self.r as f64);
        let alpha = of_module(&self.alpha_pattern).unwrap_or(self.lora_alpha);
        (rank as usize, (alpha / if self.use_rslora { rank.sqrt() } else { rank }) as f32)
    }
}

fn module_name(pattern: &str) -> String {
    pattern.trim_start_matches('^').trim_end_matches('$').replace("\\.", ".")
}

/// A pattern names the end of a module's path or, after `^`, all of it.
fn matches(pattern: &str, module: &str) -> bool {
    let before = module.strip_suffix(&module_name(pattern));
    before.is_some_and(|before| before.is_empty() || before.ends_with('.') && !pattern.starts_with('^'))
}
