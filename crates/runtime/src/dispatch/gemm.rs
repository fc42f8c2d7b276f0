//! A plain product's way down the ladder: each route in its own type, then TF32, and then each in f32.

use candle_core::Tensor;
use sconce_kernels::ops::checksum::LineSums;
use sconce_kernels::ops::gemm::{Gemm, GemmSample, GemmShape};
use sconce_kernels::ops::project::Projection;

use super::rung::{Attempt, Call, Probe, Rung, SpotCheck};
use super::{F16_MAX, F32_LIMIT};
use crate::diagnosis::explain;
use crate::fault::Symptom;
use crate::pass::Direction;
use crate::policy::{Kernel, Varying};
use crate::probe::Job;
use crate::report::Fallback;
use crate::site::Site;
use crate::{Error, ErrorKind, Precision, Result, Route};

impl Site {
    pub(super) fn gemm(&self, gemm: Gemm, varying: Varying, direction: Direction) -> Result<()> {
        self.gemm_of_layer(gemm, varying, direction, None)
    }

    /// With a `layer`, the product is that layer's, and its weights' checksums take the place of the other checks.
    pub(super) fn gemm_of_layer(
        &self,
        gemm: Gemm,
        varying: Varying,
        direction: Direction,
        layer: Option<Projection>,
    ) -> Result<()> {
        let shape = self.backend().gemm_shape(gemm)?;
        if shape.flops() == 0 {
            return Ok(());
        }
        let mut failures: Vec<(Route, String)> = Vec::new();
        let tf32 = (shape.input == Precision::F32 && self.allows_tf32()?).then_some(Route::CublasLtTf32);
        for route in tf32.into_iter().chain(self.runtime.0.ladder.routes(shape.input)) {
            let mut product = Product {
                site: self,
                route,
                gemm,
                shape,
                varying,
                direction,
                layer,
                sample: None,
                addend: None,
                before: None,
            };
            let Attempt::Refused(reason) = self.attempt(&mut product)? else {
                let Some((first, _)) = failures.first() else { return Ok(()) };
                let [from, to] = [*first, route].map(|route| format!("{} by {route}", shape.input));
                return self.runtime.record(Fallback::new(self.path(), from, to, explain(&failures)));
            };
            if let Some(before) = &product.before {
                self.backend().overwrite(gemm.c, before)?;
            }
            failures.push((route, reason));
        }
        if shape.input == Precision::F32 {
            let message = format!("no route multiplies f32 correctly: {}", explain(&failures));
            return Err(Error::new(ErrorKind::NoSafeRoute, message));
        }
        self.fall_back_to_f32(shape.input, explain(&failures))?;
        self.gemm_in_f32(gemm, varying, direction)
    }

    fn gemm_in_f32(&self, gemm: Gemm, varying: Varying, direction: Direction) -> Result<()> {
        let widen = |tensor| self.backend().cast(tensor, Precision::F32);
        let a = widen(gemm.a)?;
        let b = widen(gemm.b)?;
        let bias = gemm.bias.map(widen).transpose()?;
        let c = self.unfilled(gemm.c.shape(), Precision::F32)?;
        if gemm.accumulate {
            self.backend().copy_strided(gemm.addend.unwrap_or(gemm.c), &c)?;
        }
        self.gemm(Gemm { a: &a, b: &b, c: &c, bias: bias.as_ref(), addend: None, ..gemm }, varying, direction)?;
        self.backend().overwrite(gemm.c, &c)
    }
}

/// One product by one route.
struct Product<'a> {
    site: &'a Site,
    route: Route,
    gemm: Gemm<'a>,
    shape: GemmShape,
    varying: Varying,
    direction: Direction,
    layer: Option<Projection<'a>>,
    sample: Option<GemmSample>,
    addend: Option<LineSums>,
    /// The accumulator before the launch, in a careful pass. Any other pass is redone if the launch fails.
    before: Option<Tensor>,
}

impl Product<'_> {
    fn is_linear(&self) -> bool {
        self.shape.batch == [1, 1]
    }
}

impl Rung for Product<'_> {
    type Output = ();

    fn call(&self) -> Call {
        let kernel = Kernel { route: Some(self.route), precision: self.shape.input };
        Call {
            kernel,
            direction: self.direction,
            k: self.shape.k,
            flops: self.shape.flops(),
            is_linear: self.is_linear(),
        }
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        let ladder = &self.site.runtime.0.ladder;
        let job = |shape| Job::Gemm { route: self.route, shape, symptom, seed: 0, timed: false };
        Probe { class: job(ladder.class(self.shape, self.varying)), job: job(ladder.representative(self.shape)) }
    }

    fn describe(&self) -> String {
        self.shape.to_string()
    }

    fn prepare_check(&mut self, seed: u64, careful: bool) -> Result<()> {
        let backend = self.site.backend();
        if self.layer.is_none() {
            self.sample = Some(backend.sample_gemm(self.gemm, self.route, seed)?);
            if self.is_linear() && self.site.takes_checksums() {
                self.addend = backend.checksum_addend(self.gemm)?;
            }
        }
        if careful && self.gemm.accumulate {
            self.before = Some(backend.duplicate(self.gemm.addend.unwrap_or(self.gemm.c))?);
        }
        Ok(())
    }

    fn launch(&self) -> Result<()> {
        self.site.backend().gemm(self.route, self.gemm)
    }

    fn result(&self, _: &()) -> &Tensor {
        self.gemm.c
    }

    fn spot_check(&self, _: &(), check: SpotCheck) -> Result<()> {
        let SpotCheck { flag, label, .. } = check;
        let backend = self.site.backend();
        let operand_error = self.route.operand_error();
        if let Some(layer) = self.layer {
            let unpacking_error = layer.weights.unpacking_error(layer.precision);
            return backend.checksum_layer(layer, unpacking_error + operand_error, flag, label);
        }
        if self.is_linear() && self.site.takes_checksums() {
            backend.checksum_gemm(self.gemm, self.addend.as_ref(), operand_error, flag, label)?;
        }
        // It sees a smaller error than a checksum does, if that is in every output.
        let sample = self.sample.as_ref().ok_or_else(|| Error::failed("a spot check was not prepared"))?;
        backend.spot_check_gemm(self.gemm, sample, flag, label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        let Self { site, gemm, shape, .. } = *self;
        let added = gemm.bias.or(self.before.as_ref()).map_or(Ok(0.0), |added| site.largest(added))?;
        let largest_term = f64::from(site.largest(gemm.a)?) * f64::from(site.largest(gemm.b)?);
        let bound = largest_term * shape.k as f64 + f64::from(added);
        if !bound.is_finite() {
            return Ok(Some("input"));
        }
        if shape.output != Precision::F16 {
            return Ok((bound > F32_LIMIT).then_some("output"));
        }
        // The bound is too loose for f16, so the same route is asked for the product in f32.
        let c = site.unfilled(gemm.c.shape(), Precision::F32)?;
        let largest_in_f32 = || {
            site.backend().gemm(self.route, Gemm { c: &c, bias: None, accumulate: false, addend: None, ..gemm })?;
            site.inject_fault(self.call(), &c)?;
            site.largest(&c)
        };
        let largest = largest_in_f32().unwrap_or(f32::INFINITY);
        Ok((largest.is_finite() && largest + added > F16_MAX).then_some("output"))
    }
}
