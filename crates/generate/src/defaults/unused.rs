//! A model's settings that are not applied. Those that ask for another way to choose tokens are refused, and the rest
//! are named in a notice.

use sconce_runtime::gguf::{self, Gguf};
use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use super::gguf_number;

const OFF_AT_ONE: &[&str] = &[
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "typical_p",
];
const OFF_AT_ZERO: &[&str] = &[
    "bad_words_ids",
    "begin_suppress_tokens",
    "diversity_penalty",
    "encoder_no_repeat_ngram_size",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "sequence_bias",
    "suppress_tokens",
];
const OFF_AT_NULL: &[&str] = &[
    "constraints",
    "dola_layers",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_decoder_ids",
    "forced_eos_token_id",
    "max_time",
    "token_healing",
    "top_h",
    "watermarking_config",
];
const SAMPLING: &[&str] = &["temperature", "top_k", "top_p", "min_p"];
const APPLIED: &[&str] = &[
    "do_sample",
    "eos_token_id",
    "frequency_penalty",
    "max_length",
    "max_new_tokens",
    "presence_penalty",
    "repetition_penalty",
    "stop_strings",
];
/// Keys with one of these in their name say how transformers computes, pads or searches beams, and change no token.
const HARMLESS: &[&str] = &[
    "_from_model_config",
    "assistant",
    "bos_token_id",
    "cache",
    "compile",
    "early_stopping",
    "length_penalty",
    "lookbehind",
    "output_",
    "pad_token_id",
    "prefill_chunk_size",
    "return_dict",
    "transformers_version",
];

pub(super) fn refuse_unimplemented(json: &Value) -> Result<()> {
    for (keys, off) in [(OFF_AT_ONE, Some(1.0)), (OFF_AT_ZERO, Some(0.0)), (OFF_AT_NULL, None)] {
        let is_off = |value: &Value| is_unset(value) || off.is_some() && value.as_f64() == off;
        if let Some(key) = keys.iter().find(|&key| !is_off(&json[key])) {
            return Err(Error::input(format!("{key} = {} is not supported", json[key])).advise("Remove it"));
        }
    }
    Ok(())
}

fn is_unset(value: &Value) -> bool {
    value.is_null() || *value == false || *value == json!([])
}

/// Names the keys of a `generation_config.json` that have no effect.
pub(super) fn note_unused(json: &Value, notices: &mut Vec<String>) {
    for (key, value) in json.as_object().into_iter().flatten().filter(|(_, value)| !is_unset(value)) {
        let is_known = [OFF_AT_ONE, OFF_AT_ZERO, OFF_AT_NULL, SAMPLING, APPLIED].concat().contains(&key.as_str());
        if !is_known && !HARMLESS.iter().any(|part| key.contains(part)) {
            notices.push(format!("generation_config.json has {key:?} = {value}, which is not applied"));
        }
    }
    if json["do_sample"].is_null()
        && let Some(key) = SAMPLING.iter().find(|&key| !json[key].is_null())
    {
        notices
            .push(format!("generation_config.json has {key} and no do_sample, so the model's own decoding is greedy"));
    }
}

pub(super) fn refuse_unimplemented_in_gguf(file: &Gguf) -> Result<()> {
    for key in ["mirostat", "xtc_probability"] {
        if let Some(value) = gguf_number(file, key)?.filter(|&value| value != 0.0) {
            let error = Error::reading(file.path(), format!("general.sampling.{key} = {value} is not supported"));
            return Err(error.advise("Set it to 0 with gguf-set-metadata"));
        }
    }
    Ok(())
}

pub(super) fn note_unused_in_gguf(file: &Gguf, notices: &mut Vec<String>) -> Result<()> {
    if file.optional("general.sampling.sequence", gguf::Value::string)?.is_some() {
        notices.push("general.sampling.sequence is not applied: the filters have transformers' order".into());
    }
    let penalises = gguf_number(file, "penalty_repeat")?.is_some_and(|penalty| penalty != 1.0);
    if penalises && gguf_number(file, "penalty_last_n")?.is_some_and(|count| count >= 0.0) {
        notices.push("general.sampling.penalty_last_n is not applied: the penalty counts every token".into());
    }
    Ok(())
}
