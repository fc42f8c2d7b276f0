//! One pass over a data set, for evaluation.

use std::sync::Arc;

use sconce_models::vision::Resolution;
use sconce_runtime::{Result, Rng};

use super::prefetch::{Job, Prefetch};
use super::{Dataset, Image, Skipped, Transform};

/// Images kept ready while the model works on a batch, beyond those that the workers hold.
const READY: usize = 64;

/// What is done to each image once it is decoded.
pub(crate) type Prepare = Arc<dyn Fn(Image) -> Result<Image> + Send + Sync>;

impl Transform {
    /// This transform, which must not be a random one, for results of `size`.
    pub(crate) fn preparing(self, size: Resolution) -> Prepare {
        Arc::new(move |image| self.apply_at(size, &image, &mut Rng::new(0)))
    }
}

/// What became of one image of a data set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Sample {
    /// It was read and transformed.
    Image {
        /// Its index in the data set.
        index: usize,
        /// The transformed picture.
        image: Image,
    },
    /// It is damaged.
    Skipped(Skipped),
}

/// Every image of a data set once, in order, decoded a bounded way ahead on worker threads.
pub(crate) struct Samples(Prefetch<Sample>);

impl Samples {
    /// Starts `workers` threads, and at least one. If `strict`, a damaged image is an error.
    pub fn new(dataset: Dataset, prepare: Prepare, workers: usize, strict: bool) -> Self {
        let jobs = (0..dataset.len()).map(move |index| -> Job<Sample> {
            let (dataset, prepare) = (dataset.clone(), prepare.clone());
            Box::new(move |_| match dataset.load_or_skip(index)? {
                Ok(image) => match prepare(image) {
                    Ok(image) => Ok(Sample::Image { index, image }),
                    Err(error) => Err(error.within(dataset.name(index))),
                },
                Err(skipped) if strict => Err(skipped.to_strict_error()),
                Err(skipped) => Ok(Sample::Skipped(skipped)),
            })
        });
        Self(Prefetch::start(Ok(jobs), workers, READY.saturating_add(workers)))
    }
}

impl Iterator for Samples {
    type Item = Result<Sample>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{input_error, noise, noise_dataset};

    #[test]
    fn images_come_in_order_and_damaged_ones_are_named() {
        let samples: Vec<_> =
            Samples::new(noise_dataset(150, &[70]), Arc::new(Ok), 4, false).map(Result::unwrap).collect();
        assert_eq!(samples.len(), 150);
        for (index, sample) in samples.into_iter().enumerate() {
            match sample {
                Sample::Skipped(skipped) => assert_eq!((index, skipped.path.as_str()), (70, "70.png")),
                sample => assert_eq!(sample, Sample::Image { index, image: noise(8, 8, index) }),
            }
        }
    }

    #[test]
    fn strict_mode_makes_damage_an_error() {
        let all: Result<Vec<_>> = Samples::new(noise_dataset(3, &[1]), Arc::new(Ok), 0, true).collect();
        assert!(input_error(all).contains("cannot read 1.png"));
    }
}
