use super::{Draw, Pick};
use crate::suite::Trial;
use crate::{Precision, Result};

/// Sets `draw`'s shares halfway between two tokens, where rounding cannot decide, and returns the token that it must give.
fn aim(draw: &mut Draw, row: &[f64], trial: &mut Trial) -> u32 {
    let mut ranked: Vec<usize> = (0..draw.tokens).collect();
    ranked.sort_by(|a, b| row[*b].total_cmp(&row[*a]));
    if draw.temperature == 0.0 {
        return ranked[0] as u32;
    }
    let top = row[ranked[0]];
    let temperature = f64::from(draw.temperature);
    let weight = |token: &usize| ((row[*token] - top) / temperature).exp();
    let halfway = |tokens: &[usize], place: usize| {
        let before: f64 = tokens[..place].iter().map(weight).sum();
        (before + weight(&tokens[place]) / 2.0) / tokens.iter().map(weight).sum::<f64>()
    };
    if draw.top_k > 0 {
        let lowest = row[ranked[draw.top_k - 1]];
        ranked.retain(|token| row[*token] >= lowest);
    }
    if draw.top_p < 1.0 {
        draw.top_p = halfway(&ranked, 7) as f32;
        ranked.truncate(8);
    }
    if draw.min_p > 0.0 {
        let gap = |place: &usize| row[ranked[place - 1]] - row[ranked[*place]];
        let kept = (3..7).max_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap_or(3);
        draw.min_p = (weight(&ranked[kept - 1]) * weight(&ranked[kept])).sqrt() as f32;
        ranked.truncate(kept);
    }
    let token = ranked[trial.rng.below(ranked.len().min(8))];
    if draw.top_p == 1.0 {
        ranked.sort_unstable();
    }
    draw.uniform = halfway(&ranked, ranked.iter().position(|other| *other == token).unwrap_or(0));
    token as u32
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let width = 37 * trial.width;
    let plain = Draw { temperature: 1.5, top_p: 1.0, tokens: width, ..Draw::default() };
    let mut draws = vec![Draw { temperature: 0.0, ..plain }];
    for filters in 0..8 {
        let has = |filter: usize| filters >> filter & 1 == 1;
        let top_p = if has(1) { 0.5 } else { 1.0 };
        draws.push(Draw { top_k: 20 * usize::from(has(0)), top_p, min_p: f32::from(u8::from(has(2))), ..plain });
    }
    let backend = trial.backend.clone();
    let (logits, exact) = trial.normal((draws.len() + 3, width), Precision::F32, 100.0, 3.0)?;
    let mut picks = vec![Pick::Nothing, Pick::Token(width as u32 - 1)];
    let mut expected = vec![None, Some(width as u32 - 1)];
    for (mut draw, row) in draws.into_iter().zip(exact.chunks(width).skip(2)) {
        let token = aim(&mut draw, row, trial);
        expected.push(backend.gpu().map(|_| token));
        picks.push(Pick::Draw(draw));
    }
    let picked = backend.read_picks(&backend.pick(&logits, &backend.shortlist(&logits)?, &picks)?)?;
    trial.require(picked.len() == picks.len(), "a row has no pick")?;
    for (index, (picked, row)) in picked.iter().zip(exact.chunks(width)).enumerate() {
        let log_sum = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        trial.require((picked.log_sum - log_sum).abs() <= 2e-5, "the normaliser is wrong")?;
        let choice = expected[index].map(|token| (token, row[token as usize] as f32));
        trial.require(picked.choice == choice, &format!("{:?} gave {picked:?}, not {choice:?}", picks[index]))?;
    }
    for taint in [f32::NAN, f32::INFINITY] {
        let values = (0..width).map(|token| if token == width / 2 { taint } else { 1.0 }).collect();
        let logits = backend.upload(values, (1, width), Precision::F32)?;
        let picked =
            backend.read_picks(&backend.pick(&logits, &backend.shortlist(&logits)?, &[Pick::Draw(plain)])?)?;
        trial.require(!picked[0].log_sum.is_finite(), "a non-finite logit went unnoticed")?;
    }
    Ok(())
}
