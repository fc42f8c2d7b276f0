//! The K-quants, which most files consist of. Bytes are multiplied into 16-bit sums, which the scales then widen.

use std::arch::x86_64::*;

use super::{Strip, described};
use crate::cpu::lanes::{array, prefetch_past};
use crate::cpu::x86::sum_8;
use crate::ops::matrix::Format;
use crate::ops::matrix::blocks::{Blocks, q4_k_numbers};
use crate::ops::matrix::cpu::at;

/// The column that the kernel for `format` meets as number `group` of four.
#[inline(always)]
pub(super) fn column(format: Format, group: usize) -> usize {
    let (register, lane) = (group / 8, group % 8);
    let (pair, second) = (lane / 2, lane % 2);
    match format {
        Format::Q2K | Format::Q3K => 128 * (register / 4) + 32 * (lane % 4) + 16 * (lane / 4) + 4 * (register % 4),
        Format::Q4K | Format::Q5K => 64 * pair + 32 * (register / 4) + 8 * (register % 4) + 4 * second,
        _ => 64 * (register / 2) + 32 * (pair % 2) + 16 * (pair / 2) + 8 * (register % 2) + 4 * second,
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn dot<const FORMAT: usize>(row: &[u8], input: &[Strip]) -> f32 {
    let (format, blocks) = const { (Format::ALL[FORMAT], described(FORMAT)) };
    let mut sum = _mm256_setzero_ps();
    for (block, input) in row.chunks_exact(blocks.bytes).zip(input) {
        prefetch_past(block);
        // SAFETY: this function has the instructions.
        let part = unsafe {
            match format {
                Format::Q2K => q2_k(at(block, 0), input),
                Format::Q3K => q3_k(at(block, 0), input),
                Format::Q4K | Format::Q5K => q4_k_or_q5_k(blocks, block, input),
                _ => q6_k(at(block, 0), input),
            }
        };
        sum = _mm256_add_ps(sum, part);
    }
    sum_8(sum)
}

intrinsics! {
    fn q2_k(block: &[u8; 84], input: &Strip) -> __m256 {
        let numbers = load_halves(block, 0, 0);
        let mut totals = [_mm256_setzero_si256(); 3];
        for half in 0..2 {
            let mut codes = each_word_everywhere(load(block, 16 + 32 * half));
            for codes in &mut codes {
                *codes = masked(_mm256_srlv_epi32(*codes, _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6)), 3);
            }
            totals = add_products(totals, codes, scales_of_two_bits(masked(numbers, 15), half), input, 128 * half);
        }
        let minima = _mm256_mul_ps(sixteen_offsets(masked(_mm256_srli_epi16::<4>(numbers), 15), input), splat_f16(&block[82..]));
        _mm256_fmsub_ps(join(totals), _mm256_mul_ps(splat_f16(&block[80..]), _mm256_set1_ps(input.unit)), minima)
    }

    fn q3_k(block: &[u8; 110], input: &Strip) -> __m256 {
        let low = _mm256_srlv_epi64(_mm256_set1_epi64x(i64::from_le_bytes(*at(block, 96))), _mm256_setr_epi64x(0, 4, 0, 4));
        let high = _mm256_srlv_epi32(_mm256_set1_epi32(i32::from_le_bytes(*at(block, 104))), _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6));
        let scales = _mm256_sub_epi8(_mm256_or_si256(masked(low, 15), masked(_mm256_slli_epi16::<4>(high), 0x30)), _mm256_set1_epi8(32));
        let mut totals = [_mm256_setzero_si256(); 3];
        for half in 0..2 {
            let thirds = masked(if half == 0 { load(block, 0) } else { _mm256_srli_epi16::<4>(load(block, 0)) }, 15);
            let bytes = load(block, 32 + 32 * half);
            // Whole codes in nibbles: a byte's first and third, and its second and fourth.
            let even = _mm256_or_si256(masked(bytes, 0x33), third_bits(thirds, 0));
            let odd = _mm256_or_si256(masked(_mm256_srli_epi16::<2>(bytes), 0x33), third_bits(thirds, 1));
            let (early, late) = (_mm256_unpacklo_epi32(even, odd), _mm256_unpackhi_epi32(even, odd));
            let mut codes = [_mm256_shuffle_epi32::<0x44>(early), _mm256_shuffle_epi32::<0xee>(early), _mm256_shuffle_epi32::<0x44>(late), _mm256_shuffle_epi32::<0xee>(late)];
            for codes in &mut codes {
                *codes = masked(_mm256_srlv_epi32(*codes, _mm256_setr_epi32(0, 0, 4, 4, 0, 0, 4, 4)), 7);
            }
            totals = add_products(totals, codes, scales_of_two_bits(scales, half), input, 128 * half);
        }
        let middles = _mm256_mul_ps(sixteen_offsets(scales, input), _mm256_set1_ps(4.0));
        _mm256_mul_ps(_mm256_fmsub_ps(join(totals), _mm256_set1_ps(input.unit), middles), splat_f16(&block[108..]))
    }

    /// Bits `lowest` and `lowest + 2` of each of `nibbles`, as the third bit of a byte's low and high half.
    fn third_bits(nibbles: __m256i, lowest: usize) -> __m256i {
        let table: [u8; 32] = array(#[inline(always)] |bits| ((bits >> lowest & 1) << 2 | (bits >> lowest & 4) << 4) as u8);
        _mm256_shuffle_epi8(load(&table, 0), nibbles)
    }

    /// In Q2_K and Q3_K, a lane has the sixteen codes of one scale in the four registers of its `half`.
    fn scales_of_two_bits(scales: __m256i, half: usize) -> __m256i {
        spread(scales, array(#[inline(always)] |lane| 8 * half + 2 * (lane % 4) + lane / 4))
    }

    /// The first sixteen signed `bytes` times the input's sums.
    fn sixteen_offsets(bytes: __m256i, input: &Strip) -> __m256 {
        let [first, second] = [_mm256_extract_epi64::<0>(bytes), _mm256_extract_epi64::<1>(bytes)];
        _mm256_add_ps(offsets(first, &input.sums[0]), offsets(second, &input.sums[1]))
    }

    fn q4_k_or_q5_k(blocks: Blocks, block: &[u8], input: &Strip) -> __m256 {
        let [first, second, third, fourth] = q4_k_numbers(block).map(i64::from);
        let (scales, mut totals) = (_mm256_set1_epi64x(first | second << 32), [_mm256_setzero_si256(); 3]);
        // Transposed, so that a 64-bit lane has the same 32 bytes of the block in all four registers.
        let low = &block[blocks.low.start..];
        let (a, b) = (load_halves(low, 0, 64), load_halves(low, 32, 96));
        let (c, d) = (load_halves(low, 16, 80), load_halves(low, 48, 112));
        let bytes = [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)];
        let mut halves = [bytes; 2];
        for (register, bytes) in bytes.into_iter().enumerate() {
            halves[0][register] = masked(bytes, 15);
            halves[1][register] = masked(_mm256_srli_epi16::<4>(bytes), 15);
            if let Some(high) = blocks.high {
                let bits = _mm256_set1_epi64x(i64::from_le_bytes(*at(block, high.start + 8 * register)));
                let own = _mm256_srlv_epi64(bits, _mm256_setr_epi64x(0, 2, 4, 6));
                halves[0][register] = _mm256_or_si256(halves[0][register], masked(_mm256_slli_epi16::<4>(own), 16));
                halves[1][register] = _mm256_or_si256(halves[1][register], masked(_mm256_slli_epi16::<3>(own), 16));
            }
        }
        for (half, codes) in halves.into_iter().enumerate() {
            let chosen = array(#[inline(always)] |lane| lane / 2 * 2 + half);
            totals = add_products(totals, codes, spread(scales, chosen), input, 128 * half);
        }
        let minima = _mm256_mul_ps(offsets(third | fourth << 32, &input.sums[0]), splat_f16(&block[2..]));
        _mm256_fmsub_ps(join(totals), _mm256_mul_ps(splat_f16(block), _mm256_set1_ps(input.unit)), minima)
    }

    /// The 32 bytes of `values` from element `start` on.
    fn load(values: &[impl Copy], start: usize) -> __m256i {
        _mm256_loadu_si256(values[start..start + 32 / size_of_val(&values[0])].as_ptr().cast())
    }

    fn load_halves(bytes: &[u8], low: usize, high: usize) -> __m256i {
        _mm256_loadu2_m128i(bytes[high..high + 16].as_ptr().cast(), bytes[low..low + 16].as_ptr().cast())
    }

    fn masked(bytes: __m256i, mask: i8) -> __m256i {
        _mm256_and_si256(bytes, _mm256_set1_epi8(mask))
    }

    /// For each lane, the signed byte of its half of `bytes` that `chosen` names, as both of its words.
    fn spread(bytes: __m256i, chosen: [usize; 8]) -> __m256i {
        let to_high_bytes: [u32; 8] = array(#[inline(always)] |lane| (chosen[lane] as u32) * 0x0100_0100 + 0x0080_0080);
        _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(bytes, load(&to_high_bytes, 0)))
    }

    /// Register `r` has lane `r` of each half in all lanes of that half.
    fn each_word_everywhere(words: __m256i) -> [__m256i; 4] {
        [_mm256_shuffle_epi32::<0x00>(words), _mm256_shuffle_epi32::<0x55>(words), _mm256_shuffle_epi32::<0xaa>(words), _mm256_shuffle_epi32::<0xff>(words)]
    }

    fn splat_f16(bytes: &[u8]) -> __m256 {
        _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes([bytes[0], bytes[1]])))
    }

    /// Eight signed bytes times eight of an input's sums.
    fn offsets(bytes: i64, sums: &[f32; 8]) -> __m256 {
        let numbers = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
        _mm256_mul_ps(numbers, _mm256_castsi256_ps(load(sums, 0)))
    }

    /// Adds the products of `codes` with the input from `start` on to the total of each digit. The codes in one lane of
    /// all `N` registers share a scale, and `N` is small enough for their sum to fit 16 bits.
    fn add_products<const N: usize>(mut totals: [__m256i; 3], codes: [__m256i; N], scales: __m256i, input: &Strip, start: usize) -> [__m256i; 3] {
        for (total, digits) in totals.iter_mut().zip(&input.digits) {
            let mut sum = _mm256_setzero_si256();
            for (index, codes) in codes.iter().enumerate() {
                sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(*codes, load(digits, start + 32 * index)));
            }
            *total = _mm256_add_epi32(*total, _mm256_madd_epi16(sum, scales));
        }
        totals
    }

    /// The number that has these three digits.
    fn join([low, middle, high]: [__m256i; 3]) -> __m256 {
        let upper = _mm256_fmadd_ps(_mm256_cvtepi32_ps(high), _mm256_set1_ps(256.0), _mm256_cvtepi32_ps(middle));
        _mm256_fmadd_ps(upper, _mm256_set1_ps(256.0), _mm256_cvtepi32_ps(low))
    }

    fn q6_k(block: &[u8; 210], input: &Strip) -> __m256 {
        let (mut totals, mut middles) = ([_mm256_setzero_si256(); 3], _mm256_setzero_ps());
        for half in 0..2 {
            let scales = i64::from_le_bytes(*at(block, 192 + 8 * half));
            middles = _mm256_add_ps(middles, offsets(scales, &input.sums[half]));
            let (first, second, high) = (load(block, 64 * half), load(block, 64 * half + 32), load(block, 128 + 32 * half));
            let pairs = [
                [(first, _mm256_slli_epi16::<4>(high)), (second, _mm256_slli_epi16::<2>(high))],
                [(_mm256_srli_epi16::<4>(first), high), (_mm256_srli_epi16::<4>(second), _mm256_srli_epi16::<2>(high))],
            ];
            for (pair, [(a_low, a_high), (b_low, b_high)]) in pairs.into_iter().enumerate() {
                let a = _mm256_or_si256(masked(a_low, 15), masked(a_high, 0x30));
                let b = _mm256_or_si256(masked(b_low, 15), masked(b_high, 0x30));
                // Transposed, so that a 64-bit lane has the same 16 codes' halves in both registers.
                let codes = [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)];
                let scales = spread(_mm256_set1_epi64x(scales), array(#[inline(always)] |lane| 4 * pair + [0, 2, 1, 3][lane / 2]));
                totals = add_products(totals, codes, scales, input, 128 * half + 64 * pair);
            }
        }
        let sums = _mm256_fmsub_ps(join(totals), _mm256_set1_ps(input.unit), _mm256_mul_ps(middles, _mm256_set1_ps(32.0)));
        _mm256_mul_ps(sums, splat_f16(&block[208..]))
    }
}
