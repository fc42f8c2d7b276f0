//! Multinomial logistic regression on standardised features, with scikit-learn's objective.
//!
//! The features stay on the device, where both products and the softmax of each iteration run.

use candle_core::Tensor;
use nalgebra::DVector;
use sconce_runtime::ops::{Gather, Mask, Sink, Site};
use sconce_runtime::{Precision, Result, Runtime};

use super::lbfgs::{MAX_ITERATIONS, minimise};
use super::{Examples, best};

/// The most values in one product's features, or in its logits.
const CHUNK_VALUES: usize = 1 << 25;

/// Some examples on the device.
struct Chunk {
    features: Tensor,
    /// Where each row's own class is, among all logits.
    own_class: Tensor,
}

struct Classifier<'a> {
    site: &'a Site,
    /// `[classes, width]`.
    weight: Tensor,
    bias: Tensor,
}

impl<'a> Classifier<'a> {
    /// `parameters` has the weights, and then the biases.
    fn new(site: &'a Site, parameters: &DVector<f64>, classes: usize) -> Result<Self> {
        let mut weight: Vec<f32> = parameters.iter().map(|value| *value as f32).collect();
        let bias = weight.split_off(weight.len() - classes);
        let shape = (classes, weight.len() / classes);
        Ok(Self {
            site,
            weight: site.upload(weight, shape, Precision::F32)?,
            bias: site.upload(bias, classes, Precision::F32)?,
        })
    }

    /// Each class's probability for each row, and the sum of the rows' cross-entropies.
    fn predict(&self, chunk: &Chunk) -> Result<(Tensor, f64)> {
        let site = self.site;
        let logits = site.linear(&chunk.features, &self.weight, Some(&self.bias), Precision::F32)?;
        let probabilities = site.masked_softmax(&logits, logits.dim(1)?, &Mask::default(), Precision::F32)?;
        let source = &probabilities.reshape(((), 1))?;
        let own = site.gather(Gather {
            source,
            rows: &chunk.own_class,
            tokens: None,
            positions: None,
            output: Precision::F32,
        })?;
        let loss = site.download(&own)?.into_iter().map(|own| -f64::from(own.max(f32::MIN_POSITIVE)).ln()).sum();
        Ok((probabilities, loss))
    }

    /// The sum of the cross-entropies, and its gradient but for the labels' part, which is constant.
    fn loss(&self, chunks: &[Chunk]) -> Result<(f64, DVector<f64>)> {
        let site = self.site;
        let (mut loss, mut gradient) = (0.0, DVector::zeros(self.weight.elem_count() + self.bias.elem_count()));
        let sink = Sink { tensor: site.zeros(self.weight.shape(), Precision::F32)?, accumulate: false };
        for chunk in chunks {
            let (probabilities, chunk_loss) = self.predict(chunk)?;
            site.linear_weight_gradient(&probabilities, &chunk.features, &sink)?;
            site.runtime().require_finite("the probe's gradient", &sink.tensor)?;
            let parts = site.download(&sink.tensor)?.into_iter().chain(site.download(&site.sum_rows(&probabilities)?)?);
            gradient.iter_mut().zip(parts).for_each(|(sum, part)| *sum += f64::from(part));
            loss += chunk_loss;
        }
        Ok((loss, gradient))
    }
}

/// Each feature's mean and deviation. One that does not vary keeps its scale.
fn statistics(examples: &Examples) -> Vec<(f64, f64)> {
    let (width, count) = (examples.width(), examples.labels.len() as f64);
    let mean_of = |term: &dyn Fn(usize, f64) -> f64| {
        let mut sums = vec![0.0; width];
        for row in examples.features.chunks(width) {
            (0..width).for_each(|column| sums[column] += term(column, row[column].into()));
        }
        sums.into_iter().map(|sum| sum / count).collect::<Vec<_>>()
    };
    let means = mean_of(&|_, value| value);
    let variances = mean_of(&|column, value| (value - means[column]).powi(2));
    let deviation = |variance: f64| if variance > 1e-20 { variance.sqrt() } else { 1.0 };
    means.iter().copied().zip(variances.into_iter().map(deviation)).collect()
}

fn standardise<'a>(values: &'a [f32], statistics: &'a [(f64, f64)]) -> impl Iterator<Item = f32> + 'a {
    values
        .iter()
        .zip(statistics.iter().cycle())
        .map(|(value, (mean, deviation))| ((f64::from(*value) - mean) / deviation) as f32)
}

fn upload(site: &Site, examples: &Examples, statistics: &[(f64, f64)], classes: usize) -> Result<Vec<Chunk>> {
    let width = examples.width();
    let rows = (CHUNK_VALUES / width.max(classes)).max(1);
    let chunk = |(features, labels): (&[f32], &[usize])| {
        let own_class = labels.iter().enumerate().map(|(row, label)| (row * classes + label) as u32);
        Ok(Chunk {
            features: site.upload(
                standardise(features, statistics).collect(),
                (labels.len(), width),
                Precision::F32,
            )?,
            own_class: Tensor::from_iter(own_class, site.runtime().device())?,
        })
    };
    examples.features.chunks(rows * width).zip(examples.labels.chunks(rows)).map(chunk).collect()
}

/// The labels' part of the gradient: each class's sum of features, and then its count.
fn class_sums(examples: &Examples, statistics: &[(f64, f64)], classes: usize) -> DVector<f64> {
    let width = examples.width();
    let mut sums = vec![0.0; classes * (width + 1)];
    for (row, label) in examples.features.chunks(width).zip(&examples.labels) {
        let own = &mut sums[label * width..];
        own.iter_mut().zip(standardise(row, statistics)).for_each(|(sum, value)| *sum += f64::from(value));
        sums[classes * width + label] += 1.0;
    }
    sums.into()
}

/// Fits `train`, and returns the likeliest class of each of `val` and their mean cross-entropy.
pub(super) fn classify(
    runtime: &Runtime,
    train: &Examples,
    val: &Examples,
    classes: usize,
    l2: f64,
) -> Result<(Vec<usize>, f64)> {
    let (site, statistics) = (&runtime.site("probe.linear").pinned(), &statistics(train));
    let (chunks, class_sums) = (upload(site, train, statistics, classes)?, class_sums(train, statistics, classes));
    let count = train.labels.len() as f64;
    let (parameters, has_converged) = minimise(class_sums.len(), |parameters| {
        let classifier = Classifier::new(site, parameters, classes)?;
        let (loss, gradient) = runtime.guard().run(|| classifier.loss(&chunks))?;
        // The biases are not penalised.
        let mut weights = parameters.clone();
        weights.rows_mut(parameters.len() - classes, classes).fill(0.0);
        Ok(((loss + 0.5 * l2 * weights.norm_squared()) / count, (gradient - &class_sums + l2 * weights) / count))
    })?;
    if !has_converged {
        runtime.notify(format!("the linear classifier was still improving after {MAX_ITERATIONS} iterations"));
    }
    let classifier = Classifier::new(site, &parameters, classes)?;
    let (mut guesses, mut loss) = (Vec::new(), 0.0);
    for chunk in upload(site, val, statistics, classes)? {
        let (probabilities, chunk_loss) = runtime.guard().run(|| classifier.predict(&chunk))?;
        let probabilities: Vec<f64> = site.download(&probabilities)?.into_iter().map(f64::from).collect();
        guesses.extend(probabilities.chunks(classes).map(best));
        loss += chunk_loss;
    }
    Ok((guesses, loss / val.labels.len() as f64))
}
