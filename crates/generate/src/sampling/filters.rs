//! The passes over a whole vocabulary, written so that the compiler vectorises them on any processor.

const LANES: usize = 16;

/// A token and its probability relative to the likeliest token's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub token: u32,
    pub weight: f32,
}

pub(super) fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// In independent lanes, which need no reordering of float operations to run side by side.
fn max(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    let mut lanes = [f32::NEG_INFINITY; LANES];
    let (chunks, rest) = values.as_chunks::<LANES>();
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, &value)| *lane = larger(*lane, value));
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

/// The first token with the highest score, if that is finite.
pub(super) fn likeliest(scores: &[f32]) -> Option<Candidate> {
    let max = max(scores);
    let token = scores.iter().position(|&score| score == max).filter(|_| max.is_finite())?;
    Some(Candidate { token: token as u32, weight: 1.0 })
}

/// The tokens whose scores are among the `k` highest, or all if `k` is 0, in the order of their ids.
pub(super) fn top_k(scores: &[f32], k: usize, temperature: f32) -> Vec<Candidate> {
    let floor = if k == 0 || k >= scores.len() { f32::MIN } else { kth_highest(scores, k) };
    let max = max(scores);
    let kept = scores.iter().zip(0..).filter(|&(&score, _)| score >= floor);
    let weighted = kept.map(|(&score, token)| Candidate { token, weight: ((score - max) / temperature).exp() });
    weighted.filter(|candidate| candidate.weight > 0.0).collect()
}

/// Keeps at most `2k` scores at a time, so that nearly every score fails one comparison and is done with.
pub(super) fn kth_highest(scores: &[f32], k: usize) -> f32 {
    let (mut best, mut floor) = (Vec::new(), f32::MIN);
    let prune = |best: &mut Vec<f32>| {
        best.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a));
        best.truncate(k);
        best[k - 1]
    };
    for &score in scores {
        if score > floor {
            best.push(score);
            if best.len() == 2 * k {
                floor = prune(&mut best);
            }
        }
    }
    if best.len() < k { floor } else { prune(&mut best) }
}

/// Keeps the fewest likeliest candidates that have `share` of the weight, and always one.
pub(super) fn top_p(candidates: &mut Vec<Candidate>, share: f32) {
    if share == 1.0 {
        return;
    }
    let (total, share) = (total(candidates), f64::from(share));
    // All the candidates below this weigh less together than what is to be dropped.
    let negligible = ((1.0 - share) * total / candidates.len() as f64).min(1.0);
    candidates.retain(|candidate| f64::from(candidate.weight) >= negligible);
    candidates.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let mut sum = 0.0;
    let last = candidates.iter().position(|candidate| {
        sum += f64::from(candidate.weight);
        sum >= share * total
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}
