//! One precision policy for all ranks: that of the most cautious.
//!
//! Routes stay each rank's own affair. They compute the same thing in the same type.

use candle_core::Device;
use sconce_runtime::placement::DeviceId;
use sconce_runtime::stream::Limits;
use sconce_runtime::{Error, Guard, Precision, Result, Runtime, RuntimeOptions};

use super::Ranks;
use crate::inherit_pins;

impl Ranks {
    /// Opens each rank's runtime. Local rank *n* is placed as if saved on `cuda:n`, and if the ranks do not all arrive
    /// at one type, all compute in f32.
    pub fn open_runtime(&self, options: RuntimeOptions) -> Result<Runtime> {
        let Some(group) = &self.0 else { return options.open() };
        let options = options.local_rank(group.launch.local_rank);
        self.together(|| {
            let mut runtime = options.clone().open()?;
            let reports = self.all(runtime.report())?;
            let on_cpu = |rank: usize| reports[rank].device == DeviceId::Cpu;
            if let Some(rank) = (1..self.size()).find(|rank| on_cpu(*rank) != on_cpu(0)) {
                let (first, other) = (reports[0].device, reports[rank].device);
                let found = format!("rank 0 computes on {first} and rank {rank} on {other}");
                return Err(Error::input(found).advise("Either all ranks use GPUs or none does"));
            }
            if let Some(rank) = reports.iter().position(|report| report.dtype != reports[0].dtype) {
                let (first, other) = (reports[0].dtype, reports[rank].dtype);
                self.notify(
                    &runtime,
                    format!("rank 0 would compute in {first} and rank {rank} in {other}, so all use f32"),
                );
                if runtime.precision() != Precision::F32 {
                    drop(runtime);
                    runtime = options.clone().precision(Precision::F32).open()?;
                }
                reports.iter().for_each(|report| runtime.adopt_pins(report));
            }
            Ok(runtime)
        })
    }
}

/// What tasks build on.
#[doc(hidden)]
impl Ranks {
    /// Gives a notice that is the same on every rank, once.
    pub fn notify(&self, runtime: &Runtime, message: impl std::fmt::Display) {
        if self.is_first() {
            runtime.notify(message);
        }
    }

    /// What this rank may use of its device. Those on one machine's CPU share its memory.
    pub fn limits(&self, runtime: &Runtime) -> Result<Limits> {
        self.limits_on(runtime.device())
    }

    pub fn limits_on(&self, device: &Device) -> Result<Limits> {
        let sharing = self.0.as_ref().filter(|_| device.is_cpu()).map_or(1, |group| group.launch.local_size);
        let limits = Limits::of(device)?;
        Ok(limits.clone().max_free_bytes(limits.free_bytes() / sharing as u64))
    }

    /// [`Guard::run`] on every rank, and again whenever one of them has pinned a module. `work` must not talk to others.
    pub fn guarded<T>(&self, guard: Guard, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            let outcome = guard.run(&mut work).map(|value| (value, ()));
            if let Some((value, _)) = self.vote(guard.runtime(), outcome)? {
                return Ok(value);
            }
        }
    }

    /// Shares how a guarded pass ended, with a ballot from each rank. `None` says that the ranks had different pins and
    /// now have the same, so the pass must be redone.
    pub(super) fn vote<T, B>(&self, runtime: &Runtime, outcome: Result<(T, B)>) -> Result<Option<(T, Vec<B>)>>
    where
        B: serde::Serialize + serde::de::DeserializeOwned,
    {
        let Some(group) = &self.0 else { return outcome.map(|(value, ballot)| Some((value, vec![ballot]))) };
        let ((value, ballot), report) = (outcome.map_err(|error| group.fail(error, false))?, runtime.report());
        let pins = (report.pinned.len(), crc32fast::hash(report.pinned.join(" ").as_bytes()));
        let (ballots, all_pins): (Vec<B>, Vec<_>) = self.all((ballot, pins))?.into_iter().unzip();
        if all_pins.iter().all(|others| *others == pins) {
            return Ok(Some((value, ballots)));
        }
        for (rank, other) in self.all(report)?.iter().enumerate() {
            // A module that this rank has not met yet would take no pin, and the ranks would never agree.
            other.pinned.iter().for_each(|path| drop(runtime.site(path)));
            if let added @ 1.. = inherit_pins(runtime, other) {
                self.notify(runtime, format!("all ranks keep {added} more modules in f32, as rank {rank} does"));
            }
        }
        Ok(None)
    }
}
