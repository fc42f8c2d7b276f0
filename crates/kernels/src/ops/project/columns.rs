//! Many tokens at once.
//!
//! A register holds one column of sixteen tokens and each weight is broadcast to it. That needs three registers beside
//! AVX2's twelve sums, where a tile of dot products would spill, and no sum across lanes at the end.

use std::array::from_fn;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::Operands;
use crate::Simd;
use crate::cpu::lanes::{Lanes, with_lanes};
use crate::cpu::team::Team;
use crate::memory::Element;
use crate::ops::matrix::cpu::{RUN, flat, unpack_rows};
use crate::ops::matrix::{Format, Raw};

const TOKENS: usize = 16;
const TILE_ROWS: usize = 6;
/// The rows of a task. Their unpacked weights stay in the second-level cache.
pub(super) const PANEL_ROWS: usize = 8 * TILE_ROWS;
/// So many columns of sixteen tokens stay in the first-level cache.
const PANEL_COLUMNS: usize = 256;
/// AVX-512 takes 64 tokens at once, which come from the second-level cache at any useful width.
const ROOMY_PANEL_COLUMNS: usize = 1024;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Column([f32; TOKENS]);

/// The sums of sixteen tokens by one tile of rows.
type Sums = [Column; TILE_ROWS];
/// What is broadcast: an f32, or a pair of bf16.
type Word = [u8; 4];

/// The input, transposed in groups of sixteen tokens.
pub(super) struct Columns {
    groups: Vec<Vec<Column>>,
    tokens: usize,
    /// Whether a lane has the bits of two neighbouring bf16 values.
    paired: bool,
}

/// Whether the processor multiplies these operands as they are stored. That is twice as fast, and as exact.
fn multiplies_pairs(simd: Simd, &Operands { x, weights: [weights, _], .. }: &Operands) -> bool {
    let has_bf16 = cfg_select! { target_arch = "x86_64" => { is_x86_feature_detected!("avx512bf16") } _ => { false } };
    let stored_so = (x.element, weights.format) == (Element::BF16, Format::Bf16) && weights.columns.is_multiple_of(2);
    simd == Simd::Avx512 && has_bf16 && stored_so
}

impl Columns {
    /// `None` if dot products are faster for so few tokens.
    pub(super) fn new(team: &Arc<Team>, simd: Simd, operands: &Operands) -> Option<Self> {
        let (&Operands { x, tokens, .. }, paired) = (operands, multiplies_pairs(simd, operands));
        if tokens <= if simd == Simd::Avx512 && !paired { 2 * TOKENS } else { TOKENS / 2 } {
            return None;
        }
        let (k, groups) = (x.len / tokens, vec![OnceLock::new(); tokens.div_ceil(TOKENS)]);
        team.run(groups.len(), &|group| {
            let mut rows = vec![0.0; TOKENS * k];
            x.read(group * TOKENS * k, &mut rows[..k * TOKENS.min(tokens - group * TOKENS)]);
            if paired {
                let pair = |[low, high]: &[f32; 2]| f32::from_bits(low.to_bits() >> 16 | high.to_bits());
                rows = rows.as_chunks().0.iter().map(pair).collect();
            }
            let width = rows.len() / TOKENS;
            let column = |column: usize| Column(from_fn(|token| rows[token * width + column]));
            groups[group].get_or_init(|| (0..width).map(column).collect());
        });
        Some(Self { groups: groups.into_iter().filter_map(OnceLock::into_inner).collect(), tokens, paired })
    }

    /// The dot product of each token with each of `rows`, as `[tokens, rows]`.
    pub(super) fn products(&self, simd: Simd, matrix: &Raw, rows: Range<usize>) -> Vec<f32> {
        let (height, tiles) = (rows.len(), rows.len().div_ceil(TILE_ROWS));
        let mut sums = vec![Sums::default(); self.groups.len() * tiles];
        if self.paired {
            // SAFETY: `multiplies_pairs` has found the instructions.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                self.add_pairs(matrix, rows, &mut sums);
            }
        } else {
            with_lanes!(simd, V => self.add_unpacked::<V>(matrix, rows, &mut sums));
        }
        let (sums, mut by_token) = (sums.as_flattened(), Vec::with_capacity(self.tokens * height));
        for token in 0..self.tokens {
            let group = &sums[token / TOKENS * tiles * TILE_ROWS..][..height];
            by_token.extend(group.iter().map(|sums| sums.0[token % TOKENS]));
        }
        by_token
    }

    #[inline(always)]
    fn add_unpacked<V: Lanes>(&self, matrix: &Raw, rows: Range<usize>, sums: &mut [Sums]) {
        let (most, mut panel) = (if V::ROOMY { ROOMY_PANEL_COLUMNS } else { PANEL_COLUMNS }, Vec::new());
        for left in (0..matrix.columns).step_by(most) {
            let columns = left..matrix.columns.min(left + most);
            unpack_rows::<V>(matrix, rows.clone(), columns.clone(), &mut panel);
            // SAFETY: any four bytes are a word.
            let words = unsafe { flat(&panel).align_to::<Word>().1 };
            let weights: Vec<_> = words.chunks(columns.len().next_multiple_of(RUN)).collect();
            self.add_panel(
                &weights,
                columns,
                sums,
                #[inline(always)]
                |a: V, b, sum| a.mul_add(b, sum),
            );
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bf16")]
    fn add_pairs(&self, matrix: &Raw, rows: Range<usize>, sums: &mut [Sums]) {
        for left in (0..matrix.columns / 2).step_by(ROOMY_PANEL_COLUMNS) {
            let weights: Vec<_> = rows.clone().map(|row| &matrix.row(row).as_chunks().0[left..]).collect();
            let columns = left..(matrix.columns / 2).min(left + ROOMY_PANEL_COLUMNS);
            self.add_panel(&weights, columns, sums, |a: crate::cpu::x86::Avx512, b, sum| a.mul_add_pairs(b, sum));
        }
    }

    /// Adds the terms of `columns`, where each row of `weights` begins.
    #[inline(always)]
    fn add_panel<V: Lanes>(&self, weights: &[&[Word]], columns: Range<usize>, sums: &mut [Sums], add: impl Term<V>) {
        let (mut groups, mut sums, tiles) = (&self.groups[..], sums, weights.len().div_ceil(TILE_ROWS));
        while !groups.is_empty() {
            let taken = match if V::ROOMY { groups.len() } else { 1 } {
                1 => add_groups::<V, 1>(groups, weights, columns.clone(), sums, add),
                2 => add_groups::<V, 2>(groups, weights, columns.clone(), sums, add),
                3 | 5 => add_groups::<V, 3>(groups, weights, columns.clone(), sums, add),
                _ => add_groups::<V, 4>(groups, weights, columns.clone(), sums, add),
            };
            (groups, sums) = (&groups[taken..], &mut sums[taken * tiles..]);
        }
    }
}

/// Adds a weight times an input to a sum.
trait Term<V>: Fn(V, V, V) -> V + Copy {}
impl<V, F: Fn(V, V, V) -> V + Copy> Term<V> for F {}

/// Multiplies the first `GROUPS` groups by every tile of rows, and returns that number.
#[inline(always)]
fn add_groups<V: Lanes, const GROUPS: usize>(
    groups: &[Vec<Column>],
    weights: &[&[Word]],
    columns: Range<usize>,
    totals: &mut [Sums],
    add: impl Term<V>,
) -> usize {
    let (width, tiles) = (columns.len(), weights.len().div_ceil(TILE_ROWS));
    let inputs: [_; GROUPS] = from_fn(|group| groups[group][columns.clone()].as_ptr());
    for (tile, rows) in weights.chunks(TILE_ROWS).enumerate() {
        // A tile that sticks out repeats the last row.
        let rows: [_; TILE_ROWS] = from_fn(|row| rows[row.min(rows.len() - 1)][..width].as_ptr());
        let (mut sums, mut loaded) = ([[V::splat(0.0); GROUPS]; TILE_ROWS], [V::splat(0.0); GROUPS]);
        for column in 0..width {
            for group in 0..GROUPS {
                // SAFETY: the pointer is to a slice of `width` columns.
                loaded[group] = V::load(unsafe { &(*inputs[group].add(column)).0 });
            }
            for row in 0..TILE_ROWS {
                // SAFETY: as above.
                let weight = V::splat(f32::from_ne_bytes(unsafe { *rows[row].add(column) }));
                for group in 0..GROUPS {
                    sums[row][group] = add(weight, loaded[group], sums[row][group]);
                }
            }
        }
        for group in 0..GROUPS {
            for (Column(total), sums) in totals[group * tiles + tile].iter_mut().zip(&sums) {
                *total = sums[group].mul_add(V::splat(1.0), V::load(total)).to_array();
            }
        }
    }
    GROUPS
}
