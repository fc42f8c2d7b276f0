//! Random access to a collection of images, wherever it is kept.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::sources::{self, Encoded, Files, Opened, Source};
use super::{Catalog, Image};

/// At most this many images have some of their bytes in the content fingerprint.
const EXCERPTS: usize = 256;

/// An image that could not be read and was left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Where it is: a file, `shard.tar/member.jpg`, or `table.parquet[row]`.
    pub path: String,
    /// What is wrong with it.
    pub reason: String,
}

/// A numbered collection of images. It holds an index and no pixels, and clones share it.
#[derive(Clone)]
pub struct Dataset {
    /// The folder that names are relative to.
    root: Arc<Path>,
    source: Arc<dyn Source>,
    /// For a subset, the source's index of each image.
    chosen: Option<Arc<[usize]>>,
    notes: Arc<[String]>,
    format: PixelFormat,
}

impl Dataset {
    /// Opens an image, a `.tar`, `.tar.gz`, `.parquet`, `.arrow`, `.npy` or `.npz` file, or a folder of any depth of
    /// those, with all of its splits.
    ///
    /// Files are taken in bytewise order of their paths. Hidden files and files of other kinds are ignored, and
    /// [`Dataset::notes`] names those that may hold pictures.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(path, None, PixelFormat::RGB)
    }

    /// Opens one split of what [`Dataset::open`] would, such as `validation`. `all` is every split.
    pub fn open_split(path: impl AsRef<Path>, split: &str) -> Result<Self> {
        Self::open_as(path, Some(split), PixelFormat::RGB)
    }

    /// Opens one `split` or all, to be read in another format than 8-bit RGB.
    pub fn open_as(path: impl AsRef<Path>, split: Option<&str>, format: PixelFormat) -> Result<Self> {
        Self::list(path.as_ref(), split)?.read_as(format)
    }

    /// Finds the images, before it is known what they are to be read as.
    #[doc(hidden)]
    pub fn list(path: &Path, split: Option<&str>) -> Result<Self> {
        Catalog::open(path)?.read(split)
    }

    /// The same images in `format`. An array that cannot be read so is an error at once, not a list of damaged images.
    pub(crate) fn read_as(&self, format: PixelFormat) -> Result<Self> {
        self.source.check(format)?;
        Ok(Self { format, ..self.clone() })
    }

    /// What the pixels of its images hold.
    pub fn format(&self) -> PixelFormat {
        self.format
    }

    /// Each image's class, if its source states one.
    pub(super) fn stated_labels(&self) -> Result<Option<Vec<i64>>> {
        let Some(labels) = self.source.labels()? else { return Ok(None) };
        Ok((0..self.len()).map(|index| labels.get(self.locate(index)?).copied()).collect())
    }

    pub(super) fn opened(Opened { root, source, notes }: Opened) -> Self {
        Self { root: root.into(), source: source.into(), chosen: None, notes: notes.into(), format: PixelFormat::RGB }
    }

    /// Sentences for the user, which say what was taken and what was passed over in opening it.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub(super) fn noting(self, note: String) -> Self {
        Self { notes: [note].into_iter().chain(self.notes.iter().cloned()).collect(), ..self }
    }

    /// These image files, in this order, named by their paths as given.
    pub fn from_files(paths: Vec<PathBuf>) -> Self {
        Self::rootless(Files { root: PathBuf::new(), paths })
    }

    /// Image files that are already in memory, each with its name.
    pub fn from_encoded(files: Vec<(String, Cow<'static, [u8]>)>) -> Self {
        Self::rootless(Encoded(files))
    }

    fn rootless(source: impl Source + 'static) -> Self {
        Self {
            root: Path::new("").into(),
            source: Arc::new(source),
            chosen: None,
            notes: Arc::default(),
            format: PixelFormat::RGB,
        }
    }

    /// How many images there are, counting any damaged ones.
    pub fn len(&self) -> usize {
        self.chosen.as_ref().map_or_else(|| self.source.len(), |chosen| chosen.len())
    }

    /// Whether there are no images. [`Dataset::open`] never returns such a set.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The name of an image, relative to the folder that was opened.
    pub fn name(&self, index: usize) -> String {
        self.locate(index).map_or_else(|| format!("image {index}"), |index| self.source.name(index))
    }

    /// The path of an image inside its archive, if it is in one.
    pub(super) fn member(&self, index: usize) -> Option<&str> {
        self.source.member(self.locate(index)?)
    }

    /// Reads and decodes an image.
    pub fn load(&self, index: usize) -> Result<Image> {
        self.load_or_skip(index)?.map_err(|skipped| skipped.to_error())
    }

    /// A digest of the number of images and their names. Moving the data keeps it; adding or renaming changes it.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hasher = Sha256::new();
        for index in 0..self.len() {
            hasher.update(self.name(index));
            hasher.update([0]);
        }
        self.summarise(hasher)
    }

    /// A digest of the images' names and stored sizes, and of excerpts from some, since raw pixels always take the same
    /// room. Copying or moving the data keeps it; adding, removing, renaming or replacing images changes it.
    ///
    /// It asks for each file's size, so compute it once.
    pub(crate) fn content_fingerprint(&self) -> String {
        let mut hasher = Sha256::new();
        let stride = self.len().div_ceil(EXCERPTS);
        for index in 0..self.len() {
            let Some(inner) = self.locate(index) else { continue };
            hasher.update(self.source.name(inner));
            hasher.update([0]);
            hasher.update(self.source.stored_size(inner).to_le_bytes());
            if index.is_multiple_of(stride) {
                hasher.update(self.source.excerpt(inner));
            }
        }
        self.summarise(hasher)
    }

    fn summarise(&self, hasher: Sha256) -> String {
        let digest: String = hasher.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{}-{digest}", self.len())
    }

    /// The images that are not in the file or folder at `path`.
    pub(crate) fn outside(&self, path: &Path) -> Self {
        let (Ok(root), Ok(path)) = (self.root.canonicalize(), path.canonicalize()) else { return self.clone() };
        if root.starts_with(&path) {
            return self.subset(Vec::new());
        }
        let Ok(inside) = path.strip_prefix(root).map(Path::to_string_lossy) else { return self.clone() };
        let is_whole_name = |rest: &str| rest.is_empty() || rest.starts_with(['/', '[']);
        self.filter(|name| !name.strip_prefix(&*inside).is_some_and(is_whole_name))
    }

    /// The images of the kinds that release 0.1.0 found.
    pub(crate) fn of_first_release(&self) -> Self {
        self.filter(sources::first_release_counted)
    }

    fn filter(&self, keeps_name: impl Fn(&str) -> bool) -> Self {
        self.subset((0..self.len()).filter(|&index| keeps_name(&self.name(index))).collect())
    }

    /// The images at `indices`, renumbered from zero. An index out of range is an error when it is loaded.
    #[must_use]
    pub fn subset(&self, indices: Vec<usize>) -> Self {
        let chosen = indices.into_iter().map(|index| self.locate(index).unwrap_or(usize::MAX)).collect();
        Self { chosen: Some(chosen), ..self.clone() }
    }

    /// The inner error is a fault of this one image. The outer one, such as a full disk, is no reason to skip it.
    pub(super) fn load_or_skip(&self, index: usize) -> Result<Result<Image, Skipped>> {
        let inner = self.locate(index).ok_or_else(|| Error::input(format!("the data set has no image {index}")))?;
        match self.source.load(inner, self.format) {
            Err(error) if error.kind() == ErrorKind::Input => {
                let path = self.root.join(self.source.name(inner)).display().to_string();
                Ok(Err(Skipped { path, reason: error.to_string() }))
            }
            other => other.map(Ok),
        }
    }

    fn locate(&self, index: usize) -> Option<usize> {
        let inner = self.chosen.as_ref().map_or(Some(index), |chosen| chosen.get(index).copied());
        inner.filter(|&inner| inner < self.source.len())
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("root", &self.root).field("len", &self.len()).finish()
    }
}

impl Skipped {
    pub(super) fn to_error(&self) -> Error {
        Error::reading(Path::new(&self.path), &self.reason)
    }

    pub(super) fn to_strict_error(&self) -> Error {
        self.to_error().advise("Remove it, or turn strict mode off to skip damaged images")
    }
}
