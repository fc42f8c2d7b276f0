//! An endless shuffled stream of augmented batches, for training.
//!
//! The epochs are laid end to end, and step `s` takes positions `s * batch..(s + 1) * batch` of that line. Everything
//! random is derived from the epoch or the position, so resuming needs no saved state.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;
use sconce_models::vision::Resolution;
use sconce_runtime::{Error, ErrorKind, Result, Rng};

use super::prefetch::{Job, Prefetch, Stop};
use super::{Dataset, Image, Skipped, Transform};
use crate::run::too_many_unreadable;

const BATCHES_AHEAD: usize = 3;
/// No more than one batch is prepared ahead if several would take more than this.
const BYTES_AHEAD: usize = 1 << 30;

/// Random stand-ins tried for a damaged image before the data set is searched in order for a readable one.
const RANDOM_REPLACEMENTS: usize = 16;

/// The images of one training step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Batch {
    /// Packed pixels, one image after another.
    pub pixels: Vec<u8>,
    /// The index in the data set of each image.
    pub indices: Vec<usize>,
    /// The damaged images that were met and replaced.
    pub skipped: Vec<Skipped>,
}

/// Training batches without end, prepared a few steps ahead on worker threads. Dropping it stops them.
pub(crate) struct TrainingBatches(Prefetch<Batch>);

impl TrainingBatches {
    /// The batches of steps `first_step` and on, counted from zero, made by `workers` threads and at least one.
    ///
    /// A damaged image is replaced by another, and the search for one gives up after more than `tolerated` in a row.
    /// Without `tolerated`, it is an error. Unusable settings, such as an empty data set, make an error the only item.
    /// Only the images at `slots` of each batch are read.
    pub fn new(
        dataset: Dataset,
        (transform, size): (Transform, Resolution),
        seed: u64,
        (batch, slots): (usize, Range<usize>),
        first_step: u64,
        workers: usize,
        tolerated: Option<usize>,
    ) -> Self {
        let images = slots.len();
        let rng = Rng::new(seed).named("data");
        let loader = Arc::new(Loader { dataset, transform, size, rng, tolerated, given_up: OnceLock::new() });
        let bytes = images.saturating_mul(loader.image_bytes());
        let jobs = loader.check(images).map(|()| {
            let mut order = Order { rng: loader.rng.named("order"), images: loader.dataset.len(), epoch: None };
            (first_step..u64::MAX).map(move |step| -> Job<Batch> {
                let positions = slots.clone().map(|slot| step.wrapping_mul(batch as u64).wrapping_add(slot as u64));
                let draws: Vec<_> = positions.map(|position| (position, order.index_at(position))).collect();
                let loader = Arc::clone(&loader);
                Box::new(move |stop| loader.batch(&draws, stop))
            })
        });
        // Small batches need more of them in flight to keep every worker busy.
        let ahead = BATCHES_AHEAD.saturating_add(workers / images.max(1));
        Self(Prefetch::start(jobs, workers, if bytes.saturating_mul(ahead) > BYTES_AHEAD { 1 } else { ahead }))
    }
}

impl Iterator for TrainingBatches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

/// Which image stands at each position.
struct Order {
    rng: Rng,
    images: usize,
    /// The epoch last asked about, and its permutation.
    epoch: Option<(u64, Vec<usize>)>,
}

impl Order {
    fn index_at(&mut self, position: u64) -> usize {
        let (epoch, place) = (position / self.images as u64, position % self.images as u64);
        self.epoch.take_if(|(cached, _)| *cached != epoch);
        let (_, permutation) = self.epoch.get_or_insert_with(|| {
            let mut permutation: Vec<usize> = (0..self.images).collect();
            self.rng.fork(epoch).shuffle(&mut permutation);
            (epoch, permutation)
        });
        permutation[place as usize]
    }
}

struct Loader {
    dataset: Dataset,
    transform: Transform,
    size: Resolution,
    rng: Rng,
    tolerated: Option<usize>,
    /// Why a search failed, so that the other slots do not repeat it.
    given_up: OnceLock<Error>,
}

impl Loader {
    fn check(&self, batch: usize) -> Result<()> {
        self.transform.check()?;
        if self.dataset.is_empty() {
            return Err(Error::input("there are no images to train on"));
        }
        if batch == 0 {
            return Err(Error::input("a training batch needs at least one image"));
        }
        self.room_for(batch).map(drop)
    }

    fn image_bytes(&self) -> usize {
        self.size.area().saturating_mul(self.dataset.format().bytes())
    }

    fn room_for(&self, images: usize) -> Result<Vec<u8>> {
        let mut pixels = Vec::new();
        pixels.try_reserve_exact(images.saturating_mul(self.image_bytes())).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("a batch of {images} images does not fit in memory"))
                .advise("Use a smaller batch")
        })?;
        Ok(pixels)
    }

    /// The batch of these positions and their images.
    fn batch(&self, draws: &[(u64, usize)], stop: &Stop) -> Result<Batch> {
        let mut pixels = self.room_for(draws.len())?;
        pixels.resize(draws.len() * self.image_bytes(), 0);
        let fill = |(slot, &(position, index)): (&mut [u8], _)| {
            let (index, image, skipped) = self.first_readable(position, index, stop)?;
            let prepared = self.transform.apply_at(self.size, &image, &mut self.rng.named("augment").fork(position));
            slot.copy_from_slice(prepared.map_err(|error| error.within(self.dataset.name(index)))?.pixels());
            Ok((index, skipped))
        };
        // Collected whole, so that the error reported is the first in order and not the first in time.
        let slots: Vec<Result<_>> = pixels.par_chunks_mut(self.image_bytes()).zip(draws).map(fill).collect();
        let (indices, skipped): (_, Vec<Vec<Skipped>>) = slots.into_iter().collect::<Result<_>>()?;
        let mut skipped = skipped.concat();
        skipped.sort_by(|a, b| a.path.cmp(&b.path));
        skipped.dedup();
        Ok(Batch { pixels, indices, skipped })
    }

    /// The image `wanted` or its replacement, with its index and the damaged images met on the way.
    fn first_readable(&self, position: u64, wanted: usize, stop: &Stop) -> Result<(usize, Image, Vec<Skipped>)> {
        let (images, mut rng) = (self.dataset.len(), self.rng.named("replace").fork(position));
        let random = std::iter::repeat_with(|| rng.below(images)).take(RANDOM_REPLACEMENTS);
        let mut skipped = Vec::new();
        let searched = images.min(self.tolerated.unwrap_or_default().saturating_add(1));
        for index in std::iter::once(wanted).chain(random).chain(0..searched) {
            stop.check()?;
            if let Some(error) = self.given_up.get().filter(|_| !skipped.is_empty()) {
                return Err(error.clone());
            }
            match self.dataset.load_or_skip(index)? {
                Ok(image) => return Ok((index, image, skipped)),
                Err(damaged) if self.tolerated.is_none() => return Err(damaged.to_strict_error()),
                Err(damaged) => skipped.push(damaged),
            }
        }
        let error = if searched == images {
            skipped[0].to_error().within(format!("none of the {images} training images is readable"))
        } else {
            too_many_unreadable("training", images, searched - 1, &skipped[0])
        };
        Err(self.given_up.get_or_init(|| error).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{input_error, noise, noise_dataset};

    const CROP: Transform = Transform::RandomResizedCrop { size: 4, min_scale: 0.2, flip: true };

    fn whole(
        data: Dataset,
        transform: Transform,
        seed: u64,
        batch: usize,
        step: u64,
        workers: usize,
        strict: bool,
    ) -> TrainingBatches {
        let size = Resolution::square(transform.size());
        TrainingBatches::new(
            data,
            (transform, size),
            seed,
            (batch, 0..batch),
            step,
            workers,
            (!strict).then_some(usize::MAX),
        )
    }

    fn take(batches: TrainingBatches, count: usize) -> Vec<Batch> {
        batches.take(count).collect::<Result<_>>().unwrap()
    }

    #[test]
    fn each_epoch_is_a_fresh_permutation_and_batches_run_across_epochs() {
        let keep = Transform::AdmCentreCrop { size: 8 };
        let batches = take(whole(noise_dataset(10, &[]), keep, 1, 4, 0, 2, true), 5);
        for batch in &batches {
            let expected: Vec<u8> = batch.indices.iter().flat_map(|&at| noise(8, 8, at).pixels().to_vec()).collect();
            assert_eq!(batch.pixels, expected);
        }
        let mut order: Vec<usize> = batches.into_iter().flat_map(|batch| batch.indices).collect();
        assert_ne!(order[..10], order[10..]);
        for epoch in order.chunks_mut(10) {
            epoch.sort_unstable();
            assert!(epoch.iter().copied().eq(0..10));
        }
    }

    #[test]
    fn a_batch_depends_on_seed_and_step_but_not_on_workers_or_the_start() {
        let data = noise_dataset(7, &[2]);
        let from = |seed, step, workers| whole(data.clone(), CROP, seed, 3, step, workers, false);
        let whole = take(from(5, 0, 1), 9);
        assert_eq!(take(from(5, 4, 6), 5), whole[4..]);
        assert_ne!(take(from(6, 0, 1), 9), whole);
    }

    #[test]
    fn repeats_of_an_image_are_augmented_differently() {
        let batch = take(whole(noise_dataset(1, &[]), CROP, 0, 2, 0, 1, true), 1).remove(0);
        assert_ne!(batch.pixels[..48], batch.pixels[48..]);
    }

    #[test]
    fn damaged_images_are_replaced_and_listed_once() {
        let damaged: Vec<usize> = (0..39).collect();
        let batch = take(whole(noise_dataset(40, &damaged), CROP, 0, 40, 0, 2, false), 1).remove(0);
        assert_eq!((batch.indices, batch.skipped.len()), (vec![39; 40], 39));
    }

    #[test]
    fn unusable_data_is_an_error() {
        let first = |data, batch, strict| whole(data, CROP, 0, batch, 0, 2, strict).next().unwrap();
        assert!(input_error(first(noise_dataset(3, &[1]), 3, true)).contains("cannot read 1.png"));
        assert!(input_error(first(noise_dataset(2, &[0, 1]), 1, false)).contains("none of the 2"));
        assert!(input_error(first(noise_dataset(0, &[]), 1, false)).contains("no images"));
        assert!(input_error(first(noise_dataset(1, &[]), 0, false)).contains("at least one"));
        assert_eq!(first(noise_dataset(1, &[]), usize::MAX, false).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}
