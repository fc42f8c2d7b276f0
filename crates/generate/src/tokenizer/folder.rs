//! Builds a folder's tokenizer as transformers does: from `tokenizer.json`, or from `vocab.json` and `merges.txt`, and
//! then with the tokens that `tokenizer_config.json` adds.

use std::collections::{BTreeMap, HashMap};

use sconce_formats::text::read_text;
use sconce_models::source::ModelSource;
use sconce_runtime::{Error, Result};
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::config::read_object;
use super::pipeline::Pipeline;
use super::{Tokenizer, TokenizerConfig, encoder_from_json};

const CONFIG: &str = "tokenizer_config.json";
/// What both classes that read `vocab.json` take for a special token unless they are told otherwise.
const END_OF_TEXT: &str = "<|endoftext|>";

impl Tokenizer {
    /// Reads a model's tokenizer, and adds to `notices` the settings of `config` that have no effect.
    pub(crate) fn from_source(
        source: &ModelSource,
        config: &TokenizerConfig,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        if config.get("split_special_tokens") == true {
            let error = Error::input("split_special_tokens = true is not supported").within(CONFIG).within(source);
            return Err(error.advise("Remove it: special tokens in a message stay text without it"));
        }
        let mut unused = Vec::new();
        let tokenizer = if source.optional_file("tokenizer.json")?.is_none() && has_vocab(source)? {
            Self::from_vocab_and_merges(source, config)?
        } else {
            Self::from_tokenizer_json(source, config, &mut unused)?
        };
        for key in ["clean_up_tokenization_spaces", "chat_control_tokens"] {
            if !matches!(config.get(key), Value::Null | Value::Bool(false)) {
                unused.push(key);
            }
        }
        notices
            .extend(unused.iter().map(|key| format!("{CONFIG} has {key} = {}, which is not applied", config.get(key))));
        Ok(tokenizer)
    }

    fn from_tokenizer_json(source: &ModelSource, config: &TokenizerConfig, unused: &mut Vec<&str>) -> Result<Self> {
        let path = source.file("tokenizer.json")?;
        let json = source.json("tokenizer.json")?;
        let mut encoder = encoder_from_json(&json).map_err(|cause| Error::reading(&path, cause))?;
        let in_config = |error: Error| error.within(CONFIG).within(source);
        add_tokens(&mut encoder, config.added_tokens().map_err(in_config)?).map_err(in_config)?;
        // The model has never seen a token that is in neither list, so it gets no id.
        let known: Vec<&str> = config.special_tokens().filter(|token| encoder.token_to_id(token).is_some()).collect();
        make_special(&mut encoder, known)?;
        let tokenizer = Self::new(encoder).map_err(|cause| Error::reading(&path, cause))?;

        // `tokenizer.json` decides these.
        let adds_prefix_space = json["pre_tokenizer"].to_string().contains(r#""add_prefix_space":true"#);
        for (key, in_effect) in [
            ("add_bos_token", !tokenizer.prefix.is_empty()),
            ("add_eos_token", !tokenizer.suffix.is_empty()),
            ("add_prefix_space", adds_prefix_space),
        ] {
            if config.get(key).as_bool().is_some_and(|stated| stated != in_effect) {
                unused.push(key);
            }
        }
        Ok(tokenizer)
    }

    fn from_vocab_and_merges(source: &ModelSource, config: &TokenizerConfig) -> Result<Self> {
        let in_vocab = |error: Error| error.within("vocab.json and merges.txt").within(source);
        let in_config = |error: Error| error.within(CONFIG).within(source);
        let mut json = pipeline(source, config)?.json(config.get("add_prefix_space") == true);
        json["model"]["vocab"] = read_object(source, "vocab.json")?.into();
        json["model"]["merges"] = read_merges(source)?.into();
        let mut encoder = encoder_from_json(&json).map_err(in_vocab)?;

        let mut added = config.added_tokens().map_err(in_config)?;
        if added.is_empty() {
            added = read_added_tokens(source)?;
        }
        add_tokens(&mut encoder, added).map_err(|error| error.within(source))?;
        let usual = Some(END_OF_TEXT).filter(|token| encoder.token_to_id(token).is_some());
        make_special(&mut encoder, config.special_tokens().chain(usual).collect())?;

        let mut tokenizer = Self::new(encoder).map_err(in_vocab)?;
        let id_to_add = |name: &str| -> Result<Vec<u32>> {
            if config.get(&format!("add_{name}")) != true {
                return Ok(Vec::new());
            }
            let id = config.token(name).and_then(|token| tokenizer.token_id(token));
            let unnamed = || Error::input(format!("add_{name} is true, and there is no {name}")).advise("Name one");
            Ok(vec![id.ok_or_else(unnamed).map_err(in_config)?])
        };
        let prefix = id_to_add("bos_token")?;
        let suffix = id_to_add("eos_token")?;
        tokenizer.prefix = prefix;
        tokenizer.suffix = suffix;
        Ok(tokenizer)
    }
}

fn has_vocab(source: &ModelSource) -> Result<bool> {
    Ok(source.optional_file("vocab.json")?.is_some())
}

/// The two files do not say how text is cut into words. The tokenizer's class does, or else the model's type.
fn pipeline(source: &ModelSource, config: &TokenizerConfig) -> Result<Pipeline> {
    let class = config.get("tokenizer_class");
    let model = read_object(source, "config.json")?;
    let is_qwen = model.get("model_type").and_then(Value::as_str).is_some_and(|name| name.starts_with("qwen"));
    match class.as_str().map(|class| class.trim_end_matches("Fast")) {
        Some("Qwen2Tokenizer") => Ok(Pipeline::Qwen2),
        Some("GPT2Tokenizer") => Ok(Pipeline::Gpt2),
        None if is_qwen => Ok(Pipeline::Qwen2),
        _ => {
            let problem = format!("tokenizer_class is {class}, which does not say how vocab.json is to be used");
            let cure = "Add the model's tokenizer.json, or set the class to Qwen2Tokenizer or GPT2Tokenizer";
            Err(Error::input(problem).within(CONFIG).within(source).advise(cure))
        }
    }
}

fn read_merges(source: &ModelSource) -> Result<Vec<Value>> {
    let path = source.file("merges.txt")?;
    let mut merges = Vec::new();
    for (number, line) in (1..).zip(read_text(&path)?.lines()) {
        if line.trim().is_empty() || number == 1 && line.starts_with("#version") {
            continue;
        }
        match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [left, right] => merges.push(json!([left, right])),
            _ => return Err(Error::reading(&path, format!("line {number} is not two tokens with a space between"))),
        }
    }
    if merges.is_empty() {
        return Err(Error::reading(&path, "it has no merges").advise("Copy it again from the model"));
    }
    Ok(merges)
}

fn read_added_tokens(source: &ModelSource) -> Result<BTreeMap<u32, AddedToken>> {
    let mut tokens = BTreeMap::new();
    for (token, id) in read_object(source, "added_tokens.json")? {
        let Some(id) = id.as_u64().and_then(|id| u32::try_from(id).ok()) else {
            return Err(Error::input(format!("added_tokens.json gives {token:?} the id {id}")).within(source));
        };
        tokens.insert(id, AddedToken::from(token, false));
    }
    Ok(tokens)
}

/// The encoder numbers new tokens in order, so an id that is not the next one cannot be honoured.
fn add_tokens(encoder: &mut tokenizers::Tokenizer, tokens: BTreeMap<u32, AddedToken>) -> Result<()> {
    encoder.add_tokens(tokens.values().cloned()).map_err(Error::input)?;
    for (id, token) in tokens {
        if let Some(actual) = encoder.token_to_id(&token.content).filter(|&actual| actual != id) {
            let problem =
                format!("the added token {:?} has the id {id}, and the vocabulary makes it {actual}", token.content);
            return Err(Error::input(problem).advise("Take all the tokenizer's files from one model"));
        }
    }
    Ok(())
}

fn make_special(encoder: &mut tokenizers::Tokenizer, spellings: Vec<&str>) -> Result<()> {
    let added: HashMap<String, AddedToken> =
        encoder.get_added_tokens_decoder().into_values().map(|token| (token.content.clone(), token)).collect();
    let special = |spelling: &str| match added.get(spelling) {
        Some(token) => token.clone().special(true),
        None => AddedToken::from(spelling, true),
    };
    encoder.add_tokens(spellings.into_iter().map(special)).map(drop).map_err(Error::input)
}
