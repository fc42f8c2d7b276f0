//! Scalar functions and reductions written so that the compiler can vectorise them.

const LANES: usize = 16;

/// `e^x` to about one unit in the last place. Gives 0 below -87 and keeps NaN.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + SHIFT;
    let power = shifted - SHIFT;
    let rest = clamped - power * LN_2_HIGH - power * LN_2_LOW;
    let taylor = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = taylor.iter().fold(1.0 / 5040.0, |sum, coefficient| sum * rest + coefficient);
    let result = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { result }
}

/// Keeps NaN, which `max` would hide from the guard. `common.cuh` has its twin.
#[inline(always)]
pub(crate) fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

/// Folds `term(a, b)` over two slices of one length, in independent lanes.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    let rest = a_rest.iter().zip(b_rest).fold(start, |total, (a, b)| join(total, term(*a, *b)));
    // Left visible, the last fold makes the compiler vectorise the loop above two lanes at a time.
    std::hint::black_box(lanes).into_iter().fold(rest, join)
}

#[inline(always)]
pub(crate) fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, values, 0.0, |value, _| term(value), |a, b| a + b)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

/// The largest `term`, passing over NaN.
#[inline(always)]
pub(crate) fn max_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| term(value), |a, b| if b > a { b } else { a })
}

/// `totals += values`.
#[inline(always)]
pub(crate) fn add_to(totals: &mut [f32], values: &[f32]) {
    totals.iter_mut().zip(values).for_each(|(total, value)| *total += value);
}

/// Turns `scores` into probabilities and returns the log of the sum of their exponentials.
#[inline(always)]
pub(crate) fn softmax(scores: &mut [f32]) -> f32 {
    let max = max_of(scores, |score| score);
    for score in scores.iter_mut() {
        *score = exp(*score - max);
    }
    let total = sum_of(scores, |weight| weight);
    let inverse = 1.0 / total;
    scores.iter_mut().for_each(|weight| *weight *= inverse);
    max + total.ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range_and_keeps_nan() {
        for step in -8_699..8_799 {
            let x = step as f32 / 100.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error <= 2e-7, "exp({x}) is off by {error}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
