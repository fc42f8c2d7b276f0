//! One token's weights go from memory to registers. With more, a panel is unpacked once and multiplied from the cache.

use std::ops::Range;
use std::sync::Arc;

use super::Operands;
use super::columns::{self, Columns};
use crate::Simd;
use crate::cpu::lanes::{Lanes, prefetch_past, with_lanes};
use crate::cpu::team::Team;
use crate::ops::decoder::gate;
use crate::ops::matrix::cpu::{RUN, Run, at, flat_mut, unpack, unpack_rows};
use crate::ops::matrix::{Format, Raw};

/// The weights in one task for a single token.
const TASK_BYTES: usize = 96 << 10;
/// A panel fits the second-level cache, and a tile of tokens as wide as it fits the first.
const PANEL_ROWS: usize = 32;
const PANEL_COLUMNS: usize = 1024;

/// The input, in the form that the fastest kernel for it takes.
enum Input {
    Rows(Vec<Run>),
    Columns(Columns),
    #[cfg(target_arch = "x86_64")]
    Integers(super::integers::Token),
}

impl Input {
    fn new(team: &Arc<Team>, simd: Simd, operands: &Operands) -> Self {
        if let Some(columns) = Columns::new(team, simd, operands) {
            return Self::Columns(columns);
        }
        let Operands { x, tokens, weights: [weights, _], .. } = *operands;
        let k = weights.columns;
        let mut rows = vec![Run::default(); tokens * k.div_ceil(RUN)];
        for (token, runs) in rows.chunks_mut(k.div_ceil(RUN)).enumerate() {
            x.read(token * k, &mut flat_mut(runs)[..k]);
        }
        #[cfg(target_arch = "x86_64")]
        if tokens == 1
            && let Some(token) = super::integers::Token::new(simd, weights.format, crate::ops::matrix::cpu::flat(&rows))
        {
            return Self::Integers(token);
        }
        Self::Rows(rows)
    }

    fn products(&self, simd: Simd, matrix: &Raw, rows: Range<usize>) -> Vec<f32> {
        match self {
            Self::Rows(inputs) => products(simd, matrix, rows, inputs),
            Self::Columns(columns) => columns.products(simd, matrix, rows),
            #[cfg(target_arch = "x86_64")]
            Self::Integers(token) => token.products(matrix, rows),
        }
    }
}

pub(super) fn project(team: &Arc<Team>, simd: Simd, operands: &Operands) {
    let Operands { residual, y, products, weights: [weights, up], tokens, pitch, gated, .. } = *operands;
    let (n, input) = (weights.rows, Input::new(team, simd, operands));
    let grain = match input {
        Input::Columns(_) => columns::PANEL_ROWS,
        _ if tokens == 1 => {
            // A small matrix has few tasks, and one left over would keep the other threads waiting.
            let tasks = (n * weights.row_bytes).div_ceil(TASK_BYTES);
            let even = if tasks > 1 { tasks.next_multiple_of(rayon::current_num_threads()) } else { 1 };
            n.div_ceil(even).next_multiple_of(16).max(16)
        }
        _ => PANEL_ROWS,
    };
    team.run(n.div_ceil(grain), &|task| {
        let rows = task * grain..n.min((task + 1) * grain);
        let mut sums = input.products(simd, &weights, rows.clone());
        let ups = if gated == 1 { input.products(simd, &up, rows.clone()) } else { Vec::new() };
        if products.is_present() {
            for (line, sums) in sums.chunks(rows.len()).chain(ups.chunks(rows.len())).enumerate() {
                products.write(line * n + rows.start, sums);
            }
        }
        simd.run(
            #[inline(always)]
            || {
                gate(&mut sums, &ups);
                for (token, sums) in sums.chunks_mut(rows.len()).enumerate() {
                    if residual.is_present() {
                        sums.iter_mut().zip(rows.clone()).for_each(|(sum, row)| *sum += residual.get(token * n + row));
                    }
                    y.write(token * pitch + rows.start, sums);
                }
            },
        );
    });
}

/// The dot product of each row of `inputs` with each of `rows`, as `[inputs, rows]`.
pub(crate) fn products(simd: Simd, matrix: &Raw, rows: Range<usize>, inputs: &[Run]) -> Vec<f32> {
    let tokens = inputs.len() / matrix.columns.div_ceil(RUN);
    let mut sums = vec![0.0; tokens * rows.len()];
    if tokens == 1 {
        with_lanes!(simd, V => for (sum, row) in sums.iter_mut().zip(rows) {
            *sum = dot::<V>(matrix, row, inputs);
        });
    } else {
        with_lanes!(simd, V => match (V::ROOMY, tokens) {
            (true, 5..) => by_panels::<V, 4, 6>(matrix, rows, inputs, &mut sums),
            (true, _) => by_panels::<V, 4, 2>(matrix, rows, inputs, &mut sums),
            (false, _) => by_panels::<V, 2, 3>(matrix, rows, inputs, &mut sums),
        });
    }
    sums
}

#[inline(always)]
fn dot<V: Lanes>(matrix: &Raw, row: usize, input: &[Run]) -> f32 {
    assert!(input.len() * RUN >= matrix.columns, "a kernel left its input");
    if matrix.format == Format::Q8 {
        return dot_q8::<V>(matrix.row(row), input);
    }
    let (mut sums, mut next) = ([V::splat(0.0); 4], input.as_ptr());
    unpack::<V>(
        matrix,
        row,
        0..matrix.columns,
        #[inline(always)]
        |[low, high]| {
            // SAFETY: there is one call for each run of the row, and the input has as many.
            let Run([first, second]) = unsafe { &*next };
            next = next.wrapping_add(1);
            // Taking turns keeps four additions in flight.
            sums = [sums[2], sums[3], low.mul_add(V::load(first), sums[0]), high.mul_add(V::load(second), sums[1])];
        },
    );
    let one = V::splat(1.0);
    sums[0].mul_add(one, sums[1]).mul_add(one, sums[2].mul_add(one, sums[3])).sum()
}

/// A block's scale multiplies its sum, which takes fewer instructions than scaling each weight.
#[inline(always)]
fn dot_q8<V: Lanes>(row: &[u8], input: &[Run]) -> f32 {
    let mut sum = V::splat(0.0);
    for (block, Run([first, second])) in row.as_chunks::<34>().0.iter().zip(input) {
        prefetch_past(block);
        let [low, high] = [V::from_i8(at(block, 2)), V::from_i8(at(block, 18))];
        sum = high.mul_add(V::load(second), low.mul(V::load(first))).mul_add(V::splat_f16(*at(block, 0)), sum);
    }
    sum.sum()
}

#[inline(always)]
fn by_panels<V: Lanes, const ROWS: usize, const TOKENS: usize>(
    matrix: &Raw,
    rows: Range<usize>,
    inputs: &[Run],
    sums: &mut [f32],
) {
    let (pitch, count, mut panel) = (matrix.columns.div_ceil(RUN), rows.len(), Vec::new());
    let tokens = inputs.len() / pitch;
    for top in (0..count).step_by(PANEL_ROWS) {
        let height = PANEL_ROWS.min(count - top);
        for left in (0..matrix.columns).step_by(PANEL_COLUMNS) {
            let columns = left..matrix.columns.min(left + PANEL_COLUMNS);
            let width = columns.len().div_ceil(RUN);
            unpack_rows::<V>(matrix, rows.start + top..rows.start + top + height, columns, &mut panel);
            for token in (0..tokens).step_by(TOKENS) {
                // A tile that sticks out repeats the last row or token.
                let x = std::array::from_fn(|t| &inputs[(token + t).min(tokens - 1) * pitch + left / RUN..][..width]);
                for row in (0..height).step_by(ROWS) {
                    let weights = std::array::from_fn(|r| &panel[(row + r).min(height - 1) * width..][..width]);
                    let tile = tile::<V, ROWS, TOKENS>(weights, x, width);
                    for (t, tile) in tile.iter().enumerate().take(tokens - token) {
                        let sums = &mut sums[(token + t) * count + top..][row..height];
                        sums.iter_mut().zip(tile).for_each(|(sum, part)| *sum += part);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn tile<V: Lanes, const ROWS: usize, const TOKENS: usize>(
    weights: [&[Run]; ROWS],
    inputs: [&[Run]; TOKENS],
    width: usize,
) -> [[f32; ROWS]; TOKENS] {
    let mut sums = [[V::splat(0.0); ROWS]; TOKENS];
    for run in 0..width {
        for half in 0..2 {
            let mut loaded = [V::splat(0.0); ROWS];
            for row in 0..ROWS {
                loaded[row] = V::load(&weights[row][run].0[half]);
            }
            for token in 0..TOKENS {
                let input = V::load(&inputs[token][run].0[half]);
                for row in 0..ROWS {
                    sums[token][row] = loaded[row].mul_add(input, sums[token][row]);
                }
            }
        }
    }
    let mut totals = [[0.0; ROWS]; TOKENS];
    for token in 0..TOKENS {
        for row in 0..ROWS {
            totals[token][row] = sums[token][row].sum();
        }
    }
    totals
}
