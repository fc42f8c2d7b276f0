//! Shows a reply as it comes. A terminal gets its reasoning dimmed, and a pipe gets the text as it is.

use std::io::IsTerminal;

use sconce::generate::{FinishReason, ReplyParser, Tokenizer};

use crate::console::Console;

pub struct Screen<'a> {
    console: &'a Console,
    parser: Option<ReplyParser>,
    is_in_reasoning: bool,
}

impl<'a> Screen<'a> {
    /// For the reply to `prompt`, whose first tokens may have been `shown` by an earlier process.
    pub fn new(console: &'a Console, tokenizer: &Tokenizer, prompt: &[u32], shown: &[u32]) -> Self {
        let dims = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let mut parser = dims.then(|| ReplyParser::new(tokenizer, prompt, &[]));
        let earlier = parser.as_mut().map(|parser| parser.push(&tokenizer.decode(shown), None)).unwrap_or_default();
        Self { console, parser, is_in_reasoning: !earlier.reasoning.is_empty() && earlier.answer.is_empty() }
    }

    pub fn show(&mut self, text: &str, ending: Option<FinishReason>) {
        let Some(parser) = &mut self.parser else { return self.console.write(text) };
        let parts = parser.push(text, ending);
        if !parts.reasoning.is_empty() {
            self.is_in_reasoning = true;
            self.console.write_dimmed(&parts.reasoning);
        }
        if !parts.answer.is_empty() && std::mem::take(&mut self.is_in_reasoning) {
            self.console.write("\n\n");
        }
        self.console.write(parts.answer);
    }
}
