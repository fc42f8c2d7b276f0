use crate::suite::Trial;
use crate::{Precision, Result};

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (rows, width) = (trial.rows.min(2), 37 * trial.width);
    let backend = trial.backend.clone();
    let lists_of = |logits| backend.read_shortlists(&backend.shortlist(&logits)?);
    // Logits this large overflow unless the maximum is taken off first.
    let (logits, exact) = trial.normal((rows, width), Precision::F32, 100.0, 4.0)?;
    let lists = lists_of(logits)?;
    trial.require(lists.len() == rows, "a row has no shortlist")?;
    for (mut list, row) in lists.into_iter().zip(exact.chunks(width)) {
        let log_sum = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        trial.require((list.log_sum - log_sum).abs() <= 2e-5, "the normaliser is wrong")?;
        list.entries.retain(|(_, logit)| *logit > list.floor);
        list.entries.sort_by_key(|(token, _)| *token);
        let above = (0..).zip(row.iter().map(|logit| *logit as f32)).filter(|(_, logit)| *logit > list.floor);
        trial.require(list.entries.len() >= 3 && above.eq(list.entries), "a likely token is missing or wrong")?;
    }
    for taint in [f32::NAN, f32::INFINITY] {
        let values = (0..width).map(|token| if token == width / 2 { taint } else { 1.0 }).collect();
        let lists = lists_of(backend.upload(values, (1, width), Precision::F32)?)?;
        trial.require(!lists[0].log_sum.is_finite(), "a non-finite logit went unnoticed")?;
    }
    Ok(())
}
