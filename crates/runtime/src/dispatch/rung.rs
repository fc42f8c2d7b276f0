//! One rung of the ladder, and the state machine that tries it.
//!
//! ```text
//! policy → verified plan → launch limits → launch → (injected fault) → check
//! ```

use std::sync::atomic::Ordering;

use candle_core::Tensor;
use sconce_kernels::RouteFailure;
use sconce_kernels::ops::gemm::FaultFlag;

use crate::fault::{self, Symptom, Target};
use crate::pass::{Direction, WRONG_VALUES, Watch};
use crate::policy::Kernel;
use crate::probe::Job;
use crate::report::Fallback;
use crate::site::Site;
use crate::supervised::link::{is_locating, recovery};
use crate::supervised::{Message, Suspect, note_progress, send};
use crate::{Error, ErrorKind, Precision, Result, Route};

/// One way to compute one call that holds a matrix product.
pub(super) trait Rung {
    type Output;

    fn call(&self) -> Call;

    /// The probe that stands for this call. `symptom` is what an injected fault would do to it.
    fn probe(&self, symptom: Option<Symptom>) -> Probe;

    /// The call's shape, for the report of a failed probe.
    fn describe(&self) -> String;

    /// Keeps what a check needs of the values that the launch will overwrite.
    fn prepare_check(&mut self, _seed: u64, _careful: bool) -> Result<()> {
        Ok(())
    }

    /// The backend refuses a launch that is past the device's limits.
    fn launch(&self) -> Result<Self::Output>;

    /// The tensor that the next module reads.
    fn result<'a>(&'a self, output: &'a Self::Output) -> &'a Tensor;

    /// The product itself, where the kernel also stores a function of it as its result.
    fn product<'a>(&'a self, output: &'a Self::Output) -> &'a Tensor {
        self.result(output)
    }

    /// Recomputes some outputs or takes a checksum of all, and raises `check.flag` if they differ.
    fn spot_check(&self, output: &Self::Output, check: SpotCheck) -> Result<()>;

    /// After a non-finite result: what really left the type's range, or `None` if the kernel is at fault.
    fn what_is_out_of_range(&self) -> Result<Option<&'static str>>;
}

/// What the policy, the totals and injected faults know of a call.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) kernel: Kernel,
    pub(super) direction: Direction,
    /// The longest inner dimension.
    pub(super) k: usize,
    pub(super) flops: u64,
    /// Whether it is one plain product, which a checksum can cover. Attention is not.
    pub(super) is_linear: bool,
}

impl Call {
    /// A call of one of our own fused kernels.
    pub(super) fn fused(precision: Precision, direction: Direction, k: usize, flops: u64) -> Self {
        Self { kernel: Kernel { route: None, precision }, direction, k, flops, is_linear: true }
    }

    pub(super) fn of_attention(precision: Precision, direction: Direction, k: usize, flops: u64) -> Self {
        Self { is_linear: false, ..Self::fused(precision, direction, k, flops) }
    }
}

pub(super) struct Probe {
    /// Calls of one class share a verdict.
    pub(super) class: Job,
    pub(super) job: Job,
}

impl From<Job> for Probe {
    fn from(job: Job) -> Self {
        Self { class: job.clone(), job }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SpotCheck<'a> {
    pub(super) seed: u64,
    pub(super) flag: &'a FaultFlag,
    pub(super) label: usize,
}

/// What became of a rung.
pub(super) enum Attempt<T> {
    Done(T),
    /// It is not to be trusted at this module, for this reason.
    Refused(String),
}

impl Site {
    pub(super) fn attempt<R: Rung>(&self, rung: &mut R) -> Result<Attempt<R::Output>> {
        let call = rung.call();
        let passes = &self.runtime.0.passes;
        if let Some(reason) = self.why_no_plan(rung, call)? {
            return Ok(Attempt::Refused(reason));
        }
        let watch = passes.watch();
        let mut seed = 0;
        if !matches!(watch, Watch::Off) {
            seed = passes.next_seed();
            rung.prepare_check(seed, matches!(watch, Watch::Careful))?;
        }
        let launch = || {
            let output = rung.launch()?;
            self.inject_faults(call, rung.product(&output), rung.result(&output))?;
            Ok(output)
        };
        let output = match self.launch_or_ban(call.kernel, || self.supervised(call.kernel, launch))? {
            Attempt::Done(output) => output,
            refused => return Ok(refused),
        };
        match watch {
            Watch::Off => {}
            Watch::Deferred(flag) => {
                let label = passes.label(&self.policy, call.kernel);
                rung.spot_check(&output, SpotCheck { seed, flag: &flag, label })?;
            }
            Watch::Careful => {
                if let Some(reason) = self.find_fault(rung, &output, seed)? {
                    return Ok(self.ban(call.kernel, reason.into()));
                }
            }
        }
        self.runtime.0.flops.fetch_add(call.flops, Ordering::Relaxed);
        Ok(Attempt::Done(output))
    }

    /// The rung's output, or `None` once it is reported that `to` takes the place of `from`.
    pub(super) fn attempt_or_report<R: Rung>(&self, mut rung: R, [from, to]: [&str; 2]) -> Result<Option<R::Output>> {
        match self.attempt(&mut rung)? {
            Attempt::Done(output) => Ok(Some(output)),
            Attempt::Refused(reason) => {
                self.runtime.record(Fallback::new(self.path(), from, to, reason))?;
                Ok(None)
            }
        }
    }

    /// Why the rung may not be launched here. It is probed if its class is new.
    fn why_no_plan(&self, rung: &impl Rung, call: Call) -> Result<Option<String>> {
        if let Some(reason) = self.policy.why_banned(call.kernel) {
            return Ok(Some(reason));
        }
        let state = &self.runtime.0;
        if let Some(reason) = recovery().and_then(|recovery| recovery.why_banned(&self.suspect(call.kernel))) {
            return Ok(Some(reason.into()));
        }
        let Probe { class, job } = rung.probe(self.symptom(call, None));
        let verdict = state.ladder.verdict(&state.prober, class, &job)?;
        Ok(verdict.err().map(|cause| format!("the probe of {} found {cause}", rung.describe())))
    }

    /// Runs `launch`. While a fault is being located, it is the only work on the device.
    fn supervised<T>(&self, kernel: Kernel, launch: impl FnOnce() -> Result<T>) -> Result<T> {
        note_progress();
        if !is_locating() {
            return launch();
        }
        self.runtime.synchronize()?;
        send(&Message::Launching(Some(self.suspect(kernel))));
        let outcome = launch();
        self.runtime.synchronize()?;
        send(&Message::Launching(None));
        outcome
    }

    fn suspect(&self, Kernel { route, precision }: Kernel) -> Suspect {
        Suspect { site: self.path().into(), precision, route }
    }

    /// Only a refusal by the kernel itself bans it. Any other error is the caller's to deal with.
    pub(super) fn launch_or_ban<T>(&self, kernel: Kernel, launch: impl FnOnce() -> Result<T>) -> Result<Attempt<T>> {
        match launch() {
            Ok(output) => Ok(Attempt::Done(output)),
            Err(error) if error.is_caused_by::<RouteFailure>() => {
                Ok(self.ban(kernel, format!("a product failed with {error}")))
            }
            Err(error) => Err(error),
        }
    }

    /// Counts a product of the job, and damages its `result` if an injected fault hits it.
    pub(super) fn inject_fault(&self, call: Call, result: &Tensor) -> Result<()> {
        self.inject_faults(call, result, result)
    }

    /// A flip hits the `product`, and any other fault the `result`.
    fn inject_faults(&self, call: Call, product: &Tensor, result: &Tensor) -> Result<()> {
        let state = &self.runtime.0;
        let earlier = state.products.fetch_add(1, Ordering::Relaxed);
        for (fault, is_done) in state.options.faults.iter().zip(&state.flips_done) {
            let is_due = fault.is_flip() && call.is_linear && fault.hits(self.target(call, Some(earlier)));
            if is_due && !is_done.swap(true, Ordering::Relaxed) {
                self.backend().flip(product, earlier)?;
            }
        }
        Symptom::strike(self.symptom(call, Some(earlier)), self.backend(), result)
    }

    /// [`Self::inject_fault`] for a whole module of candle's own layers, whose call counts as one product of any size.
    pub(crate) fn inject_fault_in_module(&self, precision: Precision, output: Tensor) -> Result<Tensor> {
        let kernel = Kernel { route: Some(Route::Candle), precision };
        let call = Call { kernel, direction: Direction::Forward, k: usize::MAX, flops: 0, is_linear: true };
        // The output may share its memory with a weight or the input.
        let output = if self.runtime.0.options.faults.is_empty() { output } else { output.force_contiguous()? };
        self.inject_fault(call, &output)?;
        Ok(output)
    }

    fn symptom(&self, call: Call, earlier: Option<u64>) -> Option<Symptom> {
        fault::symptom(&self.runtime.0.options.faults, self.target(call, earlier))
    }

    fn target(&self, call: Call, earlier: Option<u64>) -> Target<'_> {
        let Kernel { route, precision } = call.kernel;
        Target { site: Some(self.path()), route, precision, k: call.k, earlier }
    }

    /// Waits for the product, and says what is wrong with its kernel. An overflow is no kernel's fault, and is an error.
    fn find_fault<R: Rung>(&self, rung: &R, output: &R::Output, seed: u64) -> Result<Option<&'static str>> {
        if !self.largest(rung.result(output))?.is_finite() {
            return match rung.what_is_out_of_range()? {
                Some(what) => Err(self.out_of_range(what, rung.call().direction)),
                None => Ok(Some("it gave non-finite values where the true result is finite, so the kernel is faulty")),
            };
        }
        let flag = FaultFlag::new(self.backend())?;
        rung.spot_check(output, SpotCheck { seed, flag: &flag, label: 0 })?;
        Ok(flag.read(self.backend())?.map(|_| WRONG_VALUES))
    }

    fn ban<T>(&self, kernel: Kernel, reason: String) -> Attempt<T> {
        let passes = &self.runtime.0.passes;
        passes.ban(&self.policy, kernel, &reason);
        passes.ask_for_redo();
        Attempt::Refused(reason)
    }

    /// What to do about values that are really out of range in `what`: lower the loss scale, pin, or give up.
    fn out_of_range(&self, what: &str, direction: Direction) -> Error {
        let passes = &self.runtime.0.passes;
        let message = format!("the {what} of {} is not finite", self.path());
        if direction == Direction::Backward && passes.with(|pass| pass.loss_scaled) == Some(true) {
            return Error::new(ErrorKind::GradientOverflow, message);
        }
        let precision = self.precision();
        let reason = match precision {
            Precision::F32 => return Error::new(ErrorKind::NonFinite, message),
            Precision::F16 => format!("its {what} overflows f16. This is no kernel's fault; bf16 has the range of f32"),
            _ => format!("its {what} is not finite in {precision}, and is in f32"),
        };
        let fallback = Fallback::new(self.path(), precision, Precision::F32, reason);
        passes.with(|pass| pass.trial_pins.push((self.policy.clone(), fallback)));
        passes.ask_for_redo();
        Error::new(ErrorKind::NonFinite, message)
    }

    /// Checks the suite's `entry` on its first use. It holds no product, so there is no other rung to step down to.
    pub(crate) fn probe_kernel(&self, entry: &str) -> Result<()> {
        let state = &self.runtime.0;
        let precision = self.precision();
        let job = Job::Kernels { precision, name: Some(entry.into()), seed: 0 };
        state.ladder.verdict(&state.prober, job.clone(), &job)?.map_err(|cause| {
            let message = format!("a kernel of Sconce's own is wrong here in {precision}: {cause}");
            Error::new(ErrorKind::NoSafeRoute, message)
                .within(self.path())
                .advise("`sconce doctor` shows which types work")
        })
    }
}
