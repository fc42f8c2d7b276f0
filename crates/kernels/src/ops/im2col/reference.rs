use super::{Axis, Convolution};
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
