//! How a model's authors want it to be sampled, and which tokens end its turn.
//!
//! The files disagree about EOS: Qwen3's `config.json` has one id and its `generation_config.json` two, and some
//! fine-tunes name theirs only in `tokenizer_config.json`. A missed id means a reply that never ends, so all count.

use sconce_models::source::ModelSource;
use sconce_runtime::gguf::{self, Gguf};
use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Sampling, Tokenizer};

/// GGUF has room for one EOS id, so the other is known by its spelling.
const END_TOKENS: [&str; 2] = ["<|im_end|>", "<|endoftext|>"];
/// What transformers uses when a model gives none.
const DEFAULT_TOP_K: usize = 50;

/// A model's own generation settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct GenerationDefaults {
    /// Greedy, unless the model asks for sampling.
    pub sampling: Sampling,
    /// Every id that ends a reply, in ascending order.
    pub eos_tokens: Vec<u32>,
    /// Strings that end a reply.
    pub stop_strings: Vec<String>,
    /// The model's limit on a reply's length.
    pub max_new_tokens: Option<usize>,
}

impl GenerationDefaults {
    /// Reads `generation_config.json`, or `config.json` if there is none. A setting that would change the tokens and
    /// is not implemented, such as `num_beams`, is refused by name.
    pub fn from_source(source: &ModelSource, tokenizer: &Tokenizer) -> Result<Self> {
        let model = source.optional_json("config.json")?.unwrap_or_default();
        let in_file = |name: &'static str| move |error: Error| error.within(name).within(source);
        let defaults = match source.optional_json("generation_config.json")? {
            Some(json) => Self::from_json(&json).map_err(in_file("generation_config.json"))?,
            None => Self::from_json(&model).map_err(in_file("config.json"))?,
        };
        let defaults = defaults.ending_also_at(one_or_many(&model, "eos_token_id").map_err(in_file("config.json"))?);
        let config = source.optional_json("tokenizer_config.json")?.unwrap_or_default();
        Ok(defaults.ending_also_at(special_token(&config, "eos_token").and_then(|token| tokenizer.token_id(token))))
    }

    /// Reads a GGUF file's end tokens, and its `general.sampling` keys if it has them.
    pub fn from_gguf(file: &Gguf, tokenizer: &Tokenizer) -> Result<Self> {
        let number = |key: &str| file.optional(&format!("general.sampling.{key}"), gguf::Value::float);
        let [temperature, top_k, top_p, min_p] =
            [number("temp")?, number("top_k")?, number("top_p")?, number("min_p")?];
        let as_transformers = json!({
            "do_sample": temperature.or(top_k).or(top_p).or(min_p).is_some(),
            "temperature": temperature, "top_k": top_k.map(|k| k as usize), "top_p": top_p, "min_p": min_p,
            "repetition_penalty": number("penalty_repeat")?,
        });
        let mut ends: Vec<u32> = END_TOKENS.iter().filter_map(|token| tokenizer.token_id(token)).collect();
        for name in ["eos", "eot", "eom"] {
            ends.extend(file.optional(&format!("tokenizer.ggml.{name}_token_id"), gguf::Value::integer::<u32>)?);
        }
        Ok(Self::from_json(&as_transformers).map_err(|error| error.within(file.path().display()))?.ending_also_at(ends))
    }

    fn from_json(json: &Value) -> Result<Self> {
        refuse_unimplemented(json)?;
        let off = Sampling::default();
        let samples = field(json, "do_sample")?.unwrap_or(false);
        let sampling = Sampling {
            temperature: if samples { field(json, "temperature")?.unwrap_or(1.0) } else { 0.0 },
            // Configs written for vLLM turn it off with -1.
            top_k: if json["top_k"] == -1 { 0 } else { field(json, "top_k")?.unwrap_or(DEFAULT_TOP_K) },
            top_p: field(json, "top_p")?.unwrap_or(off.top_p),
            min_p: field(json, "min_p")?.unwrap_or(off.min_p),
            repetition_penalty: field(json, "repetition_penalty")?.unwrap_or(off.repetition_penalty),
            presence_penalty: field(json, "presence_penalty")?.unwrap_or(off.presence_penalty),
            frequency_penalty: field(json, "frequency_penalty")?.unwrap_or(off.frequency_penalty),
        };
        sampling.validate()?;
        Ok(Self {
            sampling,
            eos_tokens: one_or_many(json, "eos_token_id")?,
            stop_strings: one_or_many(json, "stop_strings")?,
            max_new_tokens: field(json, "max_new_tokens")?,
        })
    }

    fn ending_also_at(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.eos_tokens.extend(tokens);
        self.eos_tokens.sort_unstable();
        self.eos_tokens.dedup();
        self
    }
}

/// A token that `tokenizer_config.json` names, either as a string or as an object.
pub(crate) fn special_token<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
    config[name].as_str().or(config[name]["content"].as_str())
}

/// The value of `key`, unless it is absent or null.
pub(crate) fn field<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone()).map_err(|cause| Error::input(format!("{key:?}: {cause}")))
}

fn one_or_many<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Vec<T>> {
    Ok(if json[key].is_array() { field(json, key)?.unwrap_or_default() } else { Vec::from_iter(field(json, key)?) })
}

fn refuse_unimplemented(json: &Value) -> Result<()> {
    const OFF_AT_ONE: &[&str] = &["num_beams", "typical_p", "guidance_scale"];
    const OFF_AT_ZERO: &[&str] = &[
        "bad_words_ids",
        "begin_suppress_tokens",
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
    const OFF_AT_NULL: &[&str] = &["forced_bos_token_id", "forced_eos_token_id", "top_h", "watermarking_config"];
    for (keys, off) in [(OFF_AT_ONE, Some(1.0)), (OFF_AT_ZERO, Some(0.0)), (OFF_AT_NULL, None)] {
        let is_off = |value: &Value| value.is_null() || *value == json!([]) || off.is_some() && value.as_f64() == off;
        if let Some(key) = keys.iter().find(|&key| !is_off(&json[key])) {
            return Err(Error::input(format!("{key} = {} is not supported", json[key])).advise("Remove it"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_folder_and_a_gguf_file_give_both_end_tokens() -> Result<()> {
        let tokenizer = tiny_tokenizer();
        let ends = tokenizer.encode("<|endoftext|><|im_end|>")?;
        let folder = GenerationDefaults::from_source(&source(fixture("qwen3/tied")), &tokenizer)?;
        assert_eq!(folder.sampling, Sampling { temperature: 0.6, top_k: 20, top_p: 0.95, ..Sampling::default() });
        let file = GenerationDefaults::from_gguf(&tiny_gguf("bf16.gguf"), &tokenizer)?;
        assert_eq!((&folder.eos_tokens, &file.eos_tokens, file.sampling.temperature), (&ends, &ends, 0.0));
        Ok(())
    }

    #[test]
    fn end_tokens_are_gathered_from_every_file() -> Result<()> {
        let (folder, tokenizer) = (tempfile::tempdir().unwrap(), tiny_tokenizer());
        for (name, json) in [
            ("config.json", json!({"eos_token_id": 7, "num_beams": 4})),
            ("generation_config.json", json!({"eos_token_id": [5], "temperature": 0.7, "stop_strings": "END"})),
            ("tokenizer_config.json", json!({"eos_token": "</think>"})),
        ] {
            std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        }
        let defaults = GenerationDefaults::from_source(&source(&folder), &tokenizer)?;
        assert_eq!(defaults.eos_tokens, [5, 7, tokenizer.token_id("</think>").unwrap()]);
        assert_eq!((defaults.sampling.temperature, defaults.stop_strings), (0.0, vec!["END".into()]));
        Ok(())
    }

    #[test]
    #[ignore = "needs the shared data"]
    fn qwen3_samples_and_has_two_end_tokens() -> Result<()> {
        let defaults = GenerationDefaults::from_json(&source(shared("Qwen3-4B")).json("generation_config.json")?)?;
        assert_eq!(defaults.sampling, Sampling { temperature: 0.6, top_k: 20, top_p: 0.95, ..Sampling::default() });
        assert_eq!(defaults.eos_tokens, [151_645, 151_643]);
        Ok(())
    }

    #[test]
    fn bad_and_unimplemented_settings_are_named() {
        for (key, value) in [("num_beams", json!(4)), ("top_p", json!(2)), ("eos_token_id", json!(["a"]))] {
            assert_refused(GenerationDefaults::from_json(&json!({key: value})), key);
        }
        let harmless = json!({"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "top_h": null, "top_k": -1});
        assert_eq!(GenerationDefaults::from_json(&harmless).unwrap(), GenerationDefaults::default());
    }
}
