//! Reads a file of prompts, one JSON object a line.
//!
//! The whole file is checked before any is run, so a typo on the last line wastes no work.

use std::path::Path;

use sconce_formats::text::read_text;
use sconce_runtime::{Error, Result};

use crate::request::FORMAT;
use crate::{Chat, Overrides, Request};

/// What a model is asked to continue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// One user message or, without the chat template, the start of a text.
    Text(String),
    /// A conversation.
    Chat(Chat),
    /// Ids to continue as they are.
    Tokens(Vec<u32>),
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

/// Reads a JSONL file in UTF-8 or UTF-16, and returns each request with the number of its line, counted from 1.
///
/// A line has `"prompt"` or `"messages"`. It may have `"tools"`, `"enable_thinking"`, `"chat_template_kwargs"`, the
/// settings of an OpenAI request, an `"id"` and `"metadata"`. Any other key is refused by name.
pub fn read_requests(path: impl AsRef<Path>) -> Result<Vec<(usize, Request)>> {
    read_lines(path.as_ref(), |line| Request::from_json(Request::fields_of(line)?))
}

/// As [`read_requests`], for a caller that wants only the prompts.
///
/// Blank lines and other keys, such as an id, are ignored. A line with settings is refused, because they would be lost.
pub fn read_prompts(path: impl AsRef<Path>) -> Result<Vec<(usize, Prompt)>> {
    read_lines(path.as_ref(), |line| {
        let request = Request::leniently(Request::fields_of(line)?)?;
        if request.overrides != Overrides::default() || request.schema.is_some() {
            let error = Error::input(r#"it has settings of its own, such as "temperature" or "max_tokens""#);
            return Err(error.advise("Read the file with `read_requests`"));
        }
        Ok(request.prompt)
    })
}

fn read_lines<T>(path: &Path, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<(usize, T)>> {
    let text = read_text(path)?;
    let read = |(number, line)| match parse(line) {
        Ok(parsed) => Ok((number, parsed)),
        Err(error) => Err(error.within(format!("{}, line {number}", path.display()))),
    };
    request_lines(path, &text)?.into_iter().map(read).collect()
}

/// The lines that are not blank in the `text` of the file at `path`, with their numbers. There must be one.
#[doc(hidden)]
pub fn request_lines<'a>(path: &Path, text: &'a str) -> Result<Vec<(usize, &'a str)>> {
    // Files that were joined end to end have a byte-order mark at each joint.
    let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}')));
    let lines: Vec<_> = lines.filter(|(_, line)| !line.trim().is_empty()).collect();
    if lines.is_empty() {
        return Err(Error::reading(path, "it has no prompts").advise(FORMAT));
    }
    Ok(lines)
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
            (r#"{"prompt": "a", "temperature": 0}"#, "read_requests"),
            (r#"{"messages": []}"#, "empty"),
            (r#"{"messages": [{"role": "human", "content": "a"}]}"#, "human"),
            (r#"{"messages": [{"role": "user", "content": 1}]}"#, "must be a string"),
        ] {
            let result = read(format!("{{\"prompt\": \"a\"}}\n\n{line}\n"));
            assert_refused(result.clone(), "line 3: ");
            assert_refused(result, cause);
        }
        assert_refused(read("\n"), "no prompts");
    }
}
