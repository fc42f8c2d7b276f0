//! Keeps names, and other text from files, from steering the terminal or posing as the program's own lines.

use std::fmt::Write;

/// Control characters, the line separators, and the embeddings, overrides and isolates that reorder text.
fn steers(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_all_but(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        if steers(letter) && !kept.contains(&letter) {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// Text that must stay on one line.
pub fn line(text: &str) -> String {
    escape_all_but(text, &[])
}

/// Text that is laid out with line breaks and tabs.
pub fn lines(text: &str) -> String {
    escape_all_but(text, &['\n', '\t'])
}

/// An error's message. It breaks only before the lines of a parser's excerpt, such as `3 | steps = x`.
pub fn message(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (index, part) in text.split('\n').enumerate() {
        if index > 0 {
            let after_number = part.trim_start_matches(|letter: char| letter == ' ' || letter.is_ascii_digit());
            let is_excerpt = after_number.starts_with('|') || after_number.starts_with("-->");
            escaped += if is_excerpt { "\n" } else { "\\n" };
        }
        escaped += &line(part);
    }
    escaped
}

/// Compact JSON with the same value. JSON itself escapes only the first 32 characters.
pub fn json(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        if steers(letter) {
            write!(escaped, "\\u{:04x}", u32::from(letter)).ok();
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "花\u{1b}[2J\u{9b}\u{202e}\r\t\nerror: é";

    #[test]
    fn only_what_steers_is_escaped() {
        assert_eq!(line(NAME), r"花\u{1b}[2J\u{9b}\u{202e}\r\t\nerror: é");
        assert_eq!(lines(NAME), "花\\u{1b}[2J\\u{9b}\\u{202e}\\r\t\nerror: é");
        assert_eq!(message(NAME), line(NAME));
        assert_eq!(message("bad\n  |\n1 | a\u{7}"), "bad\n  |\n1 | a\\u{7}");
    }

    #[test]
    fn json_keeps_its_value() {
        let escaped = json(&serde_json::json!(NAME).to_string());
        assert!(!escaped.contains(steers));
        assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), NAME);
    }
}
