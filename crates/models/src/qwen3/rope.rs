//! The frequencies of rotary position embeddings, plain and stretched by YaRN.
//!
//! An angle is a position times a frequency, so a frequency's last bit shows at long positions. The arithmetic here
//! therefore rounds to f32 wherever transformers does.

use std::f64::consts::TAU;

use sconce_runtime::{Error, Result};

/// How positions rotate queries and keys.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub(super) theta: f64,
    pub(super) yarn: Option<Yarn>,
}

/// Static YaRN: slow pairs are slowed by `factor`, fast ones are kept, and those between are blended.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Yarn {
    pub factor: f64,
    pub original_positions: usize,
    pub attention_factor: f64,
    /// Pairs that turn more often than this within the original positions are kept.
    pub beta_fast: f64,
    /// Pairs that turn less often than this are slowed in full.
    pub beta_slow: f64,
    /// Whether the blend begins and ends on whole pairs.
    pub truncate: bool,
}

impl Yarn {
    pub fn new(factor: f64, original_positions: usize) -> Self {
        let attention_factor = Self::magnitude(factor, 1.0);
        Self { factor, original_positions, attention_factor, beta_fast: 32.0, beta_slow: 1.0, truncate: true }
    }

    pub fn magnitude(factor: f64, weight: f64) -> f64 {
        0.1 * weight * factor.ln() + 1.0
    }

    /// The share of its own frequency that `pair` keeps.
    fn kept_share(&self, pair: usize, head_dim: usize, theta: f64) -> f32 {
        let dim = head_dim as f64;
        let pair_turning =
            |turns: f64| dim * (self.original_positions as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (low, high) = (pair_turning(self.beta_fast), pair_turning(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        1.0 - ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0)
    }
}

impl Rope {
    /// The radians per position of each of a head's `head_dim / 2` pairs.
    pub(crate) fn inverse_frequencies(&self, head_dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / head_dim as f32;
            // Rounding an f64 power gives the same f32 with every maths library.
            let period = f64::from(self.theta as f32).powf(exponent.into()) as f32;
            let Some(yarn) = &self.yarn else { return period.recip() };
            let kept = yarn.kept_share(pair, head_dim, self.theta);
            (yarn.factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
        };
        (0..head_dim / 2).map(frequency).collect()
    }

    /// What both the cosines and the sines are multiplied by. It is 1 without YaRN.
    pub(crate) fn attention_factor(&self) -> f32 {
        self.yarn.as_ref().map_or(1.0, |yarn| yarn.attention_factor as f32)
    }

    /// The usable positions. Qwen's instructions for turning YaRN on leave the declared number as it was.
    pub(super) fn positions(&self, declared: usize) -> usize {
        self.yarn
            .as_ref()
            .map_or(declared, |yarn| declared.max((yarn.factor * yarn.original_positions as f64) as usize))
    }

    pub(super) fn validate(&self) -> Result<()> {
        let mut bounds = vec![("rope_theta", self.theta, "above 1", self.theta > 1.0)];
        if let Some(yarn) = &self.yarn {
            let original = yarn.original_positions as f64;
            bounds.extend([
                ("YaRN's factor", yarn.factor, "at least 1", yarn.factor >= 1.0),
                ("original_max_position_embeddings", original, "positive", original > 0.0),
                ("attention_factor", yarn.attention_factor, "positive", yarn.attention_factor > 0.0),
                ("beta_slow", yarn.beta_slow, "positive", yarn.beta_slow > 0.0),
                ("beta_fast", yarn.beta_fast, "at least beta_slow", yarn.beta_fast >= yarn.beta_slow),
            ]);
        }
        match bounds.into_iter().find(|&(_, value, _, holds)| !(holds && (value as f32).is_finite())) {
            Some((name, value, bound, _)) => {
                Err(Error::input(format!("{name} is {value}, and must be finite and {bound}")))
            }
            None => Ok(()),
        }
    }
}
