//! AVX-512 adds four products of bytes to a 32-bit lane at once.
//!
//! A block's codes go into four registers, so that lane `i` of all four has its columns from `16 i` on. Those share a scale.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Block;
use crate::cpu::lanes::prefetch_past;
use crate::ops::matrix::Format;
use crate::ops::matrix::blocks::q4_k_numbers;

/// The column that the kernel meets as number `group` of four.
#[inline(always)]
pub(super) fn column(group: usize) -> usize {
    16 * (group % 16) + 4 * (group / 16)
}

/// A constant with `$value` in each lane.
macro_rules! lanes {
    ($lane:ident => $value:expr) => {
        const {
            let (mut values, mut $lane) = ([0; 16], 0);
            while $lane < 16 {
                values[$lane as usize] = $value;
                $lane += 1;
            }
            // SAFETY: a vector is sixteen integers.
            unsafe { transmute::<[i32; 16], __m512i>(values) }
        }
    };
}

#[target_feature(enable = "avx512f,avx512vnni")]
pub(super) fn dot(format: Format, row: &[u8], input: &[Block]) -> f32 {
    let mut sum = _mm512_setzero_ps();
    if format == Format::Q4K {
        for (weights, input) in row.as_chunks().0.iter().zip(input) {
            sum = _mm512_add_ps(sum, q4_k(weights, input));
        }
    } else {
        for (weights, input) in row.as_chunks().0.iter().zip(input) {
            sum = _mm512_add_ps(sum, q6_k(weights, input));
        }
    }
    _mm512_reduce_add_ps(sum)
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn q4_k(block: &[u8; 144], input: &Block) -> __m512 {
    prefetch_past(block);
    let mut codes = [_mm512_setzero_si512(); 4];
    for (register, codes) in (0..).zip(&mut codes) {
        let words = _mm512_add_epi32(lanes!(i => 8 * (i / 4) + 4 * (i % 2)), _mm512_set1_epi32(register));
        let bytes = _mm512_permutex2var_epi32(load(block, 16), words, load(block, 80));
        *codes = _mm512_and_si512(_mm512_srlv_epi32(bytes, lanes!(i => 4 * (i / 2 % 2))), _mm512_set1_epi8(15));
    }
    let [a, b, c, d] = q4_k_numbers(block).map(u32::cast_signed);
    let numbers = from_bytes(_mm_setr_epi32(a, b, c, d));
    let scales = _mm512_mul_ps(_mm512_permutexvar_ps(lanes!(i => i / 2), numbers), splat_f16(block));
    let minima = _mm512_mul_ps(_mm512_permutexvar_ps(lanes!(i => 8 + i / 2), numbers), splat_f16(&block[2..]));
    _mm512_fmsub_ps(products(codes, input), scales, _mm512_mul_ps(minima, sums(input)))
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn q6_k(block: &[u8; 210], input: &Block) -> __m512 {
    prefetch_past(block);
    let mut codes = [_mm512_setzero_si512(); 4];
    for (register, codes) in (0..).zip(&mut codes) {
        let words = _mm512_add_epi32(lanes!(i => 16 * (i / 8) + 4 * (i % 4)), _mm512_set1_epi32(register));
        let low = _mm512_permutex2var_epi32(load(block, 0), words, load(block, 64));
        let words = _mm512_add_epi32(lanes!(i => 8 * (i / 8) + 4 * (i % 2)), _mm512_set1_epi32(register));
        let high = _mm512_permutexvar_epi32(words, load(block, 128));
        let low = _mm512_and_si512(_mm512_srlv_epi32(low, lanes!(i => 4 * (i / 4 % 2))), _mm512_set1_epi8(15));
        let high = _mm512_rolv_epi32(high, lanes!(i => (4 - 2 * (i / 2 % 4)) & 31));
        *codes = _mm512_or_si512(low, _mm512_and_si512(high, _mm512_set1_epi8(0x30)));
    }
    // SAFETY: the load is unaligned and as long as the slice.
    let scales = from_bytes(unsafe { _mm_loadu_si128(block[192..208].as_ptr().cast()) });
    let centred = _mm512_fnmadd_ps(sums(input), _mm512_set1_ps(32.0), products(codes, input));
    _mm512_mul_ps(centred, _mm512_mul_ps(scales, splat_f16(&block[208..])))
}

/// Each lane's sixteen codes times their inputs.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn products(codes: [__m512i; 4], input: &Block) -> __m512 {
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
#[inline]
#[target_feature(enable = "avx512f")]
fn load<T>(values: &[T], start: usize) -> __m512i {
    // SAFETY: the load is unaligned and as long as the slice.
    unsafe { _mm512_loadu_si512(values[start..start + 64 / size_of::<T>()].as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn sums(input: &Block) -> __m512 {
    _mm512_castsi512_ps(load(input.sums.as_flattened(), 0))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn from_bytes(signed: __m128i) -> __m512 {
    _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(signed))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn splat_f16(bytes: &[u8]) -> __m512 {
    _mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes([bytes[0], bytes[1]])))
}
