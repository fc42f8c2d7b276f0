//! Telling a data set's splits from the paths of its files.
//!
//! `train` is also a vehicle and `test_tube` a class of ImageNet, so a name counts only in the light of its neighbours.

mod names;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};

pub(super) use self::names::HubShard;
use self::names::Name;
use super::notes::some_of;

/// Splits are looked for down to this many folders.
const MAX_DEPTH: usize = 8;

/// What a split is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Training,
    Validation,
    Test,
}

/// A file, or a member of an archive.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub index: usize,
    /// Relative to the folder that is being searched.
    pub path: &'a str,
    /// Whether it holds many images.
    pub packed: bool,
}

/// A folder or some files, all in one split. A split can have many parts.
#[derive(Debug)]
pub(crate) struct Part {
    /// The split's name. The files that are in no split have none.
    pub name: Option<String>,
    pub role: Option<Role>,
    /// Where it is. A folder ends in a slash.
    pub place: String,
    /// The indices of its items.
    pub items: Vec<usize>,
}

impl Part {
    pub fn is_held_out(&self) -> bool {
        is_held_out(self.role)
    }
}

fn is_held_out(role: Option<Role>) -> bool {
    matches!(role, Some(Role::Validation | Role::Test))
}

/// The role that a name suggests, before its neighbours are considered.
pub(super) fn role_in(name: &str) -> Option<Role> {
    Name::parse(name).role()
}

/// Every item of a data set, in exactly one part.
#[derive(Default)]
pub(crate) struct Splits {
    pub parts: Vec<Part>,
    /// Folders and shards such as `test_tube`, which have a held-out split's word and were not taken for one.
    pub lookalikes: Vec<String>,
}

/// A folder or a packed file, with the items in it.
struct Entry<'a> {
    name: &'a str,
    is_folder: bool,
    items: Vec<Item<'a>>,
}

impl Splits {
    pub(super) fn find(items: &[Item]) -> Self {
        let mut splits = Self::default();
        splits.parts = splits.search(items, "", 0);
        let mut placed = vec![false; items.len()];
        for &index in splits.parts.iter().flat_map(|part| &part.items) {
            placed[index] = true;
        }
        let rest: Vec<&Item> = items.iter().filter(|item| !placed[item.index]).collect();
        if !rest.is_empty() {
            let paths: Vec<&str> = rest.iter().map(|item| item.path).collect();
            let items = rest.iter().map(|item| item.index).collect();
            splits.parts.push(Part { name: None, role: None, place: some_of(&paths), items });
        }
        splits
    }

    /// The splits' names, sorted.
    pub fn names(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.parts.iter().filter_map(|part| part.name.as_deref()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The split called `name`. Failing that, a word such as `val` stands for every split of its role.
    pub fn named(&self, name: &str) -> Vec<&Part> {
        let exact = self.select(|part| part.name.as_deref() == Some(name));
        match names::role_of(&name.to_ascii_lowercase()) {
            Some(role) if exact.is_empty() => self.select(|part| part.role == Some(role)),
            _ => exact,
        }
    }

    pub fn select(&self, wanted: impl Fn(&Part) -> bool) -> Vec<&Part> {
        self.parts.iter().filter(|part| wanted(part)).collect()
    }

    pub fn hold_out(&self) -> bool {
        self.parts.iter().any(Part::is_held_out)
    }

    /// Whether the items are in more than one split, counting those in none as one.
    pub fn divide(&self) -> bool {
        self.parts.iter().any(|part| part.name != self.parts[0].name)
    }

    /// A warning, if some lookalikes are among `parts`.
    pub fn describe_lookalikes(&self, parts: &[&Part]) -> Option<String> {
        let has_rest = parts.iter().any(|part| part.name.is_none());
        let places: HashSet<&str> = parts.iter().map(|part| part.place.as_str()).collect();
        let is_among = |place: &&String| has_rest || places.contains(place.as_str());
        let among: Vec<&String> = self.lookalikes.iter().filter(is_among).collect();
        (!among.is_empty()).then(|| format!("trained on, as a class and not a held-out split: {}", some_of(&among)))
    }

    /// The parts among `items`, which are what `folder` holds.
    fn search(&mut self, items: &[Item], folder: &str, depth: usize) -> Vec<Part> {
        let (entries, images) = group(items);
        let names: Vec<Name> = entries.iter().map(Entry::parse).collect();
        let roles = roles(&entries, &names);
        let holds_out = entries.len() + images.len() > 1 && roles.iter().copied().any(is_held_out);
        let is_complete = holds_out && roles.contains(&Some(Role::Training));

        let mut parts = if is_complete { Vec::new() } else { split_by_file_name(&images, folder) };
        for ((entry, name), role) in entries.iter().zip(&names).zip(roles) {
            let place = format!("{folder}{}{}", entry.name, if entry.is_folder { "/" } else { "" });
            if role.is_none() && is_held_out(name.role()) {
                self.lookalikes.push(place.clone());
            }
            // The outermost splits win, since a split may have a class called `train`.
            let is_settled = is_complete || (holds_out && role.is_some());
            let mut inner = Vec::new();
            if entry.is_folder && !is_settled && depth < MAX_DEPTH {
                inner = self.search(&entry.items, &place, depth + 1);
            }
            let is_split = role.is_some() || holds_out || entry.is_declared_split();
            if is_split && !inner.iter().any(Part::is_held_out) {
                let items = entry.items.iter().map(|item| item.index).collect();
                parts.push(Part { name: Some(entry.split_name(name)), role, place, items });
            } else {
                parts.append(&mut inner);
            }
        }
        parts
    }
}

/// The folders and packed files at the top of `items`, and the loose images there.
fn group<'a>(items: &[Item<'a>]) -> (Vec<Entry<'a>>, Vec<Item<'a>>) {
    let mut folders: BTreeMap<&str, Vec<Item>> = BTreeMap::new();
    let mut entries = Vec::new();
    let mut images = Vec::new();
    for &item in items {
        match item.path.split_once('/') {
            Some((folder, path)) => folders.entry(folder).or_default().push(Item { path, ..item }),
            None if item.packed => entries.push(Entry { name: item.path, is_folder: false, items: vec![item] }),
            None => images.push(item),
        }
    }
    entries.extend(folders.into_iter().map(|(name, items)| Entry { name, is_folder: true, items }));
    (entries, images)
}

impl Entry<'_> {
    fn parse(&self) -> Name {
        Name::parse(if self.is_folder { self.name } else { names::stem(self.name) })
    }

    fn hub_series(&self) -> Option<&str> {
        // `save_to_disk` calls every split's files `data`.
        HubShard::parse(self.name).map(|shard| shard.series).filter(|&series| !self.is_folder && series != "data")
    }

    /// Whether it is a split by the conventions of Hugging Face's `datasets`, whatever it is called.
    fn is_declared_split(&self) -> bool {
        let is_saved = |item: &Item| item.path.starts_with("data-") && item.path.ends_with(".arrow");
        self.hub_series().is_some() || (self.is_folder && self.items.iter().all(is_saved))
    }

    fn split_name(&self, name: &Name) -> String {
        if self.is_folder {
            return self.name.to_owned();
        }
        let unnumbered = names::stem(self.name).trim_end_matches(|c: char| c.is_ascii_digit() || "-_".contains(c));
        let word = name.split.as_ref().map(|(word, _)| word.as_str());
        let stem = if unnumbered.is_empty() { self.name } else { unnumbered };
        self.hub_series().or(word).unwrap_or(stem).to_owned()
    }
}

/// The role of each of a folder's entries.
///
/// A name with more to it than a split's word needs a partner, as `seg_train` has in `seg_test`.
fn roles(entries: &[Entry], names: &[Name]) -> Vec<Option<Role>> {
    let mut by_subject: HashMap<&[String], Vec<Option<Role>>> = HashMap::new();
    for name in names {
        let roles = by_subject.entry(name.subject.as_slice()).or_default();
        if !roles.contains(&name.role()) {
            roles.push(name.role());
        }
    }
    let all_have_words = names.iter().all(|name| name.split.is_some());
    let has_invalid = entries.iter().any(|entry| entry.name.eq_ignore_ascii_case("invalid"));
    let role = |(entry, name): (&Entry, &Name)| {
        let has_partner = by_subject[name.subject.as_slice()].len() > 1;
        let is_shard = !entry.is_folder && all_have_words;
        let is_class = has_invalid && entry.name.eq_ignore_ascii_case("valid");
        let counts = name.subject.is_empty() || has_partner || is_shard || entry.is_declared_split();
        name.role().filter(|_| counts && !is_class)
    };
    entries.iter().zip(names).map(role).collect()
}

/// The splits of a folder in which most images are named like `train_17.png` and `test_3.png`.
fn split_by_file_name(images: &[Item], folder: &str) -> Vec<Part> {
    let mut by_word: BTreeMap<String, Part> = BTreeMap::new();
    for image in images {
        let Some((word, role)) = Name::parse(names::stem(image.path)).split else { continue };
        let part = by_word.entry(word).or_insert_with_key(|word| Part {
            name: Some(word.clone()),
            role: Some(role),
            place: format!("files named like {folder}{}", image.path),
            items: Vec::new(),
        });
        part.items.push(image.index);
    }
    let parts: Vec<Part> = by_word.into_values().collect();
    let named: usize = parts.iter().map(|part| part.items.len()).sum();
    let trains = parts.iter().any(|part| part.role == Some(Role::Training));
    if trains && parts.iter().any(Part::is_held_out) && 2 * named > images.len() { parts } else { Vec::new() }
}

/// The splits that `parts` are in, and where: "`val` (images/val/)".
pub(crate) fn describe(parts: &[&Part]) -> String {
    let mut places: BTreeMap<Option<&str>, Vec<&str>> = BTreeMap::new();
    for part in parts {
        places.entry(part.name.as_deref()).or_default().push(&part.place);
    }
    let split = |(name, places): (&Option<&str>, &Vec<&str>)| match name {
        Some(name) => format!("`{name}` ({})", some_of(places)),
        None => format!("the files in no split ({})", some_of(places)),
    };
    some_of(&places.iter().map(split).collect::<Vec<_>>())
}
