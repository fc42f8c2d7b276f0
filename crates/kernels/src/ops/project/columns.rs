//! Many tokens on a processor with sixteen vector registers.
//!
//! A register holds one column of sixteen tokens and each weight is broadcast to it. That needs three registers beside
//! the twelve sums, where a tile of dot products would spill.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::Simd;
use crate::cpu::lanes::{Lanes, with_lanes};
use crate::cpu::team::Team;
use crate::memory::Buffer;
use crate::ops::matrix::Raw;
use crate::ops::matrix::cpu::{RUN, flat, unpack_rows};

const TOKENS: usize = 16;
const TILE_ROWS: usize = 6;
/// The rows of a task. Their unpacked weights stay in the second-level cache.
pub(super) const PANEL_ROWS: usize = 8 * TILE_ROWS;
/// So many columns of sixteen tokens stay in the first-level cache.
const PANEL_COLUMNS: usize = 256;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Column([f32; TOKENS]);

/// The input, transposed in groups of sixteen tokens.
pub(super) struct Columns {
    groups: Vec<Vec<Column>>,
    tokens: usize,
}

impl Columns {
    pub(super) fn new(team: &Arc<Team>, x: Buffer, tokens: usize) -> Self {
        let (k, groups) = (x.len / tokens, vec![OnceLock::new(); tokens.div_ceil(TOKENS)]);
        team.run(groups.len(), &|group| {
            let mut rows = vec![0.0; TOKENS * k];
            x.read(group * TOKENS * k, &mut rows[..k * TOKENS.min(tokens - group * TOKENS)]);
            let column = |column: usize| Column(std::array::from_fn(|token| rows[token * k + column]));
            groups[group].get_or_init(|| (0..k).map(column).collect());
        });
        Self { groups: groups.into_iter().filter_map(OnceLock::into_inner).collect(), tokens }
    }

    /// The dot product of each token with each of `rows`, as `[tokens, rows]`.
    pub(super) fn products(&self, simd: Simd, matrix: &Raw, rows: Range<usize>) -> Vec<f32> {
        let (height, tiles) = (rows.len(), rows.len().div_ceil(TILE_ROWS));
        let (mut sums, mut panel) = (vec![[Column::default(); TILE_ROWS]; self.groups.len() * tiles], Vec::new());
        with_lanes!(simd, V => for left in (0..matrix.columns).step_by(PANEL_COLUMNS) {
            let columns = left..matrix.columns.min(left + PANEL_COLUMNS);
            unpack_rows::<V>(matrix, rows.clone(), columns.clone(), &mut panel);
            let (weights, pitch) = (flat(&panel), columns.len().next_multiple_of(RUN));
            for (group, sums) in self.groups.iter().zip(sums.chunks_mut(tiles)) {
                for (tile, sums) in sums.iter_mut().enumerate() {
                    // A tile that sticks out repeats the last row.
                    let weights = std::array::from_fn(|row| &weights[(tile * TILE_ROWS + row).min(height - 1) * pitch..]);
                    add_products::<V>(sums, weights, &group[columns.clone()]);
                }
            }
        });
        let (sums, mut by_token) = (sums.as_flattened(), Vec::with_capacity(self.tokens * height));
        for token in 0..self.tokens {
            let group = &sums[token / TOKENS * tiles * TILE_ROWS..][..height];
            by_token.extend(group.iter().map(|sums| sums.0[token % TOKENS]));
        }
        by_token
    }
}

#[inline(always)]
fn add_products<V: Lanes>(totals: &mut [Column; TILE_ROWS], mut weights: [&[f32]; TILE_ROWS], inputs: &[Column]) {
    weights.iter_mut().for_each(|row| *row = &row[..inputs.len()]);
    let mut sums = [V::splat(0.0); TILE_ROWS];
    for (column, Column(input)) in inputs.iter().enumerate() {
        let input = V::load(input);
        for row in 0..TILE_ROWS {
            sums[row] = V::splat(weights[row][column]).mul_add(input, sums[row]);
        }
    }
    for (Column(total), sum) in totals.iter_mut().zip(sums) {
        *total = sum.mul_add(V::splat(1.0), V::load(total)).to_array();
    }
}
