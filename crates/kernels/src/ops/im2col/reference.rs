use super::{Axis, Convolution, Reduction, Slide};
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (batch, channels, height, width) = (trial.rows.min(3), 2, trial.rows % 16 + 1, trial.width);
    // Down: three taps, two apart, every second row. Across: two taps, at every third column.
    let axes = [Axis::new(height, 3, 2, 2, 2)?, Axis::new(width, 2, 3, 1, 1)?];
    let (rows, columns) = ((height - 1) / 2 + 1, width / 3 + 1);
    let (images, pixels) = trial.normal((batch, channels, height, width), Precision::F32, 0.0, 1.0)?;
    let (gradient, grads) = trial.normal((batch * rows * columns, channels * 6), trial.precision, 0.0, 1.0)?;

    let mut expected = vec![0.0; grads.len()];
    let mut sums = vec![0.0; pixels.len()];
    for (index, (value, grad)) in expected.iter_mut().zip(&grads).enumerate() {
        let (window, channel, tap) = (index / (channels * 6), index / 6 % channels, index % 6);
        let y = (window / columns % rows * 2 + tap / 2 * 2).wrapping_sub(2);
        let x = (window % columns * 3 + tap % 2).wrapping_sub(1);
        if y < height && x < width {
            let pixel = ((window / (rows * columns) * channels + channel) * height + y) * width + x;
            *value = pixels[pixel];
            sums[pixel] += grad;
        }
    }
    let convolution = Convolution { channels, axes };
    trial.expect("windows", &trial.backend.im2col(&images, convolution, trial.precision)?, &expected)?;
    trial.expect("the images' gradient", &trial.backend.col2im(&gradient, convolution)?, &sums)
}

pub(crate) fn check_slide(trial: &mut Trial) -> Result<()> {
    let (batch, height, width, channels) = (trial.rows.min(2), trial.rows % 7 + 1, 5, trial.width);
    // Down: three taps with padding, at every second row. Across: two taps without, at every column.
    let axes = [Axis::new(height, 3, 2, 1, 1)?, Axis::new(width, 2, 1, 0, 1)?];
    let (rows, columns) = (height.div_ceil(2), width - 1);
    let (x, cells) = trial.normal((batch * height * width, channels), Precision::F32, 0.0, 1.0)?;
    for rectify in [false, true] {
        let tap = |window: usize, tap: usize, channel: usize| {
            let y = (window / columns % rows * 2 + tap / 2).checked_sub(1).filter(|y| *y < height)?;
            let cell = (window / columns / rows * height + y) * width + window % columns + tap % 2;
            Some(cells[cell * channels + channel].max(if rectify { 0.0 } else { f64::MIN }))
        };
        let (mut unfolded, mut largest, mut means) = (Vec::new(), Vec::new(), Vec::new());
        for window in 0..batch * rows * columns {
            unfolded.extend((0..6 * channels).map(|at| tap(window, at / channels, at % channels).unwrap_or(0.0)));
            for channel in 0..channels {
                let inside: Vec<f64> = (0..6).filter_map(|at| tap(window, at, channel)).collect();
                largest.push(inside.iter().copied().fold(f64::MIN, f64::max));
                means.push(inside.iter().sum::<f64>() / inside.len() as f64);
            }
        }
        for (reduction, expected) in
            [(Reduction::Unfold, unfolded), (Reduction::Max, largest), (Reduction::Mean, means)]
        {
            let got = trial.backend.slide(&x, Slide { axes, reduction, rectify })?;
            trial.expect(&format!("{reduction:?}"), &got, &expected)?;
        }
    }
    Ok(())
}
