//! The little of FlatBuffers that Arrow's headers need. Anything out of bounds reads as absent.

/// A record whose fields are numbered in the order that its schema declares them.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    bytes: &'a [u8],
    start: usize,
}

fn bytes_at<const N: usize>(bytes: &[u8], position: usize) -> Option<[u8; N]> {
    bytes.get(position..)?.first_chunk().copied()
}

/// Where the offset at `position` points.
fn follow(bytes: &[u8], position: usize) -> Option<usize> {
    position.checked_add(u32::from_le_bytes(bytes_at(bytes, position)?) as usize)
}

impl<'a> Table<'a> {
    pub fn root(bytes: &'a [u8]) -> Option<Self> {
        Some(Self { bytes, start: follow(bytes, 0)? })
    }

    /// Where a field is. One that has its default value is left out.
    fn position(self, field: usize) -> Option<usize> {
        let back = i32::from_le_bytes(bytes_at(self.bytes, self.start)?);
        let directory = self.start.checked_add_signed(-(back as isize))?;
        let entry = |offset: usize| {
            bytes_at(self.bytes, directory + offset).map(|entry| usize::from(u16::from_le_bytes(entry)))
        };
        // The directory starts with its own length and the table's.
        let slot = 4 + 2 * field;
        if slot >= entry(0)? {
            return None;
        }
        entry(slot).filter(|&offset| offset != 0).map(|offset| self.start + offset)
    }

    /// A number's little-endian bytes, which are zero by default.
    pub fn scalar<const N: usize>(self, field: usize) -> [u8; N] {
        self.position(field).and_then(|position| bytes_at(self.bytes, position)).unwrap_or([0; N])
    }

    pub fn table(self, field: usize) -> Option<Self> {
        Some(Self { start: follow(self.bytes, self.position(field)?)?, ..self })
    }

    /// Where a vector's elements start, and the elements, of `N` bytes each.
    fn elements<const N: usize>(self, field: usize) -> Option<(usize, &'a [[u8; N]])> {
        let start = follow(self.bytes, self.position(field)?)?;
        let count = u32::from_le_bytes(bytes_at(self.bytes, start)?) as usize;
        Some((start + 4, self.bytes[start + 4..].as_chunks().0.get(..count)?))
    }

    /// A vector of numbers or structs of `N` bytes each.
    pub fn vector<const N: usize>(self, field: usize) -> &'a [[u8; N]] {
        self.elements(field).map_or(&[], |(_, elements)| elements)
    }

    pub fn text(self, field: usize) -> &'a str {
        str::from_utf8(self.vector::<1>(field).as_flattened()).unwrap_or_default()
    }

    pub fn tables(self, field: usize) -> impl Iterator<Item = Self> {
        let (start, offsets) = self.elements::<4>(field).unwrap_or((0, &[]));
        (0..offsets.len()).filter_map(move |index| Some(Self { start: follow(self.bytes, start + 4 * index)?, ..self }))
    }
}
