use std::ops::Range;

use super::{ForwardBatch, Heads};
use crate::cpu::lanes::{Lanes, with_lanes};
use crate::cpu::math::softmax;
use crate::memory::Buffer;
use crate::ops::matrix::Raw;
use crate::ops::matrix::cpu::{RUN, Run, flat, flat_mut, unpack_rows};
use crate::ops::project::cpu::products;
use crate::{Backend, Result, Simd};

/// Values that are unpacked at once, and stay in the first-level cache for all rows of a tile.
const PANEL_KEYS: usize = 32;

/// A task takes one tile of one key head.
pub(super) fn attend(
    backend: &Backend,
    simd: Simd,
    queries: Buffer,
    batch: &ForwardBatch,
    layer: usize,
    context: Buffer,
) -> Result<()> {
    let (heads @ Heads { keys: key_heads, dim, .. }, precision) = (batch.heads, batch.precision(layer)?);
    let (group, pitch) = (heads.group(), dim.div_ceil(RUN));
    let caches = batch.buffers(layer)?;
    backend.team.run(batch.tiles.len() * key_heads, &|task| {
        let ([first_token, len, first_row], head) = (batch.tiles[task / key_heads], task % key_heads);
        let ([span, start], rows) =
            (batch.places[first_token], first_row..(len * group).min(first_row + batch.tiling.rows()));
        let offset = |row: usize| ((first_token + row / group) * heads.queries + head * group + row % group) * dim;
        let visible = |row: usize| start + row / group + 1;
        let span = &batch.spans[span];
        let (cache, slots) = caches[span.cache];
        let seen = visible(rows.end - 1);
        let stored = batch.runs(span, 0..seen);
        let [keys, values] =
            [head, key_heads + head].map(|head| Raw::dense(cache, precision, head * slots..(head + 1) * slots, dim));

        let mut runs = vec![Run::default(); rows.len() * pitch];
        for (row, runs) in rows.clone().zip(runs.chunks_mut(pitch)) {
            queries.read(offset(row), &mut flat_mut(runs)[..dim]);
            flat_mut(runs).iter_mut().for_each(|value| *value *= heads.scale());
        }
        let mut scores = score(simd, &keys, &stored, &runs);
        let mut panel = Vec::new();
        runs.fill(Run::default());
        with_lanes!(simd, V => {
            for (row, scores) in rows.clone().zip(scores.chunks_mut(seen)) {
                softmax(&mut scores[..visible(row)]);
            }
            let mut first = 0;
            for slots in stored.iter().flat_map(panels) {
                unpack_rows::<V>(&values, slots.clone(), 0..dim, &mut panel);
                for ((row, weights), sums) in rows.clone().zip(scores.chunks(seen)).zip(runs.chunks_mut(pitch)) {
                    add_weighted::<V>(sums, &weights[first.min(visible(row))..visible(row)], &panel);
                }
                first += slots.len();
            }
            for (row, sums) in rows.clone().zip(runs.chunks(pitch)) {
                context.write(offset(row), &flat(sums)[..dim]);
            }
        });
    });
    Ok(())
}

/// `[queries, keys]`, for the keys in the `stored` runs of slots.
fn score(simd: Simd, keys: &Raw, stored: &[Range<usize>], queries: &[Run]) -> Vec<f32> {
    let parts: Vec<_> = stored.iter().map(|slots| products(simd, keys, slots.clone(), queries)).collect();
    let mut scores = Vec::with_capacity(parts.iter().map(Vec::len).sum());
    for query in 0..parts[0].len() / stored[0].len() {
        for (part, slots) in parts.iter().zip(stored) {
            scores.extend(&part[query * slots.len()..][..slots.len()]);
        }
    }
    scores
}

fn panels(slots: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    slots.clone().step_by(PANEL_KEYS).map(|first| first..slots.end.min(first + PANEL_KEYS))
}

#[inline(always)]
fn add_weighted<V: Lanes>(sums: &mut [Run], weights: &[f32], panel: &[Run]) {
    let pitch = sums.len();
    for (column, Run([low, high])) in sums.iter_mut().enumerate() {
        let mut totals = [V::load(low), V::load(high)];
        for (weight, row) in weights.iter().zip(panel.chunks_exact(pitch)) {
            let (weight, Run([low, high])) = (V::splat(*weight), &row[column]);
            totals = [V::load(low).mul_add(weight, totals[0]), V::load(high).mul_add(weight, totals[1])];
        }
        (*low, *high) = (totals[0].to_array(), totals[1].to_array());
    }
}
