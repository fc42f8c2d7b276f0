use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (batch, tokens, half) = (trial.rows.min(2), 1 + trial.rows % 11, 1 + trial.width % 41);
    let (head, width) = (2 * half, 3 * 4 * 2 * half);
    let (qkv, values) = trial.normal((batch * tokens, width), trial.precision, 0.0, 1.0)?;
    let (turns, table) = trial.normal((tokens, head), Precision::F32, 0.0, 0.7)?;
    let turned = |index: usize| {
        let turn = &table[index / width % tokens * head..];
        let partner = if index % head < half { -values[index + half] } else { values[index - half] };
        match index % width * 3 / width {
            2 => values[index],
            _ => values[index] * turn[index % half] + partner * turn[half + index % half],
        }
    };
    let expected: Vec<f64> = (0..values.len()).map(turned).collect();
    trial.expect("turned heads", &trial.backend.rotate_heads(&qkv, &turns, trial.precision)?, &expected)
}
