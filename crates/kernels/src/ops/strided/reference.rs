use super::Arithmetic;
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let backend = trial.backend.clone();
    // Wide enough, at the largest size, for several blocks of a GPU.
    let (rows, columns) = (trial.rows.min(9), 2 * trial.width);
    let (stored, values) = trial.normal((2, columns, rows), trial.precision, 8.0, 1.0)?;
    let (row, row_values) = trial.normal(columns, Precision::F32, 8.0, 1.0)?;
    let x = stored.t()?;
    let at =
        |index: usize| values[(index / columns / rows * columns + index % columns) * rows + index / columns % rows];
    let expected = |formula: fn(f64, f64) -> f64| -> Vec<f64> {
        (0..values.len()).map(|index| formula(at(index), row_values[index % columns])).collect()
    };
    for (arithmetic, expected) in [
        (Arithmetic::Add, expected(|a, b| a + b)),
        (Arithmetic::Subtract, expected(|a, b| a - b)),
        (Arithmetic::Multiply, expected(|a, b| a * b)),
        (Arithmetic::Divide, expected(|a, b| a / b)),
        (Arithmetic::Maximum, expected(f64::max)),
        (Arithmetic::SquareRoot, expected(|a, _| a.sqrt())),
    ] {
        trial.expect(&format!("{arithmetic:?}"), &backend.combine(&x, arithmetic, &row)?, &expected)?;
    }
    let swish: Vec<f64> = row_values.iter().map(|a| a / (1.0 + (0.25 * a).exp())).collect();
    trial.expect("Swish", &backend.combine_with_number(&row, Arithmetic::Swish, -0.25)?, &swish)?;
    if rows == 0 {
        return Ok(());
    }
    let both = backend.concatenate(&[backend.duplicate(&x)?, backend.contiguous(&x)?])?;
    trial.expect("two copies", &both, &expected(|a, _| a).repeat(2))?;
    let back = backend.output(stored.shape(), trial.precision)?;
    backend.copy_strided(&both.narrow(0, 2, 2)?, &back.t()?)?;
    trial.expect("a transposed copy", &back, &values)
}
