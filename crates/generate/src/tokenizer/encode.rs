//! Encodes a text of any length, a piece at a time.
//!
//! The `tokenizers` crate needs over 100 bytes for each byte that it is given. But it cuts text into words before it
//! merges anything, so pieces that end between two words give the ids of the whole.

use sconce_runtime::{Error, Result};
use tokenizers::{AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizer};

use super::Tokenizer;

const PIECE_BYTES: usize = if cfg!(test) { 1 << 10 } else { 1 << 14 };
/// A piece grows up to this size in search of a place to end.
const MAX_PIECE_BYTES: usize = 1 << 20;
/// The words before a piece's end can depend on the text after it, as when white space goes on.
const UNSETTLED_WORDS: usize = 3;
/// How many places are tried as a piece's end before the piece grows.
const TRIES: usize = 16;
/// Normalising turns at most this many bytes into one.
const MAX_SHRINKAGE: usize = 4;

/// What the pre-tokenizer cuts a text into. No token spans two words.
struct Word {
    /// Its offset in the text.
    start: usize,
    /// As the vocabulary spells it.
    spelling: String,
    /// Set if it is an added token.
    id: Option<u32>,
}

/// The ids of a text so far.
struct Ids {
    ids: Vec<u32>,
    /// The work stops once this many are certain to be too few.
    context: usize,
}

impl Tokenizer {
    /// The tokens of plain text, after a BOS token if the model uses one. Qwen3 and SmolLM2 do not.
    ///
    /// A special token that the text spells is read as that token. A word of over 1 MiB is refused.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_within(text, usize::MAX)
    }

    /// The tokens of exactly `text`. This is for a rendered chat, whose template has written any BOS itself.
    pub fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_quoted(text, &[], usize::MAX)
    }

    /// As [`Self::encode`], but gives up on a text that is far longer than `context` tokens.
    pub(crate) fn encode_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let mut ids = Ids { ids: self.prefix.clone(), context };
        self.append(text, self.shared.encoder.get_added_vocabulary(), &mut ids)?;
        ids.ids.extend(&self.suffix);
        Ok(ids.ids)
    }

    /// As [`Self::encode_verbatim`], but a special token that spans one of the ascending `barriers` is text.
    pub(crate) fn encode_quoted(&self, text: &str, barriers: &[usize], context: usize) -> Result<Vec<u32>> {
        let mut ids = Ids { ids: Vec::new(), context };
        let is_quoted = |place: &std::ops::Range<usize>| {
            let next = barriers.partition_point(|&barrier| barrier <= place.start);
            barriers.get(next).is_some_and(|&barrier| barrier < place.end)
        };
        if !self.shared.special.find(text).any(|(place, ..)| is_quoted(&place)) {
            self.append(text, self.shared.encoder.get_added_vocabulary(), &mut ids)?;
            return Ok(ids.ids);
        }
        let mut done = 0;
        for (place, id, token) in self.shared.special.find(text).filter(|(place, ..)| !is_quoted(place)) {
            let before = &text[done.min(place.start)..place.start];
            self.append(if token.lstrip { before.trim_end() } else { before }, &self.shared.without_special, &mut ids)?;
            ids.ids.push(id);
            done = if token.rstrip { text.len() - text[place.end..].trim_start().len() } else { place.end };
        }
        self.append(&text[done..], &self.shared.without_special, &mut ids)?;
        Ok(ids.ids)
    }

    fn append(&self, mut text: &str, added: &AddedVocabulary, ids: &mut Ids) -> Result<()> {
        while !text.is_empty() {
            let fewest_to_come = text.len() / (MAX_SHRINKAGE * self.shared.longest_token.max(1));
            if ids.ids.len() + fewest_to_come > ids.context {
                let problem = format!("the prompt has more tokens than the model's context of {}", ids.context);
                return Err(Error::input(problem).advise("Shorten it"));
            }
            let (words, length) = self.next_piece(text, added)?;
            for word in words {
                if let Some(id) = word.id {
                    ids.ids.push(id);
                } else {
                    let tokens = self.shared.encoder.get_model().tokenize(&word.spelling).map_err(cannot_tokenize)?;
                    ids.ids.extend(tokens.iter().map(|token| token.id));
                }
            }
            text = &text[length..];
        }
        Ok(())
    }

    /// The first words of `text`, and how many of its bytes they cover.
    fn next_piece(&self, text: &str, added: &AddedVocabulary) -> Result<(Vec<Word>, usize)> {
        let mut size = PIECE_BYTES;
        while size <= MAX_PIECE_BYTES {
            let piece = &text[..text.floor_char_boundary(size)];
            let mut words = self.words(piece, added)?;
            if piece.len() == text.len() {
                return Ok((words, text.len()));
            }
            if let Some(cut) = self.find_cut(piece, &words, added)? {
                let length = words[cut].start;
                words.truncate(cut);
                return Ok((words, length));
            }
            size *= 2;
        }
        let start: String = text.chars().take(20).collect();
        let problem = format!("a word is too long: the {} MiB from {start:?} on have no break", MAX_PIECE_BYTES >> 20);
        Err(cannot_tokenize(problem).advise("Break it with spaces or line ends"))
    }

    /// The index of a late word before which no later text can change anything, and with which a piece can begin.
    fn find_cut(&self, piece: &str, words: &[Word], added: &AddedVocabulary) -> Result<Option<usize>> {
        // The piece may end inside an added token.
        let settled_bytes = piece.len().saturating_sub(MAX_SHRINKAGE * self.shared.longest_token);
        let settled = words.partition_point(|word| word.start < settled_bytes).saturating_sub(UNSETTLED_WORDS);
        for cut in (1..settled).rev().take(TRIES) {
            let Some(tail) = piece.get(words[cut].start..).filter(|tail| tail.len() < piece.len()) else { continue };
            // Some tokenizers treat a text's start differently, and a word can begin inside a composed character.
            let alone = self.words(tail, added)?;
            if alone.iter().map(Word::content).eq(words[cut..].iter().map(Word::content)) {
                return Ok(Some(cut));
            }
        }
        Ok(None)
    }

    fn words(&self, text: &str, added: &AddedVocabulary) -> Result<Vec<Word>> {
        let encoder = &self.shared.encoder;
        let mut words = added.extract_and_normalize(encoder.get_normalizer(), text);
        if let Some(pre_tokenizer) = encoder.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words).map_err(cannot_tokenize)?;
        }
        let splits = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let words = splits.into_iter().map(|(spelling, (start, _), tokens)| {
            let id = tokens.iter().flatten().next().map(|token| token.id);
            Word { start, spelling: spelling.into(), id }
        });
        Ok(words.collect())
    }
}

impl Word {
    fn content(&self) -> (&str, Option<u32>) {
        (&self.spelling, self.id)
    }
}

fn cannot_tokenize(cause: impl std::fmt::Display) -> Error {
    Error::input(format!("cannot tokenize the text: {cause}"))
}
