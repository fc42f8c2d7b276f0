//! Positioned reads from a data file, or from the scratch file that it was unpacked into.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use sconce_runtime::{Error, Result};

use super::scratch::Scratch;
use crate::data::decode;

const EXCERPT_BYTES: u64 = 1 << 14;

/// A run of bytes in a file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub start: u64,
    pub length: u64,
}

pub(super) enum Place {
    File(PathBuf),
    Scratch(Arc<Scratch>),
}

impl Place {
    /// Opens a file anew each time: a data set can have more shards than a process may keep open.
    pub fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        match self {
            Self::File(path) => read(&File::open(path).map_err(Error::input)?, extent),
            Self::Scratch(scratch) => scratch.read(extent),
        }
    }

    /// The middle of `extent`, where images differ most, or nothing if it cannot be read.
    pub fn excerpt(&self, extent: Extent) -> Vec<u8> {
        let length = extent.length.min(EXCERPT_BYTES);
        if length == 0 {
            return Vec::new();
        }
        self.read(Extent { start: extent.start + (extent.length - length) / 2, length }).unwrap_or_default()
    }
}

pub(super) fn read(file: &File, extent: Extent) -> Result<Vec<u8>> {
    let mut bytes = decode::buffer(extent.length)?;
    file.read_exact_at(&mut bytes, extent.start).map_err(Error::input)?;
    Ok(bytes)
}

/// A part of a file, read as if it were the whole.
pub(super) struct Window<'a> {
    file: &'a File,
    extent: Extent,
    position: u64,
}

impl<'a> Window<'a> {
    pub fn new(file: &'a File, extent: Extent) -> Self {
        Self { file, extent, position: 0 }
    }
}

impl Read for Window<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.extent.length.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.extent.start.saturating_add(self.position))?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for Window<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.extent.length.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
