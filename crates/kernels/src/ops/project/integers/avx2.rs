//! The arrangement of the kernel for AVX-512, half a strip at a time. Bytes are multiplied into 16-bit sums, which hold
//! eight products of codes of up to five bits.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Strip, described, one_bit_each, piece, word_and_shift};
use crate::cpu::lanes::{Lanes, array, prefetch_past};
use crate::cpu::x86::{Avx2, sum_8};
use crate::ops::matrix::blocks::{Blocks, Field, IQ4_LEVELS, Levels};

/// The column that the kernel meets as number `group` of four.
#[inline(always)]
pub(super) fn column(group: usize) -> usize {
    128 * (group / 32) + 16 * (group % 8) + 4 * (group / 8 % 4)
}

/// Four bits, from bit `lowest` on, of 128 more than each of IQ4's levels.
const fn raised_nibbles(lowest: u32) -> [u8; 16] {
    let (mut nibbles, mut code) = ([0; 16], 0);
    while code < 16 {
        nibbles[code] = (IQ4_LEVELS[code].cast_unsigned() ^ 0x80) >> lowest & 15;
        code += 1;
    }
    nibbles
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn dot<const FORMAT: usize>(row: &[u8], input: &[Strip]) -> f32 {
    let blocks = const { described(FORMAT) };
    let (mut sum, mut padded) = (_mm256_setzero_ps(), None);
    for (strip, input) in blocks.strips(row, &mut padded).zip(input) {
        prefetch_past(strip);
        // SAFETY: this function has the instructions.
        sum = unsafe { add_strip(sum, blocks, &strip[..blocks.strip_bytes()], input) };
    }
    sum_8(sum)
}

intrinsics! {
    fn add_strip(sum: __m256, blocks: Blocks, strip: &[u8], input: &Strip) -> __m256 {
        let [scales, mut offsets] = blocks.factors::<Avx2>(strip);
        if blocks.levels == Levels::Iq4 {
            offsets = scales.mul(Avx2::splat(-128.0));
        }
        let [scales, offsets] = transmute::<[[f32; 16]; 2], [[__m256; 2]; 2]>([scales.to_array(), offsets.to_array()]);
        let sums = transmute::<[[f32; 8]; 2], [__m256; 2]>(input.sums);
        let scaled = _mm256_mul_ps(products(blocks, strip, input, 0), scales[0]);
        let scaled = _mm256_fmadd_ps(products(blocks, strip, input, 1), scales[1], scaled);
        let shifted = _mm256_fmadd_ps(offsets[1], sums[1], _mm256_mul_ps(offsets[0], sums[0]));
        _mm256_add_ps(sum, _mm256_fmadd_ps(scaled, _mm256_set1_ps(input.unit), shifted))
    }

    /// Each lane's sixteen codes times their inputs, in the input's unit.
    fn products(blocks: Blocks, strip: &[u8], input: &Strip, half: usize) -> __m256 {
        let mut codes = field(blocks, blocks.low, 0, strip, half);
        if let Some(high) = blocks.high {
            for (codes, high) in codes.iter_mut().zip(field(blocks, high, blocks.low.bits, strip, half)) {
                *codes = _mm256_or_si256(*codes, high);
            }
        }
        if blocks.levels != Levels::Iq4 {
            return multiply(codes, input, half);
        }
        // One factor must be unsigned and short, so each level is raised by 128 and taken in two nibbles.
        let low = multiply(look_up(const { raised_nibbles(0) }, codes), input, half);
        let high = multiply(look_up(const { raised_nibbles(4) }, codes), input, half);
        _mm256_fmadd_ps(high, _mm256_set1_ps(16.0), low)
    }

    fn look_up(table: [u8; 16], mut codes: [__m256i; 4]) -> [__m256i; 4] {
        for codes in &mut codes {
            *codes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(table)), *codes);
        }
        codes
    }

    fn multiply(codes: [__m256i; 4], input: &Strip, half: usize) -> __m256 {
        let mut sums = [_mm256_setzero_si256(); 3];
        for (sum, digits) in sums.iter_mut().zip(&input.digits) {
            for (register, codes) in codes.into_iter().enumerate() {
                let digits = _mm256_loadu_si256(digits[128 * half + 32 * register..][..32].as_ptr().cast());
                *sum = _mm256_add_epi16(*sum, _mm256_maddubs_epi16(codes, digits));
            }
        }
        let (one, radix) = (_mm256_set1_epi16(1), _mm256_set1_epi16(256));
        let lower = _mm256_cvtepi32_ps(_mm256_add_epi32(_mm256_madd_epi16(sums[0], one), _mm256_madd_epi16(sums[1], radix)));
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(_mm256_madd_epi16(sums[2], one)), _mm256_set1_ps(65536.0), lower)
    }

    /// The bits that `field` has of each code, from bit `lowest` on.
    fn field(blocks: Blocks, field: Field, lowest: usize, strip: &[u8], half: usize) -> [__m256i; 4] {
        let (mut codes, mask) = ([_mm256_setzero_si256(); 4], _mm256_set1_epi8(field.mask().cast_signed()));
        let raised = _mm_cvtsi32_si128(lowest as i32);
        if field.span == 1 {
            let bits = _mm256_cvtepu16_epi32(transmute::<[u32; 8], [__m128i; 2]>(one_bit_each(blocks, field, strip))[half]);
            for (register, codes) in (0..).zip(&mut codes) {
                let four = _mm256_and_si256(_mm256_srlv_epi32(bits, _mm256_set1_epi32(4 * register)), _mm256_set1_epi32(15));
                let spread = _mm256_mullo_epi32(four, _mm256_set1_epi32(0x0020_4081 << lowest));
                *codes = _mm256_and_si256(spread, _mm256_sll_epi32(mask, raised));
            }
            return codes;
        }
        // The first four lanes read two pieces, and so do the others.
        let alternates = field.span > 16;
        let first = load_pieces(blocks, field, strip, 8 * half);
        let second = load_pieces(blocks, field, strip, 8 * half + if alternates { 1 } else { 2 });
        let [early, late] = [_mm256_unpacklo_epi32(first, second), _mm256_unpackhi_epi32(first, second)];
        let shifts = transmute::<[u32; 8], __m256i>(array(#[inline(always)] |lane| word_and_shift(field, 8 * half + lane).1 as u32));
        for (register, codes) in codes.iter_mut().enumerate() {
            let pairs = if register < 2 { early } else { late };
            let words = match (alternates, register % 2) {
                (true, 0) => _mm256_shuffle_epi32::<0b01_00_01_00>(pairs),
                (true, _) => _mm256_shuffle_epi32::<0b11_10_11_10>(pairs),
                (false, 0) => _mm256_shuffle_epi32::<0b01_01_00_00>(pairs),
                (false, _) => _mm256_shuffle_epi32::<0b11_11_10_10>(pairs),
            };
            *codes = _mm256_sll_epi32(_mm256_and_si256(_mm256_srlv_epi32(words, shifts), mask), raised);
        }
        codes
    }

    /// The piece that `lane` reads, and that of the lane four after it.
    fn load_pieces(blocks: Blocks, field: Field, strip: &[u8], lane: usize) -> __m256i {
        let low = &strip[piece(blocks, field, word_and_shift(field, lane).0 / 4)..][..16];
        let high = &strip[piece(blocks, field, word_and_shift(field, lane + 4).0 / 4)..][..16];
        _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast())
    }
}
