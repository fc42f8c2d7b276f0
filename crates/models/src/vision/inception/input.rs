//! How the original graph brings an image to its input.

use crate::vision::Resolution;

pub(super) const SIDE: usize = 299;

/// The two source lines of each line of the result, and the second one's share.
///
/// TensorFlow 1 aligns the corners of the first pixels, not their centres, and does not antialias.
fn taps(from: usize) -> Vec<(usize, usize, f32)> {
    let scale = (from as f64 / SIDE as f64) as f32;
    let of_line = |line: usize| {
        let position = line as f32 * scale;
        (position as usize, (position as usize + 1).min(from - 1), position.fract())
    };
    (0..SIDE).map(of_line).collect()
}

/// Packed RGB `pixels` as `[SIDE, SIDE, 3]`, from -1 to 1.
pub(super) fn prepare(pixels: &[u8], size: Resolution) -> Vec<f32> {
    let columns = taps(size.width);
    let mut values = Vec::with_capacity(3 * SIDE * SIDE);
    for (above, below, down) in taps(size.height) {
        let [above, below] = [above, below].map(|row| &pixels[3 * row * size.width..]);
        for &(left, right, across) in &columns {
            for channel in 0..3 {
                let along = |row: &[u8]| blend(row[3 * left + channel].into(), row[3 * right + channel].into(), across);
                values.push((blend(along(above), along(below), down) - 128.0) / 128.0);
            }
        }
    }
    values
}

fn blend(first: f32, second: f32, share: f32) -> f32 {
    first + (second - first) * share
}
