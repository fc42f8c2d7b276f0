use std::f64::consts::{SQRT_2, TAU};

use candle_core::cpu::erf::erf_f64;

use super::Gelu;
use crate::Result;
use crate::ops::columns::reference::{column_sums, fresh_sink};
use crate::suite::Trial;

/// The factor on `x`, and that factor's derivative.
fn terms(form: Gelu, x: f64) -> (f64, f64) {
    if form == Gelu::Erf {
        return (0.5 * (1.0 + erf_f64(x / SQRT_2)), (-0.5 * x * x).exp() / TAU.sqrt());
    }
    let root = (4.0 / TAU).sqrt();
    let tanh = (root * (x + 0.044_715 * x.powi(3))).tanh();
    (0.5 * (1.0 + tanh), 0.5 * (1.0 - tanh * tanh) * root * (1.0 + 3.0 * 0.044_715 * x * x))
}

pub(crate) fn value(form: Gelu, x: f64) -> f64 {
    x * terms(form, x).0
}

pub(crate) fn derivative(form: Gelu, x: f64) -> f64 {
    let (factor, factor_derivative) = terms(form, x);
    factor + x * factor_derivative
}

pub(crate) fn check(trial: &mut Trial, form: Gelu) -> Result<()> {
    let (shape, precision) = ((trial.rows, trial.width), trial.precision);
    let (x, inputs) = trial.normal(shape, precision, 0.0, 2.0)?;
    let (gradient, gradients) = trial.normal(shape, precision, 0.5, 1.0)?;

    let expected: Vec<f64> = inputs.iter().map(|x| value(form, *x)).collect();
    trial.expect("gelu", &trial.backend.gelu(&x, form, precision)?, &expected)?;

    let bias = fresh_sink(trial)?;
    let (x_gradient, again) = trial.backend.gelu_backward(&gradient, &x, form, Some(&bias))?;
    trial.expect("recomputed gelu", &again, &expected)?;
    let expected: Vec<f64> =
        inputs.iter().zip(&gradients).map(|(x, gradient)| gradient * derivative(form, *x)).collect();
    trial.expect("gradient", &x_gradient, &expected)?;
    trial.expect("bias gradient", &bias.tensor, &column_sums(&expected, trial.width))
}
