//! A model with its tokenizer, template and defaults.
//!
//! Opening and loading are separate, so that a bad prompt is refused before any weight is read.

use std::path::PathBuf;

use sconce_models::qwen3::{Adapter, Checkpoint, Quantisation, Qwen3, Qwen3Config};
use sconce_models::source::{Hub, ModelSource, find_gguf};
use sconce_runtime::gguf::Gguf;
use sconce_runtime::{Error, ErrorKind, Result, Runtime};

use crate::settings::check_prompt;
use crate::tokenizer::TokenizerConfig;
use crate::{Chat, ChatTemplate, GenerationDefaults, Message, Prompt, Settings, TextStream, Tokenizer};

/// The model to use when none is named.
pub const DEFAULT_MODEL: &str = "Qwen/Qwen3-4B-Instruct-2507";

/// Everything of a model but its weights, which are not read yet. Only a GGUF file's have been downloaded.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    origin: Origin,
    config: Qwen3Config,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    defaults: GenerationDefaults,
    adapter: Option<Adapter>,
    notices: Vec<String>,
}

#[derive(Clone, Debug)]
enum Origin {
    Folder(ModelSource),
    Gguf(PathBuf),
    /// Random weights, from this seed.
    Random(u64),
}

impl ModelFiles {
    /// Opens a Hub id, a folder or a GGUF file. A GGUF on the Hub is `owner/name:Q4_K_M` or `owner/name/file.gguf`.
    pub fn open(name: &str, hub: &Hub) -> Result<Self> {
        let files = match find_gguf(name, hub)? {
            Some(path) => Self::from_gguf(&Gguf::open(path)?)?,
            None => {
                let source = ModelSource::resolve(name, hub)?;
                match Self::from_source(source.clone()) {
                    // Only now, since listing a repository costs a request.
                    Err(error) if error.kind() == ErrorKind::Input => {
                        Self::from_gguf(&Gguf::open(source.lone_gguf()?.ok_or(error)?)?)?
                    }
                    files => files?,
                }
            }
        };
        let (tokens, embeddings) = (files.tokenizer.vocab_size(), files.config.vocab_size);
        if tokens > embeddings {
            let error =
                Error::input(format!("{name} has {tokens} tokens in its tokenizer and a vocab_size of {embeddings}"));
            return Err(error.advise("Use the tokenizer that the model was trained with"));
        }
        Ok(files)
    }

    /// A model of that shape for benchmarks, with random weights, made-up words and no end token.
    #[doc(hidden)]
    pub fn random(config: Qwen3Config, seed: u64) -> Result<Self> {
        let tokenizer = Tokenizer::made_up(config.vocab_size)?;
        let defaults = GenerationDefaults::default();
        Ok(Self {
            origin: Origin::Random(seed),
            config,
            tokenizer,
            template: None,
            defaults,
            notices: Vec::new(),
            adapter: None,
        })
    }

    /// The same model under the PEFT LoRA adapter in the folder or Hub repository `name`.
    pub fn with_adapter(self, name: &str, hub: &Hub) -> Result<Self> {
        Ok(Self { adapter: Some(Adapter::from_source(&ModelSource::resolve(name, hub)?)?), ..self })
    }

    fn from_gguf(file: &Gguf) -> Result<Self> {
        let mut notices = Vec::new();
        let config = Qwen3Config::from_gguf(file)?;
        let tokenizer = Tokenizer::from_gguf(file)?;
        let template = ChatTemplate::from_gguf(file)?;
        let defaults = GenerationDefaults::from_gguf(file, &tokenizer, &mut notices)?;
        Ok(Self {
            origin: Origin::Gguf(file.path().into()),
            config,
            tokenizer,
            template,
            defaults,
            adapter: None,
            notices,
        })
    }

    fn from_source(source: ModelSource) -> Result<Self> {
        let mut notices = Vec::new();
        let config = Qwen3Config::from_source(&source)?;
        let tokenizer_config = TokenizerConfig::read(&source)?;
        let tokenizer = Tokenizer::from_source(&source, &tokenizer_config, &mut notices)?;
        let template = ChatTemplate::from_source(&source, &tokenizer_config)?;
        let eos_token = tokenizer_config.token("eos_token").and_then(|token| tokenizer.token_id(token));
        let defaults = GenerationDefaults::from_source(&source, &mut notices)?.ending_also_at(eos_token);
        Ok(Self { origin: Origin::Folder(source), config, tokenizer, template, defaults, adapter: None, notices })
    }

    /// Whether `name` is a language model that [`Self::open`] is meant for, rather than some other kind of model.
    #[doc(hidden)]
    pub fn recognises(name: &str, hub: &Hub) -> bool {
        let is_language_model = |source: ModelSource| match source.json("config.json") {
            Ok(config) => config.get("vocab_size").is_some(),
            Err(_) => !matches!(source.lone_gguf(), Ok(None)),
        };
        !matches!(find_gguf(name, hub), Ok(None)) || ModelSource::resolve(name, hub).is_ok_and(is_language_model)
    }

    /// The model's shape.
    pub fn config(&self) -> &Qwen3Config {
        &self.config
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The model's chat template. A base model has none.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// A sentence for each setting in the model's files that is read and has no effect.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The model's own way to generate.
    pub fn settings(&self) -> Settings {
        let GenerationDefaults { sampling, eos_tokens, stop_strings, max_new_tokens, max_length } =
            self.defaults.clone();
        let usual = Settings::default();
        let max_tokens = max_new_tokens.or(max_length).unwrap_or(usual.max_tokens);
        Settings { sampling, eos_tokens, stop_strings, max_tokens, max_length, ..usual }
    }

    /// Refuses what [`LanguageModel::generate`] would refuse of `settings` for `prompt`, before any weight is read.
    pub fn check(&self, prompt: &[u32], settings: &Settings) -> Result<()> {
        settings.validate_for(&self.config)?;
        settings.limit(prompt.len())?;
        TextStream::new(&self.tokenizer, &settings.stop_strings).map(drop)
    }

    /// The tokens of `prompt` under the chat template. A text is one message from the user.
    ///
    /// Special tokens that the prompt spells stay text, unless [`Chat::special_tokens`] is set. A part of a conversation
    /// that the template would leave out is refused.
    pub fn encode(&self, prompt: impl Into<Prompt>) -> Result<Vec<u32>> {
        let chat = match prompt.into() {
            Prompt::Text(text) => Chat::new([Message::user(text)]),
            Prompt::Chat(chat) => chat,
            Prompt::Tokens(tokens) => return self.checked(tokens),
        };
        if chat.messages.last().is_some_and(|last| last.role() == "user" && last.content().is_empty()) {
            return Err(Error::input("the prompt is empty"));
        }
        let untemplated = || Error::input("the model has no chat template").advise("Give it raw text to continue");
        let template = self.template().ok_or_else(untemplated)?;
        let (text, barriers) = template.render_quoted(&chat, self.tokenizer.special_tokens())?;
        let tokens = self.tokenizer.encode_quoted(&text, &barriers, self.config.max_position_embeddings)?;
        template.refuse_unread(&chat)?;
        self.checked(tokens)
    }

    /// The tokens of a text to be continued as it is. Special tokens that it spells are read as tokens.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let context = self.config.max_position_embeddings;
        self.checked(if text.is_empty() { Vec::new() } else { self.tokenizer.encode_within(text, context)? })
    }

    fn checked(&self, tokens: Vec<u32>) -> Result<Vec<u32>> {
        check_prompt(&self.config, &tokens).map(|()| tokens)
    }

    /// Puts the weights on the runtime's device, downloading them if need be.
    pub fn load(&self, runtime: &Runtime, quantisation: Option<Quantisation>) -> Result<LanguageModel> {
        let mut checkpoint = match &self.origin {
            Origin::Folder(source) => Checkpoint::from_source(source)?,
            Origin::Gguf(path) => Checkpoint::from_gguf(path)?,
            Origin::Random(seed) => Checkpoint::random(self.config.clone(), *seed),
        };
        if let Some(adapter) = &self.adapter {
            checkpoint = checkpoint.with_adapter(adapter.clone());
        }
        Ok(LanguageModel { network: Qwen3::load(runtime, &checkpoint, quantisation)?, files: self.clone() })
    }
}

/// A loaded model. It holds no state, so threads can share it, and their passes take turns.
#[derive(Debug)]
pub struct LanguageModel {
    files: ModelFiles,
    network: Qwen3,
}

impl LanguageModel {
    /// Its tokenizer, template and defaults.
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// The network, for those who want its logits.
    pub fn network(&self) -> &Qwen3 {
        &self.network
    }
}
