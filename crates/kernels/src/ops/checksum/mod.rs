//! Checks that cover every output of a product.
//!
//! For `Y = X Wᵀ` and fixed signs `r`, `Y r` must equal `X (Wᵀ r)`. The signs have nothing to do with the rounding errors
//! `e` of a row, so by Hoeffding's inequality a healthy difference exceeds `8 ‖e‖` less than once in 10¹³ rows. One wrong
//! output changes it by its whole error. `‖e‖` is bounded through sums of squares, which are taken beside the signed sums.

mod gemm;
mod layer;
pub(crate) mod reference;
mod weights;

use std::sync::LazyLock;

pub use gemm::LineSums;
pub(crate) use layer::{launch_batch_checks, launch_layer_checks};
pub(crate) use weights::WeightSums;

use crate::Precision;
use crate::cpu::math::dot;
use crate::gpu::Argument;
use crate::gpu::twin::twin;

/// The most outputs of a layer under one checksum. The tolerance grows with the root of their number.
const SEGMENT: usize = 1 << 14;
const DEVIATIONS: f64 = 8.0;

/// They repeat after a segment.
fn sign(index: usize) -> f32 {
    let bits = ((index % SEGMENT / 32) as u32 + 1).wrapping_mul(0x9e37_79b1);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    let bits = bits ^ (bits >> 16);
    if (bits >> (index % 32)) & 1 == 1 { -1.0 } else { 1.0 }
}

static SIGNS: LazyLock<Vec<f32>> = LazyLock::new(|| (0..SEGMENT).map(sign).collect());

/// The signed sum of `values`, and the sum of their squares.
#[inline(always)]
fn signed_sums(values: &[f32]) -> [f32; 2] {
    let mut signed = 0.0;
    for segment in values.chunks(SEGMENT) {
        signed += dot(segment, &SIGNS[..segment.len()]);
    }
    [signed, dot(values, values)]
}

/// How far a row's checksum may be off. Its twin is in `checksum.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tolerance {
    /// A share of the row's norm, with that of its terms as if none cancelled.
    of_terms: f32,
    /// A share of the row's norm.
    of_outputs: f32,
    floor: f32,
    /// Past this size an output may have overflowed, which is no kernel's fault.
    limit: f32,
}

twin!(layout_is_cudas: struct Tolerance as Tolerance in "checksum.cuh" { of_terms, of_outputs, floor, limit });

impl Argument for Tolerance {}

impl Tolerance {
    /// For `count` sums of `k` terms, whose operands were rounded by up to `operand_error`, and which are kept as `output`.
    fn new(count: usize, k: usize, operand_error: f64, output: Precision) -> Self {
        // Tensor cores truncate as they add, so their error grows with `k` itself.
        let accumulation = (64.0 + k as f64) * 0.5f64.powi(24);
        // Squares vanish in f32 below 1e-19.
        let smallest = output.underflow().max(1e-18);
        Self {
            of_terms: (DEVIATIONS * (accumulation + operand_error)) as f32,
            of_outputs: (DEVIATIONS * output.roundoff()) as f32,
            floor: (DEVIATIONS * smallest * (count as f64).sqrt()) as f32,
            limit: if output == Precision::F16 { 0.0 } else { 1e18 },
        }
    }

    /// Each of `expected` and `found` is a signed sum and a sum of squares. What should not be finite is passed over.
    fn is_broken_by(self, expected: [f32; 2], found: [f32; 2]) -> bool {
        if found[0].is_nan() {
            return expected[1].sqrt() < self.limit;
        }
        let allowed = self.of_terms * (expected[1] + found[1]).sqrt() + self.of_outputs * found[1].sqrt() + self.floor;
        (found[0] - expected[0]).abs() > allowed
    }
}
