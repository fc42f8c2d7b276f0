//! SSIM as torchmetrics computes it: an 11-pixel Gaussian window of deviation 1.5 over mirrored edges, averaged over
//! every pixel and channel.
//!
//! The window is separable, and only its last 11 rows are kept, so the work stays in the cache.

use std::array::from_fn;

use sconce_models::vision::Resolution;

const RADIUS: usize = 5;
const WINDOW: usize = 2 * RADIUS + 1;
const DEVIATION: f64 = 1.5;

/// Rows of x, y, x² + y² and xy. The two variances are only ever needed as a sum.
type Moments = [Vec<f64>; 4];

/// The position that `padded - RADIUS` mirrors to. An axis shorter than the window is mirrored repeatedly.
fn mirror(padded: usize, length: usize) -> usize {
    let period = (2 * (length - 1)).max(1);
    let phase = padded.abs_diff(RADIUS) % period;
    phase.min(period - phase)
}

/// The weights from the window's edge to its centre.
fn half_window() -> [f64; RADIUS + 1] {
    let bell = |tap: usize| (-0.5 * (tap.abs_diff(RADIUS) as f64 / DEVIATION).powi(2)).exp();
    let total: f64 = (0..WINDOW).map(bell).sum();
    from_fn(|tap| bell(tap) / total)
}

fn blur(taps: [&[f64]; WINDOW], weights: &[f64; RADIUS + 1], output: &mut [f64]) {
    // Slices of a known length let the compiler drop the bounds checks and vectorise.
    let [a, b, c, d, e, centre, f, g, h, i, j] = taps;
    let n = output.len();
    let (a, b, c, d, e, centre) = (&a[..n], &b[..n], &c[..n], &d[..n], &e[..n], &centre[..n]);
    let (f, g, h, i, j) = (&f[..n], &g[..n], &h[..n], &i[..n], &j[..n]);
    for at in 0..n {
        output[at] = weights[0] * (a[at] + j[at])
            + weights[1] * (b[at] + i[at])
            + weights[2] * (c[at] + h[at])
            + weights[3] * (d[at] + g[at])
            + weights[4] * (e[at] + f[at])
            + weights[5] * centre[at];
    }
}

/// The mean SSIM of two images of one `size`, from their levels.
pub(super) fn mean([first, second]: [&[u32]; 2], size: Resolution, white: f64) -> f64 {
    let (Resolution { height, width }, channels, weights) = (size, first.len() / size.area(), half_window());
    let [c1, c2] = [0.01, 0.03].map(|share| (share * white) * (share * white));
    let moments = |pixels: usize| -> Moments { from_fn(|_| vec![0.0; pixels * channels]) };
    let of_pixel = |padded: usize| mirror(padded, width) * channels..(mirror(padded, width) + 1) * channels;
    let columns: Vec<usize> = (0..width + 2 * RADIUS).flat_map(of_pixel).collect();
    let (mut padded, mut local) = (moments(width + 2 * RADIUS), moments(width));
    let mut recent: Vec<Moments> = (0..WINDOW.min(height)).map(|_| moments(width)).collect();
    let mut rows = first.chunks_exact(width * channels).zip(second.chunks_exact(width * channels)).enumerate();
    let mut total = 0.0;
    for row in 0..height {
        for (index, (first, second)) in rows.by_ref().take(if row == 0 { RADIUS + 1 } else { 1 }) {
            let [x, y, squares, product] = &mut padded;
            for ((((&column, x), y), squares), product) in columns.iter().zip(x).zip(y).zip(squares).zip(product) {
                let (a, b) = (f64::from(first[column]), f64::from(second[column]));
                (*x, *y, *squares, *product) = (a, b, a * a + b * b, a * b);
            }
            for (input, output) in padded.iter().zip(&mut recent[index % WINDOW]) {
                blur(from_fn(|tap| &input[tap * channels..]), &weights, output);
            }
        }
        for (moment, output) in local.iter_mut().enumerate() {
            blur(from_fn(|tap| &recent[mirror(row + tap, height) % WINDOW][moment][..]), &weights, output);
        }
        let [x, y, squares, product] = &local;
        let similarities = x.iter().zip(y).zip(squares).zip(product).map(|(((x, y), squares), product)| {
            let (mean_product, mean_squares) = (x * y, x * x + y * y);
            (2.0 * mean_product + c1) * (2.0 * (product - mean_product) + c2)
                / ((mean_squares + c1) * (squares - mean_squares + c2))
        });
        total += similarities.sum::<f64>();
    }
    total / first.len() as f64
}
