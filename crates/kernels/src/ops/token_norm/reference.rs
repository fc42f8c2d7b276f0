use super::TokenNorm;
use crate::ops::columns::Sink;
use crate::ops::columns::reference::column_sums;
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    [1, 12].into_iter().try_for_each(|group| check_group(trial, group))
}

fn check_group(trial: &mut Trial, group: usize) -> Result<()> {
    let (sequences, tokens, width) = (trial.rows.min(2), 5 + trial.rows % 50, trial.width.next_multiple_of(group));
    let (shape, precision, epsilon) = ((sequences * tokens, width), trial.precision, 1e-3);
    let (x, inputs) = trial.normal(shape, precision, 0.5, 2.0)?;
    let (skip, skips) = trial.normal(shape, precision, 0.0, 1.0)?;
    let (weight, gains) = trial.normal(width, Precision::F32, 1.0, 0.2)?;
    let (bias, offsets) = trial.normal(width, Precision::F32, 0.0, 0.2)?;
    let members = |first: usize| (0..tokens * group).map(move |at| first + at / group * width + at % group);
    let firsts = || (0..sequences * width).step_by(group).map(|at| at / width * tokens * width + at % width);
    let mean =
        |first: usize, term: &dyn Fn(usize) -> f64| members(first).map(term).sum::<f64>() / (tokens * group) as f64;

    let [mut normalised, mut deviations] = [(); 2].map(|()| vec![0.0; inputs.len()]);
    for first in firsts() {
        let centre = mean(first, &|at| inputs[at]);
        let deviation = (mean(first, &|at| (inputs[at] - centre).powi(2)) + f64::from(epsilon)).sqrt();
        members(first).for_each(|at| (normalised[at], deviations[at]) = ((inputs[at] - centre) / deviation, deviation));
    }
    let all = |value: &dyn Fn(usize) -> f64| (0..inputs.len()).map(value).collect::<Vec<_>>();
    let values = all(&|at| normalised[at] * gains[at % width] + offsets[at % width]);
    let norm = TokenNorm { x: &x, tokens, group, weight: &weight, bias: &bias, epsilon };
    let expected = all(&|at| values[at].max(0.2 * values[at]) + skips[at]);
    trial.expect("normalised tokens", &trial.backend.token_norm(norm, Some(&skip), precision)?, &expected)?;

    // At the kink, rounding decides the slope, so no gradient arrives there.
    let gradients = all(&|at| if values[at].abs() < 1e-4 { 0.0 } else { skips[at] });
    let gradient = trial.backend.upload(gradients.iter().map(|value| *value as f32).collect(), shape, precision)?;
    let dy = all(&|at| gradients[at] * if values[at] > 0.0 { 1.0 } else { 0.2 });
    let mut grads = all(&|at| dy[at] * gains[at % width]);
    for first in firsts() {
        let (offset, tilt) = (mean(first, &|at| grads[at]), mean(first, &|at| grads[at] * normalised[at]));
        members(first).for_each(|at| grads[at] = (grads[at] - offset - normalised[at] * tilt) / deviations[at]);
    }
    let sink = || trial.backend.output(width, Precision::F32).map(|tensor| Sink { tensor, accumulate: false });
    let sinks = [sink()?, sink()?, sink()?];
    let got = trial.backend.token_norm_backward(norm, &gradient, sinks.each_ref().map(Some), precision)?;
    trial.expect("gradient", &got, &grads)?;
    trial.expect("gain's gradient", &sinks[0].tensor, &column_sums(&all(&|at| dy[at] * normalised[at]), width))?;
    trial.expect("offset's gradient", &sinks[1].tensor, &column_sums(&dy, width))?;
    // A channel that is normalised alone sums to zero, so what is left is the rounding of every term.
    trial.expect_within("bias's gradient", &sinks[2].tensor, &column_sums(&grads, width), 1e-4)
}
