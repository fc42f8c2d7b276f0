//! Byte-level BPE tokenizers.
//!
//! The `tokenizers` crate encodes. Decoding is done here, token by token into bytes, because only bytes tell an
//! unfinished character from a real U+FFFD.

mod config;
mod encode;
mod folder;
mod gguf;
mod pipeline;
mod special;
mod spellings;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use sconce_formats::text::read_text;
use sconce_runtime::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, Encoding, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

pub(crate) use self::config::TokenizerConfig;
pub(crate) use self::special::SpecialTokens;
use self::spellings::{Spellings, byte_spelled_by};
use crate::guide::Compiler;

const MAX_ID: u32 = 1 << 24;

/// Turns text into token ids and back. Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    shared: Arc<Vocabulary>,
    /// What goes before and after a plain text, such as a BOS token.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
}

struct Vocabulary {
    encoder: tokenizers::Tokenizer,
    added: HashMap<u32, AddedToken>,
    special: SpecialTokens,
    /// The encoder's added tokens, set to pass over the special ones.
    without_special: AddedVocabulary,
    ids: TokenIds,
    /// A control token has none.
    spellings: Spellings,
    /// No token stands for more bytes of normalised text.
    longest_token: usize,
    /// Made for the first grammar.
    compiler: OnceLock<Result<Compiler>>,
}

/// The ids that have a token: all below `end` but for `gaps`.
#[derive(Clone, Debug)]
pub(crate) struct TokenIds {
    pub end: usize,
    pub gaps: Vec<u32>,
}

impl TokenIds {
    pub fn has(&self, id: u32) -> bool {
        (id as usize) < self.end && self.gaps.binary_search(&id).is_err()
    }
}

impl Tokenizer {
    /// Reads a `tokenizer.json`. Its truncation and padding are turned off.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = serde_json::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))?;
        Self::from_json(&json).map_err(|cause| Error::reading(path, cause))
    }

    /// One that has the 256 bytes, and then numbered words that no text encodes to.
    pub(crate) fn made_up(size: usize) -> Result<Self> {
        let bytes = ('\0'..'\u{200}').filter(|letter| byte_spelled_by(*letter).is_some()).map(String::from);
        let words = bytes.chain((0..).map(|number| format!("w{number}"))).zip(0..size as u32);
        let model =
            BPE::builder().vocab_and_merges(Vocab::from_iter(words), Vec::new()).build().map_err(Error::failed)?;
        let mut encoder = tokenizers::Tokenizer::new(model);
        encoder.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
        Self::new(encoder)
    }

    pub(crate) fn from_json(json: &Value) -> Result<Self> {
        Self::new(encoder_from_json(json)?)
    }

    fn new(encoder: tokenizers::Tokenizer) -> Result<Self> {
        let added: HashMap<_, _> = encoder.get_added_tokens_decoder().into_iter().collect();
        let vocab = encoder.get_vocab(false);
        let added_lengths = added.values().map(|token| token.content.len());
        let longest_token = vocab.keys().map(|token| token.chars().count()).chain(added_lengths).max().unwrap_or(0);
        let used: BTreeSet<u32> = vocab.values().copied().chain(added.keys().copied()).collect();
        let Some(&last) = used.last().filter(|&&last| last < MAX_ID) else {
            return Err(Error::input(format!("the vocabulary is empty, or has ids of {MAX_ID} or more")));
        };
        let gaps = (0..last).filter(|id| !used.contains(id)).collect();
        let ids = TokenIds { end: last as usize + 1, gaps };
        let mut spellings = Spellings::new(ids.end);
        for (token, id) in &vocab {
            spellings.set_spelled(*id, token);
        }
        for (id, token) in &added {
            spellings.set(*id, if token.special { "" } else { &token.content }.bytes());
        }
        let special = SpecialTokens::new(&added)?;
        let mut without_special = encoder.get_added_vocabulary().clone();
        without_special.set_encode_special_tokens(true);
        let (prefix, suffix) = around_a_text(&encoder)?;
        let compiler = OnceLock::new();
        let shared =
            Arc::new(Vocabulary { encoder, added, special, without_special, ids, spellings, longest_token, compiler });
        Ok(Self { shared, prefix, suffix })
    }

    /// The text of `ids`, without control tokens such as `<|im_end|>` and without ids that have no token.
    /// Bytes that form no character become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut bytes = Vec::new();
        ids.iter().for_each(|&id| self.append_bytes(id, &mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The bytes that one token stands for, which may be part of a character. A control token gives its spelling.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        match self.shared.added.get(&id) {
            Some(added) => bytes.extend(added.content.bytes()),
            None => self.append_bytes(id, &mut bytes),
        }
        bytes
    }

    /// The id of a token as the vocabulary spells it, such as `</think>`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.shared.encoder.token_to_id(token)
    }

    /// One more than the highest id. A model needs at least this many embeddings.
    pub fn vocab_size(&self) -> usize {
        self.shared.ids.end
    }

    pub(crate) fn ids(&self) -> &TokenIds {
        &self.shared.ids
    }

    pub(crate) fn compiler(&self) -> Result<&Compiler> {
        self.shared.compiler.get_or_init(|| Compiler::new(self)).as_ref().map_err(Error::clone)
    }

    pub(crate) fn special_tokens(&self) -> &SpecialTokens {
        &self.shared.special
    }

    pub(crate) fn append_bytes(&self, id: u32, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(self.shared.spellings.of(id));
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

fn encoder_from_json(json: &Value) -> Result<tokenizers::Tokenizer> {
    check_byte_level_bpe(json)?;
    // Naming the model's type spares two copies of the vocabulary, which are 100 MB for Qwen3.
    type Bpe = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    let mut encoder = tokenizers::Tokenizer::from(Bpe::deserialize(json).map_err(Error::input)?);
    encoder.with_padding(None).with_truncation(None).map_err(Error::input)?;
    Ok(encoder)
}

/// The ids that the encoder's post-processor puts before and after a text.
fn around_a_text(encoder: &tokenizers::Tokenizer) -> Result<(Vec<u32>, Vec<u32>)> {
    let text = Encoding::from_tokens(vec![tokenizers::Token::new(MAX_ID, "a".into(), (0, 1))], 0);
    let processed = encoder.post_process(text, None, true).map_err(Error::input)?;
    match processed.get_ids().split(|&id| id == MAX_ID).collect::<Vec<_>>()[..] {
        [prefix, suffix] => Ok((prefix.to_vec(), suffix.to_vec())),
        _ => Err(Error::input("the post_processor must have the text exactly once")),
    }
}

/// Also checks the merges, because `tokenizers` panics on one that is longer than every token.
fn check_byte_level_bpe(json: &Value) -> Result<()> {
    let model = &json["model"];
    let has_affix = |key: &str| model[key].as_str().is_some_and(|affix| !affix.is_empty());
    let is_plain = !has_affix("continuing_subword_prefix") && !has_affix("end_of_word_suffix");
    let Some(merges) = model["merges"].as_array().filter(|_| is_plain && json["decoder"]["type"] == "ByteLevel") else {
        let found = format!("its model is {} and its decoder {}", model["type"], json["decoder"]["type"]);
        return Err(Error::input(format!("only plain byte-level BPE tokenizers are supported, and {found}")));
    };
    let merged = |merge: &Value| match merge {
        Value::String(pair) if pair.starts_with("#version") => None,
        Value::String(pair) => Some(pair.replacen(' ', "", 1)),
        _ => Some([merge[0].as_str()?, merge[1].as_str()?].concat()),
    };
    match merges.iter().filter_map(merged).find(|token| model["vocab"].get(token).is_none()) {
        Some(token) => Err(Error::input(format!("a merge makes {token:?}, which is not in the vocabulary"))),
        None => Ok(()),
    }
}
