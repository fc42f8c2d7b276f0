//! The `[optimizer]` table, and the learning rate that it gives each update.

use std::f64::consts::PI;

use sconce_runtime::Result;
use serde::{Deserialize, Serialize};

use super::{Span, Timeline, require};

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// Along half a cosine.
    Cosine,
    /// Along a line.
    Linear,
}

/// The `[optimizer]` and `[discriminator.optimizer]` tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// The peak learning rate.
    pub lr: f64,
    /// Where it falls to.
    pub final_lr: f64,
    /// How it falls.
    pub schedule: Schedule,
    /// The time before it starts to fall.
    pub warmup: Span,
    /// Whether it rises along a line in that time. Otherwise it is at its peak from the start.
    pub warmup_from_zero: bool,
    /// When it arrives at `final_lr`. The default is the end of the run.
    pub decay_end: Option<Span>,
    /// The decay of the two moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Whether biases and norms are decayed too.
    pub decay_all: bool,
    /// The largest gradient norm. 0 does not clip.
    pub clip: f64,
    /// The decay of a moving average of the weights, which is then what is validated and exported. 0 keeps none.
    pub ema: f64,
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        Self {
            lr: 2e-4,
            final_lr: 0.0,
            schedule: Schedule::Cosine,
            warmup: Span::Share(0.05),
            warmup_from_zero: true,
            decay_end: None,
            betas: [0.9, 0.95],
            epsilon: 1e-8,
            weight_decay: 0.0,
            decay_all: false,
            clip: 0.0,
            ema: 0.0,
        }
    }
}

#[doc(hidden)]
impl OptimizerConfig {
    /// Fails on a value that is out of range, and names it as a key of `table`.
    pub fn validate(&self, table: &str) -> Result<()> {
        let Self { lr, final_lr, betas, epsilon, weight_decay, clip, ema, .. } = *self;
        for (key, value) in [("lr", lr), ("final_lr", final_lr), ("weight_decay", weight_decay), ("clip", clip)] {
            super::require_amount(&format!("{table}.{key}"), value)?;
        }
        for (key, value) in [("betas", betas[0]), ("betas", betas[1]), ("ema", ema)] {
            require(&format!("{table}.{key}"), value, (0.0..1.0).contains(&value), "at least 0 and below 1")?;
        }
        super::require_span(&format!("{table}.warmup"), Some(self.warmup))?;
        super::require_span(&format!("{table}.decay_end"), self.decay_end)?;
        require(&format!("{table}.epsilon"), epsilon, (1e-30..1e30).contains(&epsilon), "above 0")
    }

    /// A sentence for a key of `table` that a run of so many `updates` leaves without effect.
    pub fn idle_settings(&self, table: &str, updates: u64, timeline: &Timeline) -> Option<String> {
        let warmup = timeline.steps_in(self.warmup);
        if warmup > updates {
            let outcome = if self.warmup_from_zero { "never reaches its peak" } else { "never falls" };
            Some(format!("`{table}.warmup` is {warmup} updates and the run has {updates}, so the rate {outcome}"))
        } else if self.final_lr != self.lr && self.decay_end.is_some_and(|end| timeline.steps_in(end) <= warmup) {
            Some(format!(
                "`{table}.decay_end` is not after the warm-up, so the rate drops to `{table}.final_lr` at once"
            ))
        } else {
            None
        }
    }

    /// The rate of `update`, counted from 1.
    pub fn rate(&self, update: u64, timeline: &Timeline) -> f64 {
        let warmup = timeline.steps_in(self.warmup);
        if update <= warmup {
            return if self.warmup_from_zero { self.lr * update as f64 / warmup as f64 } else { self.lr };
        }
        let end = self.decay_end.map_or(timeline.steps, |span| timeline.steps_in(span));
        let progress = if update > end { 1.0 } else { (update - 1 - warmup) as f64 / (end - warmup) as f64 };
        match self.schedule {
            Schedule::Cosine => self.final_lr + (self.lr - self.final_lr) * 0.5 * (1.0 + (PI * progress).cos()),
            Schedule::Linear => self.final_lr + (self.lr - self.final_lr) * (1.0 - progress),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_warms_up_peaks_and_falls_without_wasting_a_step() {
        let run = |steps| Timeline { steps, samples: 4, batch: 1 };
        let config = OptimizerConfig { lr: 1.0, final_lr: 0.2, warmup: Span::Share(0.2), ..OptimizerConfig::default() };
        assert_eq!([1, 2, 3].map(|step| config.rate(step, &run(10))), [0.5, 1.0, 1.0]);
        assert!((config.rate(7, &run(10)) - 0.6).abs() < 1e-12);
        assert!(config.rate(10, &run(10)) > 0.2);
        assert_eq!(config.rate(1, &run(1)), 1.0);

        let config = OptimizerConfig { warmup: Span::Epochs(1.0), decay_end: Some(Span::Steps(2)), ..config };
        assert_eq!([1, 4, 5].map(|step| config.rate(step, &run(10))), [0.25, 1.0, 0.2]);
    }
}
