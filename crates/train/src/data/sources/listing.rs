//! The files at a path that hold images, and the source that some of them make.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use sconce_runtime::{Error, Result};

use super::folder::{self, Found};
use super::kinds::{self, Container, Kind};
use super::shards::{NO_IMAGES, Shards};
use super::{Files, Source};
use crate::data::decode;
use crate::data::notes::Notes;
use crate::data::splits::{HubShard, Role, role_in};

const WHAT_IS_READ: &str = "Sconce reads JPEG, PNG, WebP, BMP, TIFF and Netpbm images, and .tar, .tar.gz, .parquet, .arrow, .npy and .npz files";

/// How many of a folder's TIFF files are opened to see whether they have several pages.
const TIFFS_EXAMINED: usize = 256;

/// How much of a `README.md` is searched for splits.
const CARD_BYTES: u64 = 1 << 20;

pub(in crate::data) struct Listed {
    /// Relative to the listing's root.
    pub path: PathBuf,
    /// `None` for a single image.
    pub container: Option<Container>,
    /// Whether a link leads to it that is not needed to find it.
    pub is_repeat: bool,
}

pub(in crate::data) struct Listing {
    pub root: PathBuf,
    pub files: Vec<Listed>,
    /// Files such as `val.txt` that may say which images are held out.
    pub split_lists: Vec<String>,
    notes: Notes,
}

/// Images that are ready to be loaded.
pub(in crate::data) struct Opened {
    /// The folder that their names are relative to.
    pub root: PathBuf,
    pub source: Box<dyn Source>,
    pub notes: Vec<String>,
}

impl Listing {
    pub fn of(path: &Path) -> Result<Self> {
        let metadata = path.metadata().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => Error::input(format!("{} does not exist", path.display())),
            _ => Error::reading(path, cause),
        })?;
        let mut notes = Notes::default();
        let (root, found) = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if metadata.is_file() => {
                (parent, vec![Found { path: name.into(), is_repeat: false }])
            }
            _ => (path, folder::walk(path, &mut notes)?),
        };
        let mut files = Vec::new();
        let mut split_lists = Vec::new();
        for Found { path, is_repeat } in found {
            let full_path = root.join(&path);
            match kinds::kind_of(&path, || File::open(&full_path).ok()) {
                Kind::Image => files.push(Listed { path, container: None, is_repeat }),
                Kind::Container(Container::Arrow) if metadata.is_dir() && is_cached_copy(&path) => {
                    notes.add("passed over, as what `datasets` cached of the same images", path.display());
                }
                Kind::Container(container) => files.push(Listed { path, container: Some(container), is_repeat }),
                Kind::Unread if File::open(&full_path).is_err() => {
                    notes.add("passed over, as it cannot be opened", path.display());
                }
                Kind::Unread => notes.add("passed over, as a kind of file that is not read", path.display()),
                Kind::Other if may_list_held_out(&full_path) => split_lists.push(path.display().to_string()),
                Kind::Other => {}
            }
        }
        if metadata.is_dir() {
            note_missing_shards(&files, &mut notes);
        }
        let mut listing = Self { root: root.to_owned(), files, split_lists, notes };
        listing.drop_label_files();
        Ok(listing)
    }

    /// A `test.parquet` among loose images may hold their labels, and must not be taken for a split.
    fn drop_label_files(&mut self) {
        let containers = self.files.iter().filter(|file| file.container.is_some()).count();
        if self.files.len() <= 2 * containers {
            return;
        }
        self.files.retain(|file| {
            let Some(container) = file.container.filter(|&container| container != Container::Tar) else { return true };
            let Some(role) = role_of_file(&file.path) else { return true };
            let alone = Shards::open(&self.root, &[(file.path.clone(), container)], &mut Notes::default());
            if alone.is_ok_and(|(shards, _)| shards.len() > 0) {
                return true;
            }
            self.notes.add(NO_IMAGES, file.path.display());
            if role != Role::Training {
                self.split_lists.push(file.path.display().to_string());
            }
            false
        });
    }

    /// Opens `files`, which errors call `place`. Loose images that are all in one of `folders` are named from there,
    /// and so are shards.
    pub fn open(&self, files: Vec<&Listed>, place: &Path, folders: &[&str]) -> Result<Opened> {
        let mut notes = self.notes.clone();
        let (images, mut containers): (Vec<&Listed>, Vec<&Listed>) =
            files.into_iter().partition(|file| file.container.is_none());
        // In a folder that is mostly pictures, an archive or an array is a backup or a list of labels.
        if images.len() > containers.len() {
            for file in containers.drain(..) {
                notes.add("passed over, as loose images outnumber the packed files", file.path.display());
            }
        }
        let holds_all = |folder: &&str| images.iter().chain(&containers).all(|file| file.path.starts_with(folder));
        let folder = folders.iter().copied().find(holds_all);
        let root = folder.map_or_else(|| self.root.clone(), |folder| self.root.join(folder));
        let relative = |file: &Listed| file.path.strip_prefix(folder.unwrap_or("")).unwrap_or(&file.path).to_owned();

        let containers: Vec<_> = containers.iter().filter_map(|file| Some((relative(file), file.container?))).collect();
        let (shards, first_without_images) = Shards::open(&root, &containers, &mut notes)?;
        let paths: Vec<PathBuf> = images.iter().map(|file| relative(file)).collect();
        note_pages(&root, &paths, &mut notes);
        let place = place.display();
        let source: Box<dyn Source> = match (paths.first(), shards.first_name()) {
            (Some(_), None) => Box::new(Files { root: root.clone(), paths }),
            (None, Some(_)) => Box::new(shards),
            (Some(image), Some(shard)) => {
                let image = image.display();
                return Err(Error::input(format!(
                    "{place} holds both loose images ({image}) and packed ones ({shard})"
                ))
                .advise("Name one file or split, or a folder with only one of the two"));
            }
            (None, None) => {
                let passed_over: String = self.notes.sentences().iter().map(|note| format!("; {note}")).collect();
                let empty = Error::input(format!("{place} holds no images{passed_over}"));
                return Err(empty.advise(first_without_images.as_deref().unwrap_or(WHAT_IS_READ)));
            }
        };
        Ok(Opened { root, source, notes: notes.sentences() })
    }
}

fn role_of_file(path: &Path) -> Option<Role> {
    role_in(&path.file_stem()?.to_string_lossy())
}

fn may_list_held_out(path: &Path) -> bool {
    let is_held_out = |name: &str| name.split(['_', '-', ' ']).filter_map(role_in).any(|role| role != Role::Training);
    if path.ends_with("README.md") {
        // A data set card can give any files to a split.
        let mut card = Vec::new();
        File::open(path).and_then(|file| file.take(CARD_BYTES).read_to_end(&mut card)).ok();
        return String::from_utf8_lossy(&card)
            .lines()
            .filter_map(|line| line.trim().strip_prefix("- split:"))
            .any(is_held_out);
    }
    let is_list = matches!(kinds::extension(path).as_str(), "txt" | "csv" | "tsv" | "json" | "jsonl" | "lst" | "list");
    is_list && is_held_out(&path.file_stem().unwrap_or_default().to_string_lossy())
}

/// `map` and `shuffle` leave these beside the files that they read.
fn is_cached_copy(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"cache-"))
}

/// A download that stopped early leaves fewer shards than their names state.
fn note_missing_shards(files: &[Listed], notes: &mut Notes) {
    let mut present: BTreeMap<(&str, usize), usize> = BTreeMap::new();
    for file in files.iter().filter(|file| file.container.is_some()) {
        if let Some(shard) = file.path.to_str().and_then(HubShard::parse) {
            *present.entry((shard.series, shard.count)).or_default() += 1;
        }
    }
    for ((series, count), present) in present {
        if present < count {
            notes.add("some shards are missing", format_args!("{series}-* has {present} of {count}"));
        }
    }
}

fn note_pages(root: &Path, images: &[PathBuf], notes: &mut Notes) {
    let is_tiff = |path: &&PathBuf| matches!(kinds::extension(path).as_str(), "tif" | "tiff" | "btf" | "tf8");
    for path in images.iter().filter(is_tiff).take(TIFFS_EXAMINED) {
        if decode::has_more_pages(&root.join(path)) {
            notes.add("only the first page of a TIFF file is read", path.display());
        }
    }
}
