//! Position tables, `[1 + grid * grid, width]` with the class token's row first, and rotary positions.

use std::f64::consts::TAU;

use sconce_runtime::ops::bicubic_taps;

/// MAE's fixed table. The first half of a row encodes the column, and the second half the row.
pub(super) fn sin_cos_table(shape: &[usize]) -> Vec<f32> {
    sin_cos_table_spanning(shape, (shape[0] - 1).isqrt())
}

/// [`sin_cos_table`] with coordinates that run from 0 to `span`, however many patches a side has.
pub(super) fn sin_cos_table_spanning(shape: &[usize], span: usize) -> Vec<f32> {
    let grid = (shape[0] - 1).isqrt();
    let spacing = span as f64 / grid as f64;
    let width = shape[1];
    let quarter = width / 4;
    let value = |patch: usize, channel: usize| {
        let coordinate = if channel < 2 * quarter { patch % grid } else { patch / grid };
        let angle = coordinate as f64 * spacing / 10_000f64.powf((channel % quarter) as f64 / quarter as f64);
        (if (channel / quarter).is_multiple_of(2) { angle.sin() } else { angle.cos() }) as f32
    };
    std::iter::repeat_n(0.0, width)
        .chain((0..grid * grid * width).map(|index| value(index / width, index % width)))
        .collect()
}

/// PyTorch's antialiased bicubic filter, which is Pillow's: a = -0.5, widened when shrinking, and renormalised at edges.
fn antialiased_taps(index: usize, from: usize, to: usize) -> Vec<(usize, f32)> {
    let scale = from as f64 / to as f64;
    let weight = |source: usize| match ((source as f64 + 0.5 - (index as f64 + 0.5) * scale) / scale.max(1.0)).abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => -0.5 * (x - 1.0) * (x - 2.0) * (x - 2.0),
        _ => 0.0,
    };
    let total: f64 = (0..from).map(weight).sum();
    (0..from).filter(|source| weight(*source) != 0.0).map(|source| (source, (weight(source) / total) as f32)).collect()
}

/// Resizes the outer axis of `[from, inner, width]` to `to`, and moves it inside: `[inner, to, width]`.
fn resize_outer(source: &[f32], [from, inner, width]: [usize; 3], to: usize, antialias: bool) -> Vec<f32> {
    let taps: Vec<Vec<(usize, f32)>> = (0..to)
        .map(|index| if antialias { antialiased_taps(index, from, to) } else { bicubic_taps(index, from, to).to_vec() })
        .collect();
    let mut result = vec![0.0; inner * to * width];
    for (index, sums) in result.chunks_mut(width).enumerate() {
        for (outer, weight) in &taps[index % to] {
            let values = &source[(outer * inner + index / to) * width..];
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    result
}

/// Resizes `table` to a grid of `down` by `across`, as transformers' encoders do.
pub(super) fn resize(table: &[f32], width: usize, [down, across]: [usize; 2], antialias: bool) -> Vec<f32> {
    let (class, patches) = table.split_at(width);
    let from = (patches.len() / width).isqrt();
    if [down, across] == [from; 2] {
        return table.to_vec();
    }
    let by_column = resize_outer(patches, [from, from, width], down, antialias);
    [class, &resize_outer(&by_column, [from, down, width], across, antialias)].concat()
}

/// Resizes `table` to so many `patches` as one long row, as transformers' ViT-MAE decoder does.
pub(super) fn resize_flat(table: &[f32], width: usize, patches: usize) -> Vec<f32> {
    let (class, rest) = table.split_at(width);
    [class, &resize_outer(rest, [rest.len() / width, 1, width], patches, false)].concat()
}

/// DINOv3's cosines and then sines for a `head`, a row for each token. The `learned` tokens come first, and do not turn.
///
/// Half of the angles follow the patch's row and half its column, each measured from -1 to 1 over the image.
pub(super) fn rotary_table(learned: usize, [down, across]: [usize; 2], head: usize, theta: f64) -> Vec<f32> {
    let quarter = head / 4;
    let mut table = [vec![1.0; 2 * quarter], vec![0.0; 2 * quarter]].concat().repeat(learned);
    for patch in 0..down * across {
        let centre =
            [(patch / across, down), (patch % across, across)].map(|(at, of)| (2 * at + 1) as f64 / of as f64 - 1.0);
        let angle = |pair: usize| TAU * centre[pair / quarter] / theta.powf((pair % quarter) as f64 / quarter as f64);
        table.extend((0..2 * quarter).map(|pair| angle(pair).cos() as f32));
        table.extend((0..2 * quarter).map(|pair| angle(pair).sin() as f32));
    }
    table
}
