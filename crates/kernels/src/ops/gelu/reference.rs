use std::f64::consts::{SQRT_2, TAU};

use candle_core::cpu::erf::erf_f64;

use crate::Result;
use crate::ops::columns::reference::{column_sums, fresh_sink};
use crate::suite::Trial;

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (shape, precision) = ((trial.rows, trial.width), trial.precision);
    let (x, inputs) = trial.normal(shape, precision, 0.0, 2.0)?;
    let (gradient, gradients) = trial.normal(shape, precision, 0.5, 1.0)?;
    let distribution = |x: f64| 0.5 * (1.0 + erf_f64(x / SQRT_2));
    let slope = |x: f64| distribution(x) + x * (-0.5 * x * x).exp() / TAU.sqrt();

    let expected: Vec<f64> = inputs.iter().map(|x| x * distribution(*x)).collect();
    trial.expect("gelu", &trial.backend.gelu(&x, precision)?, &expected)?;

    let bias = fresh_sink(trial)?;
    let (x_gradient, again) = trial.backend.gelu_backward(&gradient, &x, &bias)?;
    trial.expect("recomputed gelu", &again, &expected)?;
    let expected: Vec<f64> = inputs.iter().zip(&gradients).map(|(x, gradient)| gradient * slope(*x)).collect();
    trial.expect("gradient", &x_gradient, &expected)?;
    trial.expect("bias gradient", &bias.tensor, &column_sums(&expected, trial.width))
}
