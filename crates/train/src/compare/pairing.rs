//! Which image of one set belongs to which of another.

use std::collections::HashMap;
use std::path::Path;

use crate::data::Dataset;

/// What `reconstruct` writes beside its pictures.
const SHEET: &str = "sheet.png";

/// Two sets. If they are paired, they are in the same order.
pub(super) struct Pairing {
    pub(super) sets: [Dataset; 2],
    /// Why they are not, if they are not.
    pub(super) obstacle: Option<String>,
    pub(super) notes: Vec<String>,
}

fn names(set: &Dataset) -> impl Iterator<Item = String> {
    (0..set.len()).map(|index| set.name(index))
}

/// The place in `second` of each image of `first`, if `key` tells all apart and both have the same keys.
fn matched(first: &Dataset, second: &Dataset, key: fn(&Path) -> Option<&Path>) -> Option<Vec<usize>> {
    let key = |name: String| key(Path::new(&name)).map(|key| key.with_extension(""));
    let mut places: HashMap<_, usize> = names(second).map(key).zip(0..).collect();
    names(first).map(|name| places.remove(&key(name))).collect()
}

impl Pairing {
    /// Pairs by path or else by file name, without the extension, and failing both by order.
    pub(super) fn of(first: &Dataset, second: &Dataset) -> Self {
        let (mut sets, mut notes) = ([first.clone(), second.clone()], Vec::new());
        for set in &mut sets {
            let others: Vec<usize> = (0..set.len()).filter(|index| set.name(*index) != SHEET).collect();
            if !others.is_empty() && others.len() < set.len() {
                notes.push(format!("{SHEET} is left out, as a sheet of the other pictures"));
                *set = set.subset(others);
            }
        }
        let [first, second] = &sets;
        if first.len() != second.len() {
            let obstacle = format!("the sets have {} and {} images", first.len(), second.len());
            return Self { sets, obstacle: Some(obstacle), notes };
        }
        let by_name = || matched(first, second, |path| path.file_name().map(Path::new));
        match matched(first, second, |path| Some(path)).or_else(by_name) {
            Some(order) => sets[1] = second.subset(order),
            None => notes.push("the images have other names in the two sets, so they are paired in their order".into()),
        }
        Self { sets, obstacle: None, notes }
    }
}
