//! Prepares a template's source for MiniJinja, tag by tag.

use std::collections::HashSet;

use sconce_runtime::{Error, Result};

use super::jinja::CHECK_NESTING;

/// Qwen3's template has 4 KiB, and the longest in use have some tens.
const MAX_BYTES: usize = 1 << 20;
// MiniJinja's compiler recurses on each operator and each `elif`, and would overflow the stack.
const MAX_TERMS_IN_A_TAG: usize = 500;
const MAX_ELIFS: usize = 200;

/// A template that MiniJinja reads as transformers would read the original.
pub(super) struct Source {
    pub text: String,
    /// The names that its tags use, other than attributes.
    pub names: HashSet<String>,
}

impl Source {
    pub fn new(original: &str) -> Result<Self> {
        if original.len() > MAX_BYTES {
            return Err(too_large(format!("it has over {} MiB", MAX_BYTES >> 20)));
        }
        // Python's Jinja reads every line ending as `\n`.
        let original = original.replace("\r\n", "\n").replace('\r', "\n");
        let mut source = Self { text: String::new(), names: HashSet::new() };
        let mut elifs = 0;
        let mut rest = original.as_str();
        while let Some((start, closer)) = next_opener(rest) {
            source.text += &rest[..start + 2];
            rest = &rest[start + 2..];
            if closer == "#}" {
                rest = source.copy_up_to(rest, closer);
                continue;
            }
            let (length, terms) = scan_tag(rest, closer);
            if terms.len() > MAX_TERMS_IN_A_TAG {
                return Err(too_large(format!("a tag has over {MAX_TERMS_IN_A_TAG} names, values and operators")));
            }
            source.note_names(&terms);
            let tag = &rest[..length];
            rest = &rest[length..];
            let statement = terms.iter().find(|term| !matches!(**term, "-" | "+")).filter(|_| closer == "%}");
            match statement.copied() {
                // transformers adds this block, which only marks text.
                Some("generation" | "endgeneration") => source.text += &tag.replacen("generation", "with", 1),
                Some("set") => source.text += &checked_assignment(tag),
                Some("raw") => {
                    source.text += tag;
                    rest = source.copy_up_to(rest, "endraw");
                }
                Some("elif") => {
                    source.text += tag;
                    elifs += 1;
                }
                _ => source.text += tag,
            }
        }
        if elifs > MAX_ELIFS {
            return Err(too_large(format!("it has over {MAX_ELIFS} `elif` tags")));
        }
        source.text += rest;
        Ok(source)
    }

    fn copy_up_to<'a>(&mut self, text: &'a str, end: &str) -> &'a str {
        let (copied, rest) = text.split_at(text.find(end).unwrap_or(text.len()));
        self.text += copied;
        rest
    }

    fn note_names(&mut self, terms: &[&str]) {
        let mut previous = "";
        for &term in terms {
            if previous != "." && term.starts_with(is_in_a_name) {
                self.names.insert(term.into());
            }
            previous = term;
        }
    }
}

fn too_large(why: String) -> Error {
    Error::input(format!("the chat template is too large: {why}")).advise("Use the template of the model's makers")
}

fn is_in_a_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Where the next tag or comment opens, and what will close it.
fn next_opener(text: &str) -> Option<(usize, &'static str)> {
    text.match_indices('{').find_map(|(start, _)| match text.as_bytes().get(start + 1) {
        Some(b'{') => Some((start, "}}")),
        Some(b'%') => Some((start, "%}")),
        Some(b'#') => Some((start, "#}")),
        _ => None,
    })
}

/// The length of the tag's inside, with which `text` begins, and its names, values and signs.
fn scan_tag<'a>(text: &'a str, closer: &str) -> (usize, Vec<&'a str>) {
    let mut terms = Vec::new();
    let mut open_braces = 0usize;
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        if open_braces == 0 && rest.starts_with(closer) {
            break;
        }
        match first {
            '{' => open_braces += 1,
            '}' => open_braces = open_braces.saturating_sub(1),
            _ => {}
        }
        let length = match first {
            '\'' | '"' => string_length(rest, first),
            _ if is_in_a_name(first) => rest.find(|letter| !is_in_a_name(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        terms.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    (text.len() - rest.len(), terms)
}

fn string_length(text: &str, quote: char) -> usize {
    let mut escaped = false;
    for (index, letter) in text.char_indices().skip(1) {
        if letter == quote && !escaped {
            return index + 1;
        }
        escaped = letter == '\\' && !escaped;
    }
    text.len()
}

/// Follows `set target = value` with a check of the target. Assignments are how a template can build a value that
/// holds itself or is nested without end, and printing or freeing such a value would overflow the stack.
fn checked_assignment(tag: &str) -> String {
    let target = tag.split_once("set").and_then(|(_, rest)| rest.split_once('=')).map(|(target, _)| target);
    // A block's filter may have `=` too, and a block only makes text.
    let Some(target) = target.filter(|target| !target.contains('|')) else { return tag.into() };
    let (assignment, whitespace_control) = tag.split_at(tag.trim_end_matches(['-', '+']).len());
    format!("{assignment} %}}{{% do {CHECK_NESTING}([{}]) {whitespace_control}", target.trim())
}
