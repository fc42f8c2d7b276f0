//! Rebuilds a `tokenizer.json` from GGUF metadata, which holds the vocabulary but only names the pre-tokenizer.

use sconce_runtime::gguf::{Gguf, Value};
use sconce_runtime::{Error, Result};
use serde_json::{Map, json};

use super::Tokenizer;
use super::pipeline::Pipeline;

// Values of `tokenizer.ggml.token_type`.
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

impl Tokenizer {
    /// Builds a GGUF file's own tokenizer, whose pre-tokenizer must be `qwen2` or `smollm`.
    pub(crate) fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let mut json = pipeline(gguf)?.json(false);
        let tokens = gguf.required("tokenizer.ggml.tokens", |tokens| tokens.list(Value::string))?;
        let one_per_token = |types: Value| types.list(Value::integer::<u8>).filter(|types| types.len() == tokens.len());
        let types = gguf.required("tokenizer.ggml.token_type", one_per_token)?;
        let (mut vocab, mut added) = (Map::new(), Vec::new());
        for (id, (token, kind)) in tokens.into_iter().zip(types).enumerate().filter(|(_, (_, kind))| *kind != UNUSED) {
            vocab.insert(token.to_owned(), id.into());
            if matches!(kind, CONTROL | USER_DEFINED) {
                added.push(json!({
                    "id": id, "content": token, "special": kind == CONTROL,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            }
        }
        json["added_tokens"] = added.into();
        json["model"]["vocab"] = vocab.into();
        json["model"]["merges"] = gguf.required("tokenizer.ggml.merges", |merges| merges.list(Value::string))?.into();

        let mut tokenizer = Self::from_json(&json).map_err(|cause| Error::reading(gguf.path(), cause))?;
        for (name, ids) in [("bos", &mut tokenizer.prefix), ("eos", &mut tokenizer.suffix)] {
            if gguf.optional(&format!("tokenizer.ggml.add_{name}_token"), Value::bool)? == Some(true) {
                ids.push(gguf.required(&format!("tokenizer.ggml.{name}_token_id"), Value::integer)?);
            }
        }
        Ok(tokenizer)
    }
}

fn pipeline(gguf: &Gguf) -> Result<Pipeline> {
    let unsupported = |key: &str, value: &str| {
        Error::reading(gguf.path(), format!("tokenizer.ggml.{key} = {value} is not supported"))
            .advise("Use a model with a gpt2 tokenizer and the qwen2 or smollm pre-tokenizer")
    };
    let model = gguf.required("tokenizer.ggml.model", Value::string)?;
    if model != "gpt2" {
        return Err(unsupported("model", model));
    }
    match gguf.required("tokenizer.ggml.pre", Value::string)? {
        "qwen2" => Ok(Pipeline::Qwen2),
        "smollm" => Ok(Pipeline::SmolLm),
        other => Err(unsupported("pre", other)),
    }
}
