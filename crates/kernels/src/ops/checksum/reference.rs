use candle_core::Tensor;

use super::SEGMENT;
use crate::flag::FaultFlag;
use crate::ops::gemm::Gemm;
use crate::ops::matrix::reference::random;
use crate::ops::project::Projection;
use crate::suite::Trial;
use crate::{Precision, Result};

/// `rows columnsᵀ` in f64, for rows of `k` values.
fn product(rows: &[f64], columns: &[f64], k: usize) -> Vec<f64> {
    let dot = |row: &[f64], column: &[f64]| row.iter().zip(column).map(|(a, b)| a * b).sum();
    rows.chunks(k).flat_map(|row| columns.chunks(k).map(move |column| dot(row, column))).collect()
}

fn upload(trial: &Trial, values: &[f64], shape: (usize, usize), precision: Precision) -> Result<Tensor> {
    trial.backend.upload(values.iter().map(|value| *value as f32).collect(), shape, precision)
}

/// Both checksums must accept the right answer, and reject it with one output changed. No product is computed.
pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    if trial.rows == 0 {
        return Ok(());
    }
    check_gemm(trial)?;
    let (n, k) = if trial.rows > 1000 { (SEGMENT + 70, 24) } else { (trial.rows, trial.width) };
    check_layer(trial, [3, n, k], false)?;
    // A GPU has another kernel for many tokens in aligned rows.
    let batch = [11, n.next_multiple_of(8), k.next_multiple_of(8)];
    check_layer(trial, batch, false)?;
    check_layer(trial, batch, true)
}

fn check_gemm(trial: &mut Trial) -> Result<()> {
    let backend = trial.backend.clone();
    let (m, n, k) = (trial.rows.min(40), trial.width.min(72), trial.width.min(264));
    let precision = trial.precision;
    let (a, rows) = trial.normal((m, k), precision, 0.0, 1.0)?;
    let (b, columns) = trial.normal((n, k), precision, 0.0, 1.0)?;
    let (bias, biases) = trial.normal(n, precision, 0.0, 1.0)?;
    let (before, earlier) = trial.normal((m, n), Precision::F32, 0.0, 1.0)?;
    let exact = product(&rows, &columns, k);

    let with_bias: Vec<f64> = exact.iter().zip(biases.iter().cycle()).map(|(value, bias)| value + bias).collect();
    let c = upload(trial, &with_bias, (m, n), precision)?;
    let b = b.t()?;
    let gemm = Gemm { bias: Some(&bias), ..Gemm::new(&a, &b, &c) };
    let addend = backend.checksum_addend(gemm)?;
    trial.expect_checksum("product", &c, |flag| backend.checksum_gemm(gemm, addend.as_ref(), 0.0, flag, 0))?;

    // The other layout of each operand.
    let a = backend.duplicate(&a.t()?)?.t()?;
    let b = backend.duplicate(&b)?;
    let gemm = Gemm { alpha: 0.5, accumulate: true, ..Gemm::new(&a, &b, &before) };
    let addend = backend.checksum_addend(gemm)?;
    let accumulated: Vec<f64> = exact.iter().zip(earlier).map(|(value, earlier)| 0.5 * value + earlier).collect();
    backend.copy(&upload(trial, &accumulated, (m, n), Precision::F32)?, &before)?;
    trial.expect_checksum("sum", &before, |flag| backend.checksum_gemm(gemm, addend.as_ref(), 0.0, flag, 0))
}

fn check_layer(trial: &mut Trial, [tokens, n, k]: [usize; 3], has_residual: bool) -> Result<()> {
    let backend = trial.backend.clone();
    let precision = trial.precision;
    let (x, inputs) = trial.normal((tokens, k), precision, 0.0, 1.0)?;
    let (weights, values) = random(precision.into(), [n, k], 0.1, &mut trial.rng)?;
    let weights = backend.place(vec![weights])?.remove(0);
    let rows: Vec<f64> = values.iter().copied().cycle().take(n * k).collect();
    let mut exact = product(&inputs, &rows, k);
    let (residual, added) = trial.normal((tokens, n), Precision::F32, 0.0, 1.0)?;
    if has_residual {
        exact.iter_mut().zip(added).for_each(|(value, added)| *value += added);
    }
    let y = upload(trial, &exact, (tokens, n), if has_residual { Precision::F32 } else { precision })?;
    let layer = Projection {
        x: &x,
        norm: None,
        weights: &weights,
        up: None,
        residual: has_residual.then_some(&residual),
        y: &y,
        products: None,
        precision,
        tf32: false,
    };
    trial.expect_checksum("layer", &y, |flag| backend.checksum_layer(layer, 0.0, flag, 0))
}

impl Trial {
    /// Requires `check` to pass the right `result`, and to raise its flag once one value of that is flipped.
    pub(crate) fn expect_checksum(
        &mut self,
        what: &str,
        result: &Tensor,
        check: impl Fn(&FaultFlag) -> Result<()>,
    ) -> Result<()> {
        let flag = FaultFlag::new(&self.backend)?;
        check(&flag)?;
        self.require(flag.read(&self.backend)?.is_none(), &format!("the checksum rejects a right {what}"))?;
        self.backend.flip(result, self.rng.bits())?;
        check(&flag)?;
        self.require(flag.read(&self.backend)?.is_some(), &format!("the checksum accepts a wrong {what}"))
    }
}
