use super::{AdamW, AdamWBuffers};
use crate::Precision::F32;
use crate::Result;
use crate::suite::Trial;

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let len = trial.rows * trial.width;
    let (weights, mut w) = trial.normal(len, F32, 0.0, 1.0)?;
    let (gradients, g) = trial.normal(len, F32, 0.0, 1.0)?;
    let (first, mut m) = trial.normal(len, F32, 0.0, 1.0)?;
    let (second, mut v) = trial.normal(len, F32, 1.0, 0.1)?;
    let (average, mut mean) = trial.normal(len, F32, 0.0, 1.0)?;
    let (copy, decayed) = (trial.backend.output(len, trial.precision)?, len / 3);
    let settings = AdamW {
        rate: 0.1,
        betas: [0.9, 0.95],
        epsilon: 1e-2,
        weight_decay: 0.5,
        step: 3,
        gradient_scale: 0.5,
        average_decay: 0.8,
    };
    trial.backend.adamw(
        settings,
        AdamWBuffers {
            weights: &weights,
            gradients: &gradients,
            moments: [&first, &second],
            average: Some(&average),
            copy: Some(&copy),
            decayed,
        },
    )?;

    let AdamW { rate, betas: [beta1, beta2], epsilon, weight_decay, gradient_scale, average_decay, .. } = settings;
    for i in 0..len {
        m[i] = beta1 * m[i] + (1.0 - beta1) * gradient_scale * g[i];
        v[i] = beta2 * v[i] + (1.0 - beta2) * (gradient_scale * g[i]).powi(2);
        let decay = if i < decayed { weight_decay * w[i] } else { 0.0 };
        w[i] -= rate * (decay + m[i] / (1.0 - beta1.powi(3)) / ((v[i] / (1.0 - beta2.powi(3))).sqrt() + epsilon));
        mean[i] = average_decay * mean[i] + (1.0 - average_decay) * w[i];
    }
    trial.expect("weights", &weights, &w)?;
    trial.expect("first moment", &first, &m)?;
    trial.expect("second moment", &second, &v)?;
    trial.expect("average", &average, &mean)?;
    trial.expect("copy", &copy, &w)
}
