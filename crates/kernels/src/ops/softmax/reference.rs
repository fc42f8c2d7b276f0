use candle_core::Tensor;

use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

pub(crate) fn softmax_backward(gradient: &[f64], probabilities: &[f64]) -> Vec<f64> {
    let mean: f64 = gradient.iter().zip(probabilities).map(|(gradient, weight)| gradient * weight).sum();
    gradient.iter().zip(probabilities).map(|(gradient, weight)| (gradient - mean) * weight).collect()
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (keys, stride) = (trial.width, trial.width + 3);
    let shape = (trial.rows, stride);
    let unpadded = |tensor: Tensor| tensor.narrow(1, 0, keys);
    // Scores this large overflow unless the maximum is taken off first.
    let (scores, exact) = trial.normal(shape, Precision::F32, 200.0, 3.0)?;
    let expected: Vec<f64> = exact.chunks(stride).flat_map(|row| softmax(&row[..keys])).collect();
    let got = trial.backend.softmax(&scores, keys, trial.precision)?;
    trial.expect("probabilities", &unpadded(got)?, &expected)?;

    let (probabilities, weights) = trial.normal(shape, trial.precision, 1.0 / keys as f32, 0.2 / keys as f32)?;
    let (gradient, exact) = trial.normal(shape, Precision::F32, 0.0, keys as f32)?;
    let rows = exact.chunks(stride).zip(weights.chunks(stride));
    let expected: Vec<f64> =
        rows.flat_map(|(gradient, weights)| softmax_backward(&gradient[..keys], &weights[..keys])).collect();
    let got = trial.backend.softmax_backward(&gradient, &probabilities, keys)?;
    trial.expect("gradient", &unpadded(got)?, &expected)
}
