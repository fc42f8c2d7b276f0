use candle_core::Tensor;

use super::{BOX, Conv3x3, Conv3x3Shape, ConvPass, TAPS};
use crate::suite::{Size, Trial};
use crate::{Backend, Precision, Result};

/// Each output pixel, a tap, and the input pixel that it meets there.
fn meetings(shape: Conv3x3Shape) -> impl Iterator<Item = [usize; 3]> {
    let [_, height, width] = shape.pixels;
    (0..shape.rows() * TAPS).filter_map(move |index| {
        let (pixel, tap) = (index / TAPS, index % TAPS);
        let line = (pixel / width % height + tap / 3).checked_sub(1).filter(|line| *line < height)?;
        let place = (pixel % width + tap % 3).checked_sub(1).filter(|place| *place < width)?;
        Some([pixel, tap, (pixel / width / height * height + line) * width + place])
    })
}

fn forward(shape: Conv3x3Shape, x: &[f64], weights: &[f64], bias: &[f64]) -> Vec<f64> {
    let Conv3x3Shape { n, k, .. } = shape;
    let mut y = bias.repeat(shape.rows());
    for [output, tap, input] in meetings(shape) {
        for (channel, sum) in y[output * n..][..n].iter_mut().enumerate() {
            let terms = x[input * k..][..k].iter().zip(&weights[(channel * TAPS + tap) * k..]);
            *sum += terms.map(|(x, weight)| x.max(0.0) * weight).sum::<f64>();
        }
    }
    y
}

/// Scatters where the kernel gathers, so the two share no reasoning about which taps meet.
fn backward(shape: Conv3x3Shape, gradient: &[f64], weights: &[f64], inputs: &[f64]) -> Vec<f64> {
    let Conv3x3Shape { n, k, .. } = shape;
    let mut sums = vec![0.0; inputs.len()];
    for [output, tap, input] in meetings(shape) {
        for (channel, grad) in gradient[output * k..][..k].iter().enumerate() {
            for (sum, weight) in sums[input * n..][..n].iter_mut().zip(&weights[(channel * TAPS + tap) * n..]) {
                *sum += grad * weight;
            }
        }
    }
    sums.into_iter().zip(inputs).map(|(sum, input)| if *input > 0.0 { sum } else { 0.0 }).collect()
}

fn compare(trial: &mut Trial, shape: Conv3x3Shape, tamper: &dyn Fn(&Tensor) -> Result<()>) -> Result<()> {
    let Conv3x3Shape { pixels: [_, height, width], n, k, .. } = shape;
    let backend = trial.backend.clone();
    let (x, x_values) = trial.normal((shape.rows(), k), Precision::Bf16, 0.0, 1.0)?;
    let spread = 1.0 / (shape.terms() as f32).sqrt();
    let (weight, weights) = trial.normal(&shape.weight_dims(), Precision::Bf16, 0.0, spread)?;
    let third_rows = if shape.backward { shape.rows() } else { 1 };
    let (third, third_values) = trial.normal((third_rows, n), Precision::Bf16, 0.0, 1.0)?;
    let pass = if shape.backward { ConvPass::Backward { input: &third } } else { ConvPass::Forward { bias: &third } };
    let convolution = Conv3x3 { x: &x, grid: [height, width], weight: &weight, pass };

    let y = backend.conv3x3(convolution)?;
    tamper(&y)?;
    let expected = if shape.backward { backward } else { forward }(shape, &x_values, &weights, &third_values);
    trial.expect_within("convolution", &y, &expected, shape.terms() as f64 * 0.5f64.powi(23))?;

    let seed = trial.rng.bits();
    let copy = backend.duplicate(&y)?;
    trial
        .expect_spot_check("convolution", &y, 0.9, |flag| backend.spot_check_conv3x3(convolution, &y, seed, flag, 0))?;
    let one_pixel = copy.narrow(0, trial.rng.below(shape.rows()), 1)?;
    trial.expect_spot_check("pixel", &one_pixel, 0.9, |flag| backend.repeat_conv3x3(convolution, &copy, flag, 0))
}

/// Checks the kernel at `shape` against f64, after `tamper` has had its result. Returns the worst error as a share of
/// its tolerance, or an error if that is not at most 1.
pub fn probe_conv3x3(backend: &Backend, shape: Conv3x3Shape, tamper: &dyn Fn(&Tensor) -> Result<()>) -> Result<f64> {
    let mut trial = Trial::new(backend, Precision::Bf16, Size::RAGGED, 0);
    compare(&mut trial, shape, tamper).map(|()| trial.worst)
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let pixels = [trial.rows.min(2), 1 + trial.rows % 19, 1 + trial.rows % 37];
    let (n, k) = (BOX * (1 + trial.width % 3), BOX * (1 + trial.rows % 3));
    if trial.rows == 0 || !trial.backend.has_conv3x3(trial.precision, [k, n]) {
        return Ok(());
    }
    [false, true]
        .into_iter()
        .try_for_each(|backward| compare(trial, Conv3x3Shape { pixels, n, k, backward }, &|_| Ok(())))
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    /// No CPU runs the kernel, so this holds the reference itself to candle's convolution and its autograd.
    #[test]
    #[expect(clippy::disallowed_methods, reason = "candle is the independent reference")]
    fn the_reference_is_candles_convolution() -> Result<()> {
        let (pixels @ [images, height, width], inputs, outputs) = ([2, 4, 5], 3, 6);
        let mut trial = Trial::new(&Backend::cpu(crate::Simd::detect()), Precision::F32, Size::RAGGED, 0);
        let mut draw = |len: usize| trial.normal(len, Precision::F32, 0.0, 1.0).map(|(_, values)| values);
        let rows = images * height * width;
        let (x, weights, gradient) = (draw(rows * inputs)?, draw(outputs * TAPS * inputs)?, draw(rows * outputs)?);

        let variable = Var::from_slice(&x, (images, height, width, inputs), &Device::Cpu)?;
        let kernel = Tensor::from_slice(&weights, (outputs, 3, 3, inputs), &Device::Cpu)?;
        let planar = |tensor: &Tensor| tensor.permute((0, 3, 1, 2))?.contiguous();
        let y =
            planar(&variable.relu()?)?.conv2d(&planar(&kernel)?, 1, 1, 1, 1)?.permute((0, 2, 3, 1))?.flatten_all()?;
        let grads = (&y * Tensor::new(&gradient[..], &Device::Cpu)?)?.sum_all()?.backward()?;

        let assert_close = |got: Vec<f64>, expected: &Tensor| {
            let expected: Vec<f64> = expected.flatten_all().unwrap().to_vec1().unwrap();
            assert!(got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12));
        };
        let shape = Conv3x3Shape { pixels, n: outputs, k: inputs, backward: false };
        assert_close(forward(shape, &x, &weights, &vec![0.0; outputs]), &y);
        let shape = Conv3x3Shape { pixels, n: inputs, k: outputs, backward: true };
        assert_close(backward(shape, &gradient, &weights, &x), grads.get(&variable).unwrap());
        Ok(())
    }
}
