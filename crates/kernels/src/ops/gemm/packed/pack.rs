//! Copies an operand into the order that kernels read, in squares of eight words by eight.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::ops::Range;

use half::bf16;

use super::{LINE, Line};
use crate::ops::gemm::cpu::Matrix;

pub(super) const SQUARE: usize = 8;
/// How many stored rows ahead memory is asked for. Rows are too far apart for the processor to guess.
const ROWS_AHEAD: usize = 16;

/// A type whose values fill a word.
pub(super) trait Value: Copy + Default + Sync {
    const PER_WORD: usize = 4 / size_of::<Self>();

    /// Eight words, each from one column of [`Self::PER_WORD`] rows that are `pitch` apart.
    ///
    /// # Safety
    /// The processor must have AVX2, and those values must be readable.
    unsafe fn words_down(first: *const Self, pitch: usize) -> __m256;
}

impl Value for f32 {
    #[inline(always)]
    unsafe fn words_down(first: *const Self, _: usize) -> __m256 {
        // SAFETY: the caller's promise.
        unsafe { _mm256_loadu_ps(first) }
    }
}

impl Value for bf16 {
    #[inline(always)]
    unsafe fn words_down(first: *const Self, pitch: usize) -> __m256 {
        // SAFETY: the caller's promise.
        unsafe {
            let low = _mm256_cvtepu16_epi32(_mm_loadu_si128(first.cast()));
            let high = _mm256_cvtepu16_epi32(_mm_loadu_si128(first.add(pitch).cast()));
            _mm256_castsi256_ps(_mm256_or_si256(low, _mm256_slli_epi32::<16>(high)))
        }
    }
}

/// The rows of `a` or the columns of `b`, as vectors of terms. Past its edges it is zero.
pub(super) struct Operand<'a, T> {
    values: &'a [T],
    /// Whether a stored row is a vector. Otherwise it is one term of all vectors.
    by_vectors: bool,
    /// As it is stored.
    height: usize,
    width: usize,
    pitch: usize,
}

impl<'a, T: Value> Operand<'a, T> {
    pub(super) fn new(matrix: Matrix<'a, T>, vectors: usize, terms: usize) -> Self {
        assert!(matrix.holds(vectors, terms) && matrix.strides.contains(&1), "a product left its operands");
        let Matrix { values, strides: [down, along] } = matrix;
        if along == 1 {
            Self { values, by_vectors: true, height: vectors, width: terms, pitch: down }
        } else {
            Self { values, by_vectors: false, height: terms, width: vectors, pitch: along }
        }
    }

    /// The words in a vector.
    pub(super) fn words(&self) -> usize {
        (if self.by_vectors { self.width } else { self.height }).div_ceil(T::PER_WORD)
    }

    /// Fills `target` with `words` of the vectors from `first` on, each `pitch` lines after the last.
    #[target_feature(enable = "avx2")]
    pub(super) fn pack_rows(&self, first: usize, pitch: usize, words: Range<usize>, target: &mut [MaybeUninit<Line>]) {
        let extent = [target.len() / pitch, words.len().next_multiple_of(LINE)];
        match self.by_vectors {
            true => self.pack::<true, true>([first, words.start], extent, target, pitch * LINE),
            false => self.pack::<false, true>([first, words.start], extent, target, pitch * LINE),
        }
    }

    /// Fills `target` with so many `lines` for each of `words`, which hold that word of the vectors from `first` on.
    #[target_feature(enable = "avx2")]
    pub(super) fn pack_panel(&self, first: usize, lines: usize, words: Range<usize>, target: &mut [MaybeUninit<Line>]) {
        let extent = [lines * LINE, words.len().next_multiple_of(LINE)];
        match self.by_vectors {
            true => self.pack::<true, false>([first, words.start], extent, target, lines * LINE),
            false => self.pack::<false, false>([first, words.start], extent, target, lines * LINE),
        }
    }

    /// `start` and `extent` count vectors and words. The constants say whether the rows of this operand are vectors, and
    /// whether those of `target` are, which are `pitch` words apart.
    #[target_feature(enable = "avx2")]
    fn pack<const FROM_VECTORS: bool, const TO_VECTORS: bool>(
        &self,
        start: [usize; 2],
        extent: [usize; 2],
        target: &mut [MaybeUninit<Line>],
        pitch: usize,
    ) {
        let in_order =
            |[vectors, words]: [usize; 2], by_vectors| if by_vectors { [vectors, words] } else { [words, vectors] };
        let [rows, columns] = in_order(extent, TO_VECTORS);
        let fits = columns <= pitch && rows * pitch <= target.len() * LINE;
        assert!(fits && (rows | columns).is_multiple_of(SQUARE), "packing left its buffer");
        let ([top, left], [height, width]) = (in_order(start, FROM_VECTORS), in_order(extent, FROM_VECTORS));
        for down in (0..height).step_by(SQUARE) {
            for across in (0..width).step_by(SQUARE) {
                let mut square = self.square::<FROM_VECTORS>(top + down, left + across);
                let mut offset = down * pitch + across;
                if FROM_VECTORS != TO_VECTORS {
                    square = transposed(square);
                    offset = across * pitch + down;
                }
                for (row, words) in square.into_iter().enumerate() {
                    // SAFETY: the square is inside the rows and columns that `target` was found to hold.
                    unsafe { _mm256_store_ps(target.as_mut_ptr().cast::<f32>().add(offset + row * pitch), words) };
                }
            }
        }
    }

    /// The square that starts so many words or vectors `down` and `across` the stored matrix.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn square<const BY_VECTORS: bool>(&self, down: usize, across: usize) -> [__m256; SQUARE] {
        let (tall, wide) = if BY_VECTORS { (1, T::PER_WORD) } else { (T::PER_WORD, 1) };
        let (top, left) = (down * tall, across * wide);
        if top >= self.height || left >= self.width {
            return [_mm256_setzero_ps(); SQUARE];
        }
        let (rows, columns) = (top..top + SQUARE * tall, left..left + SQUARE * wide);
        let mut padded = None;
        let (first, pitch) = if rows.end <= self.height && columns.end <= self.width {
            (self.values[top * self.pitch + left..].as_ptr(), self.pitch)
        } else {
            let padded = padded.insert([T::default(); 2 * SQUARE * SQUARE]);
            self.copy_part(rows, columns, padded);
            (padded.as_ptr(), SQUARE * wide)
        };
        let mut square = [_mm256_setzero_ps(); SQUARE];
        for (row, words) in square.iter_mut().enumerate() {
            let values = first.wrapping_add(row * tall * pitch);
            for ahead in ROWS_AHEAD..ROWS_AHEAD + tall {
                _mm_prefetch::<_MM_HINT_T0>(values.wrapping_add(ahead * pitch).cast());
            }
            // SAFETY: the square is inside the matrix, which `new` found inside its slice, or inside `padded`.
            *words = unsafe { if BY_VECTORS { _mm256_loadu_ps(values.cast()) } else { T::words_down(values, pitch) } };
        }
        square
    }

    /// What the matrix has of a square that sticks out.
    #[cold]
    fn copy_part(&self, rows: Range<usize>, columns: Range<usize>, square: &mut [T]) {
        for (row, values) in (rows.start..rows.end.min(self.height)).zip(square.chunks_mut(columns.len())) {
            for (column, value) in (columns.start..columns.end.min(self.width)).zip(values) {
                *value = self.values[row * self.pitch + column];
            }
        }
    }
}

/// Swaps the off-diagonal quarters, and then transposes each quarter by interleaving twice.
#[inline]
#[target_feature(enable = "avx2")]
fn transposed(mut square: [__m256; 8]) -> [__m256; 8] {
    for index in 0..4 {
        let (a, b) = (square[index], square[index + 4]);
        (square[index], square[index + 4]) =
            (_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b));
    }
    for four in square.as_chunks_mut::<4>().0 {
        for _ in 0..2 {
            let [a, b, c, d] = *four;
            *four = [
                _mm256_unpacklo_ps(a, c),
                _mm256_unpackhi_ps(a, c),
                _mm256_unpacklo_ps(b, d),
                _mm256_unpackhi_ps(b, d),
            ];
        }
    }
    square
}
