//! Regression metrics, summed in f64 one sample at a time so that batch boundaries leave no trace.

use serde::{Deserialize, Serialize};

/// How far a model's predictions are from their targets. Every sample and every output has the same weight.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RegressionMetrics {
    /// The mean squared error.
    pub mse: f64,
    /// The mean absolute error.
    pub mae: f64,
    /// The mean of each output's R², as scikit-learn's `r2_score`. `None` for a single sample.
    pub r2: Option<f64>,
    /// The mean of the custom loss, if one was given.
    pub loss: Option<f64>,
}

/// What the metrics are made from.
#[derive(Default, Serialize, Deserialize)]
pub struct Sums {
    samples: usize,
    outputs: Vec<OutputSums>,
    loss: Option<f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct OutputSums {
    squared_error: f64,
    absolute_error: f64,
    target_mean: f64,
    /// Squared distances from the mean, by Welford's update, which survives a large offset.
    target_spread: f64,
}

impl Sums {
    /// Adds samples of `width` outputs each.
    pub fn add(&mut self, predictions: &[f64], targets: &[f64], width: usize) {
        self.outputs.resize(width, OutputSums::default());
        for (predictions, targets) in predictions.chunks(width).zip(targets.chunks(width)) {
            self.samples += 1;
            for ((sums, prediction), target) in self.outputs.iter_mut().zip(predictions).zip(targets) {
                let (error, deviation) = (prediction - target, target - sums.target_mean);
                sums.squared_error += error * error;
                sums.absolute_error += error.abs();
                sums.target_mean += deviation / self.samples as f64;
                sums.target_spread += deviation * (target - sums.target_mean);
            }
        }
    }

    pub(super) fn add_loss(&mut self, mean: f64, samples: usize) {
        *self.loss.get_or_insert(0.0) += mean * samples as f64;
    }

    /// Adds the samples of `other`, whose losses are left out.
    pub fn merge(&mut self, other: &Self) {
        if other.samples == 0 {
            return;
        }
        self.outputs.resize(other.outputs.len(), OutputSums::default());
        let share = other.samples as f64 / (self.samples + other.samples) as f64;
        for (sums, other) in self.outputs.iter_mut().zip(&other.outputs) {
            let gap = other.target_mean - sums.target_mean;
            sums.squared_error += other.squared_error;
            sums.absolute_error += other.absolute_error;
            sums.target_mean += gap * share;
            sums.target_spread += other.target_spread + gap * gap * self.samples as f64 * share;
        }
        self.samples += other.samples;
    }

    /// `None` if no sample was added.
    pub fn finish(&self) -> Option<RegressionMetrics> {
        let samples = self.samples as f64;
        let mean = |of: fn(&OutputSums) -> f64| self.outputs.iter().map(of).sum::<f64>() / self.outputs.len() as f64;
        (self.samples > 0).then(|| RegressionMetrics {
            mse: mean(|sums| sums.squared_error) / samples,
            mae: mean(|sums| sums.absolute_error) / samples,
            r2: (self.samples > 1).then(|| mean(OutputSums::r2)),
            loss: self.loss.map(|sum| sum / samples),
        })
    }
}

impl OutputSums {
    /// A constant target scores 1 if it is predicted exactly and 0 otherwise.
    fn r2(&self) -> f64 {
        if self.target_spread > 0.0 {
            1.0 - self.squared_error / self.target_spread
        } else {
            f64::from(self.squared_error == 0.0)
        }
    }
}
