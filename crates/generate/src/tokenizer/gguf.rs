//! Rebuilds a `tokenizer.json` from GGUF metadata, which holds the vocabulary but only names the pre-tokenizer.

use sconce_runtime::gguf::{Gguf, Value};
use sconce_runtime::{Error, Result};
use serde_json::{Map, json};

use super::Tokenizer;

const QWEN2_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

// Values of `tokenizer.ggml.token_type`.
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

impl Tokenizer {
    /// Builds a GGUF file's own tokenizer, whose pre-tokenizer must be `qwen2` or `smollm`.
    pub(crate) fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let mut json = pipeline(gguf)?;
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

        let adds_bos = gguf.optional("tokenizer.ggml.add_bos_token", Value::bool)? == Some(true);
        let bos = adds_bos.then(|| gguf.required("tokenizer.ggml.bos_token_id", Value::integer)).transpose()?;
        Ok(Self { bos, ..Self::from_json(&json).map_err(|cause| Error::reading(gguf.path(), cause))? })
    }
}

/// Everything but the vocabulary.
fn pipeline(gguf: &Gguf) -> Result<serde_json::Value> {
    let unsupported = |key: &str, value: &str| {
        Error::reading(gguf.path(), format!("tokenizer.ggml.{key} = {value} is not supported"))
            .advise("Use a model with a gpt2 tokenizer and the qwen2 or smollm pre-tokenizer")
    };
    let model = gguf.required("tokenizer.ggml.model", Value::string)?;
    if model != "gpt2" {
        return Err(unsupported("model", model));
    }
    let (normalizer, first_split, split_as_gpt2) = match gguf.required("tokenizer.ggml.pre", Value::string)? {
        "qwen2" => {
            let split =
                json!({"type": "Split", "pattern": {"Regex": QWEN2_SPLIT}, "behavior": "Isolated", "invert": false});
            (json!({"type": "NFC"}), split, false)
        }
        "smollm" => (json!(null), json!({"type": "Digits", "individual_digits": true}), true),
        other => return Err(unsupported("pre", other)),
    };
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": split_as_gpt2});
    Ok(json!({
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [first_split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE"},
    }))
}
