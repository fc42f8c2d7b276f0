//! One token by blocks of up to six bits, on x86-64.
//!
//! Widening codes to f32 takes longer than reading them from memory, so they stay bytes. Each 256 values of the input
//! become 24-bit integers on one scale, which is as fine as an f32 sum that holds the largest of them. The three bytes
//! of those integers are multiplied by the codes one after another, without rounding.

/// Defines functions that become part of their caller, which must have the instructions that they use.
macro_rules! intrinsics {
    ($($(#[$doc:meta])* fn $name:ident $(<const $constant:ident: usize>)? ($($arguments:tt)*) -> $output:ty $body:block)*) => {
        $(
            $(#[$doc])*
            #[inline(always)]
            unsafe fn $name $(<const $constant: usize>)? ($($arguments)*) -> $output {
                // SAFETY: the caller's promise. Every load is unaligned and as long as the slice that it reads.
                unsafe { $body }
            }
        )*
    };
}

mod avx2;
mod avx2_k_quants;
mod vnni;

use std::ops::Range;

use crate::Simd;
use crate::cpu::lanes::array;
use crate::cpu::math::{max_of, sum_of};
use crate::ops::matrix::blocks::{Blocks, Field, STRIP};
use crate::ops::matrix::{Format, Raw};

/// The largest number whose three signed bytes are all in range, less room for rounding.
const LARGEST: f32 = 8_355_000.0;
/// An input is refused if its largest value has so many more bits than a typical one, or outweighs all the others. Were
/// that value's weight zero, the others would be left with too few.
const WIDEST_RANGE: u32 = 13;

/// 256 values of the input.
#[derive(Clone)]
#[repr(C, align(64))]
struct Strip {
    /// The low, middle and high bytes, in the order that the kernel meets their codes.
    digits: [[i8; 256]; 3],
    /// For IQ4 with AVX2 instead, the low and the high twelve bits: at the even places in that order, and then the odd.
    wide_digits: [[i16; 256]; 2],
    /// The sums of the values that share an offset.
    sums: [[f32; 8]; 2],
    /// What an integer of 1 stands for.
    unit: f32,
}

/// A row's product with a token.
type Dot = unsafe fn(&[u8], &[Strip]) -> f32;

/// The order in which a kernel meets the columns.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Vnni,
    Avx2,
    Avx2KQuants,
}

/// A token, prepared for one kernel.
pub(super) struct Token {
    strips: Vec<Strip>,
    dot: Dot,
}

/// The kernel for `format`, if this processor has one.
fn kernel(simd: Simd, format: Format) -> Option<(Order, Dot)> {
    macro_rules! among {
        ($module:ident: $($name:ident)+) => {
            match format {
                $(Format::$name => Some($module::dot::<{ Format::$name as usize }> as Dot),)+
                _ => None,
            }
        };
    }
    if simd == Simd::Avx512 && is_x86_feature_detected!("avx512vnni") {
        let dot = among!(vnni: Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K Iq4Nl Iq4Xs Int4By32 Int4By128);
        dot.map(|dot| (Order::Vnni, dot))
    } else if simd == Simd::Avx2 {
        let dot = among!(avx2: Q4_0 Q4_1 Q5_0 Q5_1 Iq4Nl Iq4Xs Int4By32 Int4By128).map(|dot| (Order::Avx2, dot));
        dot.or(among!(avx2_k_quants: Q2K Q3K Q4K Q5K Q6K).map(|dot| (Order::Avx2KQuants, dot)))
    } else {
        None
    }
}

const fn described(format: usize) -> Blocks {
    Format::ALL[format].blocks().unwrap()
}

/// Where a strip has number `index` of the field's pieces of 16 bytes.
#[inline(always)]
fn piece(blocks: Blocks, field: Field, index: usize) -> usize {
    let in_a_block = blocks.len * field.bits / 128;
    index / in_a_block * blocks.bytes + field.start + index % in_a_block * 16
}

impl Order {
    /// The first column of each group of four that the kernel for `format` meets.
    fn columns(self, format: Format) -> [u8; STRIP / 4] {
        std::array::from_fn(|group| match self {
            Self::Vnni => vnni::column(group) as u8,
            Self::Avx2 => avx2::column(group) as u8,
            Self::Avx2KQuants => avx2_k_quants::column(format, group) as u8,
        })
    }
}

impl Strip {
    const ZERO: Self = Self { digits: [[0; 256]; 3], wide_digits: [[0; 256]; 2], sums: [[0.0; 8]; 2], unit: 0.0 };

    #[inline(always)]
    fn fill(&mut self, format: Format, order: Order, columns: &[u8; STRIP / 4], mut x: [f32; STRIP]) {
        self.unit = (max_of(&x, f32::abs) / LARGEST).max(f32::MIN_POSITIVE);
        x.iter_mut().for_each(|x| *x = (*x / self.unit).round_ties_even());
        // SAFETY: the input is finite, so the quotient is within `LARGEST`. A checked cast does not vectorise.
        let by_columns: [i32; STRIP] = array(|column| unsafe { x[column].to_int_unchecked() });
        let mut whole = [0; STRIP];
        for (whole, first) in whole.as_chunks_mut::<4>().0.iter_mut().zip(columns) {
            *whole = by_columns.as_chunks().0[usize::from(*first) / 4];
        }
        if order == Order::Avx2 && matches!(format, Format::Iq4Nl | Format::Iq4Xs) {
            let [low, high] = &mut self.wide_digits;
            for (place, pair) in whole.as_chunks::<2>().0.iter().enumerate() {
                for (parity, whole) in pair.iter().enumerate() {
                    low[128 * parity + place] = (whole << 20 >> 20) as i16;
                    high[128 * parity + place] = ((whole + 2048) >> 12) as i16;
                }
            }
            return;
        }
        for digits in &mut self.digits {
            for (digit, whole) in digits.iter_mut().zip(&mut whole) {
                (*digit, *whole) = (*whole as i8, (*whole + 128) >> 8);
            }
        }
        // Of the rounded values, so that the share of their error that the offsets carry cancels.
        let sixteens: [f32; 16] = array(|index| self.unit * sum_of_sixteen(x.as_chunks().0[index]));
        let by_runs =
            order == Order::Avx2 || (order == Order::Avx2KQuants && matches!(format, Format::Q4K | Format::Q5K));
        if by_runs {
            self.sums[0] = array(|run| sixteens[2 * run] + sixteens[2 * run + 1]);
        } else {
            self.sums.as_flattened_mut().copy_from_slice(&sixteens);
        }
    }
}

/// By halves, so that few additions wait for each other.
#[inline(always)]
fn sum_of_sixteen(mut values: [f32; 16]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            values[lane] += values[lane + half];
        }
    }
    values[0]
}

impl Token {
    /// `None` for any other format or processor, and for an input that is not finite or whose values are too far apart.
    pub(super) fn new(simd: Simd, format: Format, input: &[f32]) -> Option<Self> {
        let (order, dot) = kernel(simd, format)?;
        let strips = simd.run(
            #[inline(always)]
            || Self::prepare(format, order, input),
        )?;
        Some(Self { strips, dot })
    }

    #[inline(always)]
    fn prepare(format: Format, order: Order, input: &[f32]) -> Option<Vec<Strip>> {
        let exponents = || input.iter().map(|x| x.to_bits() >> 23 & 0xff);
        let (largest, typical) = (exponents().max()?, exponents().sum::<u32>() / input.len() as u32);
        let outweighs_the_rest = 2.0 * max_of(input, f32::abs) > sum_of(input, f32::abs);
        if largest == 0xff || largest > typical + WIDEST_RANGE || outweighs_the_rest {
            return None;
        }
        let (mut strips, columns) = (vec![Strip::ZERO; input.len().div_ceil(STRIP)], order.columns(format));
        for (strip, x) in strips.iter_mut().zip(input.chunks(STRIP)) {
            let mut padded = [0.0; STRIP];
            padded[..x.len()].copy_from_slice(x);
            strip.fill(format, order, &columns, padded);
        }
        Some(strips)
    }

    /// The dot product with each of `rows`, which have the format that the token was prepared for.
    pub(super) fn products(&self, matrix: &Raw, rows: Range<usize>) -> Vec<f32> {
        let mut results = vec![0.0; rows.len()];
        for (result, row) in results.iter_mut().zip(rows) {
            // SAFETY: `new` has found the kernel's instructions.
            *result = unsafe { (self.dot)(matrix.row(row), &self.strips) };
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
        let mut rng = Rng::new(0);
        let cases = Simd::detect().and_below().flat_map(|simd| Format::ALL.map(|format| (simd, format)).repeat(20));
        for (simd, format) in cases.filter(|&(simd, format)| kernel(simd, format).is_some()) {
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
