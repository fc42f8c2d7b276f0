//! The batch size, the reason for it, and the loop that shrinks it.

use std::fmt;

use serde::{Serialize, Serializer};

use super::{Footprint, Limits};
use crate::{Error, ErrorKind, Result};

/// The ceiling of the automatic size, unless the caller gives another. Larger batches are seldom faster.
const AUTOMATIC_BATCH: usize = 1024;

/// One ceiling on the batch size. It displays as a sentence and serialises as its [name](Self::name).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// The size that was asked for.
    Request {
        /// Samples in a batch.
        batch: usize,
    },
    /// The default when no size was asked for.
    Automatic {
        /// Samples in a batch.
        batch: usize,
    },
    /// The blocks on a launch grid's y or z axis.
    Grid {
        /// The blocks that the device allows.
        limit: u64,
        /// The blocks that a sample takes.
        per_sample: u64,
    },
    /// The elements that 32-bit indexing reaches.
    Indexing {
        /// The elements that a tensor may have.
        limit: u64,
        /// The elements that a sample adds to the largest tensor.
        per_sample: u64,
    },
    /// Free memory.
    Memory {
        /// The bytes left for samples, after a margin and the fixed cost.
        limit: u64,
        /// The bytes that a sample takes.
        per_sample: u64,
    },
    /// Caution, because the model's footprint was not stated and this device shows only part of it.
    Estimate {
        /// Samples in a batch.
        batch: usize,
    },
    /// A larger batch ran out of memory or was refused.
    Retry {
        /// The size of the batch that failed.
        failed: usize,
    },
}

impl Bound {
    /// The largest batch that it allows.
    pub fn batch(&self) -> usize {
        match *self {
            Self::Request { batch } | Self::Automatic { batch } | Self::Estimate { batch } => batch,
            Self::Grid { limit, per_sample }
            | Self::Indexing { limit, per_sample }
            | Self::Memory { limit, per_sample } => usize::try_from(limit / per_sample.max(1)).unwrap_or(usize::MAX),
            Self::Retry { failed } => failed / 2,
        }
    }

    /// `request`, `automatic`, `grid`, `indexing`, `memory`, `estimate` or `retry`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Request { .. } => "request",
            Self::Automatic { .. } => "automatic",
            Self::Grid { .. } => "grid",
            Self::Indexing { .. } => "indexing",
            Self::Memory { .. } => "memory",
            Self::Estimate { .. } => "estimate",
            Self::Retry { .. } => "retry",
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Request { batch } => write!(f, "the requested size of {batch}"),
            Self::Automatic { batch } => write!(f, "the automatic size of {batch}"),
            Self::Grid { limit, per_sample } => {
                write!(f, "the launch grid ({limit} blocks on an axis, {per_sample} for each sample)")
            }
            Self::Indexing { limit, per_sample } => {
                write!(f, "32-bit indexing ({limit} elements in a tensor, up to {per_sample} for each sample)")
            }
            Self::Memory { limit, per_sample } => {
                write!(f, "free memory ({} usable, {} for each sample)", in_units(limit), in_units(per_sample))
            }
            Self::Estimate { batch } => write!(f, "a cautious size of {batch}, as the model's footprint is not stated"),
            Self::Retry { failed } => write!(f, "a retry after a batch of {failed} proved too large"),
        }
    }
}

impl Serialize for Bound {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

fn in_units(bytes: u64) -> String {
    match [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1_u64 << shift) as f64),
        None => format!("{bytes} bytes"),
    }
}

/// A batch size that is safe to launch: the least of what was asked for and what each limit allows.
///
/// ```
/// use candle_core::Device;
/// use sconce_runtime::stream::{BatchPlan, Footprint, Limits};
///
/// let limits = Limits::of(&Device::Cpu)?.max_grid_slots(65_535);
/// let plan = BatchPlan::new(Some(1_000_000), &Footprint::new(4096, 1024).grid_slots(16), &limits)?;
/// assert_eq!((plan.batch(), plan.bound_by().name()), (4095, "grid"));
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BatchPlan {
    wanted: Bound,
    ceilings: Vec<Bound>,
}

impl BatchPlan {
    /// Plans batches of the `requested` size, or of an automatic one. A request past a limit is split.
    ///
    /// It is an error to ask for 0, or for a single sample to be past a limit.
    pub fn new(requested: Option<usize>, footprint: &Footprint, limits: &Limits) -> Result<Self> {
        let wanted = match requested {
            Some(0) => return Err(Error::input("the batch size is 0. Ask for at least 1, or leave it automatic")),
            Some(batch) => Bound::Request { batch },
            None => Bound::Automatic { batch: AUTOMATIC_BATCH },
        };
        let bytes_for_samples = limits.usable_bytes().saturating_sub(footprint.fixed_bytes);
        let ceilings = vec![
            Bound::Grid { limit: limits.grid_slots, per_sample: footprint.grid_slots },
            Bound::Indexing { limit: limits.elements, per_sample: footprint.elements },
            Bound::Memory { limit: bytes_for_samples, per_sample: footprint.bytes },
        ];
        match ceilings.iter().find(|ceiling| ceiling.batch() == 0) {
            None => Ok(Self { wanted, ceilings }),
            Some(Bound::Memory { .. }) => {
                let needed = in_units(footprint.bytes.saturating_add(footprint.fixed_bytes));
                let (free, usable) = (in_units(limits.free_bytes()), in_units(limits.usable_bytes()));
                let message = format!("a batch of one sample needs {needed}, but {free} is free and {usable} usable");
                Err(Error::new(ErrorKind::OutOfMemory, message).advise("Free some memory, or use a smaller model"))
            }
            Some(ceiling) => Err(Error::new(ErrorKind::LaunchLimit, format!("one sample alone is past {ceiling}"))
                .advise("Use smaller samples, such as shorter sequences or a lower resolution")),
        }
    }

    /// Makes `batch` the ceiling of the automatic size, in place of 1,024. A requested size stays as it is.
    #[must_use]
    pub fn at_most(mut self, batch: usize) -> Self {
        if let Bound::Automatic { .. } = self.wanted {
            self.wanted = Bound::Automatic { batch: batch.max(1) };
        }
        self
    }

    pub(super) fn capped_by(mut self, ceiling: Bound) -> Self {
        self.ceilings.push(ceiling);
        self
    }

    /// The samples in a batch: at least 1.
    pub fn batch(&self) -> usize {
        self.bound_by().batch()
    }

    /// The ceiling that decides the size.
    pub fn bound_by(&self) -> Bound {
        self.ceilings.iter().fold(self.wanted, |least, &next| if next.batch() < least.batch() { next } else { least })
    }

    /// Every limit that the requested size is past. Empty if the size is automatic.
    pub fn exceeded(&self) -> Vec<Bound> {
        let Bound::Request { batch } = self.wanted else { return Vec::new() };
        let is_limit = |bound: &Bound| !matches!(bound, Bound::Retry { .. } | Bound::Estimate { .. });
        self.ceilings.iter().copied().filter(|ceiling| is_limit(ceiling) && ceiling.batch() < batch).collect()
    }

    /// Halves the batch if `error` says that it was too large, and returns whether trying again makes sense.
    pub fn shrink(&mut self, error: &Error) -> bool {
        self.shrink_below(self.batch(), error)
    }

    fn shrink_below(&mut self, failed: usize, error: &Error) -> bool {
        let worth_retrying = failed > 1 && is_too_large(error);
        if worth_retrying {
            self.ceilings.push(Bound::Retry { failed });
        }
        worth_retrying
    }

    /// Shrinks after a batch of `failed` samples, which may be a short last one, or gives the error back.
    pub(super) fn recover(&mut self, failed: usize, error: Error) -> Result<()> {
        match self.shrink_below(failed, &error) {
            true => Ok(()),
            false if is_too_large(&error) => Err(error.within("even a batch of one sample failed")),
            false => Err(error),
        }
    }

    /// Hands every item to `work`, in order and in batches, holding one batch at a time.
    ///
    /// When `work` runs out of memory or has a launch refused, it gets the same items again in smaller batches. So it
    /// must record its results only after its last step that can fail in that way. Any other error ends the loop.
    pub fn for_each_batch<T>(
        &mut self,
        items: impl Iterator<Item = Result<T>>,
        mut work: impl FnMut(&[T]) -> Result<()>,
    ) -> Result<()> {
        let mut items = items.fuse();
        let mut pending = Vec::new();
        loop {
            for item in items.by_ref().take(self.batch().saturating_sub(pending.len())) {
                pending.push(item?);
            }
            let size = pending.len().min(self.batch());
            if size == 0 {
                return Ok(());
            }
            match work(&pending[..size]) {
                Ok(()) => drop(pending.drain(..size)),
                Err(error) => self.recover(size, error)?,
            }
        }
    }
}

pub(super) fn is_too_large(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::LaunchLimit)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use candle_core::Device;
    use proptest::prelude::*;

    use super::*;

    fn limits() -> Limits {
        Limits::of(&Device::Cpu).unwrap().max_grid_slots(65_535).max_free_bytes(10_000_000)
    }

    fn plan(requested: Option<usize>, footprint: Footprint) -> BatchPlan {
        BatchPlan::new(requested, &footprint, &limits()).unwrap()
    }

    fn outcome(plan: &BatchPlan) -> (usize, &'static str) {
        (plan.batch(), plan.bound_by().name())
    }

    fn out_of_memory() -> Error {
        Error::new(ErrorKind::OutOfMemory, "no room")
    }

    #[test]
    fn the_tightest_limit_binds_and_is_named() {
        let (tiny, all) = (Footprint::new(1, 1), Some(usize::MAX));
        assert_eq!(outcome(&plan(Some(65_535), tiny)), (65_535, "request"));
        assert_eq!(outcome(&plan(Some(65_536), tiny)), (65_535, "grid"));
        assert_eq!(outcome(&plan(all, tiny.grid_slots(16))), (4095, "grid"));
        assert_eq!(outcome(&plan(all, Footprint::new(1, 16 * 257 * 257))), (2032, "indexing"));
        assert_eq!(outcome(&plan(all, Footprint::new(1, 1 << 30))), (1, "indexing"));
        assert_eq!(outcome(&plan(all, Footprint::new(1000, 1).fixed_bytes(3_000_000))), (5000, "memory"));
    }

    #[test]
    fn every_limit_that_the_request_passes_is_listed() {
        let plan = plan(Some(70_000), Footprint::new(1, 40_000));
        assert_eq!(serde_json::to_string(&plan.exceeded()).unwrap(), r#"["grid","indexing"]"#);
        let words = "32-bit indexing (2147483647 elements in a tensor, up to 40000 for each sample)";
        assert_eq!(plan.bound_by().to_string(), words);
    }

    #[test]
    fn the_callers_ceiling_moves_only_the_automatic_size() {
        let footprint = Footprint::new(1000, 1);
        assert_eq!(outcome(&plan(None, footprint)), (1024, "automatic"));
        assert_eq!(outcome(&plan(None, footprint).at_most(64)), (64, "automatic"));
        assert_eq!(outcome(&plan(None, footprint).at_most(9000)), (8000, "memory"));
        assert_eq!(outcome(&plan(Some(100), footprint).at_most(64)), (100, "request"));
    }

    #[test]
    fn a_sample_that_cannot_fit_is_an_error() {
        let error = |requested, footprint| BatchPlan::new(requested, &footprint, &limits()).unwrap_err();
        assert_eq!(error(Some(0), Footprint::new(1, 1)).kind(), ErrorKind::Input);
        assert!(error(None, Footprint::new(1, 1 << 31)).to_string().contains("alone is past 32-bit indexing"));
        assert!(error(None, Footprint::new(1 << 30, 1)).to_string().contains("needs 1.0 GiB, but 9.5 MiB is free"));
    }

    #[test]
    fn only_size_errors_shrink_and_never_below_one() {
        let mut plan = plan(Some(5), Footprint::new(1, 1));
        assert!(!plan.shrink(&Error::new(ErrorKind::DeviceFault, "illegal address")));
        assert!(plan.shrink(&Error::new(ErrorKind::LaunchLimit, "refused")));
        assert_eq!(outcome(&plan), (2, "retry"));
        assert!(plan.shrink(&out_of_memory()) && !plan.shrink(&out_of_memory()));
        assert_eq!(plan.batch(), 1);
    }

    #[test]
    fn errors_that_no_retry_cures_end_the_loop() {
        let mut plan = plan(Some(4), Footprint::new(1, 1));
        let unreadable = plan.for_each_batch([Ok(0), Err(Error::input("bad item"))].into_iter(), |_| Ok(()));
        assert_eq!(unreadable.unwrap_err().to_string(), "bad item");
        let hopeless = plan.for_each_batch((0..9).map(Ok), |_| Err(out_of_memory()));
        assert_eq!(hopeless.unwrap_err().to_string(), "even a batch of one sample failed: no room");
    }

    proptest! {
        #[test]
        fn retries_lose_and_repeat_nothing(
            count in 0..200_usize, request in 1..80_usize, room in 1..80_usize, tight_from in 0..200_usize,
        ) {
            let (read, mut done) = (Cell::new(0), Vec::new());
            let items = (0..count).inspect(|_| read.set(read.get() + 1)).map(Ok);
            plan(Some(request), Footprint::new(1, 1)).for_each_batch(items, |batch| {
                assert!(read.get() - done.len() <= request, "more than a batch is held");
                if done.len() >= tight_from && batch.len() > room {
                    return Err(out_of_memory());
                }
                done.extend_from_slice(batch);
                Ok(())
            }).unwrap();
            prop_assert_eq!(done, (0..count).collect::<Vec<_>>());
        }
    }
}
