//! Notices for settings that a model's files state and that have no effect.

use sconce_runtime::gguf::{self, Gguf};
use serde_json::Value;

use super::some_of;

/// Keys of `config.json` that decide the model. Each is honoured or refused.
const MODEL_KEYS: &str = "architectures attention_bias decoder_sparse_step head_dim hidden_act hidden_size \
    intermediate_size is_causal layer_types max_position_embeddings max_window_layers mlp_bias mlp_only_layers \
    model_type moe_intermediate_size norm_topk_prob num_attention_heads num_experts num_experts_per_tok \
    num_hidden_layers num_key_value_heads num_local_experts original_max_position_embeddings partial_rotary_factor \
    per_layer_config quantization_config rms_norm_eps rope_interleaved rope_parameters rope_scaling rope_theta \
    sliding_window tie_word_embeddings transformers_weights use_sliding_window vocab_size";
/// Keys that belong to generation, which reads this file when there is no `generation_config.json`.
const GENERATION_KEYS: &str = "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping \
    encoder_no_repeat_ngram_size frequency_penalty length_penalty max_length max_new_tokens min_length min_p \
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences presence_penalty remove_invalid_values \
    repetition_penalty stop_strings suppress_tokens temperature top_k top_p typical_p";
/// Keys for training or for another program's bookkeeping, which cannot change a logit.
const INERT_KEYS: &str = "add_cross_attention attention_dropout attn_implementation chunk_size_feed_forward dtype \
    gradient_checkpointing id2label initializer_range is_decoder is_encoder_decoder is_llama_config label2id \
    pretraining_tp pruned_heads return_dict return_dict_in_generate router_aux_loss_coef tf_legacy_loss \
    tie_encoder_decoder tokenizer_class torch_dtype torchscript transformers.js_config transformers_version \
    unsloth_fixed unsloth_version use_bfloat16 use_cache";
const ROPE_KEYS: &str = "partial_rotary_factor rope_theta rope_type type";
const YARN_KEYS: &str =
    "attention_factor beta_fast beta_slow factor mscale mscale_all_dim original_max_position_embeddings truncate";

/// A GGUF file's keys after the architecture's name, besides those that have a fixed value.
const GGUF_KEYS: &str = "attention.causal attention.head_count attention.head_count_kv attention.key_length \
    attention.layer_norm_rms_epsilon attention.scale attention.value_length block_count context_length \
    embedding_length expert_count expert_feed_forward_length expert_used_count expert_weights_norm \
    expert_weights_scale feed_forward_length rope.dimension_count rope.freq_base rope.scaling.factor \
    rope.scaling.finetuned rope.scaling.original_context_length rope.scaling.type rope.scaling.yarn_beta_fast \
    rope.scaling.yarn_beta_slow vocab_size";

fn is_among(key: &str, lists: &[&str]) -> bool {
    lists.iter().flat_map(|list| list.split(' ')).any(|known| known == key)
}

/// The keys of `object` whose value is not null.
fn stated(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
}

/// For a `config.json` that was read as `config`.
pub(in crate::qwen3) fn json_notices(json: &Value, config: &super::Qwen3Config) -> Vec<String> {
    let mut notices = Vec::new();
    let mut unread = Vec::new();
    for key in stated(json) {
        let is_inert = key.starts_with('_') || key.starts_with("output_") || key.ends_with("_token_id");
        if key == "auto_map" {
            notices.push("config.json names code of its own in auto_map, which is not run".into());
        } else if !is_inert && !is_among(key, &[MODEL_KEYS, GENERATION_KEYS, INERT_KEYS]) {
            unread.push(key.to_owned());
        }
    }
    if !config.qk_norm && !json["sliding_window"].is_null() {
        unread.push("sliding_window".into());
    }
    let rope = super::json::rope_key(json);
    let rope_keys = [ROPE_KEYS, if config.rope.yarn.is_some() { YARN_KEYS } else { ROPE_KEYS }];
    for key in stated(&json[rope]).filter(|key| !is_among(key, &rope_keys)) {
        unread.push(format!("{rope}.{key}"));
    }
    if !unread.is_empty() {
        notices.push(format!("config.json has settings that are not used: {}", some_of(&unread)));
    }

    let theta = config.rope.theta;
    let mut thetas = [json, &json["rope_parameters"]].into_iter().filter_map(|place| place["rope_theta"].as_f64());
    if let Some(other) = thetas.find(|&other| other != theta) {
        notices.push(format!("config.json gives rope_theta as {theta} in {rope}, which is used, and also as {other}"));
    }
    let replaced = &json["rope_parameters"];
    let is_scaled = replaced["rope_type"].as_str().is_some_and(|kind| kind != "default");
    if rope == "rope_scaling" && is_scaled && *replaced != json[rope] {
        notices.push("config.json has rope_scaling, which is used, and a different rope_parameters".into());
    }
    notices
}

/// For a GGUF file's keys under its architecture's name. A value of 0 means that a feature is off.
pub(in crate::qwen3) fn gguf_notices(file: &Gguf) -> Vec<String> {
    let architecture = file.required("general.architecture", gguf::Value::string).unwrap_or_default();
    let prefix = format!("{architecture}.");
    let mut unread = Vec::new();
    for (key, value) in file.metadata() {
        let Some(name) = key.strip_prefix(&prefix) else { continue };
        let is_fixed = super::gguf::FIXED.iter().any(|(fixed, _)| *fixed == name);
        if !is_fixed && !is_among(name, &[GGUF_KEYS]) && value.float() != Some(0.0) {
            unread.push(key);
        }
    }
    if unread.is_empty() {
        return Vec::new();
    }
    vec![format!("{} has settings that are not used: {}", file.path().display(), some_of(&unread))]
}
