//! AVX-512 adds four products of bytes to a 32-bit lane at once.
//!
//! A strip's codes go into four registers, so that lane `i` of all four has its columns from `16 i` on. Those share a scale.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Strip, described, piece};
use crate::cpu::lanes::{Lanes, array, prefetch_past};
use crate::cpu::x86::Avx512;
use crate::ops::matrix::blocks::{Blocks, Field, IQ4_LEVELS, Levels};
use crate::ops::matrix::cpu::at;

/// The column that the kernel meets as number `group` of four.
#[inline(always)]
pub(super) fn column(group: usize) -> usize {
    16 * (group % 16) + 4 * (group / 16)
}

/// With the pieces side by side: the first 32-bit word of the codes from `16 lane` on, and their place in its bytes.
#[inline(always)]
fn word_and_shift(field: Field, lane: usize) -> (usize, usize) {
    let (byte, shift) = Field { start: 0, ..field }.place(16 * lane);
    (byte / 4, shift)
}

/// A field that has one bit of each code, in the order of the columns.
#[inline(always)]
fn one_bit_each(blocks: Blocks, field: Field, strip: &[u8]) -> [u32; 8] {
    array(
        #[inline(always)]
        |index| u32::from_le_bytes(*at(blocks.block(strip, 32 * index), field.start)),
    )
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
pub(super) fn dot<const FORMAT: usize>(row: &[u8], input: &[Strip]) -> f32 {
    let blocks = const { described(FORMAT) };
    let (mut sum, mut padded) = (_mm512_setzero_ps(), None);
    for (strip, input) in blocks.strips(row, &mut padded).zip(input) {
        prefetch_past(strip);
        // SAFETY: this function has the instructions.
        sum = unsafe { add_strip(sum, blocks, &strip[..blocks.strip_bytes()], input) };
    }
    _mm512_reduce_add_ps(sum)
}

intrinsics! {
    fn add_strip(sum: __m512, blocks: Blocks, strip: &[u8], input: &Strip) -> __m512 {
        let mut codes = field(blocks, blocks.low, 0, strip);
        if let Some(high) = blocks.high {
            for (codes, high) in codes.iter_mut().zip(field(blocks, high, blocks.low.bits, strip)) {
                *codes = _mm512_or_si512(*codes, high);
            }
        }
        let [scales, offsets] = blocks.factors::<Avx512>(strip);
        let [scales, mut offsets] = transmute::<[[f32; 16]; 2], [__m512; 2]>([scales.to_array(), offsets.to_array()]);
        if blocks.levels == Levels::Iq4 {
            // One factor of a product must be unsigned.
            let raised = _mm512_xor_si512(_mm512_broadcast_i32x4(transmute::<[i8; 16], __m128i>(IQ4_LEVELS)), _mm512_set1_epi8(-128));
            for codes in &mut codes {
                *codes = _mm512_shuffle_epi8(raised, *codes);
            }
            offsets = _mm512_mul_ps(scales, _mm512_set1_ps(-128.0));
        }
        let sums = _mm512_castsi512_ps(load(input.sums.as_flattened(), 0));
        _mm512_add_ps(sum, _mm512_fmadd_ps(products(codes, input), scales, _mm512_mul_ps(offsets, sums)))
    }

    /// The bits that `field` has of each code, from bit `lowest` on.
    fn field(blocks: Blocks, field: Field, lowest: usize, strip: &[u8]) -> [__m512i; 4] {
        let mut codes = [_mm512_setzero_si512(); 4];
        if field.span == 1 {
            let bits = _mm512_cvtepu16_epi32(transmute::<[u32; 8], __m256i>(one_bit_each(blocks, field, strip)));
            let spread = lanes(#[inline(always)] |four| ((four * 0x0020_4081) & 0x0101_0101) << lowest);
            for (register, codes) in (0..).zip(&mut codes) {
                *codes = _mm512_permutexvar_epi32(_mm512_srlv_epi32(bits, _mm512_set1_epi32(4 * register)), spread);
            }
            return codes;
        }
        let (first, second) = (side_by_side(blocks, field, strip, 0), side_by_side(blocks, field, strip, 4));
        let turns = lanes(#[inline(always)] |lane| (32 + lowest - word_and_shift(field, lane).1) % 32);
        let mask = _mm512_set1_epi8((field.mask() << lowest).cast_signed());
        for (register, codes) in codes.iter_mut().enumerate() {
            let words = _mm512_permutex2var_epi32(first, lanes(#[inline(always)] |lane| word_and_shift(field, lane).0 + register), second);
            *codes = _mm512_and_si512(_mm512_rolv_epi32(words, turns), mask);
        }
        codes
    }

    /// Four of the field's pieces, from number `first` on.
    fn side_by_side(blocks: Blocks, field: Field, strip: &[u8], first: usize) -> __m512i {
        if blocks.len * field.bits >= 512 && first < 2 * field.bits {
            return load(strip, piece(blocks, field, first));
        }
        let mut pieces = [_mm_setzero_si128(); 4];
        for (index, target) in (first..2 * field.bits).zip(&mut pieces) {
            *target = _mm_loadu_si128(strip[piece(blocks, field, index)..][..16].as_ptr().cast());
        }
        let [low, high] = [_mm256_set_m128i(pieces[1], pieces[0]), _mm256_set_m128i(pieces[3], pieces[2])];
        _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
    }

    /// Each lane's sixteen codes times their inputs.
    fn products(codes: [__m512i; 4], input: &Strip) -> __m512 {
        let mut totals = [_mm512_setzero_si512(); 3];
        for (total, digits) in totals.iter_mut().zip(&input.digits) {
            for (register, codes) in codes.into_iter().enumerate() {
                *total = _mm512_dpbusd_epi32(*total, codes, load(digits, 64 * register));
            }
        }
        // Two digits fit an integer, and three might not.
        let [low, middle, high] = totals;
        let lower = _mm512_cvtepi32_ps(_mm512_add_epi32(low, _mm512_slli_epi32::<8>(middle)));
        let whole = _mm512_fmadd_ps(_mm512_cvtepi32_ps(high), _mm512_set1_ps(65536.0), lower);
        _mm512_mul_ps(whole, _mm512_set1_ps(input.unit))
    }

    /// The 64 bytes of `values` from element `start` on.
    fn load(values: &[impl Copy], start: usize) -> __m512i {
        _mm512_loadu_si512(values[start..start + 64 / size_of_val(&values[0])].as_ptr().cast())
    }

    /// A constant, once it is inlined.
    fn lanes(value: impl Fn(usize) -> usize) -> __m512i {
        transmute::<[u32; 16], __m512i>(array(#[inline(always)] |lane| value(lane) as u32))
    }
}
