//! The processes of a data-parallel job.
//!
//! Two kinds of traffic pass between ranks. Tensors are summed by an engine: NCCL on GPUs and MPI on CPUs. Decisions and
//! errors are small messages that go through rank 0 over a link on the host, MPI's or else TCP. So a rank can still say
//! why it failed after its GPU has faulted, and rank 0 can name the one that fell silent.
//!
//! Every rank must make the same calls in the same order. A world of one loads no library, and each call is then the
//! plain thing that it stands for.

mod exchange;
mod launch;
mod library;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod policy;
mod reducer;
mod tcp;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod worker;

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Duration;

pub use reducer::Reducer;
use sconce_runtime::supervised::{Message, send};
use sconce_runtime::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::exchange::Group;
use self::launch::Launch;

/// A config, as far as [`Ranks::for_training`] reads it.
pub trait RankSettings {
    /// How long one rank may keep the others waiting, or why the config cannot be run.
    fn rank_timeout(&self) -> Result<Option<Duration>>;
}

impl<T: Deref<Target: RankSettings>> RankSettings for T {
    fn rank_timeout(&self) -> Result<Option<Duration>> {
        self.deref().rank_timeout()
    }
}

/// The processes that share a job, as one of them sees it. The default is this process alone, and clones are the same rank.
/// Dropping the last clone waits for the other ranks, and ends the job for any that meant to go on.
#[derive(Clone, Default)]
pub struct Ranks(Option<Arc<Group>>);

impl std::fmt::Debug for Ranks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ranks").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

impl Ranks {
    /// Joins the processes that torchrun, `srun` or `mpirun` started with this one. Without a launcher, it is alone.
    ///
    /// A rank that keeps the others waiting for `timeout`, by default ten minutes, ends the job. MPI starts only once
    /// in a process, so join once and share the result.
    pub fn join(timeout: Option<Duration>) -> Result<Self> {
        let timeout = timeout.unwrap_or(Duration::from_secs(600));
        Launch::from_env()?.map_or(Ok(Self::default()), |launch| Group::join(launch, timeout).map(Self::of))
    }

    /// Like [`Self::join`] with the config's timeout, but it fails at once if nothing here could sum gradients.
    pub fn for_training(config: &impl RankSettings) -> Result<Self> {
        let timeout = config.rank_timeout()?;
        match Launch::from_env()? {
            Some(launch) if !launch.has_mpi() && !candle_core::utils::cuda_is_available() => Err(launch.needs_mpi()),
            _ => Self::join(timeout),
        }
    }

    /// The rank that a launcher gave this process, if it started several. Nothing is joined.
    #[doc(hidden)]
    pub fn launched_as() -> Option<usize> {
        Launch::from_env().ok().flatten().map(|launch| launch.rank)
    }

    /// A sentence for a process that is alone although its environment speaks of several.
    #[doc(hidden)]
    pub fn why_alone() -> Option<String> {
        Launch::why_alone()
    }

    /// A sentence for a process whose [`Self::join`] takes long.
    #[doc(hidden)]
    pub fn what_is_awaited() -> Option<String> {
        Launch::from_env().ok().flatten().map(|launch| launch.what_is_awaited())
    }

    fn of(group: Group) -> Self {
        send(&Message::Shared);
        Self(Some(Arc::new(group)))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |group| group.launch.rank)
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |group| group.launch.size)
    }

    /// Whether this is rank 0, which writes the files and reports the result.
    pub fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// This rank's part of `total` items. Parts differ in length by at most one.
    pub fn share(&self, total: usize) -> Range<usize> {
        let start = |rank: usize| (rank as u128 * total as u128 / self.size() as u128) as usize;
        start(self.rank())..start(self.rank() + 1)
    }

    /// Runs `work` on every rank. If it fails on any, the job is over, and every rank gets that error.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().and_then(|value| self.barrier().map(|()| value)).map_err(|error| self.end(error))
    }

    /// Whether contact with the others was lost. Until then, rank 0 gets every error of [`Self::run`] too.
    #[doc(hidden)]
    pub fn is_cut_off(&self) -> bool {
        self.0.as_ref().is_some_and(|group| group.is_cut_off())
    }
}

/// What tasks build on.
#[doc(hidden)]
impl Ranks {
    /// Like [`Self::run`], but the ranks can go on after an error, for instance to try again with a smaller batch.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(group) = &self.0 else { return work() };
        group.forget_failure();
        match work() {
            Ok(value) => self.barrier().map(|()| value),
            Err(error) => Err(group.fail(error, false)),
        }
    }

    /// Tells the others of `error`, wherever they are, and returns the error that they get. The ranks can go on talking.
    pub fn interrupt(&self, error: Error) -> Error {
        match &self.0 {
            Some(group) => group.fail(error, false),
            None => error,
        }
    }

    /// Ends the job for all ranks, wherever the others are, and returns the error that they get.
    pub fn end(&self, error: Error) -> Error {
        match &self.0 {
            Some(group) => group.fail(error, true),
            None => error,
        }
    }

    /// Every rank's `value`, in their order.
    pub fn all<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.all_with(value, Vec::new()).map(|(values, _)| values)
    }

    /// Like [`Self::all`]. Rank 0 also gets every rank's `attachment`.
    pub fn all_with<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        attachment: Vec<u8>,
    ) -> Result<(Vec<T>, Vec<Vec<u8>>)> {
        match &self.0 {
            Some(group) => group.exchange(&value, attachment),
            None => Ok((vec![value], vec![attachment])),
        }
    }

    /// Waits for every rank, and learns of any failure.
    pub fn barrier(&self) -> Result<()> {
        self.all(()).map(drop)
    }

    /// Rank 0's `value`.
    pub fn first<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        self.all(value).map(|mut values| values.swap_remove(0))
    }

    pub fn any(&self, flag: bool) -> Result<bool> {
        Ok(self.all(flag)?.contains(&true))
    }

    pub fn least(&self, count: usize) -> Result<usize> {
        Ok(self.all(count)?.into_iter().fold(count, usize::min))
    }

    /// Adds up each of `values` over the ranks, with the same bits on all of them.
    pub fn sum(&self, values: &mut [f64]) -> Result<()> {
        // JSON has no NaN.
        let parts = self.all(values.iter().map(|value| value.to_bits()).collect::<Vec<_>>())?;
        values.fill(0.0);
        for part in parts {
            values.iter_mut().zip(part).for_each(|(sum, bits)| *sum += f64::from_bits(bits));
        }
        Ok(())
    }

    /// Adds up many `values` over the ranks. Only rank 0 gets the sums.
    pub fn sum_on_first(&self, values: &mut [f64]) -> Result<()> {
        let mine =
            if self.is_first() { Vec::new() } else { values.iter().flat_map(|value| value.to_le_bytes()).collect() };
        for part in self.all_with((), mine)?.1 {
            values.iter_mut().zip(part.as_chunks().0).for_each(|(sum, bytes)| *sum += f64::from_le_bytes(*bytes));
        }
        Ok(())
    }

    /// The first rank whose `value` is not that of rank 0. Alone, it is not worked out.
    pub fn odd_one_out<T>(&self, value: impl FnOnce() -> Result<T>) -> Result<Option<usize>>
    where
        T: Serialize + DeserializeOwned + PartialEq,
    {
        let values = if self.size() > 1 { self.all(value()?)? } else { Vec::new() };
        Ok(values.iter().position(|value| *value != values[0]))
    }
}
