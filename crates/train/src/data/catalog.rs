//! What a path holds, split by split. A shard is opened only if its split is asked for.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use sconce_runtime::{Error, Result};

use super::Dataset;
use super::notes::some_of;
use super::sources::{Container, Listing};
use super::splits::{Item, Part, Splits, describe};

/// The name that stands for every split at once.
pub(crate) const ALL_SPLITS: &str = "all";

pub(crate) struct Catalog {
    path: PathBuf,
    listing: Listing,
    /// Every image, if archives had to be opened to look for splits.
    whole: Option<Dataset>,
    /// Whether the splits' items are the images of `whole`, and not the files of `listing`.
    in_archives: bool,
    pub splits: Splits,
}

impl Catalog {
    pub fn open(path: &Path) -> Result<Self> {
        let listing = Listing::of(path)?;
        let paths: Vec<Cow<str>> = listing.files.iter().map(|file| file.path.to_string_lossy()).collect();
        let item = |index: usize| Item { index, path: &paths[index], packed: listing.files[index].container.is_some() };
        let splits = Splits::find(&(0..paths.len()).map(item).collect::<Vec<_>>());
        let mut catalog = Self { path: path.to_owned(), listing, whole: None, in_archives: false, splits };
        let is_settled = catalog.splits.hold_out() && catalog.splits.divide();
        if !is_settled && catalog.listing.files.iter().any(|file| file.container == Some(Container::Tar)) {
            catalog.look_in_archives()?;
        }
        Ok(catalog)
    }

    /// Many data sets are published as one archive with `train/` and `val/` inside.
    fn look_in_archives(&mut self) -> Result<()> {
        let whole = self.everything()?;
        let items: Vec<Item> = (0..whole.len())
            .map_while(|index| Some(Item { index, path: whole.member(index)?, packed: false }))
            .collect();
        if items.len() == whole.len() {
            let inside = Splits::find(&items);
            if (inside.hold_out() && inside.divide()) || self.splits.names().is_empty() {
                let mut lookalikes = std::mem::replace(&mut self.splits, inside).lookalikes;
                self.splits.lookalikes.append(&mut lookalikes);
                self.in_archives = true;
            }
        }
        self.whole = Some(whole);
        Ok(())
    }

    /// Every image, whatever its split.
    pub fn everything(&self) -> Result<Dataset> {
        if let Some(whole) = &self.whole {
            return Ok(whole.clone());
        }
        let files = self.listing.files.iter().filter(|file| !file.is_repeat).collect();
        self.listing.open(files, &self.path, &[]).map(Dataset::opened)
    }

    /// The parts of the split `name`, which must exist.
    pub fn named(&self, name: &str) -> Result<Vec<&Part>> {
        let parts = self.splits.named(name);
        if !parts.is_empty() {
            return Ok(parts);
        }
        let unknown = Error::input(format!("{} has no split `{name}`", self.path.display()));
        match self.splits.names().as_slice() {
            [] => Err(unknown.advise("None of its folders or files is named as a split, so name none")),
            names => Err(unknown.advise(format!("Choose from {}, or `{ALL_SPLITS}`", names.join(", ")))),
        }
    }

    /// The images of `parts`, in the order of the whole.
    pub fn images(&self, parts: &[&Part]) -> Result<Dataset> {
        let mut indices: Vec<usize> = parts.iter().flat_map(|part| &part.items).copied().collect();
        indices.sort_unstable();
        if self.in_archives {
            return Ok(self.everything()?.subset(indices));
        }
        if indices.len() == self.listing.files.len()
            && let Some(whole) = &self.whole
        {
            return Ok(whole.clone());
        }
        let files = indices.iter().map(|&index| &self.listing.files[index]).collect();
        let folders: Vec<&str> = parts.iter().filter_map(|part| part.place.strip_suffix('/')).collect();
        let place = match parts {
            [part] if part.name.is_some() => self.listing.root.join(&part.place),
            _ => self.path.clone(),
        };
        self.listing.open(files, &place, &folders).map(Dataset::opened)
    }

    /// How many of the items of `parts` are single images.
    pub fn single_images(&self, parts: &[&Part]) -> usize {
        let is_single = |index: usize| self.in_archives || self.listing.files[index].container.is_none();
        parts.iter().flat_map(|part| &part.items).filter(|&&index| is_single(index)).count()
    }

    /// Whether `part` is Parquet or Arrow, which nobody makes one for each class.
    pub fn is_table(&self, part: &Part) -> bool {
        let is_table =
            |index: usize| matches!(self.listing.files[index].container, Some(Container::Parquet | Container::Arrow));
        !self.in_archives && part.items.iter().all(|&index| is_table(index))
    }

    /// A warning, if no split is held out and yet some files may say that images are.
    pub fn describe_split_lists(&self) -> Option<String> {
        let lists = &self.listing.split_lists;
        if lists.is_empty() || self.splits.hold_out() {
            return None;
        }
        Some(format!(
            "lists of splits are not read, so any held-out images that these name are trained on: {}",
            some_of(lists)
        ))
    }

    /// The split `name`, or without one every image, with a note of what was taken.
    pub fn read(&self, name: Option<&str>) -> Result<Dataset> {
        let path = self.path.display();
        match name {
            None if self.splits.divide() => {
                let all = describe(&self.splits.select(|_| true));
                Ok(self.everything()?.noting(format!("all of {path} is read: {all}. `--split NAME` reads one split")))
            }
            None | Some(ALL_SPLITS) => self.everything(),
            Some(name) => {
                let parts = self.named(name)?;
                Ok(self.images(&parts)?.noting(format!("of {path}, only this is read: {}", describe(&parts))))
            }
        }
    }
}
