//! The one description of each format that keeps its values in blocks of integer codes.
//!
//! A value is its code's level times a scale, plus an offset. The CPU's kernels are compiled from these constants, and
//! a GPU's [records](super::record) are packed from them.

use super::Format;
use super::cpu::at;
use crate::cpu::lanes::{Lanes, array};

/// The columns that kernels take at once: one of the longest blocks, or several shorter ones.
pub(crate) const STRIP: usize = 256;
/// Room for a strip of any format.
pub(crate) const MAX_STRIP_BYTES: usize = 288;

/// Numbers of `bits` each. The first `span` are in the low bits of as many bytes, the next `span` in the bits above
/// those, and so on until the bytes are full.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) start: usize,
    pub(crate) bits: usize,
    pub(crate) span: usize,
}

/// What a code stands for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Levels {
    /// Itself.
    Unsigned,
    /// Itself, less half of its range.
    Centred,
    /// A byte in two's complement.
    Signed,
    /// An entry of [`IQ4_LEVELS`].
    Iq4,
}

/// Where a block has its scales and offsets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scales {
    /// It begins with an f16 scale.
    Half,
    /// It begins with an f16 scale and an f16 offset.
    HalfAndOffset,
    /// It begins with an f32 scale whose lowest byte is no part of it, but the code that stands for zero.
    ZeroPoint,
    /// For every 16 values, a 4-bit scale and minimum.
    Q2K,
    /// For every 16 values, a centred 6-bit scale.
    Q3K,
    /// For every 32 values, a 6-bit scale and minimum.
    Q4K,
    /// For every 16 values, a signed byte.
    Q6K,
    /// For every 32 values, a centred 6-bit scale.
    Iq4Xs,
}

#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    /// The values in a block, and its size.
    pub(crate) len: usize,
    pub(crate) bytes: usize,
    /// The low bits of the codes, and the others.
    pub(crate) low: Field,
    pub(crate) high: Option<Field>,
    pub(crate) levels: Levels,
    pub(crate) scales: Scales,
}

/// ggml's levels for IQ4_NL and IQ4_XS, which are closer together near zero.
pub(crate) const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

impl Format {
    /// Its blocks, if it has any.
    #[rustfmt::skip]
    pub(crate) const fn blocks(self) -> Option<Blocks> {
        use Levels::{Centred, Iq4, Signed, Unsigned};
        const fn field(start: usize, bits: usize, span: usize) -> Field {
            Field { start, bits, span }
        }
        let (len, bytes, low, high, levels, scales) = match self {
            Self::Q4_0      => (32,  18,  field(2, 4, 16),  None,                    Centred,  Scales::Half),
            Self::Q4_1      => (32,  20,  field(4, 4, 16),  None,                    Unsigned, Scales::HalfAndOffset),
            Self::Q5_0      => (32,  22,  field(6, 4, 16),  Some(field(2, 1, 1)),    Centred,  Scales::Half),
            Self::Q5_1      => (32,  24,  field(8, 4, 16),  Some(field(4, 1, 1)),    Unsigned, Scales::HalfAndOffset),
            Self::Q8        => (32,  34,  field(2, 8, 32),  None,                    Signed,   Scales::Half),
            Self::Q2K       => (256, 84,  field(16, 2, 32), None,                    Unsigned, Scales::Q2K),
            Self::Q3K       => (256, 110, field(32, 2, 32), Some(field(0, 1, 32)),   Centred,  Scales::Q3K),
            Self::Q4K       => (256, 144, field(16, 4, 32), None,                    Unsigned, Scales::Q4K),
            Self::Q5K       => (256, 176, field(48, 4, 32), Some(field(16, 1, 32)),  Unsigned, Scales::Q4K),
            Self::Q6K       => (256, 210, field(0, 4, 64),  Some(field(128, 2, 32)), Centred,  Scales::Q6K),
            Self::Iq4Nl     => (32,  18,  field(2, 4, 16),  None,                    Iq4,      Scales::Half),
            Self::Iq4Xs     => (256, 136, field(8, 4, 16),  None,                    Iq4,      Scales::Iq4Xs),
            Self::Int4By32  => (32,  20,  field(4, 4, 16),  None,                    Unsigned, Scales::ZeroPoint),
            Self::Int4By128 => (128, 68,  field(4, 4, 16),  None,                    Unsigned, Scales::ZeroPoint),
            Self::Int8By32  => (32,  36,  field(4, 8, 32),  None,                    Unsigned, Scales::ZeroPoint),
            Self::F32 | Self::Bf16 | Self::F16 | Self::Int8 | Self::Nf4 | Self::Fp4 | Self::Fp8 => return None,
        };
        Some(Blocks { len, bytes, low, high, levels, scales })
    }
}

/// Evaluates `$body` with `$blocks` as the constant [`Blocks`] of `$format`, or `$otherwise` if it is not among those named.
macro_rules! with_blocks {
    ($format:expr, [$($name:ident)+], $blocks:ident => $body:expr, $otherwise:expr) => {
        match $format {
            $($crate::ops::matrix::Format::$name => {
                const $blocks: $crate::ops::matrix::blocks::Blocks = $crate::ops::matrix::Format::$name.blocks().unwrap();
                $body
            })+
            _ => $otherwise,
        }
    };
}
pub(crate) use with_blocks;

impl Field {
    /// The byte that holds number `index`, and how far it is shifted there.
    #[inline(always)]
    pub(crate) const fn place(self, index: usize) -> (usize, usize) {
        let (layer, layers) = (index / self.span, 8 / self.bits);
        (self.start + layer / layers * self.span + index % self.span, layer % layers * self.bits)
    }

    #[inline(always)]
    pub(crate) const fn mask(self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    #[inline(always)]
    pub(crate) fn get(self, block: &[u8], index: usize) -> u8 {
        let (byte, shift) = self.place(index);
        block[byte] >> shift & self.mask()
    }

    /// Sixteen codes, from a multiple of 16 on.
    #[inline(always)]
    fn sixteen(self, block: &[u8], first: usize) -> [u8; 16] {
        let (byte, shift) = self.place(first);
        if self.span == 1 {
            return *at([SPREAD[usize::from(block[byte])], SPREAD[usize::from(block[byte + 1])]].as_flattened(), 0);
        }
        let bytes: &[u8; 16] = at(block, byte);
        array(|index| bytes[index] >> shift & self.mask())
    }

    /// The same in registers, from bit `lowest` on.
    #[inline(always)]
    pub(super) fn lanes<V: Lanes>(self, block: &[u8], first: usize, lowest: usize) -> V::Integers {
        if self.span == 1 {
            return V::shift(V::bytes(&self.sixteen(block, first)), -(lowest as i32));
        }
        let (byte, shift) = self.place(first);
        V::shift(V::and(V::shift(V::bytes(at(block, byte)), (shift & 7) as i32), self.mask().into()), -(lowest as i32))
    }
}

/// The bits of each byte, a byte each.
static SPREAD: [[u8; 8]; 256] = {
    let (mut table, mut index) = ([[0; 8]; 256], 0);
    while index < 8 * 256 {
        table[index / 8][index % 8] = ((index / 8) >> (index % 8)) as u8 & 1;
        index += 1;
    }
    table
};

/// Each of eight numbers twice.
#[inline(always)]
fn doubled(numbers: [u8; 8]) -> [u8; 16] {
    let pairs: [u16; 8] = array(|index| u16::from(numbers[index]) * 0x0101);
    // SAFETY: both are any sixteen bytes.
    unsafe { std::mem::transmute(pairs) }
}

/// A one in every byte.
const ONES: u64 = u64::MAX / 255;

/// The small integers of a block of 256, which two f16 values turn into scales and into minima to subtract.
pub(crate) struct Multiples {
    pub(crate) units: [[u8; 2]; 2],
    /// For every 16 values.
    pub(crate) scales: [u8; 16],
    pub(crate) minima: [u8; 16],
}

/// A Q4_K block's eight scales and then its eight minima, a byte each.
#[inline(always)]
pub(crate) fn q4_k_numbers(block: &[u8]) -> [u32; 4] {
    const SIX_BITS: u32 = 0x3f3f_3f3f;
    const FOUR_BITS: u32 = 0x0f0f_0f0f;
    let word = |index: usize| u32::from_le_bytes(*at(block, 4 * index));
    let (scales, minima, rest) = (word(1), word(2), word(3));
    let last_four = |low: u32, high: u32| low & FOUR_BITS | high >> 2 & 0x3030_3030;
    [scales & SIX_BITS, last_four(rest, scales), minima & SIX_BITS, last_four(rest >> 4, minima)]
}

impl Scales {
    /// Those of `block`, if it has scales of two levels.
    #[inline(always)]
    pub(crate) fn multiples(self, block: &[u8]) -> Option<Multiples> {
        let centred = |numbers: [u8; 16]| array(|index| numbers[index].wrapping_sub(32));
        let without_minima = |unit, scales| Multiples { units: [*at(block, unit), [0; 2]], scales, minima: [0; 16] };
        Some(match self {
            Self::Half | Self::HalfAndOffset | Self::ZeroPoint => return None,
            Self::Q2K => {
                let pairs = Field { start: 0, bits: 4, span: 16 };
                let units = [*at(block, 80), *at(block, 82)];
                Multiples { units, scales: pairs.sixteen(block, 0), minima: pairs.sixteen(block, 16) }
            }
            Self::Q3K => {
                let low = u64::from_le_bytes(*at(block, 96));
                let high = u64::from(u32::from_le_bytes(*at(block, 104)));
                let high = high | high >> 2 << 32;
                let eight = |shift: u32| u128::from((low >> shift) & (15 * ONES) | ((high >> shift) & (3 * ONES)) << 4);
                without_minima(108, centred((eight(0) | eight(4) << 64).to_le_bytes()))
            }
            Self::Q4K => {
                let [a, b, c, d] = q4_k_numbers(block);
                let eight = |low: u32, high: u32| doubled((u64::from(low) | u64::from(high) << 32).to_le_bytes());
                Multiples { units: [*at(block, 0), *at(block, 2)], scales: eight(a, b), minima: eight(c, d) }
            }
            Self::Q6K => without_minima(208, *at(block, 192)),
            Self::Iq4Xs => {
                let [low, high] = [Field { start: 4, bits: 4, span: 1 }, Field { start: 2, bits: 2, span: 1 }];
                let numbers: [u8; 8] = array(
                    #[inline(always)]
                    |index| low.get(block, index) | high.get(block, index) << 4,
                );
                without_minima(0, centred(doubled(numbers)))
            }
        })
    }
}

impl Blocks {
    pub(crate) const fn strip_bytes(self) -> usize {
        STRIP / self.len * self.bytes
    }

    pub(crate) const fn high_bits(self) -> usize {
        if let Some(high) = self.high { high.bits } else { 0 }
    }

    /// The code that stands for zero, where all blocks have the same.
    pub(crate) const fn centre(self) -> u8 {
        match self.levels {
            Levels::Centred | Levels::Signed => 1 << (self.low.bits + self.high_bits() - 1),
            Levels::Unsigned | Levels::Iq4 => 0,
        }
    }

    /// The block of `strip` that has `column`.
    #[inline(always)]
    pub(crate) fn block(self, strip: &[u8], column: usize) -> &[u8] {
        &strip[column / self.len * self.bytes..][..self.bytes]
    }

    /// Sixteen codes of `strip`, from a multiple of 16 on. Signed ones are given as centred ones.
    #[inline(always)]
    pub(crate) fn codes(self, strip: &[u8], column: usize) -> [u8; 16] {
        let (block, first) = (self.block(strip, column), column % self.len);
        let low = self.low.sixteen(block, first);
        let above = match self.high {
            Some(high) => high.sixteen(block, first).map(|bits| bits << self.low.bits),
            None if self.levels == Levels::Signed => [0x80; 16],
            None => [0; 16],
        };
        array(|index| low[index] ^ above[index])
    }

    /// The scale and the offset of every 16 codes of `strip`. The offset takes the centre away.
    #[inline(always)]
    pub(crate) fn factors<V: Lanes>(self, strip: &[u8]) -> [V; 2] {
        let words: [u32; 8] = array(
            #[inline(always)]
            |run| u32::from_le_bytes(*at(self.block(strip, 32 * run), 0)),
        );
        let halves = |shift: u32| -> [u8; 32] {
            let pairs: [u32; 8] = array(|run| (words[run] >> shift & 0xffff) * 0x0001_0001);
            // SAFETY: both are any 32 bytes, and a pair's halves are alike.
            unsafe { std::mem::transmute(pairs) }
        };
        let (scales, offsets) = match (self.scales.multiples(strip), self.scales) {
            (Some(Multiples { units: [unit, minimum], scales, minima }), kind) => {
                let negated = [minimum[0], minimum[1] ^ 0x80];
                let offsets = V::from_i8(&minima).mul(V::splat_f16(negated));
                let has_minima = matches!(kind, Scales::Q2K | Scales::Q4K);
                (V::from_i8(&scales).mul(V::splat_f16(unit)), has_minima.then_some(offsets))
            }
            (None, Scales::ZeroPoint) => {
                let words: [u32; 16] = array(|lane| words[lane / 2]);
                let scales = V::load(&array(|lane| f32::from_bits(words[lane] & !0xff)));
                (scales, Some(scales.mul(V::load(&array(|lane| -f32::from(words[lane] as u8))))))
            }
            (None, Scales::HalfAndOffset) => (V::from_f16(&halves(0)), Some(V::from_f16(&halves(16)))),
            (None, _) => (V::from_f16(&halves(0)), None),
        };
        [scales, offsets.unwrap_or(scales.mul(V::splat(-f32::from(self.centre()))))]
    }

    /// The strips of `bytes`. A short one at the end is filled up with zeros in `padded`.
    #[inline(always)]
    pub(crate) fn strips<'a>(
        self,
        bytes: &'a [u8],
        padded: &'a mut Option<[u8; MAX_STRIP_BYTES]>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let mut whole = bytes.chunks_exact(self.strip_bytes());
        let (rest, mut last) = (whole.remainder(), None);
        if self.len < STRIP && !rest.is_empty() {
            let padded = padded.insert([0; MAX_STRIP_BYTES]);
            padded[..rest.len()].copy_from_slice(rest);
            last = Some(&padded[..self.strip_bytes()]);
        }
        std::iter::from_fn(move || whole.next().or_else(|| last.take()))
    }
}
