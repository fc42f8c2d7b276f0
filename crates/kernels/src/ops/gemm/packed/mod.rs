//! Sconce's own products on x86-64: in f32 with AVX2 or AVX-512, and in bf16 with AVX-512 or AMX.
//!
//! All of them multiply 32-bit words, each an f32 or two neighbouring bf16 terms, so they share their packing and their
//! loops. A panel of `b` stays in cache while a task's rows of `a` go past it, a tile at a time. The order of a sum does
//! not depend on the number of threads.

mod amx;
mod output;
mod pack;
mod registers;
#[cfg(test)]
mod tests;

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
use std::mem::MaybeUninit;
use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

pub(super) use self::output::Output;

use self::amx::{Amx, TileRegisters};
use self::output::Epilogue;
use self::pack::{Operand, Value};
use self::registers::{Avx2F32, Avx512Bf16, Avx512F32};
use super::Route;
use super::cpu::{Matrix, Product};
use crate::Simd;
use crate::memory::Buffer;

/// The words in a line. Operands are filled up with zeros to a multiple of it.
const LINE: usize = 16;
/// The words and the columns of `b` that are packed at once.
const PACKED_WORDS: usize = 2048;
const PACKED_COLUMNS: usize = 1024;

/// A cache line of words, or of sums.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

/// Multiplies one tile of `a` by one panel of `b`.
trait Kernel: Sized {
    type Value: Value;
    /// What the loops around it are compiled for.
    const LEVEL: Simd;
    /// The rows of a tile, and the lines across a panel.
    const ROWS: usize;
    const LINES: usize;
    /// The most words in one call.
    const DEPTH: usize;
    /// So many packed rows stay in the second-level cache.
    const TASK_ROWS: usize;

    const COLUMNS: usize = Self::LINES * LINE;
    /// The lines from one packed row to the next. A power of two would put all rows in one cache set.
    const PITCH: usize = Self::DEPTH / LINE + 1;

    /// Readies this thread, until the kernel is dropped.
    ///
    /// # Safety
    /// The processor must have its instructions.
    unsafe fn start() -> Self;

    /// Fills `sums`, row by row, from the first `words` of each row of `tile`. `panel` has the lines of each word in turn.
    ///
    /// # Safety
    /// Both operands must be written as far as the next multiple of [`LINE`] words.
    unsafe fn multiply(&mut self, tile: *const Line, panel: *const Line, words: usize, sums: &mut [Line]);
}

/// The routes that multiply bf16 as it is stored, best first, and then the others.
pub(super) fn bf16_routes() -> &'static [Route] {
    const ALL: &[Route] = &[Route::Amx, Route::Avx512Bf16, Route::Simd, Route::Portable];
    match (is_x86_feature_detected!("avx512bf16"), amx::is_usable()) {
        (true, true) => ALL,
        (false, true) => &[Route::Amx, Route::Simd, Route::Portable],
        (true, false) => &ALL[1..],
        (false, false) => &ALL[2..],
    }
}

/// Whether [`in_f32`] takes `product`. Packing does not pay for a few rows or columns.
pub(super) fn suits(product: Product) -> bool {
    let [m, n, _] = product.dims;
    product.simd >= Simd::Avx2 && m.min(n) >= LINE
}

pub(super) fn in_f32(product: Product, a: Matrix, b: Matrix, output: Output) {
    assert!(suits(product) && product.simd <= Simd::detect(), "a product lacks its instructions");
    // SAFETY: the instructions have just been found.
    unsafe {
        match product.simd {
            Simd::Avx512 => run::<Avx512F32>(product, a, b, output),
            _ => run::<Avx2F32>(product, a, b, output),
        }
    }
}

pub(super) fn in_bf16(route: Route, product: Product, a: Matrix<bf16>, b: Matrix<bf16>, output: Output) {
    assert!(Simd::detect() == Simd::Avx512 && bf16_routes().contains(&route), "a product lacks its instructions");
    // SAFETY: as above.
    unsafe {
        match route {
            Route::Amx => run::<Amx<TileRegisters>>(product, a, b, output),
            Route::Avx512Bf16 => run::<Avx512Bf16>(product, a, b, output),
            _ => unreachable!("{route} widens its operands"),
        }
    }
}

/// Some words and columns of `b`, packed one panel after another.
struct Block<'a> {
    lines: &'a [MaybeUninit<Line>],
    words: Range<usize>,
    columns: Range<usize>,
}

/// # Safety
/// The processor must have the instructions of `K`.
unsafe fn run<K: Kernel>(product: Product, a: Matrix<K::Value>, b: Matrix<K::Value>, output: Output) {
    let [m, n, k] = product.dims;
    let (a, b) = (Operand::new(a, m, k), Operand::new(b.transposed(), n, k));
    let words = a.words();
    let mut partial_sums = if words > K::DEPTH && !output.is_f32() { vec![0.0; m * n] } else { Vec::new() };
    let epilogue = Epilogue::new(output, product.alpha, words, (Buffer::of_slice(&mut partial_sums), n));
    let threads = if product.parallel { rayon::current_num_threads() } else { 1 };
    let mut lines = Vec::new();
    for columns in pieces(0..n, PACKED_COLUMNS, K::COLUMNS) {
        let tasks = tasks::<K>(m, columns.clone(), threads);
        for words in pieces(0..words, PACKED_WORDS, LINE) {
            let panel_len = panel_len::<K>(&words);
            lines.resize(panel_len * columns.len().div_ceil(K::COLUMNS), MaybeUninit::uninit());
            let pack = |(index, panel): (usize, &mut [MaybeUninit<Line>])| {
                // SAFETY: every kernel's processor has AVX2.
                unsafe { b.pack_panel(columns.start + index * K::COLUMNS, K::LINES, words.clone(), panel) };
            };
            if product.parallel {
                lines.par_chunks_mut(panel_len).enumerate().for_each(pack);
            } else {
                lines.chunks_mut(panel_len).enumerate().for_each(pack);
            }
            let block = Block { lines: &lines, words, columns: columns.clone() };
            let multiply = |task: &Task| {
                K::LEVEL.run(
                    #[inline(always)]
                    // SAFETY: the caller's promise.
                    || unsafe { task.multiply::<K>(&a, &block, &epilogue) },
                );
            };
            if product.parallel {
                tasks.par_iter().for_each(multiply);
            } else {
                tasks.iter().for_each(multiply);
            }
        }
    }
}

/// Cuts `range` into the fewest pieces of at most `most`, evenly but at multiples of `unit`.
fn pieces(range: Range<usize>, most: usize, unit: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let each = range.len().div_ceil(range.len().div_ceil(most)).next_multiple_of(unit);
    let end = range.end;
    range.step_by(each).map(move |start| start..end.min(start + each))
}

fn panel_len<K: Kernel>(words: &Range<usize>) -> usize {
    K::LINES * words.len().next_multiple_of(LINE)
}

/// The outputs that one thread computes in one go.
struct Task {
    rows: Range<usize>,
    columns: Range<usize>,
}

/// Each task reads its columns of `b` from afar, so where rows are few the columns are shared out instead.
fn tasks<K: Kernel>(rows: usize, columns: Range<usize>, threads: usize) -> Vec<Task> {
    let fewest_strips = rows.div_ceil(K::TASK_ROWS);
    let strips =
        if rows >= threads * K::TASK_ROWS / 3 { fewest_strips.next_multiple_of(threads) } else { fewest_strips };
    let groups = if strips.is_multiple_of(threads) { 1 } else { (2 * threads).div_ceil(strips) };
    let mut tasks = Vec::new();
    for rows in pieces(0..rows, rows.div_ceil(strips), K::ROWS) {
        for columns in pieces(columns.clone(), columns.len().div_ceil(groups), K::COLUMNS) {
            tasks.push(Task { rows: rows.clone(), columns });
        }
    }
    tasks
}

impl Task {
    /// Adds the terms that `block` has.
    ///
    /// # Safety
    /// The processor must have the instructions of `K`.
    #[inline(always)]
    unsafe fn multiply<K: Kernel>(&self, a: &Operand<K::Value>, block: &Block, epilogue: &Epilogue) {
        let tiles = self.rows.len().div_ceil(K::ROWS);
        let height = (tiles * K::ROWS).next_multiple_of(pack::SQUARE);
        let mut packed_rows = Box::new_uninit_slice(height * K::PITCH);
        let mut sums = vec![Line::default(); K::ROWS * K::LINES];
        let panel_len = panel_len::<K>(&block.words);
        // SAFETY: the caller's promise.
        let mut kernel = unsafe { K::start() };
        for words in pieces(block.words.clone(), K::DEPTH, LINE) {
            // SAFETY: every kernel's processor has AVX2.
            unsafe { a.pack_rows(self.rows.start, K::PITCH, words.clone(), &mut packed_rows) };
            let stage = epilogue.stage(&words);
            let share = (K::LINES * words.len()).div_ceil(tiles);
            for left in self.columns.clone().step_by(K::COLUMNS) {
                let panel = &block.lines[(left - block.columns.start) / K::COLUMNS * panel_len..][..panel_len];
                let panel: *const Line = panel[K::LINES * (words.start - block.words.start)..].as_ptr().cast();
                let columns = left..self.columns.end.min(left + K::COLUMNS);
                for (index, top) in self.rows.clone().step_by(K::ROWS).enumerate() {
                    // Each tile brings a share of the next panel into the second-level cache.
                    for line in index * share..(index + 1) * share {
                        // SAFETY: a prefetch reads nothing and cannot fault.
                        unsafe { _mm_prefetch::<_MM_HINT_T1>(panel.wrapping_add(panel_len + line).cast()) };
                    }
                    let rows = top..self.rows.end.min(top + K::ROWS);
                    stage.prefetch::<K>(top, left);
                    let tile = packed_rows[index * K::ROWS * K::PITCH..].as_ptr().cast();
                    // SAFETY: both operands have been packed for these words, in whole tiles and panels.
                    unsafe { kernel.multiply(tile, panel, words.len(), &mut sums) };
                    stage.store::<K>(&sums, rows, columns.clone());
                }
            }
        }
    }
}
