//! Formats whose runs of 32 values have sixteen bytes and one scale each. A register has a lane for each run of a strip.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Strip, described, piece};
use crate::cpu::lanes::{array, prefetch_past};
use crate::cpu::x86::sum_8;
use crate::ops::matrix::blocks::{Blocks, IQ4_LEVELS, Levels, MAX_STRIP_BYTES, Scales};
use crate::ops::matrix::cpu::at;

/// The column that the kernel meets as number `group` of four.
#[inline(always)]
pub(super) fn column(group: usize) -> usize {
    32 * (group % 8) + 4 * (group / 8)
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn dot<const FORMAT: usize>(row: &[u8], input: &[Strip]) -> f32 {
    let blocks = const { described(FORMAT) };
    let strips = row.chunks_exact(blocks.strip_bytes());
    let rest = strips.remainder();
    let mut sum = _mm256_setzero_ps();
    for (strip, input) in strips.zip(input) {
        prefetch_past(strip);
        // SAFETY: this function has the instructions.
        sum = unsafe { add_strip(sum, blocks, strip, input) };
    }
    if rest.is_empty() { sum_8(sum) } else { with_short_strip::<FORMAT>(sum_8(sum), rest, input) }
}

/// `sum` and the product of a row's last blocks, which do not fill a strip.
#[cold]
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_short_strip<const FORMAT: usize>(sum: f32, blocks: &[u8], input: &[Strip]) -> f32 {
    let mut padded = [0; MAX_STRIP_BYTES];
    padded[..blocks.len()].copy_from_slice(blocks);
    sum + dot::<FORMAT>(&padded[..described(FORMAT).strip_bytes()], &input[input.len() - 1..])
}

intrinsics! {
    fn add_strip(sum: __m256, blocks: Blocks, strip: &[u8], input: &Strip) -> __m256 {
        let [scales, offsets] = factors(blocks, strip);
        let units = _mm256_mul_ps(scales, _mm256_set1_ps(input.unit));
        let codes = low_bits(blocks, strip);
        if blocks.levels == Levels::Iq4 {
            return _mm256_fmadd_ps(multiply_levels(codes, input), units, sum);
        }
        let products = match blocks.high {
            // A 16-bit sum holds sixteen products of four bits, and eight of five.
            None => multiply::<8>(codes, input),
            Some(high) => multiply::<4>(with_fifth_bits(codes, word_of_each_run(blocks, strip, high.start)), input),
        };
        let shifted = _mm256_fmadd_ps(offsets, transmute::<[f32; 8], __m256>(input.sums[0]), sum);
        _mm256_fmadd_ps(products, units, shifted)
    }

    /// [`Blocks::factors`] for each run. The compiler would gather those a byte at a time.
    fn factors(blocks: Blocks, strip: &[u8]) -> [__m256; 2] {
        let words = word_of_each_run(blocks, strip, 0);
        let parted: [u8; 32] = array(#[inline(always)] |byte| (byte % 8 / 2 * 4 + byte % 16 / 8 * 2 + byte % 2) as u8);
        let halves = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(words, transmute::<[u8; 32], __m256i>(parted)));
        let first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        match blocks.scales {
            Scales::HalfAndOffset => [first, _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))],
            Scales::ZeroPoint => {
                let scales = _mm256_castsi256_ps(_mm256_andnot_si256(_mm256_set1_epi32(0xff), words));
                let below = _mm256_sub_epi32(_mm256_setzero_si256(), _mm256_and_si256(words, _mm256_set1_epi32(0xff)));
                [scales, _mm256_mul_ps(scales, _mm256_cvtepi32_ps(below))]
            }
            Scales::Iq4Xs => {
                let low = _mm256_srlv_epi32(word_of_each_run(blocks, strip, 4), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
                let high = _mm256_srlv_epi32(words, _mm256_setr_epi32(12, 14, 16, 18, 20, 22, 24, 26));
                let numbers = _mm256_or_si256(_mm256_and_si256(low, _mm256_set1_epi32(15)), _mm256_and_si256(high, _mm256_set1_epi32(0x30)));
                [_mm256_mul_ps(first, _mm256_cvtepi32_ps(_mm256_sub_epi32(numbers, _mm256_set1_epi32(32)))), _mm256_setzero_ps()]
            }
            _ => [first, _mm256_mul_ps(first, _mm256_set1_ps(-f32::from(blocks.centre())))],
        }
    }

    /// The four bytes from `start` on of each run's block.
    fn word_of_each_run(blocks: Blocks, strip: &[u8], start: usize) -> __m256i {
        if blocks.len > 32 {
            let words = array(#[inline(always)] |run| u32::from_le_bytes(*at(blocks.block(strip, 32 * run), start)));
            return transmute::<[u32; 8], __m256i>(words);
        }
        // Each load is placed so that its run's word lands in its own lane. If the compiler saw that they overlap the
        // codes, it would piece those together from them.
        let strip = &std::hint::black_box(strip)[..blocks.strip_bytes()];
        let mut loads = [_mm256_setzero_si256(); 8];
        for (run, load) in loads.iter_mut().enumerate() {
            *load = _mm256_loadu_si256(strip[start + run * (blocks.bytes - 4)..][..32].as_ptr().cast());
        }
        let [a, b, c, d, e, f, g, h] = loads;
        let low = _mm256_blend_epi32::<0x0c>(_mm256_blend_epi32::<0x02>(a, b), _mm256_blend_epi32::<0x08>(c, d));
        let high = _mm256_blend_epi32::<0xc0>(_mm256_blend_epi32::<0x20>(e, f), _mm256_blend_epi32::<0x80>(g, h));
        _mm256_blend_epi32::<0xf0>(low, high)
    }

    /// Register `r` has the codes from `4 r` on of each run.
    fn low_bits(blocks: Blocks, strip: &[u8]) -> [__m256i; 8] {
        let mut runs = [_mm256_setzero_si256(); 4];
        for (run, both) in runs.iter_mut().enumerate() {
            let low = &strip[piece(blocks, blocks.low, run)..][..16];
            let high = &strip[piece(blocks, blocks.low, run + 4)..][..16];
            *both = _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast());
        }
        for _ in 0..2 {
            let [a, b, c, d] = runs;
            runs = [_mm256_unpacklo_epi32(a, c), _mm256_unpackhi_epi32(a, c), _mm256_unpacklo_epi32(b, d), _mm256_unpackhi_epi32(b, d)];
        }
        let mut codes = [_mm256_set1_epi8(15); 8];
        for (index, bytes) in runs.into_iter().enumerate() {
            codes[index] = _mm256_and_si256(bytes, codes[index]);
            codes[index + 4] = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), codes[index + 4]);
        }
        codes
    }

    /// Each lane of `bits` has those of its run.
    fn with_fifth_bits(mut codes: [__m256i; 8], bits: __m256i) -> [__m256i; 8] {
        // A byte takes its bit from a high nibble, where any bit is worth at least 16.
        let nibbles = [_mm256_slli_epi16::<4>(bits), bits];
        for (register, codes) in codes.iter_mut().enumerate() {
            let chosen: [u8; 32] = array(#[inline(always)] |byte| (byte % 16 / 4 * 4 + register / 2) as u8);
            let spread = _mm256_shuffle_epi8(nibbles[register % 2], transmute::<[u8; 32], __m256i>(chosen));
            let own = _mm256_and_si256(spread, _mm256_set1_epi32(0x8040_2010_u32.cast_signed()));
            *codes = _mm256_or_si256(*codes, _mm256_min_epu8(own, _mm256_set1_epi8(16)));
        }
        codes
    }

    /// Each run's codes times their inputs, in the input's unit. `N` registers are summed in 16 bits.
    fn multiply<const N: usize>(codes: [__m256i; 8], input: &Strip) -> __m256 {
        let mut totals = [_mm256_setzero_si256(); 2];
        for (digit, digits) in input.digits.iter().enumerate() {
            let (total, worth) = (&mut totals[digit / 2], _mm256_set1_epi16(if digit == 1 { 256 } else { 1 }));
            for first in (0..8).step_by(N) {
                let mut sum = _mm256_setzero_si256();
                for register in first..first + N {
                    let digits = _mm256_loadu_si256(digits[32 * register..][..32].as_ptr().cast());
                    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes[register], digits));
                }
                *total = _mm256_add_epi32(*total, _mm256_madd_epi16(sum, worth));
            }
        }
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(totals[1]), _mm256_set1_ps(65536.0), _mm256_cvtepi32_ps(totals[0]))
    }

    /// The same for IQ4, whose levels are too long for 16-bit sums. Each is multiplied as the high byte of a word.
    fn multiply_levels(codes: [__m256i; 8], input: &Strip) -> __m256 {
        let table = _mm256_broadcastsi128_si256(transmute::<[i8; 16], __m128i>(IQ4_LEVELS));
        let mut totals = [_mm256_setzero_si256(); 2];
        for (register, codes) in codes.into_iter().enumerate() {
            let levels = _mm256_shuffle_epi8(table, codes);
            let words = [_mm256_slli_epi16::<8>(levels), _mm256_and_si256(levels, _mm256_set1_epi16(-256))];
            for (total, digits) in totals.iter_mut().zip(&input.wide_digits) {
                for (parity, words) in words.into_iter().enumerate() {
                    let digits = _mm256_loadu_si256(digits[128 * parity + 16 * register..][..16].as_ptr().cast());
                    *total = _mm256_add_epi32(*total, _mm256_madd_epi16(words, digits));
                }
            }
        }
        let low = _mm256_mul_ps(_mm256_cvtepi32_ps(totals[0]), _mm256_set1_ps(1.0 / 256.0));
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(totals[1]), _mm256_set1_ps(4096.0 / 256.0), low)
    }
}
