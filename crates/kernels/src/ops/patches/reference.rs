use candle_core::{DType, Device, Tensor};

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

/// With RGB bytes, which nearly every model takes.
pub(crate) fn check_patchify(trial: &mut Trial) -> Result<()> {
    check_patchify_of(trial, 3, DType::U8)
}

pub(crate) fn check_loss(trial: &mut Trial) -> Result<()> {
    check_loss_of(trial, &[0.5, 1.0, 2.0])
}

/// Both kernels, with other pixels than those.
pub(crate) fn check_bands(trial: &mut Trial) -> Result<()> {
    check_patchify_of(trial, 5, DType::F32)?;
    check_loss_of(trial, &[0.5, 1.0, 2.0, 0.25, 1.5])
}

fn check_patchify_of(trial: &mut Trial, channels: usize, dtype: DType) -> Result<()> {
    let (batch, patch, down, across) = (trial.rows.min(2), 1 + trial.width % 19, 2, 3);
    let (size @ [tall, wide], area) = ([down * patch, across * patch], patch * patch);
    let mean: Vec<f32> = (0..channels).map(|channel| 0.4 + 0.05 * channel as f32).collect();
    let std: Vec<f32> = mean.iter().map(|mean| mean - 0.1).collect();
    for ([height, width], channels_first) in [(size, false), ([tall + 3, wide + 2], true)] {
        let shape = (batch + 1, height, width, channels);
        let levels = Tensor::from_iter(
            (0..(batch + 1) * height * width * channels).map(|_| trial.rng.bits() as u8),
            &Device::Cpu,
        )?;
        let pixels = (levels.to_dtype(DType::F64)? / 255.0)?;
        let images = if dtype == DType::U8 { levels } else { pixels.to_dtype(dtype)? };
        let images = images.reshape(shape)?.to_device(trial.backend.device())?.narrow(0, 0, batch)?;
        let pixels: Vec<f64> = pixels.to_vec1()?;
        let settings = Patchify { size, patch, mean: &mean, std: &std, channels_first, output: trial.precision };
        let expected: Vec<f64> = (0..batch * tall * wide * channels)
            .map(|index| {
                let (row, place) = (index / (channels * area), index % (channels * area));
                let (channel, pixel) =
                    if channels_first { (place / area, place % area) } else { (place % channels, place / channels) };
                let image = row / (down * across);
                let y = row / across % down * patch + pixel / patch;
                let x = row % across * patch + pixel % patch;
                let at =
                    |row: usize, column: usize| pixels[((image * height + row) * width + column) * channels + channel];
                let line = |row| taps(x, width, wide).map(|(column, weight)| weight * at(row, column)).sum::<f64>();
                let value: f64 = taps(y, height, tall).map(|(row, weight)| weight * line(row)).sum();
                (value - f64::from(mean[channel])) / f64::from(std[channel])
            })
            .collect();
        trial.expect("patches", &trial.backend.patchify(&images, settings)?, &expected)?;
    }
    Ok(())
}

fn check_loss_of(trial: &mut Trial, channel_scales: &[f32]) -> Result<()> {
    let (rows, width) = (trial.rows, trial.width);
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
                let channel = f64::from(channel_scales[column % channel_scales.len()]);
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
