//! The kinds of place that images are kept in, and the choice between them.
//!
//! A source keeps an index and reads each image with a positioned read, so memory does not grow with the pixels and
//! no file stays open. What can only be read from its start is unpacked once into a [`Scratch`] file.

mod arrays;
mod folder;
#[cfg(feature = "parquet")]
mod parquet;
mod storage;
mod tar;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sconce_runtime::{Error, ErrorKind, Result};

use self::storage::Scratch;
use super::{Image, decode};

const WHAT_IS_READ: &str = "Sconce reads JPEG, PNG, WebP, BMP and TIFF images, and .tar, .parquet, .npy and .npz files";

/// Numbered images. Callers keep `index` below `len`.
pub(super) trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// The image's name. A shard gives only what follows its own file name.
    fn name(&self, index: usize) -> String;

    /// An `Input` error means that this image is damaged, and gives the cause without the place.
    fn load(&self, index: usize) -> Result<Image>;

    /// The bytes that the image takes, or that the smallest part which holds it does.
    fn stored_size(&self, index: usize) -> u64;
}

/// Image files on disk.
pub(super) struct Files {
    pub root: PathBuf,
    pub paths: Vec<PathBuf>,
}

impl Source for Files {
    fn len(&self) -> usize {
        self.paths.len()
    }

    fn name(&self, index: usize) -> String {
        self.paths[index].display().to_string()
    }

    fn load(&self, index: usize) -> Result<Image> {
        decode::file(&self.root.join(&self.paths[index]))
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.root.join(&self.paths[index]).metadata().map_or(0, |metadata| metadata.len())
    }
}

/// Image files in memory, with their names.
pub(super) struct Encoded(pub Vec<(String, Cow<'static, [u8]>)>);

impl Source for Encoded {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn name(&self, index: usize) -> String {
        self.0[index].0.clone()
    }

    fn load(&self, index: usize) -> Result<Image> {
        decode::bytes(&self.0[index].1)
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.0[index].1.len() as u64
    }
}

/// What a sound container file turned out to hold.
enum Contents {
    Images(Box<dyn Source>),
    /// Labels or metadata, perhaps, with the reason that it is not images.
    Other(String),
}

type Opener = fn(&Path, &Arc<Scratch>) -> Result<Contents>;

/// How to open `path`, if it is named as a container of images.
fn opener(path: &Path) -> Option<Opener> {
    match folder::extension(path).as_str() {
        "tar" => Some(|path, _| tar::open(path)),
        "npy" => Some(|path, _| arrays::open_npy(path)),
        "npz" => Some(arrays::open_npz),
        #[cfg(feature = "parquet")]
        "parquet" => Some(parquet::open),
        #[cfg(not(feature = "parquet"))]
        "parquet" => Some(|_, _| Err(Error::input("this build of sconce-train lacks the `parquet` feature"))),
        "tgz" => Some(|_, _| tar::refuse_compressed()),
        "gz" | "bz2" | "xz" | "zst" if folder::extension(&path.with_extension("")) == "tar" => {
            Some(|_, _| tar::refuse_compressed())
        }
        _ => None,
    }
}

struct Shard {
    name: String,
    /// The index of its first image.
    start: usize,
    images: Box<dyn Source>,
}

/// Container files, one after another.
#[derive(Default)]
struct Shards(Vec<Shard>);

impl Shards {
    fn locate(&self, index: usize) -> (&Shard, usize) {
        let shard = &self.0[self.0.partition_point(|shard| shard.start <= index) - 1];
        (shard, index - shard.start)
    }
}

impl Source for Shards {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |shard| shard.start + shard.images.len())
    }

    fn name(&self, index: usize) -> String {
        let (shard, index) = self.locate(index);
        format!("{}{}", shard.name, shard.images.name(index))
    }

    fn load(&self, index: usize) -> Result<Image> {
        let (shard, index) = self.locate(index);
        shard.images.load(index)
    }

    fn stored_size(&self, index: usize) -> u64 {
        let (shard, index) = self.locate(index);
        shard.images.stored_size(index)
    }
}

/// The images at `path`, and the folder that their names are relative to.
pub(super) fn open(path: &Path) -> Result<(PathBuf, Box<dyn Source>)> {
    let metadata = path.metadata().map_err(|cause| match cause.kind() {
        std::io::ErrorKind::NotFound => Error::input(format!("{} does not exist", path.display())),
        _ => Error::reading(path, cause),
    })?;
    let (root, files) = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if metadata.is_file() => (parent, vec![PathBuf::from(name)]),
        _ => (path, folder::walk(path)?),
    };
    let (mut images, mut containers) = (Vec::new(), Vec::new());
    for file in files {
        match opener(&file) {
            Some(open) => containers.push((file, open)),
            None if folder::is_image_file(&root.join(&file)) => images.push(file),
            None => {}
        }
    }
    // In a folder that is mostly pictures, an archive or an array is a backup or a list of labels.
    if images.len() > containers.len() {
        containers.clear();
    }
    let (shards, passed_over) = open_shards(root, containers)?;
    let source: Box<dyn Source> = match (images.first(), shards.0.first()) {
        (Some(_), None) => Box::new(Files { root: root.to_owned(), paths: images }),
        (None, Some(_)) => Box::new(shards),
        (Some(image), Some(shard)) => {
            let (folder, image, shard) = (path.display(), image.display(), &shard.name);
            return Err(Error::input(format!("{folder} holds both loose images ({image}) and packed ones ({shard})"))
                .advise("Name one file, or a folder with only one of the two"));
        }
        (None, None) => {
            let empty = Error::input(format!("{} holds no images", path.display()));
            return Err(empty.advise(passed_over.as_deref().unwrap_or(WHAT_IS_READ)));
        }
    };
    Ok((root.to_owned(), source))
}

/// The containers that hold images, and why the first of the others does not.
fn open_shards(root: &Path, containers: Vec<(PathBuf, Opener)>) -> Result<(Shards, Option<String>)> {
    let (mut shards, mut passed_over, scratch) = (Shards::default(), None, Arc::default());
    for (file, open) in containers {
        let (path, name) = (root.join(&file), file.display().to_string());
        let contents = decode::contained(|| open(&path, &scratch)).map_err(|error| match error.kind() {
            ErrorKind::Input => Error::reading(&path, error),
            _ => error,
        })?;
        match contents {
            Contents::Images(images) if images.len() > 0 => shards.0.push(Shard { name, start: shards.len(), images }),
            Contents::Images(_) => {}
            Contents::Other(reason) => passed_over = passed_over.or(Some(format!("In {name}, {reason}"))),
        }
    }
    Ok((shards, passed_over))
}
