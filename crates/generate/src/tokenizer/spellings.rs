//! The bytes that each token stands for.

/// All in one array, since a request with a stop string looks its token up between two steps, while the GPU waits.
pub(super) struct Spellings {
    bytes: Vec<u8>,
    /// Where each id's begin and end.
    places: Vec<[usize; 2]>,
}

impl Spellings {
    /// Room for the ids below `end`, none of which has bytes yet.
    pub(super) fn new(end: usize) -> Self {
        Self { bytes: Vec::new(), places: vec![[0, 0]; end] }
    }

    pub(super) fn set(&mut self, id: u32, bytes: impl Iterator<Item = u8>) {
        let start = self.bytes.len();
        self.bytes.extend(bytes);
        self.places[id as usize] = [start, self.bytes.len()];
    }

    /// A `token` of the byte-level vocabulary. One with a letter that spells no byte stands for its own text.
    pub(super) fn set_spelled(&mut self, id: u32, token: &str) {
        if token.chars().all(|letter| byte_spelled_by(letter).is_some()) {
            self.set(id, token.chars().filter_map(byte_spelled_by));
        } else {
            self.set(id, token.bytes());
        }
    }

    /// An id without a token has none.
    pub(super) fn of(&self, id: u32) -> &[u8] {
        self.places.get(id as usize).map_or(&[], |&[start, end]| &self.bytes[start..end])
    }
}

/// A printable Latin-1 byte spells itself. The other 68 are spelled, in order, from U+0100 on.
pub(super) fn byte_spelled_by(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100.. => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(code as usize - 0x100),
        _ => None,
    }
}
