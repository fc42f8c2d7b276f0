//! A prompt and its settings, as a line of a file or the body of an OpenAI request gives them.

mod keys;
mod prepare;

use sconce_runtime::{Error, Result};
use serde_json::{Map, Value};

use self::keys::Keys;
pub use self::prepare::{Prepared, RequestDefaults};
use crate::{Overrides, Prompt};

pub(crate) const FORMAT: &str = r#"Write one {"prompt": "..."} or {"messages": [...]} on each line"#;

/// A prompt, how to answer it, and the caller's own labels for it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// What to answer or continue.
    pub prompt: Prompt,
    /// The settings that it has of its own.
    pub overrides: Overrides,
    /// How many replies it wants.
    pub n: usize,
    /// The JSON schema that the answer must meet.
    pub schema: Option<Value>,
    /// Whether the answer calls tools.
    pub tool_choice: ToolChoice,
    /// Whether it may call more than one.
    pub parallel_tool_calls: bool,
    /// Whether the prompt is to be given back with the reply.
    pub echo: bool,
    /// Its `id`, to be given back with the reply.
    pub id: Option<Value>,
    /// Its `metadata`, likewise.
    pub metadata: Option<Value>,
}

/// Whether an answer calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It calls one or more, and says nothing else.
    Required,
    /// It calls this one, once.
    Function(String),
}

impl Request {
    /// A request with no settings or labels.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            overrides: Overrides::default(),
            n: 1,
            schema: None,
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            echo: false,
            id: None,
            metadata: None,
        }
    }

    /// Reads the keys of an OpenAI request. One that is null counts as absent, and any that is unknown is refused by name.
    pub fn from_json(fields: Map<String, Value>) -> Result<Self> {
        let (request, unknown) = Keys::new(fields).into_request()?;
        if unknown.is_empty() {
            return Ok(request);
        }
        let names: Vec<String> = unknown.iter().take(8).map(|key| format!("{key:?}")).collect();
        Err(Error::input(format!("not supported: {}", names.join(", ")))
            .advise(r#"Check the spelling, or move your own data under "metadata", which comes back with the reply"#))
    }

    /// The keys of one line of a file.
    #[doc(hidden)]
    pub fn fields_of(line: &str) -> Result<Map<String, Value>> {
        let json = serde_json::from_str(line).map_err(|cause| {
            let cause = cause.to_string().replace("at line 1 column", "at column");
            Error::input(format!("not JSON: {cause}")).advise(FORMAT)
        })?;
        let Value::Object(fields) = json else { return Err(Error::input("not a JSON object").advise(FORMAT)) };
        Ok(fields)
    }

    /// As [`Self::from_json`], but unknown keys are passed over.
    pub(crate) fn leniently(fields: Map<String, Value>) -> Result<Self> {
        Keys::new(fields).into_request().map(|(request, _)| request)
    }
}
