use candle_core::Tensor;

use super::Mask;
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// A mask, and its padding on the host.
pub(crate) struct KnownMask {
    pub(crate) mask: Mask,
    kept: Vec<f32>,
    keys: usize,
}

impl KnownMask {
    /// With `padded`, each sequence has gaps, and the first begins with many, so that some of its queries see nothing.
    pub(crate) fn draw(trial: &mut Trial, [sequences, keys]: [usize; 2], causal: bool, padded: bool) -> Result<Self> {
        let mut kept = vec![1.0; sequences * keys];
        let mut padding = None;
        if padded {
            for (index, kept) in kept.iter_mut().enumerate() {
                *kept = f32::from(index >= keys / 3 && trial.rng.below(4) > 0);
            }
            padding = Some(trial.backend.upload(kept.clone(), (sequences, keys), Precision::F32)?);
        }
        Ok(Self { mask: Mask { causal, padding }, kept, keys })
    }

    pub(crate) fn sees(&self, sequence: usize, query: usize, key: usize) -> bool {
        self.kept[sequence * self.keys + key] > 0.0 && (!self.mask.causal || key <= query)
    }

    pub(crate) fn softmax(&self, sequence: usize, query: usize, scores: &[f64]) -> Vec<f64> {
        let sees = |key: usize| self.sees(sequence, query, key);
        let seen: Vec<f64> = (0..scores.len()).filter(|key| sees(*key)).map(|key| scores[key]).collect();
        let mut weights = softmax(&seen).into_iter();
        (0..scores.len()).map(|key| if sees(key) { weights.next().unwrap_or_default() } else { 0.0 }).collect()
    }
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

    let known = KnownMask::draw(trial, [2, keys], true, true)?;
    let (scores, exact) = trial.normal((2, trial.rows, stride), Precision::F32, 0.0, 3.0)?;
    let of_row = |(index, row): (usize, &[f64])| known.softmax(index / trial.rows, index % trial.rows, &row[..keys]);
    let expected: Vec<f64> = exact.chunks(stride).enumerate().flat_map(of_row).collect();
    let got = trial.backend.masked_softmax(&scores, keys, &known.mask, trial.precision)?;
    trial.expect("masked probabilities", &got.narrow(2, 0, keys)?, &expected)?;

    let (probabilities, weights) = trial.normal(shape, trial.precision, 1.0 / keys as f32, 0.2 / keys as f32)?;
    let (gradient, exact) = trial.normal(shape, Precision::F32, 0.0, keys as f32)?;
    let rows = exact.chunks(stride).zip(weights.chunks(stride));
    let expected: Vec<f64> =
        rows.flat_map(|(gradient, weights)| softmax_backward(&gradient[..keys], &weights[..keys])).collect();
    let got = trial.backend.softmax_backward(&gradient, &probabilities, keys)?;
    trial.expect("gradient", &unpadded(got)?, &expected)
}
