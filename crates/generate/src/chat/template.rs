//! Finds a model's Jinja template, and renders it with the settings, filters and variables that transformers uses.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use sconce_models::source::{ModelSource, read_text};
use sconce_runtime::gguf::{self, Gguf};
use sconce_runtime::{Error, Result};
use serde_json::{Map, Value, json};

use super::Chat;
use super::tojson::tojson;
use crate::defaults::special_token;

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
}

impl ChatTemplate {
    /// Compiles Jinja source that uses no special-token variables.
    pub fn new(source: &str) -> Result<Self> {
        Self::compile(source, None, Map::new())
    }

    /// A model's `chat_template.jinja`, or else the template in its `tokenizer_config.json`. A base model has none.
    pub(crate) fn from_source(source: &ModelSource) -> Result<Option<Self>> {
        let config = source.optional_json("tokenizer_config.json")?.unwrap_or_default();
        let read = |name: &str| source.optional_file(name)?.map(|path| read_text(&path)).transpose();
        let listed = |name: &str| {
            let entry = config["chat_template"].as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(str::to_owned)
        };
        let (default, tool_use) = match (read("chat_template.jinja")?, &config["chat_template"]) {
            (Some(default), _) => (Some(default), read("additional_chat_templates/tool_use.jinja")?),
            (None, Value::Null) => return Ok(None),
            (None, Value::String(default)) => (Some(default.clone()), None),
            (None, _) => (listed(DEFAULT), listed(TOOL_USE)),
        };
        let no_default = || Error::input("tokenizer_config.json has no default chat_template").within(source);
        let variable = |(name, _): (&str, &str)| Some((name.into(), special_token(&config, name)?.into()));
        let special_tokens = SPECIAL_TOKENS.into_iter().filter_map(variable).collect();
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
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        for (name, source) in [(DEFAULT, default)].into_iter().chain(tool_use.map(|source| (TOOL_USE, source))) {
            environment.add_template_owned(name, plain_jinja(source)).map_err(invalid)?;
        }
        Ok(Self { environment, special_tokens })
    }

    /// The prompt for `chat`. Tokenize it with [`Tokenizer::encode_verbatim`](crate::Tokenizer::encode_verbatim).
    pub fn render(&self, chat: &Chat) -> Result<String> {
        if chat.messages.is_empty() {
            return Err(Error::input("the conversation has no messages"));
        }
        let tools = Some(&chat.tools).filter(|tools| !tools.is_empty());
        let mut variables = self.special_tokens.clone();
        variables.extend(chat.enable_thinking.map(|enabled| ("enable_thinking".into(), enabled.into())));
        variables.extend([
            ("messages".into(), json!(chat.messages)),
            ("tools".into(), json!(tools)),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), chat.add_generation_prompt.into()),
        ]);
        let name = if tools.is_some() && self.environment.get_template(TOOL_USE).is_ok() { TOOL_USE } else { DEFAULT };
        let rendered = self.environment.get_template(name).and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|cause| Error::input(format!("the chat template cannot render this conversation: {cause}")))
    }

    /// Whether the template reads `variable`. One that does not read `tools` or `enable_thinking` ignores them.
    pub fn reads(&self, variable: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.undeclared_variables(false).contains(variable))
    }
}

/// Python's Jinja reads every line ending as `\n`, and transformers adds a `generation` block that only marks text.
fn plain_jinja(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some(tag @ "generation") => piece.replacen(tag, "with", 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endwith", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
