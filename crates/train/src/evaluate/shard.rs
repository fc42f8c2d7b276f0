//! One rank's part of a pass over a data set.

use std::ops::Range;

use sconce_runtime::Result;

use crate::Ranks;
use crate::config::worker_count;
use crate::data::{Dataset, Image, Prepare, Sample, Samples, Skipped};

/// What one rank gets of a run of consecutive images. At the end that may be nothing: no image is repeated as padding.
pub(crate) struct Round {
    /// Each with its index in the data set.
    pub(crate) images: Vec<(usize, Image)>,
    pub(crate) unreadable: Vec<Skipped>,
    /// The images of all ranks up to the end of this round.
    pub(crate) done: usize,
}

/// The same number of rounds on every rank. In each, rank 0 has the first batch, rank 1 the next, and so on.
pub(crate) struct Shard {
    samples: Samples,
    indices: Vec<usize>,
    batch: usize,
    stride: usize,
    done: usize,
    len: usize,
}

impl Shard {
    /// Batches are the smallest that any rank asks for, and small enough that every rank gets some images.
    pub(crate) fn new(
        dataset: &Dataset,
        all: Range<usize>,
        prepare: Prepare,
        ranks: &Ranks,
        batch: usize,
        workers: usize,
        strict: bool,
    ) -> Result<Self> {
        let len = all.len();
        let batch = ranks.least(batch.min(len.div_ceil(ranks.size())).max(1))?;
        let indices: Vec<usize> =
            all.clone().filter(|index| (index - all.start) / batch % ranks.size() == ranks.rank()).collect();
        let samples = Samples::new(dataset.subset(indices.clone()), prepare, worker_count(workers), strict);
        Ok(Self { samples, indices, batch, stride: batch * ranks.size(), done: 0, len })
    }

    pub(crate) fn batch(&self) -> usize {
        self.batch
    }

    fn read(&mut self) -> Result<Round> {
        self.done = self.len.min(self.done + self.stride);
        let mut round = Round { images: Vec::new(), unreadable: Vec::new(), done: self.done };
        for sample in self.samples.by_ref().take(self.batch) {
            match sample? {
                Sample::Image { index, image } => round.images.push((self.indices[index], image)),
                Sample::Skipped(file) => round.unreadable.push(file),
            }
        }
        Ok(round)
    }
}

impl Iterator for Shard {
    type Item = Result<Round>;

    fn next(&mut self) -> Option<Result<Round>> {
        (self.done < self.len).then(|| self.read())
    }
}
