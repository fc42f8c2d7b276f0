//! What the name of a file or folder says about its split.

use super::Role;

/// Words that say nothing about what a file or folder holds.
const FILLERS: [&str; 13] =
    ["batch", "data", "dataset", "image", "images", "img", "imgs", "of", "part", "set", "shard", "split", "tar"];

/// The role of a word in lower case, such as `val` or `testset`.
pub(super) fn role_of(word: &str) -> Option<Role> {
    match word.strip_suffix("set").unwrap_or(word) {
        "train" | "training" => Some(Role::Training),
        "val" | "valid" | "validate" | "validation" | "minival" | "dev" => Some(Role::Validation),
        "eval" | "evaluation" | "holdout" | "heldout" => Some(Role::Validation),
        "test" | "testing" => Some(Role::Test),
        _ => None,
    }
}

/// A name, taken apart.
pub(super) struct Name {
    /// Its word for a split, unless it has none or several that disagree.
    pub split: Option<(String, Role)>,
    /// Its other words, without numbers and fillers: `seg` for `seg_train`, and nothing for `train2017`.
    pub subject: Vec<String>,
}

impl Name {
    pub fn parse(name: &str) -> Self {
        let mut splits = Vec::new();
        let mut subject = Vec::new();
        for word in words(name) {
            let bare = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
            if let Some(role) = role_of(bare) {
                splits.push((bare.to_owned(), role));
            } else if !word.contains(|letter: char| letter.is_ascii_digit()) && !FILLERS.contains(&bare) {
                subject.push(word);
            }
        }
        // COCO's `test-dev` is a test set, and `train_val` is neither of the two.
        let trains = splits.iter().filter(|(_, role)| *role == Role::Training).count();
        if trains != 0 && trains != splits.len() {
            splits.clear();
        }
        Self { split: splits.into_iter().next(), subject }
    }

    pub fn role(&self) -> Option<Role> {
        self.split.as_ref().map(|(_, role)| *role)
    }
}

/// The words of a name in lower case. They end at punctuation, and where `camelCase` starts a new one.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower_case = false;
    for letter in name.chars() {
        if after_lower_case && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
        after_lower_case = letter.is_lowercase();
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// A file's name without its extension, of which `.tar.gz` is one.
pub(super) fn stem(file: &str) -> &str {
    let stem = file.rsplit_once('.').map_or(file, |(stem, _)| stem);
    stem.strip_suffix(".tar").unwrap_or(stem)
}

/// A file that is named as the Hub names shards: `validation-00002-of-00014.parquet`.
pub(in crate::data) struct HubShard<'a> {
    /// What comes before the numbers.
    pub series: &'a str,
    /// How many shards the series has.
    pub count: usize,
}

impl<'a> HubShard<'a> {
    pub fn parse(file: &'a str) -> Option<Self> {
        let (before, after) = file.rsplit_once("-of-")?;
        let (series, number) = before.rsplit_once('-')?;
        number.parse::<usize>().ok()?;
        let count = after.split(['-', '.']).next()?.parse().ok()?;
        Some(Self { series, count })
    }
}
