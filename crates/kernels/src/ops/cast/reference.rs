use crate::suite::Trial;
use crate::{Precision, Result};

/// Casts must agree with the `half` crate bit for bit, ties and specials included.
pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let specials = [f32::NAN, f32::INFINITY, -0.0, 65_520.0, 1.0 + 1.0 / 256.0, 1.0 + 3.0 / 2048.0, 3e-8, f32::MAX];
    let len = trial.rows * trial.width;
    let values: Vec<f32> =
        (0..len).map(|index| specials.get(index).copied().unwrap_or_else(|| trial.rng.normal())).collect();
    let backend = &trial.backend;
    let narrow = backend.cast(&backend.upload(values.clone(), len, Precision::F32)?, trial.precision)?;
    for got in [backend.download(&narrow)?, backend.download(&backend.cast(&narrow, Precision::F32)?)?] {
        let same = got.iter().zip(&values).all(|(got, value)| {
            got.to_bits() == trial.precision.round(*value).to_bits() || (got.is_nan() && value.is_nan())
        });
        trial.require(same, "a value is not rounded to the nearest even")?;
    }
    Ok(())
}
