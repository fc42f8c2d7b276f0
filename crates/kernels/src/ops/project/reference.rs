use candle_core::Tensor;
use rayon::prelude::*;

use super::tensor_cores::rows_for_lone_blocks;
use super::{Projection, ProjectionShape, UNIT};
use crate::ops::decoder::RmsNorm;
use crate::ops::decoder::reference::{EPS, rms_norm};
use crate::ops::matrix::Format;
use crate::ops::matrix::reference::{PERIOD, random};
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

    let wider = backend.output((tokens, n + 3), shape.output)?;
    let kept = backend.output((1 + usize::from(shape.gated), tokens, n), Precision::F32)?;
    let projection = Projection {
        x: &x,
        norm: shape.norm.then_some(RmsNorm { gain: &gain, eps: EPS }),
        weights: &weights,
        up: up.as_ref().map(|(up, _)| up),
        residual: shape.residual.then_some(&residual),
        y: &wider.narrow(1, 2, n)?,
        products: Some(&kept),
        precision,
        tf32: shape.tf32,
    };
    backend.project(projection)?;
    tamper(projection.y)?;
    let slack = shape.slack(backend.gpu().is_some());
    trial.expect_within(&shape.to_string(), &backend.to_host(&wider)?.narrow(1, 2, n)?, &expected, slack)?;

    trial.expect_checksum("projection", projection.y, |flag| backend.checksum_projection(projection, flag, 0))
}

/// Checks the direct kernels at `shape` against f64, after `tamper` has had the result. Returns the worst error as a
/// share of its tolerance, or an error if that is not at most 1.
pub fn probe_projection(
    backend: &Backend,
    shape: ProjectionShape,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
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
            // A model's tallest matrices get clusters of one block, which are compiled apart.
            if let Some(gpu) = backend.gpu().filter(|gpu| rows > 1000 && shape.suits_clusters(gpu)) {
                let tall = ProjectionShape { n: rows_for_lone_blocks(gpu) + 5, k: 320, ..shape };
                compare(&mut trial, tall, &|_| Ok(()))?;
            }
        }
        Ok(trial.worst)
    };
    // In parallel, because each format is compiled on its own.
    trial.worst = Format::ALL.into_par_iter().map(check).collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max);
    Ok(())
}
