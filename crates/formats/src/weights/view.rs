//! Strided views of a mapped file. Every bound is checked when a view is made, so reading one cannot fail.

use std::borrow::Cow;
use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::truncated;
use crate::{Error, Result};

pub(super) const MAX_RANK: usize = 32;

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

    /// The part of this region that `bytes` was borrowed from.
    pub fn locate(&self, bytes: &[u8]) -> Result<Self> {
        self.part(bytes.as_ptr().addr().wrapping_sub(self.as_ptr().addr()), bytes.len())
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

/// How a region holds a tensor's bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Raw,
    /// As UTF-8 text, in which each character stands for the byte of its number.
    Latin1,
}

/// A tensor's elements: runs of adjacent bytes, repeated along each axis that is not stored row-major.
#[derive(Clone)]
pub(super) struct View {
    region: Region,
    encoding: Encoding,
    run: usize,
    /// Counts and strides in bytes, outermost first.
    axes: Vec<(usize, usize)>,
    /// Whether the elements are stored as f32 and read as bf16.
    narrowed: bool,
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
    /// `axes` are counts and strides in bytes, which the caller has checked against the region.
    fn new(region: Region, encoding: Encoding, element: usize, mut axes: Vec<(usize, usize)>) -> Self {
        axes.retain(|&(count, _)| count > 1);
        let mut run = element;
        while let Some((count, _)) = axes.pop_if(|&mut (_, stride)| stride == run) {
            run *= count;
        }
        Self { region, encoding, run, axes, narrowed: false }
    }

    pub fn row_major(storage: &Region, start: usize, element: usize, shape: &[usize]) -> Result<Self> {
        let run = byte_length(element, shape)?;
        Ok(Self::new(storage.part(start, run)?, Encoding::Raw, run, Vec::new()))
    }

    /// A row-major array of `shape` that fills `region`, with its axes in `order`, which must be a permutation.
    pub fn transposed(
        region: Region,
        encoding: Encoding,
        element: usize,
        shape: &[usize],
        order: &[usize],
    ) -> Result<Self> {
        let length = byte_length(element, shape)?;
        let stored = match encoding {
            Encoding::Raw => Some(region.len()),
            Encoding::Latin1 => latin1_length(&region),
        };
        region.release();
        if stored != Some(length) {
            return Err(truncated(format!("an array of shape {shape:?} does not hold {length} bytes")));
        }
        if length == 0 {
            return Self::row_major(&region, 0, element, shape);
        }
        let axis = |&axis: &usize| (shape[axis], element * shape[axis + 1..].iter().product::<usize>());
        Ok(Self::new(region, encoding, element, order.iter().map(axis).collect()))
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
        let axes: Vec<_> = axes.collect();
        let span =
            axes.iter().fold(element, |span, &(count, stride)| span.saturating_add(stride.saturating_mul(count - 1)));
        let region = storage.part(offset.saturating_mul(element), span)?;
        if length.saturating_sub(span) > MAX_EXPANSION {
            return Err(Error::input(format!("it expands {span} stored bytes to {length}, which is absurdly many")));
        }
        Ok(Self::new(region, Encoding::Raw, element, axes))
    }

    /// The same f32 elements as bf16.
    pub fn narrowed_to_bf16(self) -> Self {
        Self { narrowed: true, ..self }
    }

    fn gathered_length(&self) -> usize {
        self.axes.iter().fold(self.run, |length, (count, _)| length * count)
    }

    /// The length of [`Self::bytes`].
    pub fn length(&self) -> usize {
        if self.narrowed { self.gathered_length() / 2 } else { self.gathered_length() }
    }

    pub fn bytes(&self) -> Cow<'_, [u8]> {
        let mut bytes = match self.encoding {
            Encoding::Raw => Cow::Borrowed(&*self.region),
            Encoding::Latin1 => Cow::Owned(decode_latin1(&self.region)),
        };
        if !self.axes.is_empty() {
            let mut gathered = Vec::with_capacity(self.gathered_length());
            gather(&bytes, &self.axes, self.run, &mut gathered);
            bytes = Cow::Owned(gathered);
        }
        if self.narrowed {
            bytes = bytes.as_chunks().0.iter().flat_map(|&value| round_to_bf16(f32::from_le_bytes(value))).collect();
        }
        bytes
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

/// The length of [`decode_latin1`], or `None` if the characters cannot all be below U+0100.
fn latin1_length(text: &[u8]) -> Option<usize> {
    let highest = text.iter().copied().max().unwrap_or(0);
    let length = text.iter().filter(|&&byte| byte < 0xc0).count();
    (highest <= 0xc3 && text.len() <= 2 * length).then_some(length)
}

/// UTF-8 writes the characters from U+0080 to U+00FF as `110000hh 10llllll`.
fn decode_latin1(text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    let mut high_bits = 0;
    for &byte in text {
        match byte {
            ..0x80 => bytes.push(byte),
            0x80..0xc0 => bytes.push(high_bits | (byte & 0x3f)),
            0xc0.. => high_bits = byte << 6,
        }
    }
    bytes
}

/// To the nearest, and ties to even, as PyTorch does.
fn round_to_bf16(value: f32) -> [u8; 2] {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | (1 << 22) } else { bits + 0x7fff + ((bits >> 16) & 1) };
    ((rounded >> 16) as u16).to_le_bytes()
}
