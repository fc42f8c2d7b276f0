use candle_core::Tensor;

use super::{Activated, GeluPass, GeluProduct, GeluProductShape};
use crate::ops::columns::Sink;
use crate::ops::gelu::Gelu;
use crate::ops::gelu::reference::{derivative, value};
use crate::suite::{Size, Trial};
use crate::{Backend, Precision, Result};

/// The rows of `x` repeat this often, which no tile does. So the reference is cheap at any height.
const PERIOD: usize = 5;

fn compare(trial: &mut Trial, shape: GeluProductShape, tamper: &dyn Fn(&Tensor) -> Result<()>) -> Result<()> {
    let (GeluProductShape { m, n, k, form, backward }, backend) = (shape, trial.backend.clone());
    let repeated = |values: &[f64], width| {
        let values = values.iter().cycle().take(m * width).map(|value| *value as f32);
        backend.upload(values.collect(), (m, width), Precision::Bf16)
    };
    let inputs = trial.normal((PERIOD, k), Precision::Bf16, 0.0, 2.0 / (k as f32).sqrt())?.1;
    let (weight, weights) = trial.normal(if backward { (k, n) } else { (n, k) }, Precision::Bf16, 0.0, 1.0)?;
    let (bias, biases) = trial.normal(n, Precision::Bf16, 0.0, 1.0)?;
    let hiddens = trial.normal((PERIOD + 2, n), Precision::Bf16, 0.0, 2.0)?.1;
    let (x, hidden) = (repeated(&inputs, k)?, repeated(&hiddens, n)?);
    let pass = if backward { GeluPass::Backward { hidden: &hidden } } else { GeluPass::Forward { bias: &bias } };
    let product = GeluProduct { x: &x, weight: &weight, form, pass };
    if !backend.fuses_gelu(product) {
        return Ok(());
    }
    let dot = |index: usize| -> f64 {
        let weight = |step| weights[if backward { step * n + index % n } else { index % n * k + step }];
        (0..k).map(|step| inputs[index / n * k + step] * weight(step)).sum()
    };
    let products: Vec<f64> = (0..PERIOD * n).map(dot).collect();
    let whole = |values: Vec<f64>| values.into_iter().cycle().take(m * n).collect::<Vec<_>>();
    let made = backend.gelu_product(product)?;
    tamper(if backward { &made.hidden } else { &made.activated })?;

    // The sum is made in f32, and rounded once more before a derivative multiplies it.
    let (sum_slack, rounding) = (k as f64 * 0.5f64.powi(23), Precision::Bf16.roundoff());
    let gelu = |x: &f64| value(form, *x);
    if backward {
        let derivatives = hiddens.iter().map(|x| derivative(form, *x));
        let expected: Vec<f64> = whole(derivatives.collect()).iter().zip(whole(products)).map(|(a, b)| a * b).collect();
        trial.expect_within("gradient", &made.hidden, &expected, sum_slack + rounding)?;
        trial.expect("recomputed gelu", &made.activated, &whole(hiddens.iter().map(gelu).collect()))?;
        let (tensor, mut sums) = trial.normal(n, Precision::F32, 0.0, 1.0)?;
        expected.iter().enumerate().for_each(|(index, value)| sums[index % n] += value);
        backend.gelu_bias_gradient(&made, &Sink { tensor: tensor.clone(), accumulate: true })?;
        trial.expect_within("bias gradient", &tensor, &sums, sum_slack + 4.0 * rounding)?;
        let copy = Activated { hidden: backend.duplicate(&made.hidden)?, ..made.clone() };
        let one_row = copy.hidden.narrow(0, trial.rng.below(m), 1)?;
        trial.expect_spot_check("row", &one_row, 0.9, |flag| backend.repeat_gelu_product((product, &copy), flag, 0))?;
    } else {
        let expected = whole(products.iter().zip(biases.iter().cycle()).map(|(sum, bias)| sum + bias).collect());
        trial.expect_within("product", &made.hidden, &expected, sum_slack)?;
        let expected: Vec<f64> = backend.download(&made.hidden)?.iter().map(|x| gelu(&f64::from(*x))).collect();
        trial.expect("gelu", &made.activated, &expected)?;
    }

    let seed = trial.rng.bits();
    trial.expect_spot_check("product", &made.hidden, 0.9, |flag| {
        backend.spot_check_gelu_product((product, &made), seed, flag, 0)
    })
}

/// Checks the kernel at `shape` against f64, after `tamper` has had its result. Returns the worst error as a share of
/// its tolerance, or an error if that is not at most 1.
pub fn probe_gelu_product(
    backend: &Backend,
    shape: GeluProductShape,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
    let mut trial = Trial::new(backend, Precision::Bf16, Size::RAGGED, 0);
    compare(&mut trial, shape, tamper).map(|()| trial.worst)
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    if trial.precision != Precision::Bf16 || trial.backend.gpu().is_none() {
        return Ok(());
    }
    let (m, n, k) =
        (4 * trial.rows - trial.rows % 2, trial.width.next_multiple_of(8), (trial.width % 1000).next_multiple_of(8));
    let passes = [(Gelu::Erf, false), (Gelu::Erf, true), (Gelu::Tanh, false), (Gelu::Tanh, true)];
    passes
        .into_iter()
        .try_for_each(|(form, backward)| compare(trial, GeluProductShape { m, n, k, form, backward }, &|_| Ok(())))
}
