//! Finds a tag in text that comes a character at a time.

/// A tag whose first character is nowhere else in it.
#[derive(Clone, Debug)]
pub(super) struct Tag {
    spelling: &'static str,
    /// The bytes of it that the text so far ends with. They are held back.
    matched: usize,
}

impl Tag {
    pub fn new(spelling: &'static str) -> Self {
        Self { spelling, matched: 0 }
    }

    /// Returns whether `letter` completes the tag. Text that cannot be part of one goes to `passed`.
    pub fn push(&mut self, letter: char, passed: &mut String) -> bool {
        if !self.spelling[self.matched..].starts_with(letter) {
            self.flush(passed);
        }
        if self.spelling[self.matched..].starts_with(letter) {
            self.matched += letter.len_utf8();
        } else {
            passed.push(letter);
        }
        let is_complete = self.matched == self.spelling.len();
        if is_complete {
            self.matched = 0;
        }
        is_complete
    }

    pub fn flush(&mut self, passed: &mut String) {
        passed.push_str(&self.spelling[..std::mem::take(&mut self.matched)]);
    }

    pub fn is_under_way(&self) -> bool {
        self.matched > 0
    }
}
