//! Sixteen f32 values in registers, for the kernels that unpack weights as they multiply.
//!
//! The compiler does not find these shuffles by itself. Unlike the plain loops, the wide paths fuse multiplies and adds,
//! so their last bits differ from the portable path's.

use std::array::from_fn;

use crate::Simd;

/// The operations of one instruction set. Name an implementation only through [`with_lanes`].
pub(crate) trait Lanes: Copy {
    /// Sixteen integers.
    type Integers: Copy;
    /// Whether there are registers for 24 sums.
    const ROOMY: bool = false;
    /// What code that uses it is compiled for.
    const LEVEL: Simd = Simd::Baseline;

    fn splat(value: f32) -> Self;
    fn splat_f16(bytes: [u8; 2]) -> Self;
    fn load(values: &[f32; 16]) -> Self;
    fn from_bf16(bytes: &[u8; 32]) -> Self;
    fn from_f16(bytes: &[u8; 32]) -> Self;
    fn from_i8(bytes: &[u8; 16]) -> Self;
    fn from_integers(integers: Self::Integers) -> Self;
    fn to_array(self) -> [f32; 16];
    fn mul(self, factor: Self) -> Self;
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn sum(self) -> f32;
    /// The lanes that the low four bits of `indices` name.
    fn lookup(self, indices: Self::Integers) -> Self;

    fn bytes(bytes: &[u8; 16]) -> Self::Integers;
    /// Each byte's high half and then its low half, in the low four bits.
    fn nibbles(bytes: &[u8; 8]) -> Self::Integers;
    /// Shifts right, or left if `bits` is negative.
    fn shift(integers: Self::Integers, bits: i32) -> Self::Integers;
    fn and(integers: Self::Integers, mask: i32) -> Self::Integers;
    fn or(a: Self::Integers, b: Self::Integers) -> Self::Integers;

    /// `scale` times the low four bits, plus `offset`.
    #[inline(always)]
    fn scaled_nibbles(integers: Self::Integers, scale: Self, offset: Self) -> Self {
        Self::from_integers(Self::and(integers, 15)).mul_add(scale, offset)
    }
}

/// Evaluates `$body` with `$lanes` as the [`Lanes`] of the level `$simd`, compiled for that level.
macro_rules! with_lanes {
    ($simd:expr, $lanes:ident => $body:expr) => {
        match $simd {
            #[cfg(target_arch = "x86_64")]
            $crate::Simd::Avx512 => with_lanes!(@ Avx512, x86::Avx512, $lanes, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Simd::Avx2 => with_lanes!(@ Avx2, x86::Avx2, $lanes, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Simd::Baseline => with_lanes!(@ Baseline, neon::Neon, $lanes, $body),
            _ => with_lanes!(@ Baseline, lanes::Portable, $lanes, $body),
        }
    };
    (@ $level:ident, $module:ident::$type:ident, $lanes:ident, $body:expr) => {{
        type $lanes = $crate::cpu::$module::$type;
        $crate::Simd::$level.run(#[inline(always)] || $body)
    }};
}
pub(crate) use with_lanes;

/// Defines methods that are always inlined, so that they are compiled for their caller's instruction set.
macro_rules! inlined {
    ($(fn $name:ident $arguments:tt -> $output:ty $body:block)*) => {
        $(#[inline(always)] fn $name $arguments -> $output $body)*
    };
}

/// Plain arrays, for every other processor.
#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 16]);

impl Lanes for Portable {
    type Integers = [i32; 16];

    inlined! {
        fn splat(value: f32) -> Self { Self([value; 16]) }
        fn splat_f16(bytes: [u8; 2]) -> Self { Self::splat(half::f16::from_le_bytes(bytes).to_f32()) }
        fn load(values: &[f32; 16]) -> Self { Self(*values) }
        fn from_bf16(bytes: &[u8; 32]) -> Self {
            Self(from_fn(|i| f32::from_bits(u32::from(u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]])) << 16)))
        }
        fn from_f16(bytes: &[u8; 32]) -> Self {
            Self(from_fn(|i| half::f16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).to_f32()))
        }
        fn from_i8(bytes: &[u8; 16]) -> Self { Self(from_fn(|i| bytes[i].cast_signed().into())) }
        fn from_integers(integers: [i32; 16]) -> Self { Self(from_fn(|i| integers[i] as f32)) }
        fn to_array(self) -> [f32; 16] { self.0 }
        fn mul(self, factor: Self) -> Self { Self(from_fn(|i| self.0[i] * factor.0[i])) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Self(from_fn(|i| self.0[i] * factor.0[i] + term.0[i])) }
        fn sum(self) -> f32 { self.0.iter().sum() }
        fn lookup(self, indices: [i32; 16]) -> Self { Self(from_fn(|i| self.0[indices[i] as usize & 15])) }
        fn bytes(bytes: &[u8; 16]) -> [i32; 16] { from_fn(|i| bytes[i].into()) }
        fn nibbles(bytes: &[u8; 8]) -> [i32; 16] { from_fn(|i| i32::from(bytes[i / 2]) >> (4 - i % 2 * 4)) }
        fn shift(integers: [i32; 16], bits: i32) -> [i32; 16] {
            from_fn(|i| if bits < 0 { integers[i] << -bits } else { integers[i] >> bits })
        }
        fn and(integers: [i32; 16], mask: i32) -> [i32; 16] { from_fn(|i| integers[i] & mask) }
        fn or(a: [i32; 16], b: [i32; 16]) -> [i32; 16] { from_fn(|i| a[i] | b[i]) }
    }
}

/// As `std::array::from_fn`, which is not always inlined, and then is neither unrolled nor vectorised.
#[inline(always)]
pub(crate) fn array<T: Copy + Default, const N: usize>(value: impl Fn(usize) -> T) -> [T; N] {
    let (mut values, mut index) = ([T::default(); N], 0);
    while index < N {
        values[index] = value(index);
        index += 1;
    }
    values
}

/// Asks for the memory a little past `bytes`. One core's own prefetcher does not fill the memory bus.
#[inline(always)]
pub(crate) fn prefetch_past(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..bytes.len().div_ceil(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch reads nothing and cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(2048 + 64 * line).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = bytes;
}
