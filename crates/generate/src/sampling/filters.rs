//! The passes over a whole vocabulary, written so that the compiler vectorises them on any processor.

use std::f32::consts::LOG2_E;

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

/// Folds `values` in independent lanes, which need no reordering of float operations to run side by side.
fn fold_lanes<T: Copy>(values: &[f32], start: T, step: impl Fn(T, f32) -> T) -> [T; LANES] {
    let mut lanes = [start; LANES];
    let mut fold = |chunk: &[f32]| lanes.iter_mut().zip(chunk).for_each(|(lane, &value)| *lane = step(*lane, value));
    let (chunks, rest) = values.as_chunks::<LANES>();
    chunks.iter().for_each(|chunk| fold(chunk));
    fold(rest);
    lanes
}

fn max(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    fold_lanes(values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

/// `e^x` for `x ≤ 0`, with no call or branch. It is never below `e^-80`, and NaN stays NaN.
#[inline]
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = if x < -80.0 { -80.0 } else { x };
    let rounded = x * LOG2_E + ROUNDER;
    let doublings = rounded - ROUNDER;
    let r = x - doublings * LN_2[0] - doublings * LN_2[1];
    let taylor =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    taylor * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

/// The two terms that log-softmax subtracts. The second is not finite if the logits have no softmax.
pub(super) fn max_and_log_sum(logits: &[f32]) -> (f32, f32) {
    let max = max(logits);
    // Short f32 sums, added up in f64.
    let lanes = logits.chunks(64 * LANES).flat_map(|block| fold_lanes(block, 0.0, |sum, logit| sum + exp(logit - max)));
    (max, lanes.map(f64::from).sum::<f64>().ln() as f32)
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
fn kth_highest(scores: &[f32], k: usize) -> f32 {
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
