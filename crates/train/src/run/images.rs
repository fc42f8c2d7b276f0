//! A run's training and validation images.

use sconce_models::vision::{Architecture, Task};
use sconce_runtime::{Error, Result, Rng};

use crate::config::DataConfig;
use crate::data::{Dataset, Transform};
use crate::evaluate::evaluation_transform;

/// With no validation set, progress is shown on this many training images.
const STAND_INS: usize = 8;

pub(super) struct Images {
    pub(super) train: Dataset,
    pub(super) val: Dataset,
    /// Whether `val` is only some of `train`.
    pub(super) val_is_seen: bool,
    /// Sentences that say what was taken for what, and what was passed over.
    pub(super) notes: Vec<String>,
}

/// `count` indices spread evenly over `len`, so that a sorted folder shows more than its first class.
pub(super) fn spread(len: usize, count: usize) -> Vec<usize> {
    (0..count.min(len)).map(|index| index * len / count.min(len)).collect()
}

impl Images {
    pub(super) fn open(config: &DataConfig, fallback: Option<Dataset>) -> Result<Self> {
        let (train, val) = match &config.train {
            Some(root) if root.join("train").is_dir() && root.join("val").is_dir() => {
                (Dataset::open(root.join("train"))?, config.val.clone().or(Some(root.join("val"))))
            }
            Some(path) => (Dataset::open(path)?, config.val.clone()),
            None => (
                fallback.ok_or_else(|| Error::input("there are no training images: set `data.train`"))?,
                config.val.clone(),
            ),
        };
        let notes = Vec::new();
        match (val, config.holdout) {
            (Some(_), 1..) => Err(Error::input("`data.holdout` cannot be used with a validation set")),
            (Some(path), 0) => Ok(Self { train, val: Dataset::open(path)?, val_is_seen: false, notes }),
            (None, 0) => {
                Ok(Self { val: train.subset(spread(train.len(), STAND_INS)), train, val_is_seen: true, notes })
            }
            (None, holdout) if holdout >= train.len() => {
                Err(Error::input(format!("`data.holdout` is {holdout}, and there are only {} images", train.len())))
            }
            (None, holdout) => {
                // Not from the run's seed, so that runs with different seeds are compared on the same images.
                let mut order: Vec<usize> = (0..train.len()).collect();
                Rng::new(0).named("holdout").shuffle(&mut order);
                let (val, rest) = order.split_at_mut(holdout);
                let [val, train] = [val, rest].map(|indices| {
                    indices.sort_unstable();
                    train.subset(indices.to_vec())
                });
                Ok(Self { train, val, val_is_seen: false, notes })
            }
        }
    }
}

/// How a model's own paper prepares an image for training.
pub(super) fn training_transform(architecture: &Architecture, augment: bool) -> Result<Transform> {
    let size = architecture.image_size();
    match architecture.task {
        _ if !augment => evaluation_transform(architecture),
        Task::Mae { .. } => Ok(Transform::RandomResizedCrop { size, min_scale: 0.2, flip: true }),
        _ => Ok(Transform::RaeRandomCrop { size }),
    }
}
