use candle_core::Tensor;

use super::{Distance, PatchLoss, Patchify};
use crate::suite::Trial;
use crate::{Precision, Result};

/// Keys' cubic convolution kernel with a = -0.75.
fn cubic(distance: f64) -> f64 {
    let (a, x) = (-0.75, distance.abs());
    if x <= 1.0 {
        (a + 2.0) * x.powi(3) - (a + 3.0) * x * x + 1.0
    } else {
        a * (x.powi(3) - 5.0 * x * x + 8.0 * x - 4.0)
    }
}

fn taps(index: usize, from: usize, to: usize) -> impl Iterator<Item = (usize, f64)> + Clone {
    let centre = (index as f64 + 0.5) * from as f64 / to as f64 - 0.5;
    (-1..=2)
        .map(move |tap| centre.floor() + f64::from(tap))
        .map(move |at| (at.clamp(0.0, from as f64 - 1.0) as usize, cubic(at - centre)))
}

pub(crate) fn check_patchify(trial: &mut Trial) -> Result<()> {
    let (batch, patch, grid) = (trial.rows.min(2), 1 + trial.width % 19, 2);
    let (size, area) = (grid * patch, patch * patch);
    for (side, channels_first) in [(size, false), (size + 3, true)] {
        let pixels: Vec<u8> = (0..(batch + 1) * side * side * 3).map(|_| trial.rng.bits() as u8).collect();
        let images =
            Tensor::from_slice(&pixels, (batch + 1, side, side, 3), trial.backend.device())?.narrow(0, 0, batch)?;
        let settings = Patchify {
            size,
            patch,
            mean: [0.4, 0.5, 0.6],
            std: [0.3, 0.4, 0.5],
            channels_first,
            output: trial.precision,
        };
        let expected: Vec<f64> = (0..batch * size * size * 3)
            .map(|index| {
                let (row, place) = (index / (3 * area), index % (3 * area));
                let (channel, pixel) =
                    if channels_first { (place / area, place % area) } else { (place % 3, place / 3) };
                let (image, y, x) = (
                    row / (grid * grid),
                    row / grid % grid * patch + pixel / patch,
                    row % grid * patch + pixel % patch,
                );
                let at =
                    |row: usize, column: usize| f64::from(pixels[((image * side + row) * side + column) * 3 + channel]);
                let line = |row| taps(x, side, size).map(|(column, weight)| weight * at(row, column)).sum::<f64>();
                let value: f64 = taps(y, side, size).map(|(row, weight)| weight * line(row)).sum();
                (value / 255.0 - f64::from(settings.mean[channel])) / f64::from(settings.std[channel])
            })
            .collect();
        trial.expect("patches", &trial.backend.patchify(&images, settings)?, &expected)?;
    }
    Ok(())
}

pub(crate) fn check_loss(trial: &mut Trial) -> Result<()> {
    let (rows, width, channel_scales) = (trial.rows, trial.width, [0.5, 1.0, 2.0]);
    let (prediction, values) = trial.normal((rows, width), Precision::F32, 0.0, 1.0)?;
    let (target, targets) = trial.normal((rows, width), Precision::F32, 0.5, 2.0)?;
    let (row_weights, weights) = trial.normal(rows, Precision::F32, 1.0, 0.2)?;
    for (distance, standardise) in [(Distance::Absolute, false), (Distance::Squared, true)] {
        let (mut losses, mut grads) = (Vec::new(), Vec::new());
        for ((values, wanted), weight) in values.chunks(width).zip(targets.chunks(width)).zip(&weights) {
            let mean = wanted.iter().sum::<f64>() / width as f64;
            let variance = wanted.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / (width.max(2) - 1) as f64;
            let mut total = 0.0;
            for (column, (value, wanted)) in values.iter().zip(wanted).enumerate() {
                let channel = f64::from(channel_scales[column % 3]);
                let difference =
                    channel * (value - if standardise { (wanted - mean) / (variance + 1e-6).sqrt() } else { *wanted });
                let (loss, grad) = match distance {
                    Distance::Absolute => (difference.abs(), if difference == 0.0 { 0.0 } else { difference.signum() }),
                    Distance::Squared => (difference * difference, 2.0 * difference),
                };
                total += loss;
                grads.push(weight * channel * grad);
            }
            losses.push(weight * total / width as f64);
        }
        let (row_weights, gradient) = (Some(&row_weights), Some((width as f32, trial.precision)));
        let loss = PatchLoss {
            prediction: &prediction,
            target: &target,
            standardise,
            distance,
            channel_scales,
            row_weights,
            gradient,
        };
        let (got, gradient) = trial.backend.patch_loss(loss)?;
        trial.expect("losses", &got, &losses)?;
        trial.expect("gradient", &gradient.unwrap_or(got), &grads)?;
    }
    Ok(())
}
