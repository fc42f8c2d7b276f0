//! Gives a reply's tokens their text.

use crate::{FinishReason, TextStream, Token};

pub(super) struct Wording {
    stream: TextStream,
    /// They have no text, even if they are ordinary tokens.
    eos_tokens: Vec<u32>,
}

impl Wording {
    pub fn new(stream: TextStream, eos_tokens: &[u32]) -> Self {
        Self { stream, eos_tokens: eos_tokens.to_vec() }
    }

    /// Whether text can end the reply. If not, the next pass need not wait for it.
    pub fn can_stop(&self) -> bool {
        self.stream.has_stops()
    }

    /// Fills in the text of the reply's next `token`, and makes that the last if a stop string has appeared.
    pub fn complete(&mut self, token: &mut Token) {
        if !self.eos_tokens.contains(&token.id) {
            token.text = self.stream.push(token.id);
        }
        if token.finish_reason.is_some() {
            token.text += &self.stream.finish();
        }
        if self.stream.stopped() {
            token.finish_reason = Some(FinishReason::Stop);
        }
    }
}
