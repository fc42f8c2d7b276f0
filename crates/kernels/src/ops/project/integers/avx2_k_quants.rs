//! Q4_K and Q6_K, which most files consist of. Bytes are multiplied into 16-bit sums, which the scales then widen.

use std::arch::x86_64::*;
use std::array::from_fn;

use super::Strip;
use crate::cpu::lanes::prefetch_past;
use crate::cpu::x86::sum_8;
use crate::ops::matrix::Format;
use crate::ops::matrix::blocks::q4_k_numbers;

/// The column that the kernel for `format` meets as number `group` of four.
#[inline(always)]
pub(super) fn column(format: Format, group: usize) -> usize {
    let (register, lane) = (group / 8, group / 2 % 4);
    let first = match format {
        Format::Q4K => 64 * lane + 32 * (register / 4) + 8 * (register % 4),
        _ => 64 * (register / 2) + 32 * (lane % 2) + 16 * (lane / 2) + 8 * (register % 2),
    };
    first + 4 * (group % 2)
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn dot<const FORMAT: usize>(row: &[u8], input: &[Strip]) -> f32 {
    let mut sum = _mm256_setzero_ps();
    if FORMAT == Format::Q4K as usize {
        for (weights, input) in row.as_chunks().0.iter().zip(input) {
            sum = _mm256_add_ps(sum, q4_k(weights, input));
        }
    } else {
        for (weights, input) in row.as_chunks().0.iter().zip(input) {
            sum = _mm256_add_ps(sum, q6_k(weights, input));
        }
    }
    sum_8(sum)
}

/// Defines functions that may use AVX2, and are inlined into others that do.
macro_rules! avx2 {
    ($($function:item)*) => {
        $(#[inline] #[target_feature(enable = "avx2,fma,f16c")] $function)*
    };
}

avx2! {
    /// The 32 bytes of `values` from element `start` on.
    fn load<T>(values: &[T], start: usize) -> __m256i {
        // SAFETY: the load is unaligned and as long as the slice.
        unsafe { _mm256_loadu_si256(values[start..start + 32 / size_of::<T>()].as_ptr().cast()) }
    }

    fn load_halves(bytes: &[u8], low: usize, high: usize) -> __m256i {
        // SAFETY: each load is unaligned and as long as its slice.
        unsafe { _mm256_loadu2_m128i(bytes[high..high + 16].as_ptr().cast(), bytes[low..low + 16].as_ptr().cast()) }
    }

    fn masked(bytes: __m256i, mask: i8) -> __m256i {
        _mm256_and_si256(bytes, _mm256_set1_epi8(mask))
    }

    /// For each 64-bit lane, the byte of its half of `bytes` that `chosen` names, in the high byte of four words.
    fn spread(bytes: __m256i, chosen: [i64; 4]) -> __m256i {
        let [a, b, c, d] = from_fn(|lane| (chosen[lane] << 8 | 0x80) * 0x0001_0001_0001_0001);
        _mm256_shuffle_epi8(bytes, _mm256_setr_epi64x(a, b, c, d))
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
    fn add_products<const N: usize>(totals: &mut [__m256i; 3], codes: [__m256i; N], scales: __m256i, input: &Strip, start: usize) {
        for (total, digits) in totals.iter_mut().zip(&input.digits) {
            let mut sum = _mm256_setzero_si256();
            for (index, codes) in codes.iter().enumerate() {
                sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(*codes, load(digits, start + 32 * index)));
            }
            *total = _mm256_add_epi32(*total, _mm256_madd_epi16(sum, scales));
        }
    }

    /// The number that has these three digits.
    fn join([low, middle, high]: [__m256i; 3]) -> __m256 {
        let upper = _mm256_fmadd_ps(_mm256_cvtepi32_ps(high), _mm256_set1_ps(256.0), _mm256_cvtepi32_ps(middle));
        _mm256_fmadd_ps(upper, _mm256_set1_ps(256.0), _mm256_cvtepi32_ps(low))
    }

    fn q4_k(block: &[u8; 144], input: &Strip) -> __m256 {
        prefetch_past(block);
        let [first, second, third, fourth] = q4_k_numbers(block).map(i64::from);
        let (scales, mut totals) = (_mm256_set1_epi64x(first | second << 32), [_mm256_setzero_si256(); 3]);
        // Transposed, so that a 64-bit lane has the same 32 bytes of the block in all four registers.
        let (a, b) = (load_halves(block, 16, 80), load_halves(block, 48, 112));
        let (c, d) = (load_halves(block, 32, 96), load_halves(block, 64, 128));
        let bytes = [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)];
        for half in 0..2 {
            let mut codes = bytes;
            for codes in &mut codes {
                *codes = masked(if half == 0 { *codes } else { _mm256_srli_epi16::<4>(*codes) }, 15);
            }
            let scales = _mm256_srai_epi16::<8>(spread(scales, [half, half + 2, half + 4, half + 6]));
            add_products(&mut totals, codes, scales, input, 128 * half as usize);
        }
        let minima = _mm256_mul_ps(offsets(third | fourth << 32, &input.sums[0]), splat_f16(&block[2..]));
        _mm256_fmsub_ps(join(totals), _mm256_mul_ps(splat_f16(block), _mm256_set1_ps(input.unit)), minima)
    }

    fn q6_k(block: &[u8; 210], input: &Strip) -> __m256 {
        prefetch_past(block);
        let (mut totals, mut middles) = ([_mm256_setzero_si256(); 3], _mm256_setzero_ps());
        for half in 0..2 {
            let scales = i64::from_le_bytes(from_fn(|byte| block[192 + 8 * half + byte]));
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
                let (codes, at) = ([_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)], 4 * pair as i64);
                let scales = _mm256_srai_epi16::<8>(spread(_mm256_set1_epi64x(scales), [at, at + 2, at + 1, at + 3]));
                add_products(&mut totals, codes, scales, input, 128 * half + 64 * pair);
            }
        }
        let sums = _mm256_fmsub_ps(join(totals), _mm256_set1_ps(input.unit), _mm256_mul_ps(middles, _mm256_set1_ps(32.0)));
        _mm256_mul_ps(sums, splat_f16(&block[208..]))
    }
}
