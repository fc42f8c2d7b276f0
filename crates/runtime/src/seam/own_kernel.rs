//! One of our own fused kernels as a rung of the ladder. Below it are the library's products.

use std::fmt::Display;

use candle_core::Tensor;
use sconce_kernels::ops::gemm::FaultFlag;

use super::Attempt;
use crate::fault::Symptom;
use crate::guard::{Direction, Watch};
use crate::probe::Job;
use crate::site::Ban;
use crate::{Error, ErrorKind, Fallback, Precision, Result, Site};

/// A kernel's result, and whatever else it made.
type Made<T> = (Tensor, T);
/// Takes a seed, and the flag to raise with a label.
type SpotCheck<'a, T> = dyn Fn(&Made<T>, u64, &FaultFlag, usize) -> Result<()> + 'a;

/// One call of a kernel that holds a matrix product.
pub(super) struct OwnKernel<'a, T> {
    /// What reports call it, and what is used in its place.
    pub(super) names: [&'static str; 2],
    pub(super) shape: &'a dyn Display,
    pub(super) precision: Precision,
    pub(super) direction: Direction,
    /// The longest inner dimension.
    pub(super) k: usize,
    pub(super) flops: u64,
    /// The probe that stands for this call, with what an injected fault would do to it.
    pub(super) probe: &'a dyn Fn(Option<Symptom>) -> Job,
    pub(super) launch: &'a dyn Fn() -> Result<Made<T>>,
    pub(super) spot_check: &'a SpotCheck<'a, T>,
    /// After a non-finite result: what really left the type's range, or `None` if the kernel is at fault.
    pub(super) out_of_range: &'a dyn Fn() -> Result<Option<&'static str>>,
}

impl Site {
    /// Checks the suite's `entry` on its first use. It holds no product, so there is no other route to step down to.
    pub(crate) fn probe_kernel(&self, entry: &str) -> Result<()> {
        let (state, precision) = (&self.runtime.0, self.precision());
        let job = Job::Kernels { precision, name: Some(entry.into()), seed: 0 };
        state.ladder.verdict(&state.prober, job.clone(), || job)?.map_err(|cause| {
            Error::new(
                ErrorKind::NoSafeRoute,
                format!("a kernel of Sconce's own is wrong here in {precision}: {cause}"),
            )
            .within(self.path())
            .advise("`sconce doctor` shows which types work")
        })
    }

    /// What the kernel made, or `None` if it is not to be trusted here, which is reported.
    pub(super) fn own_kernel<T>(&self, kernel: OwnKernel<T>) -> Result<Option<Made<T>>> {
        if self.why_not_own(&kernel)?.is_none()
            && let Attempt::Done(made) = self.attempt_own(&kernel)?
        {
            self.count_flops(kernel.flops);
            return Ok(Some(made));
        }
        let ([from, to], reason) = (kernel.names, self.why_not_own(&kernel)?.unwrap_or_default());
        self.runtime.record(Fallback::new(self.path(), from, to, reason)).map(|()| None)
    }

    fn why_not_own<T>(&self, kernel: &OwnKernel<T>) -> Result<Option<String>> {
        if let Some(reason) = self.state.why_banned(None, kernel.precision) {
            return Ok(Some(reason));
        }
        let (state, job) = (&self.runtime.0, (kernel.probe)(self.symptom(None, kernel.precision, kernel.k, false)));
        let verdict = state.ladder.verdict(&state.prober, job.clone(), || job)?;
        Ok(verdict.err().map(|cause| format!("the probe of {} found {cause}", kernel.shape)))
    }

    fn attempt_own<T>(&self, kernel: &OwnKernel<T>) -> Result<Attempt<Made<T>>> {
        let (backend, passes, precision) = (self.backend(), &self.runtime.0.passes, kernel.precision);
        let symptom = self.symptom(None, precision, kernel.k, true);
        let ban = |reason: String| {
            self.ban(Ban { route: None, precision, reason });
            passes.ask_for_redo();
            Ok(Attempt::RouteFailed)
        };
        let made = match (kernel.launch)().and_then(|made| Symptom::strike(symptom, backend, &made.0).map(|()| made)) {
            Err(error) if error.kind() == ErrorKind::Failed => return ban(format!("it failed with {error}")),
            made => made?,
        };
        let check = |flag: &FaultFlag, label| (kernel.spot_check)(&made, passes.next_seed(), flag, label);
        match passes.watch() {
            Watch::Off => {}
            Watch::Deferred(flag) => check(&flag, passes.label(self, None, precision))?,
            Watch::Careful if !self.largest(&made.0)?.is_finite() => {
                if let Some(what) = (kernel.out_of_range)()? {
                    return Err(self.out_of_range(what, kernel.direction));
                }
                return ban("it gave non-finite values where the true result is finite, so the kernel is faulty".into());
            }
            Watch::Careful => {
                let flag = FaultFlag::new(backend)?;
                check(&flag, 0)?;
                if flag.read(backend)?.is_some() {
                    passes.ask_for_redo();
                    self.ban_for_wrong_values(None, precision);
                    return Ok(Attempt::RouteFailed);
                }
            }
        }
        Ok(Attempt::Done(made))
    }
}
