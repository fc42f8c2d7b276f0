//! One line of a file of prompts. Its keys are those of an OpenAI request, and each is honoured or refused by name.

use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Chat, Message, Overrides, Prompt};

pub(crate) const FORMAT: &str = r#"Write one {"prompt": "..."} or {"messages": [...]} on each line"#;

/// A prompt, how to answer it, and the caller's own labels for it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// What to answer or continue.
    pub prompt: Prompt,
    /// The settings that it has of its own.
    pub overrides: Overrides,
    /// Its `id`, to be given back with the reply.
    pub id: Option<Value>,
    /// Its `metadata`, likewise.
    pub metadata: Option<Value>,
}

impl Request {
    /// A request with no settings or labels.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self { prompt: prompt.into(), overrides: Overrides::default(), id: None, metadata: None }
    }

    /// Reads a line, and also returns the keys that mean nothing here.
    pub(crate) fn parse(line: &str) -> Result<(Self, Vec<String>)> {
        let json = serde_json::from_str(line).map_err(|cause| {
            let cause = cause.to_string().replace("at line 1 column", "at column");
            Error::input(format!("not JSON: {cause}")).advise(FORMAT)
        })?;
        let Value::Object(fields) = json else { return Err(Error::input("not a JSON object").advise(FORMAT)) };
        let mut keys = Keys::new(fields);
        let request = Self {
            prompt: keys.take_prompt()?,
            overrides: keys.take_overrides()?,
            id: keys.take("id")?,
            metadata: keys.take("metadata")?,
        };
        // Clients write these out. Each asks for what happens anyway.
        for (key, usual) in [("n", Value::from(1)), ("stream", false.into()), ("tool_choice", "auto".into())] {
            if keys.0.get(key) == Some(&usual) {
                keys.0.shift_remove(key);
            }
        }
        Ok((request, keys.0.into_iter().map(|(key, _)| key).collect()))
    }
}

/// The keys that have not been read yet.
struct Keys(Map<String, Value>);

impl Keys {
    /// A key that is null says nothing: tables write one for each empty cell.
    fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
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
        let text: Option<String> = self.take("prompt")?;
        let messages: Option<Vec<Message>> = self.take("messages")?;
        let mut chat = self.take_framing()?;
        chat.messages = match (text, messages) {
            (None, None) => return Err(Error::input(r#"no "prompt" or "messages""#).advise(FORMAT)),
            (Some(_), Some(_)) => return Err(Error::input(r#"a line cannot have both "prompt" and "messages""#)),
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
        let mut chat = Chat::new([]);
        chat.tools = kwargs.take("tools")?.unwrap_or_default();
        if !chat.tools.iter().all(Value::is_object) {
            return Err(Error::input(r#"each of "tools" must be an object"#));
        }
        chat.enable_thinking = kwargs.take("enable_thinking")?;
        chat.add_generation_prompt = kwargs.take("add_generation_prompt")?.unwrap_or(true);
        chat.template_kwargs = kwargs.0;
        Ok(chat)
    }

    fn take_overrides(&mut self) -> Result<Overrides> {
        let mut max_tokens = None;
        for key in ["max_tokens", "max_completion_tokens", "max_new_tokens"] {
            if let Some(count) = self.take_integer::<usize>(key)?
                && max_tokens.replace(count).is_some_and(|other| other != count)
            {
                return Err(Error::input(format!("{key:?} differs from the line's other limit")).advise("Give one"));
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
        })
    }
}
