//! The keys of an OpenAI request, with those that vLLM adds. Each is honoured or refused by name.

use std::collections::BTreeMap;

use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{FORMAT, Request, ToolChoice};
use crate::{Chat, Message, Overrides, Prompt};

/// The most replies to one prompt, as in OpenAI's API.
const MAX_CHOICES: usize = 128;

/// The keys that have not been read yet.
pub(super) struct Keys(Map<String, Value>);

impl Keys {
    /// A key that is null says nothing: tables write one for each empty cell.
    pub fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    /// Also returns the keys that mean nothing here.
    pub fn into_request(mut self) -> Result<(Request, Vec<String>)> {
        let echo = self.take("echo")?.unwrap_or(false);
        let request = Request {
            prompt: self.take_prompt()?,
            overrides: self.take_overrides(echo)?,
            n: self.take_integer("n")?.unwrap_or(1),
            schema: self.take_schema()?,
            tool_choice: self.take_tool_choice()?,
            parallel_tool_calls: self.take("parallel_tool_calls")?.unwrap_or(true),
            echo,
            id: self.take("id")?,
            metadata: self.take("metadata")?,
        };
        if !(1..=MAX_CHOICES).contains(&request.n) {
            return Err(Error::input(format!(r#""n" is {}, and must be from 1 to {MAX_CHOICES}"#, request.n)));
        }
        // Clients write these out. Each asks for what happens anyway.
        let usual = [
            ("stream", json!(false)),
            ("best_of", json!(request.n)),
            ("store", json!(false)),
            ("min_tokens", json!(0)),
            ("modalities", json!(["text"])),
            ("service_tier", json!("auto")),
            ("skip_special_tokens", json!(true)),
        ];
        self.0.retain(|key, value| !usual.iter().any(|(known, usual)| key == known && value == usual));
        Ok((request, self.0.into_iter().map(|(key, _)| key).collect()))
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).map(serde_json::from_value).transpose();
        value.map_err(|cause| Error::input(format!("{key:?}: {cause}")))
    }

    /// pandas writes the integers of a column that has gaps as `8.0`.
    fn take_integer<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        if let Some(value) = self.0.get_mut(key).filter(|value| value.is_f64())
            && let Some(number) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15)
        {
            *value = (number as i64).into();
        }
        self.take(key)
    }

    fn take_prompt(&mut self) -> Result<Prompt> {
        if self.0.get("prompt").is_some_and(Value::is_array) && !self.0.contains_key("messages") {
            return Ok(Prompt::Tokens(self.take("prompt")?.unwrap_or_default()));
        }
        let text: Option<String> = self.take("prompt")?;
        let messages: Option<Vec<Message>> = self.take("messages")?;
        let mut chat = self.take_framing()?;
        chat.messages = match (text, messages) {
            (None, None) => return Err(Error::input(r#"no "prompt" or "messages""#).advise(FORMAT)),
            (Some(_), Some(_)) => return Err(Error::input(r#"a request cannot have both "prompt" and "messages""#)),
            (Some(text), None) if text.is_empty() => return Err(Error::input("the prompt is empty")),
            (Some(text), None) if chat == Chat::new([]) => return Ok(Prompt::Text(text)),
            (Some(text), None) => vec![Message::user(text)],
            (None, Some(messages)) if messages.is_empty() => return Err(Error::input(r#""messages" is empty"#)),
            (None, Some(messages)) => messages,
        };
        Ok(Prompt::Chat(chat))
    }

    /// A conversation with everything but its messages.
    fn take_framing(&mut self) -> Result<Chat> {
        let mut kwargs = Self::new(self.take("chat_template_kwargs")?.unwrap_or_default());
        for key in ["tools", "documents", "enable_thinking", "add_generation_prompt"] {
            if let Some(value) = self.0.shift_remove(key)
                && kwargs.0.insert(key.into(), value.clone()).is_some_and(|other| other != value)
            {
                let error = Error::input(format!(r#"{key:?} has another value in "chat_template_kwargs""#));
                return Err(error.advise("Give it once"));
            }
        }
        // The template has one switch, so there are no degrees of effort to map the other values to.
        match self.take::<String>("reasoning_effort")?.as_deref() {
            None => {}
            Some("none") if kwargs.0.get("enable_thinking") != Some(&Value::Bool(true)) => {
                kwargs.0.insert("enable_thinking".into(), false.into());
            }
            Some(effort) => {
                let error = Error::input(format!(r#""reasoning_effort" cannot be {effort:?} here"#));
                return Err(error.advise(r#"Give "thinking_token_budget", or "none" alone to turn reasoning off"#));
            }
        }
        let mut chat = Chat::new([]);
        chat.tools = kwargs.take("tools")?.unwrap_or_default();
        if !chat.tools.iter().all(Value::is_object) {
            return Err(Error::input(r#"each of "tools" must be an object"#));
        }
        if let Some(kind) = chat.tools.iter().filter_map(|tool| tool.get("type")).find(|kind| *kind != "function") {
            return Err(Error::input(format!(
                r#"one of "tools" has the "type" {kind}, and only functions are supported"#
            )));
        }
        chat.enable_thinking = kwargs.take("enable_thinking")?;
        chat.add_generation_prompt = kwargs.take("add_generation_prompt")?.unwrap_or(true);
        chat.template_kwargs = kwargs.0;
        Ok(chat)
    }

    fn take_schema(&mut self) -> Result<Option<Value>> {
        let Some(format) = self.take::<Value>("response_format")? else { return Ok(None) };
        let schema = &format["json_schema"]["schema"];
        match format["type"].as_str() {
            Some("text") => Ok(None),
            // llama.cpp's clients put a schema here.
            Some("json_object") => Ok(Some(format.get("schema").cloned().unwrap_or(json!({ "type": "object" })))),
            Some("json_schema") if schema.is_object() => Ok(Some(schema.clone())),
            Some("json_schema") => Err(Error::input(r#""response_format" needs a "json_schema" with a "schema""#)),
            _ => Err(Error::input(r#"the "type" of "response_format" must be text, json_object or json_schema"#)),
        }
    }

    fn take_tool_choice(&mut self) -> Result<ToolChoice> {
        let Some(choice) = self.take::<Value>("tool_choice")? else { return Ok(ToolChoice::Auto) };
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("auto"), _) => Ok(ToolChoice::Auto),
            (Some("none"), _) => Ok(ToolChoice::None),
            (Some("required"), _) => Ok(ToolChoice::Required),
            (_, Some(name)) => Ok(ToolChoice::Function(name.into())),
            _ => Err(Error::input(r#""tool_choice" must be auto, none, required, or a "function" with a "name""#)),
        }
    }

    /// Chat has a switch and a count, and text completions have the count under the switch's name.
    fn take_top_logprobs(&mut self) -> Result<Option<usize>> {
        let count = self.take_integer("top_logprobs")?;
        if !self.0.get("logprobs").is_some_and(Value::is_boolean) {
            return match (self.take_integer("logprobs")?, count) {
                (Some(one), Some(other)) if one != other => {
                    Err(Error::input(r#""logprobs" and "top_logprobs" differ"#))
                }
                (one, other) => Ok(one.or(other)),
            };
        }
        match (self.take("logprobs")?, count) {
            (Some(true), _) => Ok(Some(count.unwrap_or(0))),
            (_, None | Some(0)) => Ok(None),
            _ => Err(Error::input(r#""top_logprobs" needs "logprobs" to be true"#)),
        }
    }

    fn take_overrides(&mut self, echo: bool) -> Result<Overrides> {
        let mut max_tokens = None;
        for key in ["max_tokens", "max_completion_tokens", "max_new_tokens"] {
            if let Some(count) = self.take_integer::<usize>(key)?
                && max_tokens.replace(count).is_some_and(|other| other != count)
            {
                return Err(Error::input(format!("{key:?} differs from the request's other limit")).advise("Give one"));
            }
        }
        // vLLM turns it off with -1.
        if let Some(top_k) = self.0.get_mut("top_k").filter(|top_k| top_k.as_f64() == Some(-1.0)) {
            *top_k = 0.into();
        }
        let stop_strings = if self.0.get("stop").is_some_and(Value::is_string) {
            Vec::from_iter(self.take::<String>("stop")?)
        } else {
            self.take("stop")?.unwrap_or_default()
        };
        // OpenAI's seeds are signed.
        if let Some(seed) = self.0.get_mut("seed")
            && let Some(signed) = seed.as_i64()
        {
            *seed = signed.cast_unsigned().into();
        }
        let top_logprobs = self.take_top_logprobs()?;
        Ok(Overrides {
            max_tokens,
            temperature: self.take("temperature")?,
            top_k: self.take_integer("top_k")?,
            top_p: self.take("top_p")?,
            min_p: self.take("min_p")?,
            repetition_penalty: self.take("repetition_penalty")?,
            presence_penalty: self.take("presence_penalty")?,
            frequency_penalty: self.take("frequency_penalty")?,
            stop_strings,
            seed: self.take_integer("seed")?,
            logit_bias: self.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default(),
            ignore_eos: self.take("ignore_eos")?.unwrap_or(false),
            stop_tokens: self.take("stop_token_ids")?.unwrap_or_default(),
            top_logprobs,
            prompt_logprobs: echo && top_logprobs.is_some(),
            thinking_budget: self.take_integer("thinking_token_budget")?,
        })
    }
}
