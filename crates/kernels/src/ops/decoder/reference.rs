use candle_core::Tensor;

use super::RmsNorm;
use crate::suite::Trial;
use crate::{Precision, Result};

/// Large enough that leaving it out shows.
pub(crate) const EPS: f32 = 1.0 / 64.0;
/// Past the columns that a GPU keeps in registers, as Qwen3-8B is.
const WIDE: usize = 5120;

pub(crate) fn rms_norm(row: &[f64], gains: &[f64]) -> Vec<f64> {
    let root = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64 + f64::from(EPS)).sqrt();
    row.iter().zip(gains).map(|(x, gain)| x / root * gain).collect()
}

fn check_norm(trial: &mut Trial, rows: usize, width: usize) -> Result<(Tensor, Vec<f64>)> {
    let (x, values) = trial.normal((rows, width), Precision::F32, 1.0, 3.0)?;
    let (gain, gains) = trial.normal(width, Precision::F32, 1.0, 0.2)?;
    let normed = trial.backend.rms_norm(&x, RmsNorm { gain: &gain, eps: EPS }, trial.precision)?;
    let expected: Vec<f64> = values.chunks(width).flat_map(|row| rms_norm(row, &gains)).collect();
    trial.expect("rms norm", &normed, &expected).map(|()| (x, values))
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (rows, width) = (trial.rows, trial.width);
    let (x, values) = check_norm(trial, rows, width)?;

    let (both, pairs) = trial.normal((rows, 2 * width), trial.precision, 0.0, 4.0)?;
    let gated = |row: &[f64]| (0..width).map(|i| row[i] / (1.0 + (-row[i]).exp()) * row[width + i]).collect::<Vec<_>>();
    let got = trial.backend.swiglu(&both, trial.precision)?;
    trial.expect("swiglu", &got, &pairs.chunks(2 * width).flat_map(gated).collect::<Vec<_>>())?;

    // In reverse, and the first is past the end.
    let places: Vec<u32> = (1..=rows as u32).rev().collect();
    let (target, mut sums) = trial.normal((rows, width), Precision::F32, 0.0, 1.0)?;
    let (shares, factors) = trial.normal(rows, Precision::F32, 0.0, 1.0)?;
    for index in width..values.len() {
        sums[places[index / width] as usize * width + index % width] += factors[index / width] * values[index];
    }
    trial.backend.add_rows(&target, &x, &trial.indices(&places)?, &shares)?;
    trial.expect("added rows", &target, &sums)?;

    check_norm(trial, 3, WIDE + width).map(drop)
}
