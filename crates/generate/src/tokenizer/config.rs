//! `tokenizer_config.json`, and the older files that say the same.

use std::collections::BTreeMap;

use sconce_models::source::ModelSource;
use sconce_runtime::{Error, Result};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

/// In the order in which transformers gives new ones their ids.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What a model's folder says about its tokenizer, beside the vocabulary.
#[derive(Clone, Debug)]
pub(crate) struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    /// As in transformers, `special_tokens_map.json` counts only if the config does not list the added tokens.
    pub fn read(source: &ModelSource) -> Result<Self> {
        let mut config = read_object(source, "tokenizer_config.json")?;
        if !config.contains_key("added_tokens_decoder") {
            config.extend(read_object(source, "special_tokens_map.json")?);
        }
        Ok(Self(config))
    }

    /// The value of `key`, which is null if it is absent.
    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    /// The token that a key such as `eos_token` names.
    pub fn token(&self, key: &str) -> Option<&str> {
        spelling(self.get(key))
    }

    /// Each key that names a token, and the token. They are variables of the chat template.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_another = |key: &&str| key.ends_with("_token") && !USUAL_NAMES.contains(key);
        let keys = USUAL_NAMES.into_iter().chain(self.0.keys().map(String::as_str).filter(is_another));
        let extra = self.get("extra_special_tokens").as_object().into_iter().flatten();
        let extra = extra.filter_map(|(key, token)| Some((key.as_str(), spelling(token)?)));
        keys.filter_map(|key| Some((key, self.token(key)?))).chain(extra)
    }

    /// Every token that is named or listed as special.
    pub(super) fn special_tokens(&self) -> impl Iterator<Item = &str> {
        let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| self.get(key).as_array());
        self.named_tokens().map(|(_, token)| token).chain(lists.into_iter().flatten().flatten().filter_map(spelling))
    }

    /// The tokens of `added_tokens_decoder`, by id.
    pub(super) fn added_tokens(&self) -> Result<BTreeMap<u32, AddedToken>> {
        let mut tokens = BTreeMap::new();
        for (id, entry) in self.get("added_tokens_decoder").as_object().into_iter().flatten() {
            let (Ok(id), Some(content)) = (id.parse(), spelling(entry)) else {
                return Err(Error::input(format!("added_tokens_decoder has {id:?}: {entry}, not an id and a token")));
            };
            let special = entry["special"] == true;
            let token = AddedToken::from(content, special)
                .single_word(entry["single_word"] == true)
                .lstrip(entry["lstrip"] == true)
                .rstrip(entry["rstrip"] == true)
                .normalized(entry["normalized"].as_bool().unwrap_or(!special));
            tokens.insert(id, token);
        }
        Ok(tokens)
    }
}

/// A token is written either as a string or as an object.
fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// A JSON file that the model may lack, which must hold an object.
pub(super) fn read_object(source: &ModelSource, name: &str) -> Result<Map<String, Value>> {
    match source.optional_json(name)? {
        None => Ok(Map::new()),
        Some(Value::Object(fields)) => Ok(fields),
        Some(_) => Err(Error::input(format!("{name} must hold a JSON object")).within(source)),
    }
}
