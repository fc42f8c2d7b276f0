//! Finds a model's Jinja template, and renders it with the variables that transformers gives it.

use std::collections::{BTreeMap, HashSet};

use chrono::NaiveDateTime;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use sconce_formats::text::read_text;
use sconce_models::source::ModelSource;
use sconce_runtime::gguf::{self, Gguf};
use sconce_runtime::{Error, Result};
use serde_json::{Map, Value, json};

use super::source::Source;
use super::{Chat, jinja};
use crate::tokenizer::TokenizerConfig;

/// The most text in a conversation. A context of a million tokens holds about a quarter of it.
const MAX_CHAT_BYTES: usize = 16 << 20;
const MAX_PROMPT_BYTES: usize = 2 * MAX_CHAT_BYTES;

const DEFAULT: &str = "default";
/// Some models have a second template under this name, for chats with tools.
const TOOL_USE: &str = "tool_use";

/// Each special token's variable, and its name in GGUF metadata.
const SPECIAL_TOKENS: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

/// A compiled chat template.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    names: HashSet<String>,
}

impl ChatTemplate {
    /// Compiles Jinja source that uses no special-token variables.
    pub fn new(source: &str) -> Result<Self> {
        Self::compile(source, None, Map::new())
    }

    /// A model's `chat_template.jinja`, or else the template in its `tokenizer_config.json`. A base model has none.
    pub(crate) fn from_source(source: &ModelSource, config: &TokenizerConfig) -> Result<Option<Self>> {
        let in_config = config.get("chat_template");
        let read = |name: &str| source.optional_file(name)?.map(|path| read_text(&path)).transpose();
        let listed = |name: &str| {
            let entry = in_config.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(str::to_owned)
        };
        let (default, tool_use) = match (read("chat_template.jinja")?, in_config) {
            (Some(default), _) => (Some(default), read("additional_chat_templates/tool_use.jinja")?),
            (None, Value::Null) => return Ok(None),
            (None, Value::String(default)) => (Some(default.clone()), None),
            (None, _) => (listed(DEFAULT), listed(TOOL_USE)),
        };
        let no_default = || Error::input("tokenizer_config.json has no default chat_template").within(source);
        let special_tokens = config.named_tokens().map(|(name, token)| (name.into(), token.into())).collect();
        let template = Self::compile(&default.ok_or_else(no_default)?, tool_use.as_deref(), special_tokens);
        template.map(Some).map_err(|error| error.within(source))
    }

    /// A GGUF file's template, if it has one.
    pub(crate) fn from_gguf(file: &Gguf) -> Result<Option<Self>> {
        let Some(default) = file.optional("tokenizer.chat_template", gguf::Value::string)? else { return Ok(None) };
        let tool_use = file.optional("tokenizer.chat_template.tool_use", gguf::Value::string)?;
        let tokens = file.required("tokenizer.ggml.tokens", |tokens| tokens.list(gguf::Value::string))?;
        let mut special_tokens = Map::new();
        for (variable, name) in SPECIAL_TOKENS {
            let id = file.optional(&format!("tokenizer.ggml.{name}_token_id"), gguf::Value::integer::<usize>)?;
            special_tokens.extend(id.and_then(|id| tokens.get(id)).map(|&token| (variable.into(), token.into())));
        }
        Self::compile(default, tool_use, special_tokens).map(Some).map_err(|error| error.within(file.path().display()))
    }

    fn compile(default: &str, tool_use: Option<&str>, special_tokens: Map<String, Value>) -> Result<Self> {
        let invalid = |cause| Error::input(format!("the chat template is not valid: {cause}"));
        let mut environment = jinja::environment().map_err(invalid)?;
        let mut names = HashSet::new();
        for (name, source) in [(DEFAULT, default)].into_iter().chain(tool_use.map(|source| (TOOL_USE, source))) {
            let source = Source::new(source)?;
            environment.add_template_owned(name, source.text).map_err(invalid)?;
            names.extend(source.names);
        }
        Ok(Self { environment, special_tokens, names })
    }

    /// The prompt for `chat`, as text.
    ///
    /// [`ModelFiles::encode`](crate::ModelFiles::encode) gives its tokens. Passing this text to
    /// [`Tokenizer::encode_verbatim`](crate::Tokenizer::encode_verbatim) instead lets a message forge a turn, whatever
    /// [`Chat::special_tokens`] says.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_at(chat, chrono::Local::now().naive_local())
    }

    /// Takes the time, so that two renderings can be compared.
    pub(super) fn render_at(&self, chat: &Chat, now: NaiveDateTime) -> Result<String> {
        if chat.messages.is_empty() {
            return Err(Error::input("the conversation has no messages"));
        }
        if chat.values().map(text_bytes).sum::<usize>() > MAX_CHAT_BYTES {
            let problem = format!("the prompt has over {} MiB of text, too long for any context", MAX_CHAT_BYTES >> 20);
            return Err(Error::input(problem).advise("Shorten it"));
        }
        let has_tool_template = self.environment.get_template(TOOL_USE).is_ok();
        let name = if has_tool_template && !chat.tools.is_empty() { TOOL_USE } else { DEFAULT };
        let variables = self.variables(chat, now)?;
        let rendered = self.environment.get_template(name).and_then(|template| template.render(variables));
        let problem = match rendered {
            Ok(prompt) if prompt.len() <= MAX_PROMPT_BYTES => return Ok(prompt),
            Ok(_) => format!("it writes more than the limit of {} MiB", MAX_PROMPT_BYTES >> 20),
            Err(cause) if cause.kind() == ErrorKind::OutOfFuel => format!(
                "it needs more than the limit of {} steps or {} MB. Shorten the conversation, or repair the template",
                jinja::FUEL,
                jinja::FUEL * 64 / 1_000_000
            ),
            Err(cause) => cause.to_string(),
        };
        Err(Error::input(format!("the chat template cannot render this conversation: {problem}")))
    }

    fn variables(&self, chat: &Chat, now: NaiveDateTime) -> Result<minijinja::Value> {
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(chat.template_kwargs.clone());
        let tools = Some(&chat.tools).filter(|tools| !tools.is_empty());
        let mut fields = vec![
            ("messages", json!(chat.messages)),
            ("tools", json!(tools)),
            ("add_generation_prompt", chat.add_generation_prompt.into()),
        ];
        fields.extend(chat.enable_thinking.map(|enabled| ("enable_thinking", enabled.into())));
        for (name, value) in fields {
            if variables.insert(name.into(), value).is_some() {
                let error = Error::input(format!("the template's variable {name:?} is set by the conversation"));
                return Err(error.advise("Give it beside the messages"));
            }
        }
        let mut context = BTreeMap::new();
        let strftime_now = minijinja::Value::from_function(move |format: &str| jinja::strftime(now, format));
        context.insert("strftime_now".to_owned(), strftime_now);
        context.extend(variables.into_iter().map(|(name, value)| (name, Serde(value).into())));
        Ok(context.into())
    }

    /// Whether the template reads `variable`. One that does not read `tools` or `enable_thinking` ignores them.
    pub fn reads(&self, variable: &str) -> bool {
        self.names.contains(variable)
    }
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, field)| key.len() + text_bytes(field)).sum(),
        _ => 1,
    }
}
