//! [`Lanes`] on AVX-512 and AVX2.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::lanes::Lanes;
use crate::Simd;

macro_rules! intrinsics {
    ($($visibility:vis fn $name:ident $arguments:tt -> $output:ty $body:block)*) => {
        $(
            #[inline(always)]
            $visibility fn $name $arguments -> $output {
                // SAFETY: `with_lanes` names these types only at a level that the processor has, and every load is
                // unaligned and no longer than the array it reads.
                unsafe { $body }
            }
        )*
    };
}

intrinsics! {
    fn load_8(bytes: *const u8) -> __m128i { _mm_loadl_epi64(bytes.cast()) }
    fn load_16(bytes: *const u8) -> __m128i { _mm_loadu_si128(bytes.cast()) }
    fn doubled(bytes: &[u8; 8]) -> __m128i { _mm_unpacklo_epi8(load_8(bytes.as_ptr()), load_8(bytes.as_ptr())) }
    pub(crate) fn sum_8(values: __m256) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

impl Avx512 {
    /// Takes each lane of the factors as two bf16 values, and adds both products to `term`.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(crate) fn mul_add_pairs(self, factor: Self, term: Self) -> Self {
        // SAFETY: both types are any 512 bits.
        let [a, b] = unsafe { transmute::<[__m512; 2], [__m512bh; 2]>([self.0, factor.0]) };
        Self(_mm512_dpbf16_ps(term.0, a, b))
    }
}

impl Lanes for Avx512 {
    type Integers = __m512i;
    const ROOMY: bool = true;
    const LEVEL: Simd = Simd::Avx512;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn splat_f16(bytes: [u8; 2]) -> Self { Self(_mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes(bytes)))) }
        fn load(values: &[f32; 16]) -> Self { Self(_mm512_loadu_ps(values.as_ptr())) }
        fn from_bf16(bytes: &[u8; 32]) -> Self {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes.as_ptr().cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)))
        }
        fn from_f16(bytes: &[u8; 32]) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast()))) }
        fn from_i8(bytes: &[u8; 16]) -> Self { Self::from_integers(_mm512_cvtepi8_epi32(load_16(bytes.as_ptr()))) }
        fn from_integers(integers: __m512i) -> Self { Self(_mm512_cvtepi32_ps(integers)) }
        fn to_array(self) -> [f32; 16] { transmute::<__m512, [f32; 16]>(self.0) }
        fn mul(self, factor: Self) -> Self { Self(_mm512_mul_ps(self.0, factor.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, term.0)) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn lookup(self, indices: __m512i) -> Self { Self(_mm512_permutexvar_ps(indices, self.0)) }
        fn bytes(bytes: &[u8; 16]) -> __m512i { _mm512_cvtepu8_epi32(load_16(bytes.as_ptr())) }
        fn nibbles(bytes: &[u8; 8]) -> __m512i {
            _mm512_srlv_epi32(_mm512_cvtepu8_epi32(doubled(bytes)), _mm512_set1_epi64(4))
        }
        fn shift(integers: __m512i, bits: i32) -> __m512i {
            let by = _mm512_set1_epi32(bits.abs());
            if bits < 0 { _mm512_sllv_epi32(integers, by) } else { _mm512_srlv_epi32(integers, by) }
        }
        fn and(integers: __m512i, mask: i32) -> __m512i { _mm512_and_si512(integers, _mm512_set1_epi32(mask)) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn scaled_nibbles(integers: __m512i, scale: Self, offset: Self) -> Self {
            let counting = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            Self::from_integers(counting).mul_add(scale, offset).lookup(integers)
        }
    }
}

/// An array of `$body` for the low half and the high half. A closure would not be compiled for AVX2.
macro_rules! halves {
    ($half:ident => $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

#[derive(Clone, Copy)]
pub(crate) struct Avx2([__m256; 2]);

impl Lanes for Avx2 {
    type Integers = [__m256i; 2];
    const LEVEL: Simd = Simd::Avx2;

    intrinsics! {
        fn splat(value: f32) -> Self { Self([_mm256_set1_ps(value); 2]) }
        fn splat_f16(bytes: [u8; 2]) -> Self { Self([_mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(bytes))); 2]) }
        fn load(values: &[f32; 16]) -> Self { Self(halves!(h => _mm256_loadu_ps(values.as_ptr().add(8 * h)))) }
        fn from_bf16(bytes: &[u8; 32]) -> Self {
            let wide = halves!(h => _mm256_cvtepu16_epi32(load_16(bytes.as_ptr().add(16 * h))));
            Self(halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide[h]))))
        }
        fn from_f16(bytes: &[u8; 32]) -> Self { Self(halves!(h => _mm256_cvtph_ps(load_16(bytes.as_ptr().add(16 * h))))) }
        fn from_i8(bytes: &[u8; 16]) -> Self {
            Self::from_integers(halves!(h => _mm256_cvtepi8_epi32(load_8(bytes.as_ptr().add(8 * h)))))
        }
        fn from_integers(integers: [__m256i; 2]) -> Self { Self(halves!(h => _mm256_cvtepi32_ps(integers[h]))) }
        fn to_array(self) -> [f32; 16] { transmute::<[__m256; 2], [f32; 16]>(self.0) }
        fn mul(self, factor: Self) -> Self { Self(halves!(h => _mm256_mul_ps(self.0[h], factor.0[h]))) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(halves!(h => _mm256_fmadd_ps(self.0[h], factor.0[h], term.0[h])))
        }
        fn sum(self) -> f32 { sum_8(_mm256_add_ps(self.0[0], self.0[1])) }
        fn lookup(self, indices: [__m256i; 2]) -> Self {
            Self(halves!(h => {
                let [low, high] = halves!(table => _mm256_permutevar8x32_ps(self.0[table], indices[h]));
                _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices[h])))
            }))
        }
        fn bytes(bytes: &[u8; 16]) -> [__m256i; 2] { halves!(h => _mm256_cvtepu8_epi32(load_8(bytes.as_ptr().add(8 * h)))) }
        fn nibbles(bytes: &[u8; 8]) -> [__m256i; 2] {
            let bytes = [doubled(bytes), _mm_srli_si128::<8>(doubled(bytes))];
            halves!(h => _mm256_srlv_epi32(_mm256_cvtepu8_epi32(bytes[h]), _mm256_set1_epi64x(4)))
        }
        fn shift(integers: [__m256i; 2], bits: i32) -> [__m256i; 2] {
            let by = _mm256_set1_epi32(bits.abs());
            halves!(h => if bits < 0 { _mm256_sllv_epi32(integers[h], by) } else { _mm256_srlv_epi32(integers[h], by) })
        }
        fn and(integers: [__m256i; 2], mask: i32) -> [__m256i; 2] {
            halves!(h => _mm256_and_si256(integers[h], _mm256_set1_epi32(mask)))
        }
        fn or(a: [__m256i; 2], b: [__m256i; 2]) -> [__m256i; 2] { halves!(h => _mm256_or_si256(a[h], b[h])) }
    }
}
