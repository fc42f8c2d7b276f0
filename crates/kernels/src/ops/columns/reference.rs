use super::Sink;
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn column_sums(values: &[f64], width: usize) -> Vec<f64> {
    (0..width).map(|column| values.iter().skip(column).step_by(width).sum()).collect()
}

/// A poisoned sink of the trial's width, to be overwritten.
pub(crate) fn fresh_sink(trial: &Trial) -> Result<Sink> {
    Ok(Sink { tensor: trial.backend.output(trial.width, Precision::F32)?, accumulate: false })
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (x, exact) = trial.normal((trial.rows, trial.width), trial.precision, 1.0, 1.0)?;
    let (sink, sums) = (fresh_sink(trial)?, column_sums(&exact, trial.width));
    trial.backend.column_sums(&x, &sink)?;
    trial.expect("sums", &sink.tensor, &sums)?;
    let sink = Sink { accumulate: true, ..sink };
    trial.backend.column_sums(&x, &sink)?;
    trial.expect("accumulated sums", &sink.tensor, &sums.iter().map(|sum| 2.0 * sum).collect::<Vec<_>>())
}
