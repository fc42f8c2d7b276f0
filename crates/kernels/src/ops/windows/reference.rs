use super::{Fold, Window};
use crate::Result;
use crate::suite::Trial;

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (batch, side) = (trial.rows.min(3), 1 + trial.rows % 10);
    check_window(trial, batch, Window::square([side, side + 1], 3))?;
    check_window(trial, batch, Window::ring(side + 1, 5))?;
    check_pool(trial, batch, [side + 1, side + 4])
}

/// Scatters where the kernel gathers, so the two share no reasoning about which taps meet.
fn check_window(trial: &mut Trial, batch: usize, window: Window) -> Result<()> {
    let ([height, width], [tall, wide]) = (window.grid.map(|len| len as i64), window.size.map(|len| len as i64));
    let (rows, channels, taps) = (batch * window.grid[0] * window.grid[1], trial.width, window.taps());
    let (precision, rectify) = (trial.precision, window.wraps == 0);
    let (x, inputs) = trial.normal((rows, channels), precision, 0.0, 1.0)?;
    let (gradient, gradients) = trial.normal((rows, taps * channels), precision, 0.0, 1.0)?;
    let (added, mut grads) = trial.normal((rows, channels), precision, 0.0, 1.0)?;
    let mut unfolded = vec![0.0; gradients.len()];
    for (index, value) in unfolded.iter_mut().enumerate() {
        let (row, tap) = ((index / channels / taps) as i64, (index / channels % taps) as i64);
        let (y, x) = (row / width % height + tap / wide - tall / 2, row % width + tap % wide - wide / 2);
        if window.wraps == 1 || ((0..height).contains(&y) && (0..width).contains(&x)) {
            let cell = (row / width / height * height + y.rem_euclid(height)) * width + x.rem_euclid(width);
            let from = cell as usize * channels + index % channels;
            if !rectify || inputs[from] > 0.0 {
                *value = inputs[from];
                grads[from] += gradients[index];
            }
        }
    }
    trial.expect("unfolded values", &trial.backend.unfold(&x, window, rectify, precision)?, &unfolded)?;
    let fold =
        Fold { gradient: &gradient, window, rectified: rectify.then_some(&x), added: Some(&added), output: precision };
    trial.expect("folded gradient", &trial.backend.fold(fold)?, &grads)
}

fn check_pool(trial: &mut Trial, batch: usize, grid @ [height, width]: [usize; 2]) -> Result<()> {
    let (channels, down, across, precision) = (trial.width, height / 2, width / 2, trial.precision);
    // Far from zero, so that the narrow types have ties.
    let (x, inputs) = trial.normal((batch * height * width, channels), precision, 30.0, 1.0)?;
    let (total, mut totals) = trial.normal(x.shape(), precision, 0.0, 1.0)?;
    let (gradient, gradients) = trial.normal((batch * down * across, channels), precision, 0.0, 1.0)?;
    let mut pooled = Vec::new();
    for (index, grad) in gradients.iter().enumerate() {
        let (image, y, x) =
            (index / channels / across / down, index / channels / across % down, index / channels % across);
        let at =
            |(i, j): (usize, usize)| ((image * height + 2 * y + i) * width + 2 * x + j) * channels + index % channels;
        let best = [(0, 1), (1, 0), (1, 1)]
            .map(at)
            .into_iter()
            .fold(at((0, 0)), |best, other| if inputs[other] > inputs[best] { other } else { best });
        pooled.push(inputs[best]);
        totals[best] += grad;
    }
    trial.expect("pooled values", &trial.backend.max_pool(&x, grid)?, &pooled)?;
    trial.backend.max_pool_backward(&gradient, &x, grid, &total)?;
    trial.expect("pooling's gradient", &total, &totals)
}
