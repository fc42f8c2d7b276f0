use candle_core::Tensor;
use rayon::prelude::*;

use super::{Projection, ProjectionShape, UNIT};
use crate::ops::decoder::RmsNorm;
use crate::ops::decoder::reference::{EPS, rms_norm};
use crate::ops::gemm::{Gemm, GemmProbe, GemmShape, Pattern};
use crate::ops::matrix::reference::{PERIOD, random};
use crate::ops::matrix::{Format, Matrix};
use crate::suite::{Size, Trial};
use crate::{Backend, Precision, Result};

/// A GPU joins copies of so many rows into one matrix. Fresh memory for all of it would cost a host more than the probe.
const BAND_ROWS: usize = 32 * PERIOD;

impl ProjectionShape {
    /// The error that its arithmetic may add to an output, relative to a typical one.
    pub(crate) fn slack(&self, on_gpu: bool) -> f64 {
        let rounding = self.operand_error(on_gpu) + if self.norm { self.precision.roundoff() } else { 0.0 };
        // A gate multiplies one product's error by the other product.
        (4.0 * rounding + self.k as f64 * 2e-8) * if self.gated { 4.0 } else { 1.0 }
    }
}

fn compare(trial: &mut Trial, shape: ProjectionShape, tamper: &dyn Fn(&Tensor) -> Result<()>) -> Result<()> {
    let ProjectionShape { tokens, n, k, format, precision, .. } = shape;
    let backend = trial.backend.clone();
    let (x, mut inputs) = trial.normal((tokens, k), if shape.norm { Precision::F32 } else { precision }, 0.0, 1.5)?;
    let (gain, gains) = trial.normal(k, Precision::F32, 1.0, 0.2)?;
    let (residual, added) = trial.normal((tokens, n), Precision::F32, 0.0, 1.0)?;
    if shape.norm {
        inputs = inputs.chunks(k).flat_map(|row| rms_norm(row, &gains)).collect();
    }
    let mut layer = || {
        let band = if backend.gpu().is_some() { BAND_ROWS } else { n.max(1) };
        let (host, values) = random(format, [n.min(band), k], 1.0 / (k as f32).sqrt(), &mut trial.rng)?;
        let bands = (0..n.max(1)).step_by(band).map(|first| host.rows(0..n - first)).collect();
        let dot = |x: &[f64], row: &[f64]| x.iter().zip(row).map(|(x, weight)| x * weight).sum::<f64>();
        let repeated = |x| values.chunks(k).map(|row| dot(x, row)).collect::<Vec<_>>().into_iter().cycle().take(n);
        Ok::<_, crate::Error>((backend.place(bands)?.remove(0), inputs.chunks(k).flat_map(repeated).collect()))
    };
    let ((weights, products), up): ((_, Vec<f64>), _) = (layer()?, shape.gated.then(layer).transpose()?);
    let expected: Vec<f64> = (0..tokens * n)
        .map(|i| {
            let value = up.as_ref().map_or(products[i], |(_, ups)| products[i] / (1.0 + (-products[i]).exp()) * ups[i]);
            value + if shape.residual { added[i] } else { 0.0 }
        })
        .collect();

    // The result is some columns of a wider matrix, whose rows are aligned only if its own would be.
    let [left, right] = if n.is_multiple_of(4) { [4, 4] } else { [2, 1] };
    let wider = backend.output((tokens, left + n + right), shape.output)?;
    let kept = backend.output((shape.matrices(), tokens, n), Precision::F32)?;
    let projection = Projection {
        x: &x,
        norm: shape.norm.then_some(RmsNorm { gain: &gain, eps: EPS }),
        weights: &weights,
        up: up.as_ref().map(|(up, _)| up),
        residual: shape.residual.then_some(&residual),
        y: &wider.narrow(1, left, n)?,
        products: (!backend.is_large_batch(&shape)).then_some(&kept),
        precision,
        tf32: shape.tf32,
    };
    backend.project(projection)?;
    tamper(projection.y)?;
    let slack = shape.slack(backend.gpu().is_some());
    trial.expect_within(&shape.to_string(), &backend.to_host(&wider)?.narrow(1, left, n)?, &expected, slack)?;

    trial.expect_checksum("projection", projection.y, |flag| backend.checksum_projection(projection, flag, 0))
}

/// A large batch is a plain product. Its probe is made and judged on the device, as a library's is.
fn probe_as_a_product(
    backend: &Backend,
    shape: ProjectionShape,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
    let ProjectionShape { tokens, n, k, precision, output, residual, .. } = shape;
    let product = GemmShape {
        transposed: [false, true],
        output,
        accumulate: residual,
        ..GemmShape::plain(tokens, n, k, precision)
    };
    let mut worst = 0.0;
    for pattern in Pattern::ALL {
        let probe = GemmProbe::unscaled(backend, &product, pattern)?;
        let Gemm { a, b, c, .. } = probe.gemm();
        let (x, weights, y) = (&a.flatten_to(2)?, &Matrix::of_tensor(b.t()?.flatten_to(2)?)?, &c.flatten_to(2)?);
        // The kernel reads weights without waiting for the kernels before it.
        backend.synchronize()?;
        let residual = residual.then_some(y);
        backend.project(Projection {
            x,
            norm: None,
            weights,
            up: None,
            residual,
            y,
            products: None,
            precision,
            tf32: false,
        })?;
        tamper(y)?;
        worst = probe.verdict(backend)?.max(worst);
    }
    Ok(worst)
}

/// Each number of tiles in Hopper's kernel for batches: in pairs of blocks, in single ones, and in several waves.
fn check_batches(trial: &mut Trial, like: ProjectionShape) -> Result<()> {
    let shapes = [
        (1, 30_005, 64, false, true),
        (32, 3000, 320, false, true),
        (27, 500, 1088, true, false),
        (33, 2004, 2112, true, false),
        (100, 6000, 1088, false, false),
        (150, 24_004, 128, false, false),
        (192, 301, 832, true, false),
        (129, 1500, 1600, true, false),
        (64, 19_456, 320, false, false),
    ];
    for (tokens, n, k, residual, gated) in shapes {
        let output = if residual { Precision::F32 } else { like.precision };
        let shape = ProjectionShape { tokens, n, k, output, norm: false, gated, residual, ..like };
        // A GPU with fewer multiprocessors leaves the tallest to the library.
        if trial.backend.projects(&shape) {
            compare(trial, shape, &|_| Ok(()))?;
        }
    }
    Ok(())
}

/// Checks the direct kernels at `shape` against f64, after `tamper` has had the result. Returns the worst error as a
/// share of its tolerance, or an error if that is not at most 1.
pub fn probe_projection(
    backend: &Backend,
    shape: ProjectionShape,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
    if backend.is_large_batch(&shape) {
        return probe_as_a_product(backend, shape, tamper);
    }
    let mut trial = Trial::new(backend, shape.precision, Size::RAGGED, 0);
    compare(&mut trial, shape, tamper).map(|()| trial.worst)
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (&Trial { ref backend, precision, rows, width, .. }, seed) = (&*trial, trial.rng.clone().bits());
    // The largest size has more tiles than a GPU has blocks, and several steps for each warp.
    let (n, k) = if rows > 1000 { (if backend.gpu().is_some() { 3 * rows } else { 70 }, 2304) } else { (rows, width) };
    let cases = [(1, true, true), (1, false, false), (3, true, false), (7, false, true), (27, false, false)];
    // A CPU has tiles for each number of sixteens, and a GPU takes more than 64 tokens in several.
    let many = [40, 70, 90].map(|tokens| (tokens, false, tokens == 70 && backend.gpu().is_some()));
    let many = if backend.gpu().is_some() { &many[1..2] } else { &many };
    let cases = [&cases[..], if rows == Size::RAGGED.rows { many } else { &[] }].concat();
    let check = |format: Format| {
        // Tensor cores need whole units, and the odd size keeps to the kernel that does not.
        let unit = if format.precision().is_none() && rows == Size::RAGGED.rows { UNIT } else { 1 };
        let k = k.next_multiple_of(format.unit()[0].max(unit));
        let mut trial = Trial::new(backend, precision, Size::RAGGED, seed);
        let has_tf32 = backend.gpu().is_some() && precision == Precision::F32 && format != precision.into();
        let modes = if has_tf32 { &[false, true][..] } else { &[false] };
        for (&tf32, (tokens, norm, gated)) in modes.iter().flat_map(|tf32| cases.iter().map(move |case| (tf32, *case)))
        {
            let (residual, output) = if norm || gated { (false, precision) } else { (true, Precision::F32) };
            let shape = ProjectionShape { tokens, n, k, format, precision, tf32, output, norm, gated, residual };
            let shape = ProjectionShape { norm: norm && backend.projects(&shape), ..shape };
            if n > 0
                && backend.projects(&shape)
                && (tokens < 27 || n < 1000 || backend.gpu().is_some_and(|gpu| shape.suits_tiles(gpu)))
            {
                compare(&mut trial, shape, &|_| Ok(()))?;
            }
            if rows > 1000 && tokens == 27 && backend.gpu().is_some_and(|gpu| shape.suits_batches(gpu)) {
                check_batches(&mut trial, shape)?;
            }
        }
        Ok(trial.worst)
    };
    // In parallel, because each format is compiled on its own.
    trial.worst = Format::ALL.into_par_iter().map(check).collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max);
    Ok(())
}
