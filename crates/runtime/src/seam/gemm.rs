//! One product's way down the ladder.

use sconce_kernels::ops::gemm::{FaultFlag, Gemm, GemmShape};

use super::Attempt;
use super::ladder::Varying;
use crate::diagnosis::explain;
use crate::fault::Symptom;
use crate::guard::{Direction, Watch};
use crate::probe::Job;
use crate::site::Ban;
use crate::{Error, ErrorKind, Fallback, Precision, Result, Route, Site};

/// The largest finite f16.
pub(super) const F16_MAX: f32 = 65_504.0;

impl Site {
    pub(super) fn gemm(&self, gemm: Gemm, varying: Varying, direction: Direction) -> Result<()> {
        let shape = self.backend().gemm_shape(gemm)?;
        self.count_flops(shape.flops());
        if shape.flops() == 0 { Ok(()) } else { self.descend(gemm, shape, varying, direction) }
    }

    fn descend(&self, gemm: Gemm, shape: GemmShape, varying: Varying, direction: Direction) -> Result<()> {
        let mut failures: Vec<(Route, String)> = Vec::new();
        for route in self.runtime.0.ladder.routes(shape.input) {
            if self.why_not(route, shape, varying)?.is_none()
                && let Attempt::Done(()) = self.attempt(route, gemm, shape, direction)?
            {
                let Some((first, _)) = failures.first() else { return Ok(()) };
                let [from, to] = [*first, route].map(|route| format!("{} by {route}", shape.input));
                return self.runtime.record(Fallback::new(self.path(), from, to, explain(&failures)));
            }
            failures.push((route, self.why_not(route, shape, varying)?.unwrap_or_default()));
        }
        if shape.input == Precision::F32 {
            return Err(Error::new(
                ErrorKind::NoSafeRoute,
                format!("no route multiplies f32 correctly: {}", explain(&failures)),
            ));
        }
        self.fall_back_to_f32(shape.input, explain(&failures))?;

        let backend = self.backend();
        let widen = |tensor| backend.cast(tensor, Precision::F32);
        let c =
            if gemm.accumulate { widen(gemm.c)?.copy()? } else { backend.output(gemm.c.shape(), Precision::F32)? };
        let (a, b, bias) = (widen(gemm.a)?, widen(gemm.b)?, gemm.bias.map(widen).transpose()?);
        let wide = Gemm { a: &a, b: &b, c: &c, bias: bias.as_ref(), ..gemm };
        self.descend(wide, backend.gemm_shape(wide)?, varying, direction)?;
        backend.overwrite(gemm.c, &c.contiguous()?)
    }

    /// Why `route` has no plan for `shape` here. It is probed if its class is new.
    fn why_not(&self, route: Route, shape: GemmShape, varying: Varying) -> Result<Option<String>> {
        if let Some(reason) = self.state.why_banned(Some(route), shape.input) {
            return Ok(Some(reason));
        }
        let (state, symptom) = (&self.runtime.0, self.symptom(Some(route), shape.input, shape.k, false));
        let job = |shape| Job::Gemm { route, shape, symptom, seed: 0, timed: false };
        let verdict = state.ladder.verdict(&state.prober, job(state.ladder.class(shape, varying)), || {
            job(state.ladder.representative(shape))
        })?;
        Ok(verdict.err().map(|cause| format!("the probe of {shape} found {cause}")))
    }

    fn attempt(&self, route: Route, gemm: Gemm, shape: GemmShape, direction: Direction) -> Result<Attempt<()>> {
        let (backend, passes) = (self.backend(), &self.runtime.0.passes);
        let watch = passes.watch();
        let sample =
            (!matches!(watch, Watch::Off)).then(|| backend.sample_gemm(gemm, passes.next_seed())).transpose()?;
        let before =
            (gemm.accumulate && matches!(watch, Watch::Careful)).then(|| gemm.c.force_contiguous()).transpose()?;
        let ban = |reason: String| self.ban(Ban { route: Some(route), precision: shape.input, reason });

        match (self.launch(route, gemm, shape), &watch, &sample) {
            (Err(error), ..) if error.kind() == ErrorKind::Failed => ban(format!("a product failed with {error}")),
            (Err(error), ..) => return Err(error),
            (Ok(()), Watch::Deferred(flag), Some(sample)) => {
                return backend
                    .spot_check_gemm(gemm, sample, flag, passes.label(self, Some(route), shape.input))
                    .map(Attempt::Done);
            }
            (Ok(()), Watch::Careful, Some(sample)) => {
                let flag = FaultFlag::new(backend)?;
                backend.spot_check_gemm(gemm, sample, &flag, 0)?;
                if !self.largest(gemm.c)?.is_finite() {
                    if let Some(what) = self.what_is_out_of_range(route, gemm, shape, before.as_ref())? {
                        return Err(self.out_of_range(what, direction));
                    }
                    ban("it gave non-finite values where the true result is finite, so the kernel is faulty".into());
                } else if flag.read(backend)?.is_some() {
                    self.ban_for_wrong_values(Some(route), shape.input);
                } else {
                    return Ok(Attempt::Done(()));
                }
            }
            (Ok(()), ..) => return Ok(Attempt::Done(())),
        }
        // What the failed launch left in an accumulator is unknown, unless it was saved.
        passes.ask_for_redo();
        before.map_or(Ok(()), |before| backend.overwrite(gemm.c, &before))?;
        Ok(Attempt::RouteFailed)
    }

    fn launch(&self, route: Route, gemm: Gemm, shape: GemmShape) -> Result<()> {
        self.backend().gemm(route, gemm)?;
        Symptom::strike(self.symptom(Some(route), shape.input, shape.k, true), self.backend(), gemm.c)
    }

    /// For a product with a non-finite result: what really left the type's range, or `None` if the kernel is at fault.
    fn what_is_out_of_range(
        &self,
        route: Route,
        gemm: Gemm,
        shape: GemmShape,
        before: Option<&candle_core::Tensor>,
    ) -> Result<Option<&'static str>> {
        let added = gemm.bias.or(before).map_or(Ok(0.0), |added| self.largest(added))?;
        let bound =
            f64::from(self.largest(gemm.a)?) * f64::from(self.largest(gemm.b)?) * shape.k as f64 + f64::from(added);
        if !bound.is_finite() {
            return Ok(Some("input"));
        }
        if shape.output != Precision::F16 {
            return Ok((bound > 1e38).then_some("output"));
        }
        let c = self.backend().output(gemm.c.shape(), Precision::F32)?;
        let wide = Gemm { c: &c, bias: None, accumulate: false, ..gemm };
        let largest = self.launch(route, wide, shape).and_then(|()| self.largest(&c)).unwrap_or(f32::INFINITY);
        Ok((largest.is_finite() && largest + added > F16_MAX).then_some("output"))
    }
}
