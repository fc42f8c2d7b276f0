//! Reads a file of prompts, one JSON object a line.
//!
//! The whole file is checked before any is run, so a typo on the last line wastes no work.

use std::path::Path;

use sconce_models::source::read_text;
use sconce_runtime::{Error, Result};
use serde_json::Value;

use crate::Chat;
use crate::defaults::field;

/// What a model is asked to continue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// One user message or, without the chat template, the start of a text.
    Text(String),
    /// A conversation.
    Chat(Chat),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

/// Reads a JSONL file in UTF-8 or UTF-16, and returns each prompt with the number of its line, counted from 1.
///
/// A line is `{"prompt": "..."}`, or `{"messages": [...]}` with optional `"tools"` and `"enable_thinking"`.
/// Blank lines and other keys, such as an id, are ignored.
pub fn read_prompts(path: impl AsRef<Path>) -> Result<Vec<(usize, Prompt)>> {
    let path = path.as_ref();
    let text = read_text(path)?;
    let mut prompts = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        // Files that were joined end to end have a byte-order mark at each joint.
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            let prompt = parse(line).map_err(|error| error.within(format!("{}, line {number}", path.display())))?;
            prompts.push((number, prompt));
        }
    }
    if prompts.is_empty() {
        return Err(Error::reading(path, "it has no prompts").advise(FORMAT));
    }
    Ok(prompts)
}

const FORMAT: &str = r#"Write one {"prompt": "..."} or {"messages": [...]} on each line"#;

fn parse(line: &str) -> Result<Prompt> {
    let json: Value = serde_json::from_str(line).map_err(|cause| {
        Error::input(format!("not JSON: {}", cause.to_string().replace("at line 1 column", "at column"))).advise(FORMAT)
    })?;
    let (tools, enable_thinking) = (field::<Vec<Value>>(&json, "tools")?, field(&json, "enable_thinking")?);
    let problem = match (field::<String>(&json, "prompt")?, field::<Vec<_>>(&json, "messages")?) {
        (None, None) => return Err(Error::input(r#"no "prompt" or "messages""#).advise(FORMAT)),
        (Some(_), Some(_)) => r#"a line cannot have both "prompt" and "messages""#,
        (Some(text), None) if text.is_empty() => "the prompt is empty",
        (Some(_), None) if tools.is_some() || enable_thinking.is_some() => {
            r#""tools" and "enable_thinking" go with "messages", not with "prompt""#
        }
        (Some(text), None) => return Ok(Prompt::Text(text)),
        (None, Some(messages)) if messages.is_empty() => r#""messages" is empty"#,
        (None, Some(_)) if !tools.iter().flatten().all(Value::is_object) => r#"each of "tools" must be an object"#,
        (None, Some(messages)) => {
            return Ok(Prompt::Chat(Chat { tools: tools.unwrap_or_default(), enable_thinking, ..Chat::new(messages) }));
        }
    };
    Err(Error::input(problem))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Message;
    use crate::testing::assert_refused;

    fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<(usize, Prompt)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_prompts(&file)
    }

    #[test]
    fn every_encoding_gives_the_same_prompts() -> Result<()> {
        let chat = r#"{"messages": [{"role": "user", "content": "hi"}], "enable_thinking": false}"#;
        let text = format!("\u{feff}{{\"id\": 1, \"prompt\": \"é🕯\"}}\r\n \r\n{chat}");
        let chat = Chat { enable_thinking: Some(false), ..Chat::new([Message::user("hi")]) };
        let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
        for bytes in [text.as_bytes(), &text.as_bytes()[3..], &utf16(u16::to_le_bytes), &utf16(u16::to_be_bytes)] {
            assert_eq!(read(bytes)?, [(1, Prompt::Text("é🕯".into())), (3, Prompt::Chat(chat.clone()))]);
        }
        Ok(())
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        for (line, cause) in [
            ("hello", "not JSON"),
            (r#"{"promt": "a"}"#, "no \"prompt\""),
            (r#"{"prompt": 1}"#, "expected a string"),
            (r#"{"prompt": ""}"#, "empty"),
            (r#"{"prompt": "a", "messages": []}"#, "both"),
            (r#"{"prompt": "a", "tools": []}"#, "go with"),
            (r#"{"messages": []}"#, "empty"),
            (r#"{"messages": [{"role": "human", "content": "a"}]}"#, "human"),
            (r#"{"messages": [{"role": "user", "content": [{"text": "a"}]}]}"#, "must be a string"),
        ] {
            let result = read(format!("{{\"prompt\": \"a\"}}\n\n{line}\n"));
            assert_refused(result.clone(), "line 3: ");
            assert_refused(result, cause);
        }
        assert_refused(read("\n"), "no prompts");
    }
}
