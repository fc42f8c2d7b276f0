//! A seeded generator that gives the same numbers on every platform and device.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function. `common.cuh` has its twin.
#[inline(always)]
pub(crate) fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Draw number `index` of the stream `seed`, without the draws before it.
#[inline(always)]
pub(crate) fn draw(seed: u64, index: u64) -> u64 {
    mix(seed.wrapping_add(GOLDEN_GAMMA.wrapping_mul(index.wrapping_add(1))))
}

/// A standard normal value from one draw, by Box and Muller's method.
#[inline(always)]
pub(crate) fn normal_from(bits: u64) -> f32 {
    let unit = 1.0 / (1u32 << 24) as f32;
    let (radius, angle) = (((bits >> 40) + 1) as f32 * unit, (bits & 0xff_ffff) as f32 * unit);
    (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * angle).cos()
}

/// A SplitMix64 stream.
///
/// Streams are derived from a seed and labels, as in `Rng::new(seed).named("mask").fork(sample)`. A draw then depends
/// on what it is for and not on what was drawn before it, so batching, threads and resuming cannot change it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rng {
    seed: u64,
    drawn: u64,
}

impl Rng {
    /// The stream of `seed`.
    pub fn new(seed: u64) -> Self {
        Self { seed: mix(seed), drawn: 0 }
    }

    /// An independent stream for item `index`, whatever has been drawn from this one.
    #[must_use]
    pub fn fork(&self, index: u64) -> Self {
        Self::new(draw(!self.seed, index))
    }

    /// An independent stream for the purpose `name`.
    #[must_use]
    pub fn named(&self, name: &str) -> Self {
        name.bytes().fold(self.fork(u64::MAX), |stream, byte| stream.fork(byte.into()))
    }

    /// 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.drawn += 1;
        draw(self.seed, self.drawn - 1)
    }

    /// A uniform value in `[0, 1)`.
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A standard normal value.
    pub fn normal(&mut self) -> f32 {
        normal_from(self.bits())
    }

    /// A uniform integer in `0..bound`, or 0 if `bound` is 0.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Puts `items` in a uniformly random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seed_zero_gives_the_published_splitmix64_sequence() {
        let mut rng = Rng::new(0);
        assert_eq!([rng.bits(), rng.bits()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn forks_ignore_earlier_draws_and_differ_from_each_other() {
        let (fresh, mut used) = (Rng::new(7), Rng::new(7));
        used.bits();
        assert_eq!(fresh.fork(3), used.fork(3));
        assert_ne!(fresh.fork(3), fresh.fork(4));
        assert_ne!(fresh.named("ab"), fresh.named("ba"));
    }

    #[test]
    fn normal_values_have_zero_mean_and_unit_variance() {
        let mut rng = Rng::new(1);
        let values: Vec<f64> = (0..100_000).map(|_| rng.normal().into()).collect();
        let mean = values.iter().sum::<f64>() / 1e5;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / 1e5;
        assert!(mean.abs() < 0.01 && (variance - 1.0).abs() < 0.02, "mean {mean}, variance {variance}");
    }
}
