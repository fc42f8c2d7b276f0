use super::{Augmentation, Resample, Tiling};
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (images, patch) = (trial.rows.min(2), 1 + trial.width % 19);
    check_resample(trial, images, [[2 * patch + 3, patch + 2], [2 * patch, 3 * patch]], patch)?;
    check_resample(trial, images, [[patch + 1, 2 * patch + 5], [3 * patch, patch]], patch)?;
    check_quantising(trial, images, patch)?;
    check_augment(trial, images, [3 + 3 * patch, 4 + 2 * patch])
}

fn check_resample(trial: &mut Trial, images: usize, [from, to]: [[usize; 2]; 2], patch: usize) -> Result<()> {
    let (source, values) = trial.normal((images * from[0] * from[1], 3), Precision::F32, 0.0, 1.0)?;
    let (gradient, gradients) = trial.normal(images * to[0] * to[1] * 3, trial.precision, 0.0, 1.0)?;
    let (scale, shift, area) = ([0.5, 1.0, 2.0], [0.25, -0.5, 1.0], patch * patch);
    let [down, across] = to.map(|side| side / patch);
    let taps = |axis: usize, line: usize| {
        let (from, to) = (from[axis], to[axis]);
        let centre = ((line as f64 + 0.5) * from as f64 / to as f64 - 0.5).max(0.0);
        [(centre as usize, 1.0 - centre.fract()), ((centre as usize + 1).min(from - 1), centre.fract())]
    };
    let (mut expected, mut grads) = (Vec::new(), vec![0.0; values.len()]);
    for (index, grad) in gradients.iter().enumerate() {
        let (row, channel, pixel) = (index / area / 3, index / area % 3, index % area);
        let (y, x) = (row / across % down * patch + pixel / patch, row % across * patch + pixel % patch);
        let mut sum = f64::from(shift[channel]);
        for ((line, first), (column, second)) in
            taps(0, y).into_iter().flat_map(|line| taps(1, x).map(|tap| (line, tap)))
        {
            let at = ((row / across / down * from[0] + line) * from[1] + column) * 3 + channel;
            sum += f64::from(scale[channel]) * first * second * values[at];
            grads[at] += f64::from(scale[channel]) * first * second * grad;
        }
        expected.push(sum);
    }
    let resample =
        Resample { from: Tiling::pixels(from), to: Tiling::patches(to, patch, true), scale, shift, quantise: false };
    trial.expect("resampled values", &trial.backend.resample(&source, resample, trial.precision)?, &expected)?;
    trial.expect("resampling's gradient", &trial.backend.resample_backward(&gradient, resample)?, &grads)
}

fn check_quantising(trial: &mut Trial, images: usize, side: usize) -> Result<()> {
    // Off the levels by less than half, and some past both ends.
    let levels: Vec<f64> = (0..images * side * side * 3).map(|_| trial.rng.below(300) as f64 - 20.0).collect();
    let values = levels.iter().map(|level| (level + 0.8 * trial.rng.uniform() - 0.4) as f32).collect();
    let source = trial.backend.upload(values, levels.len(), Precision::F32)?;
    let (from, to) = (Tiling::patches([side; 2], side, false), Tiling::pixels([side; 2]));
    let resample = Resample { from, to, scale: [1.0 / 127.5; 3], shift: [-1.0; 3], quantise: true };
    let expected: Vec<f64> = levels.iter().map(|level| level.clamp(0.0, 255.0) / 127.5 - 1.0).collect();
    trial.expect("quantised values", &trial.backend.resample(&source, resample, Precision::F32)?, &expected)
}

fn check_augment(trial: &mut Trial, images: usize, size: [usize; 2]) -> Result<()> {
    let [height, width] = size.map(|side| side as i32);
    let changes = &[
        Augmentation { shift: [2, -1], brightness: 0.25, saturation: 1.5, contrast: 0.75, cut: [-1, 2, 3, 2] },
        Augmentation { shift: [-1, 3], brightness: -0.5, saturation: 0.25, contrast: 1.25, cut: [3, width - 1, 2, 3] },
    ][..images];
    let (pictures, values) = trial.normal((images * size[0] * size[1], 3), Precision::F32, 0.3, 1.0)?;
    let each = 3 * size[0] * size[1];
    let (mut forward, mut backward) = (Vec::new(), vec![0.0; values.len()]);
    for (image, (change, values)) in changes.iter().zip(values.chunks(each)).enumerate() {
        let place = |index: usize| [index as i32 / 3 / width, index as i32 / 3 % width];
        let source = |index: usize| {
            let [y, x] = [0, 1].map(|axis| place(index)[axis] + change.shift[axis]);
            ((0..height).contains(&y) && (0..width).contains(&x)).then(|| (y * width + x) as usize * 3 + index % 3)
        };
        let kept = |index: usize| {
            f64::from(
                ![0, 1]
                    .into_iter()
                    .all(|axis| (0..change.cut[2 + axis]).contains(&(place(index)[axis] - change.cut[axis]))),
            )
        };
        let stretch = |values: Vec<f64>, group: usize, factor: f32| -> Vec<f64> {
            let around_mean = |group: &[f64]| {
                let mean = group.iter().sum::<f64>() / group.len() as f64;
                group.iter().map(|value| (value - mean) * f64::from(factor) + mean).collect::<Vec<_>>()
            };
            values.chunks(group).flat_map(around_mean).collect()
        };
        let moved = (0..each).map(|index| source(index).map_or(0.0, |at| values[at]) + f64::from(change.brightness));
        let coloured = stretch(stretch(moved.collect(), 3, change.saturation), each, change.contrast);
        forward.extend((0..each).map(|index| kept(index) * coloured[index]));

        let masked = (0..each).map(|index| kept(index) * values[index]).collect();
        for (index, grad) in stretch(stretch(masked, each, change.contrast), 3, change.saturation).iter().enumerate() {
            source(index).into_iter().for_each(|at| backward[image * each + at] += grad);
        }
    }
    trial.expect("augmented values", &trial.backend.augment(&pictures, size, changes, false)?, &forward)?;
    trial.expect("augmenting's gradient", &trial.backend.augment(&pictures, size, changes, true)?, &backward)
}
