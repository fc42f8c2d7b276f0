//! What a reader has to say about a data set, with one sentence for each cause.

use std::collections::BTreeMap;
use std::fmt::Display;

/// How many names a sentence gives before it counts the rest.
const SHOWN: usize = 4;

/// Causes, each with the files that it applies to.
#[derive(Clone, Default)]
pub(super) struct Notes(BTreeMap<String, Vec<String>>);

impl Notes {
    pub fn add(&mut self, cause: &str, file: impl Display) {
        self.0.entry(cause.to_owned()).or_default().push(file.to_string());
    }

    pub fn sentences(&self) -> Vec<String> {
        self.0.iter().map(|(cause, files)| format!("{cause}: {}", some_of(files))).collect()
    }
}

/// The first few names, and the number of the others.
pub(super) fn some_of(names: &[impl AsRef<str>]) -> String {
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
