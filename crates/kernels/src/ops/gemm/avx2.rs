//! f32 products with AVX2, where the `gemm` crate's tiles leave much of the processor idle.
//!
//! A tile of 6 by 16 sums fills twelve of the sixteen registers. A panel of `b` stays in the first-level cache while a
//! task's rows of `a` go past it from the second. The order of a sum does not depend on the number of threads.

use std::arch::x86_64::*;
use std::ops::Range;

use rayon::prelude::*;

use super::cpu::{Matrix, Product};

const ROWS: usize = 6;
const COLUMNS: usize = 16;
/// The terms in a panel, and the most tiles of rows in a task.
const DEPTH: usize = 256;
const TASK_TILES: usize = 24;
/// The terms and columns of `b` that are packed at once.
const PACKED: [usize; 2] = [8 * DEPTH, 1024];
/// The distance between the rows of a row-major tile of `a`. A power of two would put them all in one cache set.
const PITCH: usize = DEPTH + 16;

/// One term of a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Line([f32; COLUMNS]);

type Tile = [f32; ROWS * PITCH];

/// Some terms and columns of `b`, as a run of lines for each sixteen columns.
struct Panels {
    lines: Vec<Line>,
    terms: Range<usize>,
    columns: Range<usize>,
}

/// # Safety
/// The processor must have AVX2 and FMA.
pub(super) unsafe fn run(product: Product, a: Matrix, b: Matrix, c: &mut [f32]) {
    let [m, n, k] = product.dims;
    let (tiles, threads) = (m.div_ceil(ROWS), if product.parallel { rayon::current_num_threads() } else { 1 });
    let height = ROWS * tiles.div_ceil(tiles.div_ceil(TASK_TILES).next_multiple_of(threads));
    let mut panels = Panels { lines: Vec::new(), terms: 0..0, columns: 0..0 };
    for (columns, terms) in
        pieces(0..n, PACKED[1]).flat_map(|at| pieces(0..k, PACKED[0]).map(move |terms| (at.clone(), terms)))
    {
        let (depth, left) = (terms.len(), columns.start);
        panels.lines.resize(depth * columns.len().div_ceil(COLUMNS), Line::default());
        // SAFETY: the caller's promise.
        let pack = |index, lines: &mut _| unsafe { pack_panel(b, terms.start, left + index * COLUMNS..n, lines) };
        for_each_chunk(product.parallel, &mut panels.lines, depth, pack);
        (panels.terms, panels.columns) = (terms, columns);
        // SAFETY: as above.
        let multiply = |index, c: &mut _| unsafe { multiply_rows(product, a, index * height, &panels, c) };
        for_each_chunk(product.parallel, c, height * n, multiply);
    }
}

/// Cuts `range` into the fewest pieces of at most `most`, evenly but at multiples of 16.
fn pieces(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (each, end) = (range.len().div_ceil(range.len().div_ceil(most)).next_multiple_of(COLUMNS), range.end);
    range.step_by(each).map(move |start| start..end.min(start + each))
}

fn for_each_chunk<T: Send>(parallel: bool, values: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    match parallel {
        true => values.par_chunks_mut(len).enumerate().for_each(|(index, chunk)| task(index, chunk)),
        false => values.chunks_mut(len).enumerate().for_each(|(index, chunk)| task(index, chunk)),
    }
}

/// Fills `lines` from term `first` on, with the first sixteen of `columns`. What is missing of them is never stored.
#[target_feature(enable = "avx2,fma")]
fn pack_panel(b: Matrix, first: usize, columns: Range<usize>, lines: &mut [Line]) {
    let (start, width) = (first * b.strides[0] + columns.start * b.strides[1], columns.len().min(COLUMNS));
    let mut done = 0;
    if b.strides[1] == 1 && width == COLUMNS {
        for (term, line) in lines.iter_mut().enumerate() {
            prefetch(b.values, start + (term + 16) * b.strides[0], COLUMNS);
            line.0.copy_from_slice(&b.values[start + term * b.strides[0]..][..COLUMNS]);
        }
        return;
    } else if b.strides[0] == 1 {
        for (block, lines) in lines.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            for half in 0..2 {
                let mut square = [_mm256_setzero_ps(); 8];
                for (index, column) in square.iter_mut().enumerate() {
                    *column = load(&b.values[start + (8 * half + index).min(width - 1) * b.strides[1] + 8 * block..]);
                }
                lines.iter_mut().zip(transposed(square)).for_each(|(line, row)| store(&mut line.0[8 * half..], row));
            }
            done += 8;
        }
    }
    for (term, line) in lines.iter_mut().enumerate().skip(done) {
        (0..width).for_each(|column| line.0[column] = b.values[start + term * b.strides[0] + column * b.strides[1]]);
    }
}

/// Adds the terms of `panels` to the rows `c`, the first of which is number `top`.
#[target_feature(enable = "avx2,fma")]
fn multiply_rows(product: Product, a: Matrix, top: usize, panels: &Panels, c: &mut [f32]) {
    let (n, by_rows) = (product.dims[1], a.strides[1] == 1);
    let (height, mut tiles) = (c.len() / n, vec![[0.0; ROWS * PITCH]; (c.len() / n).div_ceil(ROWS)]);
    for terms in pieces(panels.terms.clone(), DEPTH) {
        pack_tiles(a, top..top + height, terms.clone(), &mut tiles);
        let epilogue = Epilogue { alpha: product.alpha, accumulate: product.accumulate || terms.start > 0, pitch: n };
        for (lines, left) in panels.lines.chunks(panels.terms.len()).zip(panels.columns.clone().step_by(COLUMNS)) {
            let lines = &lines[terms.start - panels.terms.start..][..terms.len()];
            let (next_panel, share) =
                (lines.as_ptr().wrapping_add(panels.terms.len()), lines.len().div_ceil(tiles.len()));
            for (index, (tile, c)) in tiles.iter().zip(c.chunks_mut(ROWS * n)).enumerate() {
                // Each tile brings a share of the next panel into the second-level cache.
                for line in index * share..(index + 1) * share {
                    _mm_prefetch::<_MM_HINT_T1>(next_panel.wrapping_add(line).cast());
                }
                (0..ROWS).for_each(|row| prefetch(c, row * n + left + COLUMNS - 1, 1));
                let sums = if by_rows { multiply::<PITCH, 1>(tile, lines) } else { multiply::<1, ROWS>(tile, lines) };
                epilogue.store(sums, c, left);
            }
        }
    }
}

/// Keeps the order that `a` has in memory: a tile has six rows of terms, or the six values of each term.
#[target_feature(enable = "avx2,fma")]
fn pack_tiles(a: Matrix, rows: Range<usize>, terms: Range<usize>, tiles: &mut [Tile]) {
    if a.strides[1] == 1 {
        for (row, target) in rows.zip(tiles.as_flattened_mut().chunks_mut(PITCH)) {
            prefetch(a.values, (row + 2) * a.strides[0] + terms.start, terms.len());
            target[..terms.len()].copy_from_slice(&a.values[row * a.strides[0]..][terms.clone()]);
        }
        return;
    }
    for (place, term) in terms.enumerate() {
        let values = &a.values[term * a.strides[1]..];
        prefetch(values, 6 * a.strides[1] + rows.start, rows.len());
        for (tile, top) in tiles.iter_mut().zip(rows.clone().step_by(ROWS)) {
            let target = &mut tile[ROWS * place..][..ROWS];
            match a.strides[0] == 1 && top + ROWS <= rows.end {
                true => target.copy_from_slice(&values[top..top + ROWS]),
                false => {
                    target.iter_mut().zip(top..rows.end).for_each(|(value, row)| *value = values[row * a.strides[0]])
                }
            }
        }
    }
}

/// A value of `tile` is `DOWN` from the one above it, and `ALONG` from the term before.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn multiply<const DOWN: usize, const ALONG: usize>(tile: &Tile, lines: &[Line]) -> [[__m256; 2]; ROWS] {
    assert!(lines.len() <= DEPTH, "a panel is deeper than a tile");
    let (mut sums, mut values) = ([[_mm256_setzero_ps(); 2]; ROWS], tile.as_ptr());
    let mut add = |Line(line): &Line| {
        let right = [load(line), load(&line[8..])];
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: a tile has room for `DEPTH` terms of six rows in either order.
            let left = _mm256_set1_ps(unsafe { *values.add(row * DOWN) });
            *sums = [_mm256_fmadd_ps(left, right[0], sums[0]), _mm256_fmadd_ps(left, right[1], sums[1])];
        }
        values = values.wrapping_add(ALONG);
    };
    let (fours, rest) = lines.as_chunks::<4>();
    for [first, second, third, fourth] in fours {
        add(first);
        add(second);
        add(third);
        add(fourth);
    }
    for line in rest {
        add(line);
    }
    sums
}

/// Asks for `len` values from `start` on, which may be past the end. Rows are too far apart for the processor to guess.
#[inline]
#[target_feature(enable = "avx2")]
fn prefetch(values: &[f32], start: usize, len: usize) {
    for offset in (0..len + COLUMNS - 1).step_by(COLUMNS) {
        _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_add(start + offset).cast());
    }
}

/// How sums reach the result.
struct Epilogue {
    alpha: f32,
    accumulate: bool,
    pitch: usize,
}

impl Epilogue {
    /// Into the rows `c`, from column `left` on and as far as they go.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn store(&self, sums: [[__m256; 2]; ROWS], c: &mut [f32], left: usize) {
        let alpha = _mm256_set1_ps(self.alpha);
        if c.len() == ROWS * self.pitch && left + COLUMNS <= self.pitch {
            for (row, sums) in sums.into_iter().enumerate() {
                let c = &mut c[row * self.pitch + left..][..COLUMNS];
                for (half, sums) in sums.into_iter().enumerate() {
                    let before = if self.accumulate { load(&c[8 * half..]) } else { _mm256_setzero_ps() };
                    store(&mut c[8 * half..], _mm256_fmadd_ps(alpha, sums, before));
                }
            }
            return;
        }
        // SAFETY: a vector is eight floats.
        let sums = unsafe { std::mem::transmute::<[[__m256; 2]; ROWS], [[f32; COLUMNS]; ROWS]>(sums) };
        for (c, sums) in c.chunks_mut(self.pitch).zip(sums) {
            for (c, sum) in c[left..].iter_mut().zip(sums) {
                *c = self.alpha.mul_add(sum, if self.accumulate { *c } else { 0.0 });
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(values: &[f32]) -> __m256 {
    // SAFETY: the load is unaligned and as long as the slice.
    unsafe { _mm256_loadu_ps(values[..8].as_ptr()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(target: &mut [f32], values: __m256) {
    // SAFETY: as in `load`.
    unsafe { _mm256_storeu_ps(target[..8].as_mut_ptr(), values) }
}

/// Swaps the off-diagonal quarters, and then transposes each quarter by interleaving twice.
#[inline]
#[target_feature(enable = "avx2")]
fn transposed(mut square: [__m256; 8]) -> [__m256; 8] {
    for index in 0..4 {
        let (a, b) = (square[index], square[index + 4]);
        (square[index], square[index + 4]) =
            (_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b));
    }
    for four in square.as_chunks_mut::<4>().0 {
        for _ in 0..2 {
            let [a, b, c, d] = *four;
            *four = [
                _mm256_unpacklo_ps(a, c),
                _mm256_unpackhi_ps(a, c),
                _mm256_unpacklo_ps(b, d),
                _mm256_unpackhi_ps(b, d),
            ];
        }
    }
    square
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Rng, Simd};

    #[test]
    fn products_that_span_several_pieces_match_f64_in_every_layout() {
        if Simd::detect() < Simd::Avx2 {
            return;
        }
        let mut rng = Rng::new(0);
        for dims @ [m, n, k] in [[16, 16, 1], [211, 35, 261], [17, 1043, 19], [19, 21, 2061]] {
            let [a, b, before] = [m * k, k * n, m * n].map(|len| (0..len).map(|_| rng.normal()).collect::<Vec<_>>());
            let layouts = |values, rows, columns| {
                [Matrix::row_major(values, columns), Matrix::row_major(values, rows).transposed()]
            };
            let pairs = layouts(&a, m, k).into_iter().flat_map(|a| layouts(&b, k, n).map(|b| (a, b)));
            for ((a, b), accumulate) in pairs.flat_map(|pair| [(pair, false), (pair, true)]) {
                let run = |parallel| {
                    let mut c = if accumulate { before.clone() } else { vec![f32::NAN; m * n] };
                    Product { simd: Simd::Avx2, dims, alpha: 0.5, accumulate, parallel }.run(a, b, &mut c);
                    c
                };
                let at = |x: Matrix, row, column| f64::from(x.values[row * x.strides[0] + column * x.strides[1]]);
                let c = run(true);
                assert_eq!(c, run(false));
                for (index, (got, before)) in c.into_iter().zip(&before).enumerate() {
                    let sum: f64 = (0..k).map(|term| at(a, index / n, term) * at(b, term, index % n)).sum();
                    let expected = 0.5 * sum + if accumulate { f64::from(*before) } else { 0.0 };
                    assert!((f64::from(got) - expected).abs() <= 1e-4, "{dims:?}[{index}] is {got}, not {expected}");
                }
            }
        }
    }
}
