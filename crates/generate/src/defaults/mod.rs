//! How a model's authors want it to be sampled, and which tokens end its turn.
//!
//! The files disagree about EOS: Qwen3's `config.json` has one id and its `generation_config.json` two, and some
//! fine-tunes name theirs only in `tokenizer_config.json`. A missed id means a reply that never ends, so all count.

mod unused;

use sconce_models::source::ModelSource;
use sconce_runtime::gguf::{self, Gguf};
use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::unused::{note_unused, note_unused_in_gguf, refuse_unimplemented, refuse_unimplemented_in_gguf};
use crate::{Sampling, Tokenizer};

/// GGUF has room for one EOS id, so the other is known by its spelling.
const END_TOKENS: [&str; 2] = ["<|im_end|>", "<|endoftext|>"];
/// What transformers uses when a model gives none.
const DEFAULT_TOP_K: usize = 50;
/// Older transformers wrote its own `max_length` into every `config.json`.
const DEFAULT_MAX_LENGTH: usize = 20;
/// The temperature, top-k and top-p of Qwen3's `generation_config.json`. Its makers warn against greedy decoding.
const QWEN3_SAMPLING: [f64; 3] = [0.6, 20.0, 0.95];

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
    /// Its limit on a prompt and a reply together, if it has no other.
    pub max_length: Option<usize>,
}

impl GenerationDefaults {
    /// Reads `generation_config.json`, or `config.json` if there is none. A setting that would change the tokens and
    /// is not implemented, such as `num_beams`, is refused by name.
    pub fn from_source(source: &ModelSource, notices: &mut Vec<String>) -> Result<Self> {
        let model = source.optional_json("config.json")?.unwrap_or_default();
        let in_file = |name: &'static str| move |error: Error| error.within(name).within(source);
        let defaults = match source.optional_json("generation_config.json")? {
            Some(json) => {
                note_unused(&json, notices);
                Self::from_json(&json).map_err(in_file("generation_config.json"))?
            }
            None => Self::from_json(&model).map_err(in_file("config.json"))?,
        };
        Ok(defaults.ending_also_at(one_or_many(&model, "eos_token_id").map_err(in_file("config.json"))?))
    }

    /// Reads a GGUF file's end tokens and its `general.sampling` keys. For a key that it lacks, Qwen3 has its own.
    pub fn from_gguf(file: &Gguf, tokenizer: &Tokenizer, notices: &mut Vec<String>) -> Result<Self> {
        refuse_unimplemented_in_gguf(file)?;
        note_unused_in_gguf(file, notices)?;
        let number = |key: &str| gguf_number(file, key);
        let is_qwen3 = file.required("general.architecture", gguf::Value::string)?.starts_with("qwen3");
        let [temperature, top_k, top_p] = QWEN3_SAMPLING.map(|usual| is_qwen3.then_some(usual));
        let temperature = number("temp")?.or(temperature);
        let top_k = number("top_k")?.or(top_k);
        let top_p = number("top_p")?.or(top_p);
        let min_p = number("min_p")?;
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
        if !(json.is_object() || json.is_null()) {
            return Err(Error::input("it must hold a JSON object"));
        }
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
            ..off
        };
        sampling.validate()?;
        let max_new_tokens = field(json, "max_new_tokens")?;
        let max_length = field(json, "max_length")?;
        Ok(Self {
            sampling,
            eos_tokens: one_or_many(json, "eos_token_id")?,
            stop_strings: one_or_many(json, "stop_strings")?,
            max_new_tokens,
            max_length: max_length.filter(|&length| max_new_tokens.is_none() && length != DEFAULT_MAX_LENGTH),
        })
    }

    pub fn ending_also_at(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.eos_tokens.extend(tokens);
        self.eos_tokens.sort_unstable();
        self.eos_tokens.dedup();
        self
    }
}

fn gguf_number(file: &Gguf, key: &str) -> Result<Option<f64>> {
    file.optional(&format!("general.sampling.{key}"), gguf::Value::float)
}

/// The value of `key`, unless it is absent or null.
fn field<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone()).map_err(|cause| Error::input(format!("{key:?}: {cause}")))
}

fn one_or_many<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Vec<T>> {
    Ok(if json[key].is_array() { field(json, key)?.unwrap_or_default() } else { Vec::from_iter(field(json, key)?) })
}

#[cfg(test)]
mod tests {
    use sconce_models::source::Hub;

    use super::*;
    use crate::testing::*;
    use crate::{ModelFiles, Settings};

    fn open(path: impl AsRef<std::path::Path>) -> Result<Settings> {
        Ok(ModelFiles::open(path.as_ref().to_str().unwrap(), &Hub::from_env())?.settings())
    }

    #[test]
    fn a_folder_and_a_gguf_file_sample_alike_and_give_both_end_tokens() -> Result<()> {
        let ends = tiny_tokenizer().encode("<|endoftext|><|im_end|>")?;
        for name in ["qwen3/tied", "qwen3/bf16.gguf", "qwen3/moe_q8_0.gguf"] {
            let settings = open(fixture(name))?;
            assert_eq!(settings.sampling, Sampling { temperature: 0.6, top_k: 20, top_p: 0.95, ..Sampling::default() });
            assert_eq!(settings.eos_tokens, ends);
        }
        assert_eq!(open(fixture("qwen3/llama_q8_0.gguf"))?.sampling.temperature, 0.0);
        Ok(())
    }

    #[test]
    fn end_tokens_are_gathered_from_every_file() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let mut config = json_fixture("qwen3/tied/config.json");
        config["eos_token_id"] = json!(7);
        config["num_beams"] = json!(4);
        for (name, json) in [
            ("config.json", config),
            ("generation_config.json", json!({"eos_token_id": [5], "temperature": 0.7, "stop_strings": "END"})),
            ("tokenizer.json", json_fixture("qwen3/tied/tokenizer.json")),
            ("tokenizer_config.json", json!({"eos_token": "</think>"})),
        ] {
            std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        }
        let settings = open(&folder)?;
        assert_eq!(settings.eos_tokens, [5, 7, tiny_tokenizer().token_id("</think>").unwrap()]);
        assert_eq!((settings.sampling.temperature, settings.stop_strings), (0.0, vec!["END".into()]));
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
