//! One token by Q4_K and Q6_K weights, on x86-64.
//!
//! Widening codes to f32 takes longer than reading them from memory, so they stay bytes. Each 256 values of the input
//! become 24-bit integers on one scale, which is as fine as an f32 sum that holds the largest of them. The three bytes
//! of those integers are multiplied by the codes one after another, without rounding.

mod avx2;
mod vnni;

use std::ops::Range;

use crate::Simd;
use crate::cpu::math::{max_of, sum_of};
use crate::ops::matrix::{Format, Raw};

/// The largest number whose three signed bytes are all in range, less room for rounding.
const LARGEST: f32 = 8_355_000.0;
/// An input is refused if its largest value has so many more bits than a typical one, or outweighs all the others. Were
/// that value's weight zero, the others would be left with too few.
const WIDEST_RANGE: u32 = 13;

/// 256 values of the input.
#[repr(C, align(64))]
struct Block {
    /// The low, middle and high bytes, in the order that the kernel meets their codes.
    digits: [[i8; 256]; 3],
    /// The sums of the values that share an offset.
    sums: [[f32; 8]; 2],
    /// What an integer of 1 stands for.
    unit: f32,
}

/// A token, prepared for one of the two formats and one of the two kernels.
pub(super) struct Token {
    blocks: Vec<Block>,
    /// Whether that is the kernel for AVX-512.
    wide: bool,
}

impl Block {
    #[inline(always)]
    fn new(format: Format, wide: bool, x: &[f32; 256]) -> Self {
        let unit = (max_of(x, f32::abs) / LARGEST).max(f32::MIN_POSITIVE);
        let (mut whole, mut digits, mut sums) = ([0; 256], [[0; 256]; 3], [[0.0; 8]; 2]);
        let mut x = *x;
        x.iter_mut().for_each(|x| *x = (*x / unit).round_ties_even());
        for (group, whole) in whole.chunks_mut(4).enumerate() {
            let first = if wide { vnni::column(group) } else { avx2::column(format, group) };
            for (whole, x) in whole.iter_mut().zip(&x[first..][..4]) {
                // SAFETY: the input is finite, so the quotient is within `LARGEST`. A checked cast does not vectorise.
                *whole = unsafe { x.to_int_unchecked::<i32>() };
            }
        }
        for digits in &mut digits {
            for (digit, whole) in digits.iter_mut().zip(&mut whole) {
                (*digit, *whole) = (*whole as i8, (*whole + 128) >> 8);
            }
        }
        let summed = if format == Format::Q4K && !wide { 32 } else { 16 };
        for (sum, x) in sums.as_flattened_mut().iter_mut().zip(x.chunks(summed)) {
            // Of the rounded values, so that the share of their error that the offsets carry cancels.
            *sum = unit * sum_of(x, |x| x);
        }
        Self { digits, sums, unit }
    }
}

impl Token {
    /// `None` for any other format or processor, and for an input that is not finite or whose values are too far apart.
    pub(super) fn new(simd: Simd, format: Format, input: &[f32]) -> Option<Self> {
        let wide = simd == Simd::Avx512 && is_x86_feature_detected!("avx512vnni");
        if !matches!(format, Format::Q4K | Format::Q6K) || !(wide || simd == Simd::Avx2) {
            return None;
        }
        simd.run(
            #[inline(always)]
            || Self::prepare(format, wide, input),
        )
    }

    #[inline(always)]
    fn prepare(format: Format, wide: bool, input: &[f32]) -> Option<Self> {
        let exponents = || input.iter().map(|x| x.to_bits() >> 23 & 0xff);
        let (largest, typical) = (exponents().max()?, exponents().sum::<u32>() / input.len() as u32);
        let outweighs_the_rest = 2.0 * max_of(input, f32::abs) > sum_of(input, f32::abs);
        if largest == 0xff || largest > typical + WIDEST_RANGE || outweighs_the_rest {
            return None;
        }
        let mut blocks = Vec::with_capacity(input.len() / 256);
        for x in input.as_chunks().0 {
            blocks.push(Block::new(format, wide, x));
        }
        Some(Self { blocks, wide })
    }

    /// The dot product with each of `rows`, which have the format that the token was prepared for.
    pub(super) fn products(&self, matrix: &Raw, rows: Range<usize>) -> Vec<f32> {
        let mut results = vec![0.0; rows.len()];
        for (result, row) in results.iter_mut().zip(rows) {
            let dot = if self.wide { vnni::dot } else { avx2::dot };
            // SAFETY: `new` has found the kernel's instructions.
            *result = unsafe { dot(matrix.format, matrix.row(row), &self.blocks) };
        }
        results
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::matrix::reference::random;
    use crate::{Backend, Rng};

    #[test]
    fn an_input_with_an_outlier_is_as_exact_as_in_f32_or_is_refused() {
        let has_kernel =
            |simd: &Simd| *simd == Simd::Avx2 || *simd > Simd::Avx2 && is_x86_feature_detected!("avx512vnni");
        let (levels, mut rng) = (Simd::detect().and_below().filter(has_kernel), Rng::new(0));
        for (simd, format) in levels.flat_map(|simd| [(simd, Format::Q4K), (simd, Format::Q6K)].repeat(20)) {
            let backend = Backend::cpu(simd);
            let (matrix, weights) = random(format, [8, 512], 1.0, &mut rng).unwrap();
            let mut input: Vec<f32> = (0..512).map(|_| rng.normal()).collect();
            let products =
                |input: &[f32]| Some(Token::new(simd, format, input)?.products(&backend.raw(&matrix).unwrap(), 0..8));
            for outlier in [0.0, -350.0] {
                input[300] = outlier;
                for (got, row) in products(&input).unwrap().into_iter().zip(weights.chunks(512)) {
                    let terms = || row.iter().zip(&input).map(|(weight, x)| weight * f64::from(*x));
                    let error = (f64::from(got) - terms().sum::<f64>()).abs() / terms().map(f64::abs).sum::<f64>();
                    assert!(error <= 4e-6, "{format} on {simd} with {outlier} is off by {error} of its terms");
                }
            }
            for outlier in [-2000.0, 1e5, f32::INFINITY, f32::NAN] {
                input[300] = outlier;
                assert_eq!(products(&input), None);
            }
            assert_eq!(products(&[0.0; 512]), Some(vec![0.0; 8]));
        }
    }
}
