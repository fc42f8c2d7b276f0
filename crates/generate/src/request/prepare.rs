//! Turns a request into what an engine takes.

use sconce_runtime::{Error, Result, Rng};
use serde_json::{Value, json};

use super::{Request, ToolChoice};
use crate::guide::{Calls, Shape};
use crate::reply::CALL_START;
use crate::{Chat, Grammar, Message, ModelFiles, Prompt, ReplyParser, Settings};

/// What holds where a request says nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestDefaults {
    /// How to generate.
    pub settings: Settings,
    /// A system prompt, tools and the template's switches, for conversations that have none.
    pub opening: Chat,
    /// Whether a text is continued as it is. Otherwise it is a user's message.
    pub raw: bool,
}

impl RequestDefaults {
    /// These `settings`, under the chat template.
    pub fn new(settings: Settings) -> Self {
        Self { settings, opening: Chat::new([]), raw: false }
    }

    /// The conversation that `prompt` stands for, or `None` if it is to be continued as it is.
    fn chat(&self, prompt: &Prompt) -> Result<Option<Chat>> {
        let mut chat = match prompt {
            Prompt::Tokens(_) => return Ok(None),
            Prompt::Text(_) if self.raw => return Ok(None),
            Prompt::Text(text) => Chat::new([Message::user(text)]),
            Prompt::Chat(chat) if !self.raw => chat.clone(),
            Prompt::Chat(_) => {
                let problem = r#""messages", "tools" and the template's variables need the chat template"#;
                return Err(Error::input(problem).advise("Leave out --raw"));
            }
        };
        if chat.messages.iter().all(|message| message.role() != "system") {
            chat.messages.splice(..0, self.opening.messages.clone());
        }
        if chat.tools.is_empty() {
            chat.tools.clone_from(&self.opening.tools);
        }
        chat.enable_thinking = chat.enable_thinking.or(self.opening.enable_thinking);
        chat.special_tokens = self.opening.special_tokens;
        Ok(Some(chat))
    }
}

/// A request that has been checked, tokenised and given its grammar.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// Its ids.
    pub prompt: Vec<u32>,
    /// Those of its first reply.
    pub settings: Settings,
    /// Each reply needs a clone.
    pub parser: ReplyParser,
    has_own_seed: bool,
}

impl Prepared {
    /// The random stream that it draws from as number `index` of a batch.
    pub fn stream(&self, index: usize) -> usize {
        if self.has_own_seed { 0 } else { index }
    }

    /// The settings of reply number `choice`, from 0, which differ only in their seed.
    pub fn settings_of(&self, choice: usize) -> Settings {
        let own_seed = Rng::new(self.settings.seed).named("choice").fork(choice as u64).bits();
        Settings { seed: if choice == 0 { self.settings.seed } else { own_seed }, ..self.settings.clone() }
    }
}

impl ModelFiles {
    /// Checks all of `request` that can be checked without the weights.
    pub fn prepare(&self, request: &Request, defaults: &RequestDefaults) -> Result<Prepared> {
        let mut settings = request.overrides.apply(&defaults.settings);
        let chat = defaults.chat(&request.prompt)?;
        let is_chat = chat.is_some();
        let tools = chat.as_ref().map_or(Vec::new(), |chat| chat.tools.clone());
        let prompt = match (chat, &request.prompt) {
            (Some(chat), _) => self.encode(chat)?,
            (None, Prompt::Text(text)) => self.encode_raw(text)?,
            (None, tokens) => self.encode(tokens.clone())?,
        };
        self.check(&prompt, &settings)?;

        let may_call = request.tool_choice != ToolChoice::None;
        let calls = if may_call { enforced_calls(request, &tools)? } else { None };
        if request.schema.is_some() || calls.is_some() {
            let shape = Shape { schema: request.schema.clone(), calls, follows_reasoning: is_chat };
            settings.grammar = Some(Grammar::new(self.tokenizer(), shape)?);
        }
        if let Some(start) = self.tokenizer().token_id(CALL_START).filter(|_| !may_call && !tools.is_empty()) {
            settings.sampling.logit_bias.insert(start, -100.0);
        }
        let parser = match is_chat {
            true => ReplyParser::new(self.tokenizer(), &prompt, if may_call { &tools } else { &[] }),
            false => ReplyParser::verbatim(),
        };
        Ok(Prepared { prompt, settings, parser, has_own_seed: request.overrides.seed.is_some() })
    }
}

/// The calls that a grammar must allow, or `None` if the model may write any.
fn enforced_calls(request: &Request, tools: &[Value]) -> Result<Option<Calls>> {
    let mut functions: Vec<&Value> = tools.iter().map(|tool| tool.get("function").unwrap_or(tool)).collect();
    let are_required = request.tool_choice != ToolChoice::Auto;
    if let ToolChoice::Function(name) = &request.tool_choice {
        functions.retain(|function| function["name"] == *name);
        if functions.is_empty() {
            return Err(Error::input(format!(r#""tool_choice" names {name:?}, which is not among the "tools""#)));
        }
    }
    if functions.is_empty() && are_required {
        return Err(Error::input(r#""tool_choice" requires a call, and there are no "tools""#));
    }
    let is_strict = |function: &Value| are_required || function["strict"] == true;
    let is_limited = !request.parallel_tool_calls || request.schema.is_some();
    if functions.is_empty() || !(is_limited || functions.iter().any(|function| is_strict(function))) {
        return Ok(None);
    }
    let signature = |function: &Value| {
        let name = function["name"].as_str().ok_or_else(|| Error::input(r#"each of "tools" needs a "name""#))?;
        let mut arguments = match &function["parameters"] {
            _ if !is_strict(function) => json!({}),
            Value::Null => json!({ "additionalProperties": false }),
            parameters => parameters.clone(),
        };
        let no_object = || Error::input(format!(r#"the "parameters" of {name:?} must be the schema of an object"#));
        if *arguments.as_object_mut().ok_or_else(no_object)?.entry("type").or_insert("object".into()) != "object" {
            return Err(no_object());
        }
        Ok((name.to_owned(), arguments))
    };
    let functions = functions.into_iter().map(signature).collect::<Result<_>>()?;
    let may_be_several = request.parallel_tool_calls && !matches!(request.tool_choice, ToolChoice::Function(_));
    Ok(Some(Calls { functions, are_required, may_be_several }))
}
