use super::FeatureDistance;
use crate::ops::columns::Sink;
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    // With one channel the gradient is the rounding error of zero.
    let (images, each, width) = (trial.rows.min(3), 1 + trial.rows / 3, trial.width.max(16));
    let (first, firsts) = trial.normal((images * each, width), trial.precision, 0.3, 1.0)?;
    let (second, seconds) = trial.normal((images * each, width), trial.precision, 0.0, 2.0)?;
    let (weights, factors) = trial.normal(width, Precision::F32, 1.0, 0.2)?;
    let scale = (each * width) as f64;
    let unit = |row: &[f64]| {
        let norm = row.iter().map(|x| x.max(0.0).powi(2)).sum::<f64>().sqrt() + 1e-10;
        (row.iter().map(|x| x.max(0.0) / norm).collect::<Vec<_>>(), norm)
    };
    let (mut distances, mut grads) = (vec![0.0; images], Vec::new());
    for (row, (first, second)) in firsts.chunks(width).zip(seconds.chunks(width)).enumerate() {
        let ((a, norm), (b, _)) = (unit(first), unit(second));
        distances[row / each] += (0..width).map(|i| factors[i] * (a[i] - b[i]).powi(2)).sum::<f64>() / each as f64;
        let outer = |i: usize| 2.0 * factors[i] * (a[i] - b[i]) * scale / each as f64;
        let along: f64 = (0..width).map(|i| outer(i) * a[i]).sum();
        grads.extend((0..width).map(|i| if first[i] > 0.0 { (outer(i) - along * a[i]) / norm } else { 0.0 }));
    }
    let sink = Sink { tensor: trial.backend.output(images, Precision::F32)?, accumulate: false };
    let gradient = trial.backend.feature_distance(FeatureDistance {
        features: [&first, &second],
        weights: &weights,
        distances: &sink,
        gradient: Some((scale as f32, trial.precision)),
    })?;
    trial.expect("distances", &sink.tensor, &distances)?;
    trial.expect("gradient", &gradient.unwrap_or(first), &grads)
}
