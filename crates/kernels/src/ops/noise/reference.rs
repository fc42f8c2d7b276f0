use crate::rng::draw;
use crate::suite::Trial;
use crate::{Precision, Result};

fn normal(seed: u32, index: usize) -> f64 {
    let bits = draw(seed.into(), index as u64);
    let (radius, angle) = (((bits >> 40) + 1) as f64 / 2f64.powi(24), (bits % (1 << 24)) as f64 / 2f64.powi(24));
    (-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (samples, each) = (trial.rows, trial.width);
    let (x, values) = trial.normal((samples, each), Precision::F32, 0.0, 1.0)?;
    let (sigmas, exact) = trial.normal(samples, Precision::F32, 0.5, 0.1)?;
    let seeds: Vec<u32> = (0..samples).map(|_| trial.rng.bits() as u32).collect();
    let expected: Vec<f64> =
        (0..values.len()).map(|i| values[i] + exact[i / each] * normal(seeds[i / each], i % each)).collect();
    let got = trial.backend.add_noise(&x, &sigmas, &trial.indices(&seeds)?, trial.precision)?;
    trial.expect("noisy values", &got, &expected)
}
