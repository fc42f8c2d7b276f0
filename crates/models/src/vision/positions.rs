//! Position tables: `[1 + grid * grid, width]`, with the class token's row first.

use sconce_runtime::ops::bicubic_taps;

/// MAE's fixed table. The first half of a row encodes the column, and the second half the row.
pub(super) fn sin_cos_table(shape: &[usize]) -> Vec<f32> {
    let grid = (shape[0] - 1).isqrt();
    let width = shape[1];
    let quarter = width / 4;
    let value = |patch: usize, channel: usize| {
        let coordinate = if channel < 2 * quarter { patch % grid } else { patch / grid };
        let angle = coordinate as f64 / 10_000f64.powf((channel % quarter) as f64 / quarter as f64);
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

/// Resizes `table` to a grid of `to`, as transformers does.
pub(super) fn resize(table: &[f32], width: usize, to: usize, antialias: bool) -> Vec<f32> {
    let (class, patches) = table.split_at(width);
    let from = (patches.len() / width).isqrt();
    if from == to {
        return table.to_vec();
    }
    let taps: Vec<Vec<(usize, f32)>> = (0..to)
        .map(|index| if antialias { antialiased_taps(index, from, to) } else { bicubic_taps(index, from, to).to_vec() })
        .collect();
    // Resizes the outer axis of `[from, inner, width]` and moves it inside, so two passes resize both and restore the order.
    let pass = |source: &[f32], inner: usize| {
        let mut result = vec![0.0; inner * to * width];
        for (index, sums) in result.chunks_mut(width).enumerate() {
            for (outer, weight) in &taps[index % to] {
                sums.iter_mut()
                    .zip(&source[(outer * inner + index / to) * width..])
                    .for_each(|(sum, value)| *sum += weight * value);
            }
        }
        result
    };
    [class, &pass(&pass(patches, from), to)].concat()
}
