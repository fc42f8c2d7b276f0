//! Turns tokens into text as they come.
//!
//! Text that has been handed out is never taken back. So the stream holds back the bytes of an unfinished character
//! and the longest ending that could still become a stop string, and nothing else.

use sconce_runtime::{Error, Result};

use crate::Tokenizer;

/// The text of one sequence, piece by piece. The pieces add up to [`Tokenizer::decode`] of all the tokens, cut before
/// the stop string that is completed first.
#[derive(Clone, Debug)]
pub(crate) struct TextStream {
    tokenizer: Tokenizer,
    stops: Vec<String>,
    /// The stop strings that are special tokens, which have no text to match.
    stop_tokens: Vec<u32>,
    unfinished: Vec<u8>,
    held: String,
    stopped: bool,
}

impl TextStream {
    /// A stream that ends at any of `stops`. Each is one special token, or is matched in the text, which has none.
    pub fn new(tokenizer: &Tokenizer, stops: &[String]) -> Result<Self> {
        if stops.iter().any(String::is_empty) {
            return Err(Error::input("a stop string is empty").advise("Remove it"));
        }
        let mut stop_tokens = Vec::new();
        for stop in stops {
            match tokenizer.special_tokens().find(stop).next() {
                None => {}
                Some((place, id, _)) if place.len() == stop.len() => stop_tokens.push(id),
                Some((_, _, token)) => {
                    let problem = format!("the stop string {stop:?} mixes text with a special token");
                    return Err(Error::input(problem).advise(format!("Give {:?} alone", token.content)));
                }
            }
        }
        Ok(Self {
            tokenizer: tokenizer.clone(),
            stops: stops.to_vec(),
            stop_tokens,
            unfinished: Vec::new(),
            held: String::new(),
            stopped: false,
        })
    }

    /// The text that `token` makes final, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        if self.stop_tokens.contains(&token) {
            let rest = self.finish();
            self.stopped = true;
            return rest;
        }
        self.tokenizer.append_bytes(token, &mut self.unfinished);
        let last_invalid = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(last_invalid).is_err_and(|error| error.error_len().is_none());
        self.release(self.unfinished.len() - if may_continue { last_invalid.len() } else { 0 })
    }

    pub(crate) fn has_stops(&self) -> bool {
        !self.stops.is_empty()
    }

    /// Whether a stop string has appeared. Later tokens give no text.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// What is still held back when the sequence ends. An unfinished character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        self.release(self.unfinished.len()) + &std::mem::take(&mut self.held)
    }

    /// Decodes the first `bytes` waiting bytes, and returns the text that no stop string can claim.
    fn release(&mut self, bytes: usize) -> String {
        let decoded = self.unfinished.drain(..bytes);
        if self.stopped {
            return String::new();
        }
        self.held += &String::from_utf8_lossy(decoded.as_slice());
        let matches =
            self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = matches.min() {
            self.stopped = true;
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let begins_a_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let free = self.held.char_indices().map(|(start, _)| start).find(begins_a_stop).unwrap_or(self.held.len());
        let rest = self.held.split_off(free);
        std::mem::replace(&mut self.held, rest)
    }
}

#[cfg(test)]
mod tests {
    use sconce_runtime::Rng;

    use super::*;
    use crate::testing::{assert_refused, tiny_tokenizer};

    /// What each token of `parts` releases, then what is left, joined by `|`.
    fn pieces(parts: &[&str], stops: &[&str]) -> (String, bool) {
        let tokenizer = tiny_tokenizer();
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let mut stream = TextStream::new(&tokenizer, &stops).unwrap();
        let tokens = parts.iter().flat_map(|part| tokenizer.encode(part).unwrap());
        let released: String = tokens.map(|token| stream.push(token) + "|").collect();
        (released + &stream.finish(), stream.stopped())
    }

    #[test]
    fn characters_come_whole_and_at_once() {
        assert_eq!(pieces(&["🕯", "\u{fffd}", "<|im_end|>", "<think>"], &[]).0, "|||🕯|||\u{fffd}||<think>|");
    }

    #[test]
    fn only_a_possible_stop_is_held_back() {
        assert_eq!(pieces(&["1", "2", "4", "1", "2"], &["123"]), ("||124|||12".into(), false));
        assert_eq!(pieces(&["1", "1", "1", "2", "3"], &["112"]), ("||1|||".into(), true));
        assert_eq!(pieces(&["<think>", "</think>"], &["k></t"]), ("<thin||".into(), true));
        assert_eq!(pieces(&["<think>"], &["think", "hi"]), ("<t|".into(), true));
        assert_eq!(pieces(&["🕯", "1", "🕯", "2"], &["🕯2"]), ("||||🕯1||||||".into(), true));
        assert_refused(TextStream::new(&tiny_tokenizer(), &[String::new()]), "empty");
    }

    #[test]
    fn a_special_token_can_be_a_stop_string() {
        assert_eq!(pieces(&["1", "<|im_start|>", "2"], &["12", "<|im_start|>"]), ("|1||".into(), true));
        assert_refused(TextStream::new(&tiny_tokenizer(), &["<|im_start|>user".into()]), "mixes text");
    }

    #[test]
    fn random_tokens_stream_to_their_decoding() {
        let (tokenizer, mut rng) = (tiny_tokenizer(), Rng::new(0));
        for _ in 0..300 {
            let tokens: Vec<u32> = (0..40).map(|_| rng.below(320) as u32).collect();
            let whole = tokenizer.decode(&tokens);
            let stop: String = whole.chars().skip(rng.below(12)).take(3).collect();
            for (stops, expected) in
                [(&[][..], &*whole), (std::slice::from_ref(&stop), &whole[..whole.find(&stop).unwrap()])]
            {
                let mut stream = TextStream::new(&tokenizer, stops).unwrap();
                let streamed: String = tokens.iter().map(|&token| stream.push(token)).collect();
                assert_eq!(streamed + &stream.finish(), expected);
            }
        }
    }
}
