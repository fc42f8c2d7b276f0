//! Kernels that keep a tile of sums in vector registers, and broadcast each word of `a` to a line of `b`.

use half::bf16;

use super::{Kernel, LINE, Line};
use crate::Simd;
use crate::cpu::lanes::Lanes;
use crate::cpu::x86::{Avx2, Avx512};

/// Its sums fill twelve of the sixteen registers, and a panel half of the first-level cache.
pub(super) struct Avx2F32;

impl Kernel for Avx2F32 {
    type Value = f32;
    const LEVEL: Simd = Simd::Avx2;
    const ROWS: usize = 6;
    const LINES: usize = 1;
    const DEPTH: usize = 256;
    const TASK_ROWS: usize = 144;

    unsafe fn start() -> Self {
        Self
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn multiply(&mut self, tile: *const Line, panel: *const Line, words: usize, sums: &mut [Line]) {
        // SAFETY: the caller's promise.
        unsafe { multiply::<Self, _, { Self::ROWS }, { Self::LINES }>(tile, panel, words, sums, Avx2::mul_add) }
    }
}

/// Its sums fill 24 of the 32 registers.
pub(super) struct Avx512F32;

impl Kernel for Avx512F32 {
    type Value = f32;
    const LEVEL: Simd = Simd::Avx512;
    const ROWS: usize = 12;
    const LINES: usize = 2;
    const DEPTH: usize = 256;
    const TASK_ROWS: usize = 288;

    unsafe fn start() -> Self {
        Self
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn multiply(&mut self, tile: *const Line, panel: *const Line, words: usize, sums: &mut [Line]) {
        // SAFETY: the caller's promise.
        unsafe { multiply::<Self, _, { Self::ROWS }, { Self::LINES }>(tile, panel, words, sums, Avx512::mul_add) }
    }
}

/// The same on pairs of bf16. Its panels are deep, so that most sums are rounded without waiting in memory.
pub(super) struct Avx512Bf16;

impl Kernel for Avx512Bf16 {
    type Value = bf16;
    const LEVEL: Simd = Simd::Avx512;
    const ROWS: usize = 12;
    const LINES: usize = 2;
    const DEPTH: usize = 1024;
    const TASK_ROWS: usize = 120;

    unsafe fn start() -> Self {
        Self
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn multiply(&mut self, tile: *const Line, panel: *const Line, words: usize, sums: &mut [Line]) {
        let add = |a: Avx512, b, sum| a.mul_add_pairs(b, sum);
        // SAFETY: the caller's promise.
        unsafe { multiply::<Self, _, { Self::ROWS }, { Self::LINES }>(tile, panel, words, sums, add) }
    }
}

/// [`Kernel::multiply`], where `add` adds the product of two words to a sum.
///
/// # Safety
/// As there.
#[inline(always)]
pub(super) unsafe fn multiply<K: Kernel, V: Lanes, const ROWS: usize, const LINES: usize>(
    tile: *const Line,
    panel: *const Line,
    words: usize,
    totals: &mut [Line],
    add: impl Fn(V, V, V) -> V,
) {
    let mut sums = [[V::splat(0.0); LINES]; ROWS];
    // Four words at a time leave few instructions beside the arithmetic. Those past the end are zeros.
    for first in (0..words).step_by(4) {
        for step in 0..4 {
            let word = first + step;
            let mut right = [V::splat(0.0); LINES];
            for (line, right) in right.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *right = V::load(unsafe { &(*panel.add(word * LINES + line)).0 });
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: as above.
                let left = V::splat(unsafe { *tile.cast::<f32>().add(row * K::PITCH * LINE + word) });
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = add(left, right, *sum);
                }
            }
        }
    }
    let totals = &mut totals[..ROWS * LINES];
    for row in 0..ROWS {
        for line in 0..LINES {
            totals[row * LINES + line].0 = sums[row][line].to_array();
        }
    }
}
