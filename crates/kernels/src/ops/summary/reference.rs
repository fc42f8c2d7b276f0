use crate::Result;
use crate::suite::Trial;

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let len = trial.rows * trial.width;
    let (x, values) = trial.normal(len, trial.precision, 0.0, 1.0)?;
    let summary = trial.backend.summary(&x)?;
    let norm = values.iter().map(|x| x * x).sum::<f64>().sqrt();
    trial.require((summary.norm - norm).abs() <= 1e-5 * norm, "the norm is wrong")?;
    let largest = values.iter().fold(0.0, |largest, x| x.abs().max(largest));
    trial.require(f64::from(summary.largest) == largest, "the largest magnitude is wrong")?;

    let mut tainted = vec![1.0; len];
    if let Some(last) = tainted.last_mut() {
        *last = f32::NAN;
        let summary = trial.backend.summary(&trial.backend.upload(tainted, len, trial.precision)?)?;
        trial.require(summary.largest.is_infinite() && summary.norm.is_nan(), "a NaN went unnoticed")?;
    }
    Ok(())
}
