//! How a tile's sums reach the result: scaled, added to a bias or to what is there, and rounded once.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ops::Range;

use half::bf16;

use super::{Kernel, LINE, Line};
use crate::cpu::lanes::array;
use crate::memory::{Buffer, Element, round_to_bf16};

/// A matrix whose rows are `pitch` elements apart. A bias has a pitch of zero.
#[derive(Clone, Copy)]
struct Rows<'a> {
    buffer: Buffer<'a>,
    pitch: usize,
}

impl Rows<'_> {
    /// The first element of a whole tile.
    #[inline(always)]
    fn tile<K: Kernel, T>(&self, [top, left]: [usize; 2]) -> *mut T {
        self.buffer.pointer(top * self.pitch + left, (K::ROWS - 1) * self.pitch + K::COLUMNS)
    }
}

/// Where a product goes, and what it is added to.
#[derive(Clone, Copy)]
pub(in crate::ops::gemm) struct Output<'a> {
    c: Rows<'a>,
    addend: Rows<'a>,
}

impl<'a> Output<'a> {
    /// The rows of `c` are `pitch` apart. `bias` may be absent.
    pub(in crate::ops::gemm) fn new(c: Buffer<'a>, pitch: usize, bias: Buffer<'a>, accumulate: bool) -> Self {
        let c = Rows { buffer: c, pitch };
        Self { c, addend: if accumulate { c } else { Rows { buffer: bias, pitch: 0 } } }
    }

    pub(super) fn is_f32(&self) -> bool {
        self.c.buffer.element == Element::F32
    }
}

pub(super) struct Epilogue<'a> {
    output: Output<'a>,
    alpha: f32,
    words: usize,
    /// Where a sum waits in f32 for its later terms.
    partial: Rows<'a>,
}

impl<'a> Epilogue<'a> {
    /// For sums of so many `words`. Those of a 16-bit output wait in `spare`, which has the given pitch.
    pub(super) fn new(output: Output<'a>, alpha: f32, words: usize, (spare, pitch): (Buffer<'a>, usize)) -> Self {
        let partial = if output.is_f32() { output.c } else { Rows { buffer: spare, pitch } };
        Self { output, alpha, words, partial }
    }

    /// What to do with the sums over some `words`.
    pub(super) fn stage(&self, words: &Range<usize>) -> Stage<'a> {
        Stage {
            alpha: self.alpha,
            from: if words.start == 0 { self.output.addend } else { self.partial },
            to: if words.end == self.words { self.output.c } else { self.partial },
        }
    }
}

/// `to = alpha * sums + from`.
#[derive(Clone, Copy)]
pub(super) struct Stage<'a> {
    alpha: f32,
    from: Rows<'a>,
    to: Rows<'a>,
}

impl Stage<'_> {
    /// Asks for the outputs of a tile. Its rows are too far apart for the processor to guess.
    #[inline(always)]
    pub(super) fn prefetch<K: Kernel>(&self, top: usize, left: usize) {
        let Rows { buffer, pitch } = self.to;
        let bytes = buffer.element.bytes();
        let first = buffer.address + (top * pitch + left + LINE - 1) * bytes;
        for row in 0..K::ROWS {
            for line in 0..K::LINES {
                let address = first + (row * pitch + line * LINE) * bytes;
                // SAFETY: a prefetch reads nothing and cannot fault.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(address as *const i8) };
            }
        }
    }

    /// Stores the part of a tile's `sums` that is inside the result.
    #[inline(always)]
    pub(super) fn store<K: Kernel>(&self, sums: &[Line], rows: Range<usize>, columns: Range<usize>) {
        let is_whole = rows.len() == K::ROWS && columns.len() == K::COLUMNS;
        let corner = [rows.start, columns.start];
        match (self.from.buffer.element, self.to.buffer.element) {
            (Element::F32, Element::F32) if is_whole => self.store_whole::<K, f32, f32>(sums, corner),
            (Element::F32, Element::BF16) if is_whole => self.store_whole::<K, f32, bf16>(sums, corner),
            (Element::BF16, Element::BF16) if is_whole => self.store_whole::<K, bf16, bf16>(sums, corner),
            _ => self.store_any::<K>(sums, rows, columns),
        }
    }

    #[inline(always)]
    fn store_whole<K: Kernel, From: Stored, To: Stored>(&self, sums: &[Line], corner: [usize; 2]) {
        let Self { alpha, from, to } = *self;
        let source = from.buffer.is_present().then(|| from.tile::<K, From>(corner));
        let target = to.tile::<K, To>(corner);
        for (index, Line(sums)) in sums[..K::ROWS * K::LINES].iter().enumerate() {
            let (row, column) = (index / K::LINES, index % K::LINES * LINE);
            // SAFETY: `tile` has checked the bounds, and no other task has these outputs.
            unsafe {
                let before = match source {
                    Some(source) => source.add(row * from.pitch + column).cast::<[From; LINE]>().read(),
                    None => [From::default(); LINE],
                };
                let values: [To; LINE] = array(
                    #[inline(always)]
                    |lane| To::round(alpha.mul_add(sums[lane], before[lane].widen())),
                );
                target.add(row * to.pitch + column).cast::<[To; LINE]>().write(values);
            }
        }
    }

    #[inline(always)]
    fn store_any<K: Kernel>(&self, sums: &[Line], rows: Range<usize>, columns: Range<usize>) {
        let Self { alpha, from, to } = *self;
        for (row, sums) in rows.zip(sums.chunks_exact(K::LINES)) {
            for (Line(sums), column) in sums.iter().zip(columns.clone().step_by(LINE)) {
                let (mut values, len) = ([0.0; LINE], LINE.min(columns.end - column));
                if from.buffer.is_present() {
                    from.buffer.read(row * from.pitch + column, &mut values[..len]);
                }
                for (value, sum) in values.iter_mut().zip(sums) {
                    *value = alpha.mul_add(*sum, *value);
                }
                to.buffer.write(row * to.pitch + column, &values[..len]);
            }
        }
    }
}

/// A type whose conversions vectorise.
trait Stored: Copy + Default {
    fn widen(self) -> f32;
    fn round(value: f32) -> Self;
}

impl Stored for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        Self::from_bits(round_to_bf16(value))
    }
}
