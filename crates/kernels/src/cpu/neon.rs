//! [`Lanes`] on NEON, which every ARM64 processor has.

use std::arch::aarch64::*;
use std::array::from_fn;
use std::mem::transmute;

use super::lanes::Lanes;

macro_rules! intrinsics {
    ($(fn $name:ident $arguments:tt -> $output:ty $body:block)*) => {
        $(
            #[inline(always)]
            fn $name $arguments -> $output {
                // SAFETY: NEON is part of the target, and every load is unaligned and no longer than the array it reads.
                unsafe { $body }
            }
        )*
    };
}

intrinsics! {
    fn widen(bytes: uint8x16_t) -> [int32x4_t; 4] {
        let [low, high] = [vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)];
        let words = [vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)];
        from_fn(|i| vreinterpretq_s32_u32(words[i]))
    }
    fn load_halves(bytes: &[u8; 32], quarter: usize) -> uint16x4_t {
        vreinterpret_u16_u8(vld1_u8(bytes.as_ptr().add(8 * quarter)))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Neon([float32x4_t; 4]);

impl Lanes for Neon {
    type Integers = [int32x4_t; 4];

    intrinsics! {
        fn splat(value: f32) -> Self { Self([vdupq_n_f32(value); 4]) }
        fn splat_f16(bytes: [u8; 2]) -> Self {
            Self([vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(u16::from_le_bytes(bytes)))); 4])
        }
        fn load(values: &[f32; 16]) -> Self { Self(from_fn(|i| vld1q_f32(values.as_ptr().add(4 * i)))) }
        fn from_bf16(bytes: &[u8; 32]) -> Self {
            Self(from_fn(|i| vreinterpretq_f32_u32(vshll_n_u16::<16>(load_halves(bytes, i)))))
        }
        fn from_f16(bytes: &[u8; 32]) -> Self { Self(from_fn(|i| vcvt_f32_f16(vreinterpret_f16_u16(load_halves(bytes, i))))) }
        fn from_i8(bytes: &[u8; 16]) -> Self {
            let words = Self::bytes(bytes);
            Self::from_integers(from_fn(|i| vshrq_n_s32::<24>(vshlq_n_s32::<24>(words[i]))))
        }
        fn from_integers(integers: [int32x4_t; 4]) -> Self { Self(from_fn(|i| vcvtq_f32_s32(integers[i]))) }
        fn to_array(self) -> [f32; 16] { transmute::<[float32x4_t; 4], [f32; 16]>(self.0) }
        fn mul(self, factor: Self) -> Self { Self(from_fn(|i| vmulq_f32(self.0[i], factor.0[i]))) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Self(from_fn(|i| vfmaq_f32(term.0[i], self.0[i], factor.0[i]))) }
        fn sum(self) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(self.0[0], self.0[1]), vaddq_f32(self.0[2], self.0[3]))) }
        fn lookup(self, indices: [int32x4_t; 4]) -> Self {
            let table = transmute::<[float32x4_t; 4], uint8x16x4_t>(self.0);
            let indices = Self::and(indices, 15);
            // Each index becomes the places of its lane's four bytes.
            let places = |i: usize| vreinterpretq_u8_s32(vmlaq_n_s32(vdupq_n_s32(0x0302_0100), indices[i], 0x0404_0404));
            Self(from_fn(|i| vreinterpretq_f32_u8(vqtbl4q_u8(table, places(i)))))
        }
        fn bytes(bytes: &[u8; 16]) -> [int32x4_t; 4] { widen(vld1q_u8(bytes.as_ptr())) }
        fn nibbles(bytes: &[u8; 8]) -> [int32x4_t; 4] {
            let low = vld1_u8(bytes.as_ptr());
            let high = vshr_n_u8::<4>(low);
            widen(vcombine_u8(vzip1_u8(high, low), vzip2_u8(high, low)))
        }
        fn shift(integers: [int32x4_t; 4], bits: i32) -> [int32x4_t; 4] { from_fn(|i| vshlq_s32(integers[i], vdupq_n_s32(-bits))) }
        fn and(integers: [int32x4_t; 4], mask: i32) -> [int32x4_t; 4] { from_fn(|i| vandq_s32(integers[i], vdupq_n_s32(mask))) }
        fn or(a: [int32x4_t; 4], b: [int32x4_t; 4]) -> [int32x4_t; 4] { from_fn(|i| vorrq_s32(a[i], b[i])) }
    }
}
