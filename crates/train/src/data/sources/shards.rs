//! Container files, one after another.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, ErrorKind, Result};

use super::kinds::Container;
use super::scratch::Scratch;
use super::{Contents, Source, arrays, arrow, tar};
use crate::data::notes::Notes;
use crate::data::{Image, decode};

pub(super) const NO_IMAGES: &str = "passed over, as holding no images that are read";

struct Shard {
    path: PathBuf,
    name: String,
    /// The index of its first image.
    start: usize,
    images: Box<dyn Source>,
}

pub(super) struct Shards(Vec<Shard>);

/// Adds to `remarks` what the file holds and is not read.
fn open_one(path: &Path, container: Container, scratch: &Arc<Scratch>, remarks: &mut Vec<String>) -> Result<Contents> {
    match container {
        Container::Tar => tar::open(path, scratch, remarks),
        Container::Arrow => arrow::open(path, remarks),
        Container::Npy => arrays::open_npy(path),
        Container::Npz => arrays::open_npz(path, scratch, remarks),
        #[cfg(feature = "parquet")]
        Container::Parquet => super::parquet::open(path, scratch, remarks),
        #[cfg(not(feature = "parquet"))]
        Container::Parquet => Err(Error::input("this build of sconce-train lacks the `parquet` feature")),
    }
}

impl Shards {
    /// The files under `root` that hold images, and why the first of the others does not.
    pub fn open(root: &Path, files: &[(PathBuf, Container)], notes: &mut Notes) -> Result<(Self, Option<String>)> {
        let scratch = Arc::new(Scratch::shared(files.iter().map(|(file, _)| root.join(file))));
        let mut shards = Self(Vec::new());
        let mut first_without_images = None;
        for (file, container) in files {
            let path = root.join(file);
            let name = file.display().to_string();
            let mut remarks = Vec::new();
            let opened = decode::contained(|| open_one(&path, *container, &scratch, &mut remarks));
            let contents = opened.map_err(|error| match error.kind() {
                ErrorKind::Input => Error::reading(&path, error),
                _ => error,
            })?;
            for remark in remarks {
                notes.add(&remark, &name);
            }
            match contents {
                Contents::Images(images) if images.len() > 0 => {
                    shards.0.push(Shard { path, name, start: shards.len(), images });
                }
                Contents::Images(_) => notes.add("passed over, as empty", name),
                Contents::Other(reason) => {
                    first_without_images.get_or_insert_with(|| format!("In {name}, {reason}"));
                    notes.add(NO_IMAGES, name);
                }
            }
        }
        Ok((shards, first_without_images))
    }

    pub fn first_name(&self) -> Option<&str> {
        self.0.first().map(|shard| shard.name.as_str())
    }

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

    fn member(&self, index: usize) -> Option<&str> {
        let (shard, index) = self.locate(index);
        shard.images.member(index)
    }

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        let (shard, index) = self.locate(index);
        shard.images.load(index, format)
    }

    fn check(&self, format: PixelFormat) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|shard| shard.images.check(format).map_err(|error| Error::reading(&shard.path, error)))
    }

    fn labels(&self) -> Result<Option<Vec<i64>>> {
        let of_shard = |shard: &Shard| {
            let labels = decode::contained(|| shard.images.labels());
            labels.map_err(|error| Error::reading(&shard.path, error.within("its labels")))
        };
        Ok(self.0.iter().map(of_shard).collect::<Result<Option<Vec<_>>>>()?.map(|labels| labels.concat()))
    }

    fn stored_size(&self, index: usize) -> u64 {
        let (shard, index) = self.locate(index);
        shard.images.stored_size(index)
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        let (shard, index) = self.locate(index);
        shard.images.excerpt(index)
    }
}
