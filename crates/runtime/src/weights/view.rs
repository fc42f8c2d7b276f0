//! Strided views of a mapped file. Every bound is checked when a view is made, so reading one cannot fail.

use std::borrow::Cow;
use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::truncated;
use crate::{Error, Result};

const MAX_RANK: usize = 32;

/// The bytes that a file may describe beyond those it holds. `expand` saves one element for many, so a few bytes
/// can otherwise describe a tensor that fills the memory.
pub(super) const MAX_EXPANSION: usize = 64 << 20;

/// The bytes behind one or more tensors.
pub(super) enum Buffer {
    Mapped(Mmap),
    /// An entry of an archive that somebody compressed.
    Inflated(Vec<u8>),
}

impl Buffer {
    pub fn map(path: &Path) -> Result<Arc<Self>> {
        let failed = |cause| Error::reading(path, cause);
        // Asked first, because opening a pipe would wait for a writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::reading(path, "it is not a regular file"));
        }
        let file = File::open(path).map_err(failed)?;
        // SAFETY: the map is read-only. It is sound unless the file is changed in place, which `WeightFile` tells
        // its users not to do, and which this module's writers avoid by renaming.
        let map = unsafe { Mmap::map(&file) }.map_err(failed)?;
        Ok(Arc::new(Self::Mapped(map)))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Inflated(bytes) => bytes,
        }
    }
}

/// A range that lies inside a buffer.
#[derive(Clone)]
pub(super) struct Region {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Region {
    pub fn whole(buffer: &Arc<Buffer>) -> Self {
        Self { buffer: Arc::clone(buffer), range: 0..buffer.len() }
    }

    pub fn part(&self, start: usize, length: usize) -> Result<Self> {
        match start.checked_add(length) {
            Some(end) if end <= self.len() => {
                Ok(Self { buffer: Arc::clone(&self.buffer), range: self.range.start + start..self.range.start + end })
            }
            _ => Err(truncated(format!("{length} bytes are expected at offset {start} of {}", self.len()))),
        }
    }

    /// Stops the pages from counting towards this process's memory. They stay in the system's file cache.
    fn release(&self) {
        #[cfg(unix)]
        if let Buffer::Mapped(map) = &*self.buffer {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the pages of a read-only file map come back with the same contents, so borrows stay valid.
            // This is only advice, and failing to give it changes no result.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// A tensor's elements: runs of adjacent bytes, repeated along each axis that is not stored row-major.
#[derive(Clone)]
pub(super) struct View {
    region: Region,
    run: usize,
    /// Counts and strides in bytes, outermost first.
    axes: Vec<(usize, usize)>,
}

/// The bytes of a row-major tensor, or an error if no machine could hold it.
fn byte_length(element: usize, shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::input(format!("it has {} dimensions, and the limit is {MAX_RANK}", shape.len())));
    }
    // An empty tensor's other dimensions count too, because candle multiplies them to make strides.
    match shape.iter().try_fold(element, |length, &count| length.checked_mul(count.max(1))) {
        Some(length) if isize::try_from(length).is_ok() => Ok(if shape.contains(&0) { 0 } else { length }),
        _ => Err(Error::input(format!("its shape {shape:?} is absurdly large"))),
    }
}

impl View {
    pub fn row_major(storage: &Region, start: usize, element: usize, shape: &[usize]) -> Result<Self> {
        let run = byte_length(element, shape)?;
        Ok(Self { region: storage.part(start, run)?, run, axes: Vec::new() })
    }

    /// `offset` and `strides` count elements, as in PyTorch.
    pub fn strided(
        storage: &Region,
        offset: usize,
        element: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let length = byte_length(element, shape)?;
        if shape.len() != strides.len() {
            return Err(Error::input(format!("it has {} dimensions but {} strides", shape.len(), strides.len())));
        }
        if length == 0 {
            return Self::row_major(storage, 0, element, shape);
        }
        // Saturated sizes fit no storage, so the one bounds check below catches overflow as well.
        let axes = shape.iter().zip(strides).map(|(&count, stride)| (count, stride.saturating_mul(element)));
        let mut axes: Vec<_> = axes.filter(|&(count, _)| count > 1).collect();
        let span =
            axes.iter().fold(element, |span, &(count, stride)| span.saturating_add(stride.saturating_mul(count - 1)));
        let region = storage.part(offset.saturating_mul(element), span)?;
        if length.saturating_sub(span) > MAX_EXPANSION {
            return Err(Error::input(format!("it expands {span} stored bytes to {length}, which is absurdly many")));
        }
        let mut run = element;
        while let Some((count, _)) = axes.pop_if(|&mut (_, stride)| stride == run) {
            run *= count;
        }
        Ok(Self { region, run, axes })
    }

    /// The length of [`Self::bytes`].
    pub fn length(&self) -> usize {
        self.axes.iter().fold(self.run, |length, (count, _)| length * count)
    }

    pub fn bytes(&self) -> Cow<'_, [u8]> {
        if self.axes.is_empty() {
            return Cow::Borrowed(&self.region);
        }
        let mut gathered = Vec::with_capacity(self.length());
        gather(&self.region, &self.axes, self.run, &mut gathered);
        Cow::Owned(gathered)
    }

    /// Lends the bytes to `copy` and then releases their pages, so that a model is not resident twice.
    pub fn consume<T>(&self, copy: impl FnOnce(&[u8]) -> T) -> T {
        let result = copy(&self.bytes());
        self.region.release();
        result
    }
}

fn gather(source: &[u8], axes: &[(usize, usize)], run: usize, out: &mut Vec<u8>) {
    match *axes {
        [] => out.extend_from_slice(&source[..run]),
        [(count, stride), ref inner @ ..] => (0..count).for_each(|i| gather(&source[i * stride..], inner, run, out)),
    }
}
