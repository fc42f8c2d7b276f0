//! The kinds of place that images are kept in.
//!
//! A source keeps an index and reads each image with a positioned read, so memory does not grow with the pixels and
//! no file stays open. What can only be read from its start is unpacked once into a scratch file.

mod arrays;
mod arrow;
mod columns;
mod folder;
mod kinds;
mod listing;
#[cfg(feature = "parquet")]
mod parquet;
mod scratch;
mod shards;
mod storage;
mod tar;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::path::PathBuf;

use sconce_models::vision::PixelFormat;
use sconce_runtime::Result;

pub(super) use self::kinds::{Container, first_release_counted};
pub(super) use self::listing::{Listing, Opened};
use self::storage::{Extent, Place};
use super::{Image, decode};

/// Numbered images. Callers keep `index` below `len`.
pub(super) trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// The image's name. A shard gives only what follows its own file name.
    fn name(&self, index: usize) -> String;

    /// The image's path inside its archive, if it is in one.
    fn member(&self, _index: usize) -> Option<&str> {
        None
    }

    /// An `Input` error means that this image is damaged, and gives the cause without the place.
    fn load(&self, index: usize, format: PixelFormat) -> Result<Image>;

    /// Fails if it is plain that none of the images can be read in `format`.
    fn check(&self, _format: PixelFormat) -> Result<()> {
        Ok(())
    }

    /// The class of every image, if the source states them.
    fn labels(&self) -> Result<Option<Vec<i64>>> {
        Ok(None)
    }

    /// The bytes that the image takes, or its share of those that hold it.
    fn stored_size(&self, index: usize) -> u64;

    /// Some of those bytes, or none if they cannot be read.
    fn excerpt(&self, index: usize) -> Vec<u8>;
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

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        decode::file(&self.root.join(&self.paths[index]), format)
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.root.join(&self.paths[index]).metadata().map_or(0, |metadata| metadata.len())
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        Place::File(self.root.join(&self.paths[index])).excerpt(Extent { start: 0, length: self.stored_size(index) })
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

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        decode::bytes(&self.0[index].1, format)
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.0[index].1.len() as u64
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        self.0[index].1.to_vec()
    }
}

/// What a sound container file turned out to hold.
enum Contents {
    Images(Box<dyn Source>),
    /// Labels or metadata, perhaps, with the reason that it is not images.
    Other(String),
}
