use super::Gather;
use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (count, width) = (trial.rows, trial.width);
    let (source, sources) = trial.normal((5, width), trial.precision, 0.0, 1.0)?;
    let (tokens, token_values) = trial.normal((2, width), Precision::F32, 0.0, 1.0)?;
    let (positions, position_values) = trial.normal((3, width), Precision::F32, 0.0, 1.0)?;
    let mut draw = |choices: &[u32]| (0..count).map(|_| choices[trial.rng.below(choices.len())]).collect::<Vec<_>>();
    let (rows, position_rows) = (draw(&[0, 1, 4, 5, 6, 7, u32::MAX]), draw(&[0, 2, 3, u32::MAX]));

    let table = [sources, token_values].concat();
    let at = |table: &[f64], row: u32, column: usize| table.get(row as usize * width + column).copied().unwrap_or(0.0);
    let expected: Vec<f64> = (0..count * width)
        .map(|i| at(&table, rows[i / width], i % width) + at(&position_values, position_rows[i / width], i % width))
        .collect();
    let got = trial.backend.gather(Gather {
        source: &source,
        rows: &trial.indices(&rows)?,
        tokens: Some(&tokens),
        positions: Some((&positions, &trial.indices(&position_rows)?)),
        output: trial.precision,
    })?;
    trial.expect("rows", &got, &expected)
}
