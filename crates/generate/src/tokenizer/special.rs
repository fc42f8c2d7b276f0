//! Finds where a text spells a special token, such as `<|im_end|>`.

use std::collections::HashMap;
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use sconce_runtime::{Error, Result};
use tokenizers::AddedToken;

/// The added tokens that a tokenizer marks as special. `<think>` and `<tool_call>` are not: a reply's text has them.
pub(crate) struct SpecialTokens {
    /// In the order of their spellings.
    tokens: Vec<(u32, AddedToken)>,
    finder: AhoCorasick,
}

impl SpecialTokens {
    pub(super) fn new(added: &HashMap<u32, AddedToken>) -> Result<Self> {
        let mut tokens: Vec<_> = added.clone().into_iter().filter(|(_, token)| token.special).collect();
        tokens.sort_by(|(_, a), (_, b)| a.content.cmp(&b.content));
        let spellings = tokens.iter().map(|(_, token)| &token.content);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Ok(Self { finder: finder.map_err(Error::input)?, tokens })
    }

    /// Each one's place in `text`, its id and its settings.
    pub fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (Range<usize>, u32, &'a AddedToken)> {
        self.finder.find_iter(text).map(|found| {
            let (id, token) = &self.tokens[found.pattern().as_usize()];
            (found.range(), *id, token)
        })
    }

    /// Where one begins in `text`, in ascending order. The last may be cut short, for another text to finish.
    pub fn beginnings(&self, text: &str) -> Vec<usize> {
        let mut starts = Vec::new();
        let mut end = 0;
        for (place, ..) in self.find(text) {
            starts.push(place.start);
            end = place.end;
        }
        let tail = text.ceil_char_boundary(end.max(text.len().saturating_sub(self.finder.max_pattern_len())));
        let mut tail_starts = text[tail..].char_indices().map(|(offset, _)| tail + offset);
        starts.extend(tail_starts.find(|&start| self.one_begins_with(&text[start..])));
        starts
    }

    fn one_begins_with(&self, text: &str) -> bool {
        let next = self.tokens.partition_point(|(_, token)| token.content.as_str() < text);
        self.tokens.get(next).is_some_and(|(_, token)| token.content.starts_with(text))
    }
}
