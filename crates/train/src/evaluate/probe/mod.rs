//! How well a model's frozen features tell classes apart: by their nearest neighbours, and by a linear classifier.

mod knn;
mod lbfgs;
mod logistic;

use sconce_models::vision::Pooling;
use sconce_runtime::{Error, Result};
use serde::Serialize;

use super::shard::Round;
use super::{Evaluator, none_readable};
use crate::config::DataConfig;
use crate::data::{Classes, Dataset, Skipped};
use crate::run::Images;

/// The labelled images of a probe.
#[derive(Debug)]
pub struct ProbeData {
    train: Dataset,
    val: Dataset,
    classes: Classes,
    notes: Vec<String>,
}

impl ProbeData {
    /// Finds the training and the validation images as a run would, and their classes.
    pub fn open(config: &DataConfig) -> Result<Self> {
        let Images { train, val, val_is_seen, notes } = Images::open(config, None)?;
        if val_is_seen {
            return Err(Error::input("a probe is scored on held-out images, and the data has no validation split")
                .advise("Name them with `--val`, or set some aside with `--holdout`"));
        }
        let classes = Classes::of(&[&train, &val])?.ok_or_else(|| {
            Error::input("not every image has a class")
                .advise("Put them in a folder for each class, or give them whole-number labels: a `label` column, or `.cls` members")
        })?;
        Ok(Self { train, val, classes, notes })
    }

    /// The training and validation images together.
    pub fn images(&self) -> usize {
        self.classes.labels.len()
    }

    /// Sentences for the user, which say what was taken for what.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

/// The settings of a probe.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProbeOptions {
    /// The default is the model's [usual one](sconce_models::vision::Autoencoder::usual_pooling).
    pub pooling: Option<Pooling>,
    /// The neighbours that vote.
    pub neighbours: usize,
    /// The factor on half the squared weights, beside the sum of the images' losses. scikit-learn's `C` is its inverse.
    pub l2: f64,
}

impl Default for ProbeOptions {
    fn default() -> Self {
        Self { pooling: None, neighbours: 20, l2: 1.0 }
    }
}

/// What a probe found. Accuracies are shares of the validation images.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Probed {
    /// Training images.
    pub images: usize,
    /// Validation images.
    pub val_images: usize,
    /// Images that could not be read.
    pub skipped: Vec<Skipped>,
    /// Classes.
    pub classes: usize,
    /// Of a vote of the nearest training images by cosine, weighted as in DINO.
    pub knn_accuracy: f64,
    /// Of a logistic regression on the standardised features.
    pub linear_accuracy: f64,
    /// That classifier's mean cross-entropy on the validation images.
    pub linear_loss: f64,
}

/// Feature vectors, one after another, and their classes.
#[derive(Default)]
struct Examples {
    features: Vec<f32>,
    labels: Vec<usize>,
}

impl Examples {
    fn width(&self) -> usize {
        self.features.len() / self.labels.len()
    }
}

/// The first of the largest.
fn best(scores: &[f64]) -> usize {
    (0..scores.len()).rev().max_by(|a, b| scores[*a].total_cmp(&scores[*b])).unwrap_or(0)
}

impl Evaluator<'_> {
    /// Fits both classifiers to the features of the training images, and scores them on the validation images.
    ///
    /// It holds every image's features, and runs on one rank.
    pub fn linear_probe(&self, data: &ProbeData, options: &ProbeOptions) -> Result<Probed> {
        let ProbeOptions { pooling, neighbours, l2 } = *options;
        if neighbours == 0 || !(l2.is_finite() && l2 > 0.0) {
            return Err(Error::input(format!(
                "a probe needs neighbours and an L2 factor above 0, not {neighbours} and {l2}"
            )));
        }
        if self.ranks.size() > 1 || self.keep_aspect {
            return Err(Error::input("a probe runs on one rank, at one size of image"));
        }
        let pooling = pooling.unwrap_or(self.model.usual_pooling());
        let (labels, val_labels) = data.classes.labels.split_at(data.train.len());
        let mut skipped = Vec::new();
        let train = self.examples(&data.train, labels, pooling, 0, &mut skipped)?;
        let val = self.examples(&data.val, val_labels, pooling, labels.len(), &mut skipped)?;
        self.warn_if_many(&skipped, train.labels.len() + val.labels.len());

        let (runtime, classes) = (self.model.runtime(), data.classes.names.len());
        let mut is_trained = vec![false; classes];
        train.labels.iter().for_each(|label| is_trained[*label] = true);
        if let Some(label) = val.labels.iter().find(|label| !is_trained[**label]) {
            let name = &data.classes.names[*label];
            runtime.notify(format!("some validation images are of a class that has no training image, such as {name}"));
        }
        let accuracy = |guesses: &[usize]| {
            guesses.iter().zip(&val.labels).filter(|(guess, label)| guess == label).count() as f64
                / guesses.len() as f64
        };
        let by_neighbours = knn::classify(runtime, &train, &val, classes, neighbours)?;
        let (by_plane, linear_loss) = logistic::classify(runtime, &train, &val, classes, l2)?;
        Ok(Probed {
            images: train.labels.len(),
            val_images: val.labels.len(),
            skipped,
            classes,
            knn_accuracy: accuracy(&by_neighbours),
            linear_accuracy: accuracy(&by_plane),
            linear_loss,
        })
    }

    /// `earlier` counts the images that are done already.
    fn examples(
        &self,
        dataset: &Dataset,
        labels: &[usize],
        pooling: Pooling,
        earlier: usize,
        skipped: &mut Vec<Skipped>,
    ) -> Result<Examples> {
        let (site, (shard, mut plan)) = (self.model.weights().site().clone(), self.shard(dataset)?);
        let mut examples = Examples::default();
        for round in shard {
            let Round { images, unreadable, done } = round?;
            let batches = self.in_batches(&images, &mut plan, &self.ranks, |_, pixels, _| {
                site.download(&self.model.pooled_features(pixels, pooling)?)
            })?;
            examples.features.extend(batches.concat());
            examples.labels.extend(images.iter().map(|(index, _)| labels[*index]));
            self.note_skipped(unreadable, skipped);
            (self.on_progress)(earlier + done)?;
        }
        if examples.labels.is_empty() { Err(none_readable(skipped)) } else { Ok(examples) }
    }
}
